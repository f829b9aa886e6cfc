"""Rebuilds a Python function so that its code reaches only stand-ins."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from .guards import MISSING
from .objects import Source

if TYPE_CHECKING:
    from .tracer import Tracer


class Globals(dict[str, Any]):
    """It stays empty, so that each lookup of a global or a builtin comes to `__missing__`."""

    def __init__(self, tracer: "Tracer", function: Any) -> None:
        self._tracer = tracer
        self._scopes = function.__globals__, function.__builtins__

    def __missing__(self, name: str) -> Any:
        for scope in map(self._tracer.guards.constant, self._scopes):
            value = self._tracer.read(f"{scope}.get({name!r}, MISSING)", name)
            if value is not MISSING:
                return value
        raise NameError(name)


def rebuilt(tracer: "Tracer", source: Source) -> FunctionType:
    """The same code, with stand-ins for its globals, its closure and its defaults."""
    _, variable, label, function = source
    for name in ("__code__", "__globals__"):
        tracer.guards.require(
            f"{variable}.{name} is {tracer.guards.constant(getattr(function, name))}"
        )
    if _escapes(function.__code__):
        tracer.refuse(f"{function.__name__} imports, matches or sets an outer variable")
    cells = tuple(
        CellType(tracer.read(f"{variable}.__closure__[{i}].cell_contents", name))
        for i, name in enumerate(function.__code__.co_freevars)
    )
    defaults = tracer.read(f"{variable}.__defaults__", label)
    twin = FunctionType(function.__code__, Globals(tracer, function), None, defaults, cells)
    if function.__code__.co_kwonlyargcount:
        named = tracer.read(f"{variable}.__kwdefaults__", label)
        twin.__kwdefaults__ = dict(named.items()) if named else None
    return twin


@cache
def _escapes(code: CodeType) -> bool:
    """Whether it has an instruction that no stand-in would notice."""
    return any(
        own.opname.startswith(("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_", "MATCH_"))
        or (own.opname in ("STORE_DEREF", "DELETE_DEREF") and own.argval in code.co_freevars)
        for own in instructions_of(code)
    )


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions_of(inner)
