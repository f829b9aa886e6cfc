"""The reads of a trace, as Python source that repeats and checks them."""

import re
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
        self.is_late = False
        """Whether a call that was not traced has run, and may have changed anything."""
        self._late: dict[str, None] = {}
        """The variables that were read since, and the conditions."""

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
        if self.is_late:
            self._late[name] = None
        return name, self._values[name]

    def holds(self, condition: str) -> bool:
        """Whether it is true now. The check requires the same answer."""
        answer = bool(eval(condition, self._constants, self._values))
        self.require(condition if answer else f"not ({condition})")
        return answer

    def require(self, condition: str) -> None:
        line = f"if not ({condition}): return None"
        self._lines[line] = None
        if self.is_late:
            self._late[line] = None

    def records(self) -> list[dict[str, Any]]:
        """All that grows as the trace goes on."""
        return [self._variables, self._lines, self._late]

    def check(self, results: Sequence[str], only_reads: bool = False) -> Check:
        return self._compiled(
            [own for own in self._lines if not (only_reads and own.startswith("if "))], results
        )

    def late_check(self, inputs: Sequence[str]) -> tuple[Check, list[int]] | None:
        """Of what was read late. It gives those of the inputs, whose places come with it."""
        if not self._late:
            return None
        needed, kept = set(self._late), []
        for line in reversed(self._lines):
            if line in needed or line.partition(" = ")[0] in needed:
                needed.update(re.findall(r"\bv\d+\b", line))
                kept.append(line)
        places = [place for place, name in enumerate(inputs) if name in self._late]
        return self._compiled(kept[::-1], [inputs[own] for own in places]), places

    def _compiled(self, kept: Sequence[str], results: Sequence[str]) -> Check:
        body = [*kept, f"return ({''.join(f'{name}, ' for name in results)})"]
        lines = ["def check(module, arguments, options):", " try:", *(f"  {own}" for own in body)]
        # As when an attribute has been deleted.
        lines += [" except Exception:", "  return None"]
        namespace = dict(self._constants)
        exec(compile("\n".join(lines), "<guards of cutlass_ops>", "exec"), namespace)
        check: Check = namespace["check"]
        return check
