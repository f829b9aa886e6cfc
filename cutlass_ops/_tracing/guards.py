"""The reads of a trace, as Python source that repeats and checks them."""

import re
from collections.abc import Callable, Iterable, Sequence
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
        self._late: list[dict[str, None]] = []
        """For each call that was not traced, and so may have changed anything: the variables that
        were read between it and the next, and the conditions."""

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
        if self._late:
            self._late[-1][name] = None
        return name, self._values[name]

    def holds(self, condition: str) -> bool:
        """Whether it is true now. The check requires the same answer."""
        answer = bool(eval(condition, self._constants, self._values))
        self.require(condition if answer else f"not ({condition})")
        return answer

    def require(self, condition: str) -> None:
        line = f"if not ({condition}): return None"
        self._lines[line] = None
        if self._late:
            self._late[-1][line] = None

    def records(self, only_late: bool) -> list[Any]:
        """What grows as the trace goes on."""
        return [
            *([] if only_late else [self._variables, self._lines]),
            self._late,
            *self._late[-1:],
        ]

    def check(self, results: Sequence[str]) -> Check:
        return self._compiled(list(self._lines), results)

    def reader(self, results: Sequence[str]) -> Check:
        """It reads only what leads to the results, and requires nothing."""
        return self._compiled(self._lines_for(results), results)

    def begin_late(self) -> None:
        self._late.append({})

    def late_check(self, call: int, inputs: Sequence[str]) -> tuple[Check, list[str]]:
        """Of what was read after that call. It gives those of the inputs, whose names follow."""
        late = self._late[call]
        names = [own for own in inputs if own in late]
        return self._compiled(self._lines_for(late), names), names

    def _lines_for(self, wanted: Iterable[str]) -> list[str]:
        """Those that these variables and conditions need, in their order."""
        needed, kept = set(wanted), []
        for line in reversed(self._lines):
            if line in needed or line.partition(" = ")[0] in needed:
                needed.update(re.findall(r"\bv\d+\b", line))
                kept.append(line)
        return kept[::-1]

    def _compiled(self, kept: Sequence[str], results: Sequence[str]) -> Check:
        body = [*kept, f"return ({''.join(f'{name}, ' for name in results)})"]
        lines = ["def check(module, arguments, options):", " try:", *(f"  {own}" for own in body)]
        # As when an attribute has been deleted.
        lines += [" except Exception:", "  return None"]
        namespace = dict(self._constants)
        exec(compile("\n".join(lines), "<guards of cutlass_ops>", "exec"), namespace)
        check: Check = namespace["check"]
        return check
