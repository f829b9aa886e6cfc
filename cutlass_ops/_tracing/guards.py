"""The reads of a trace, as Python source that repeats and checks them."""

from collections.abc import Callable, Sequence
from typing import Any

MISSING = object()
Check = Callable[[Any, Any, Any], tuple[Any, ...] | None]
"""From a module and a call's arguments and options to the graph's inputs, or None if one fails."""


class Guards:
    def __init__(self, module: Any, arguments: Any, options: Any) -> None:
        self._constants: dict[str, Any] = {"MISSING": MISSING}
        self._values = {"module": module, "arguments": arguments, "options": options}
        self._variables: dict[str, str] = {}
        self._lines: dict[str, None] = {}

    def constant(self, value: Any) -> str:
        """A name for `value`, which the check then keeps alive. So never a model or its parts."""
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def read(self, expression: str) -> tuple[str, Any]:
        """The variable that holds the expression's value, and that value now."""
        if expression not in self._variables:
            name = f"v{len(self._variables)}"
            self._values[name] = eval(expression, self._constants, self._values)
            self._variables[expression] = name
            self._lines[f"{name} = {expression}"] = None
        name = self._variables[expression]
        return name, self._values[name]

    def holds(self, condition: str) -> bool:
        """Whether it is true now. The check requires the same answer."""
        answer = bool(eval(condition, self._constants, self._values))
        self.require(condition if answer else f"not ({condition})")
        return answer

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def check(self, results: Sequence[str], only_reads: bool = False) -> Check:
        kept = [own for own in self._lines if not (only_reads and own.startswith("if "))]
        body = [*kept, f"return ({''.join(f'{name}, ' for name in results)})"]
        lines = ["def check(module, arguments, options):", " try:", *(f"  {own}" for own in body)]
        # As when an attribute has been deleted.
        lines += [" except Exception:", "  return None"]
        namespace = dict(self._constants)
        exec(compile("\n".join(lines), "<guards of cutlass_ops>", "exec"), namespace)
        check: Check = namespace["check"]
        return check
