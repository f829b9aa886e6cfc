"""Runs a function on stand-ins, and decides what each read means."""

import builtins
import enum
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch.nn import Module
from torch.nn.utils import parametrize

from . import opaque, ops
from .calls import call
from .guards import MISSING, Check, Guards
from .inputs import Inputs
from .objects import CONTAINERS, Source, StandIn, source_of
from .origin import is_torchs
from .recorder import Recorder, unobserved
from .tensors import Symbol, Unknown

_CONSTANTS = {bool, int, float, str, bytes, type(None), type(...), torch.dtype, torch.device}
_CONSTANTS |= {torch.Size, torch.layout, torch.memory_format}
_PURE_BUILTINS = (
    "abs all any bool dict divmod enumerate float getattr hasattr int iter len list map max min "
    "next pow range reversed round slice sorted str sum tuple zip"
)
_PURE = {
    *(id(getattr(builtins, name)) for name in _PURE_BUILTINS.split()),
    *(id(own) for own in vars(math).values() if callable(own)),
    id(operator.index),
}
"""They reach an object only through its stand-in, so the code may hold the real ones."""
_COUNTS = "max_length", "max_seqlen", "num_items"
_READING_METHODS = "get", "keys", "values", "items"


class Trace(NamedTuple):
    check: Check
    """While it holds, tracing again would give the same graph, or the same reason."""
    read: Check
    """The graph's inputs, whatever has changed."""
    graph: fx.Graph | None
    reason: str


class _Refusal(BaseException):
    """Not an Exception, which the traced code might catch."""


def trace(
    function: Callable[..., Any],
    module: Module,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    *,
    special: Mapping[Any, Callable[..., Any]],
    by_shape: bool = False,
    is_block: bool = False,
) -> Trace:
    """Of `function(module, *arguments, **options)`.

    Args:
        special: For some functions, what to call in their place, with the tracer first.
        by_shape: Takes every tensor for a float32 one on the CPU, to look at a model that has not
            been moved, cast or gathered yet. Such a graph must not be run.
        is_block: Whether a special function may turn `leaves_calls` on.
    """
    tracer = Tracer(Guards(module, arguments, options), special, by_shape, is_block)
    with unobserved(), opaque.watching_identities(tracer) if is_block else nullcontext():
        try:
            tracer.run(function)
        except _Refusal:
            pass
        except Exception as error:
            tracer.reason = tracer.reason or f"tracing it raised {error!r:.120}"
    if not tracer.reason:
        opaque.add_late_checks(tracer)
    tracer.require_distinct()
    graph = None if tracer.reason else tracer.recorder.graph
    inputs = tracer.inputs.variables
    found = Trace(tracer.guards.check(inputs), tracer.guards.reader(inputs), graph, tracer.reason)
    # The tracer is part of cycles, which would keep the module until the next collection.
    tracer.forget()
    return found


class Tracer:
    def __init__(
        self,
        guards: Guards,
        special: Mapping[Any, Callable[..., Any]],
        by_shape: bool,
        is_block: bool,
    ) -> None:
        self.guards, self.recorder = guards, Recorder(self.refuse)
        self.inputs = Inputs(self, by_shape)
        self.reason, self._is_final = "", False
        self.last_refusal = ""
        """The reason that ended the last attempt to fail."""
        self.special, self.is_block = special, is_block
        self.leaves_calls = False
        """Whether the code that is now running is a block's own: see `opaque`."""
        self.writes: list[opaque.Writes] = []
        """Of the calls that it left."""
        self.doubts: list[str] = []
        """Reasons to refuse, which were found where raising was not safe."""
        self._seen: dict[int, tuple[str, Any]] = {}
        """By an object's id, its variable and its stand-in."""
        self._instances: list[str] = []
        self.children: list[Source] = []
        """Those that are being called."""

    def run(self, function: Callable[..., Any]) -> None:
        module = self.read("module", "")
        count = self.read("len(arguments)", "")
        arguments = [self.read(f"arguments[{i}]", "x", is_argument=True) for i in range(count)]
        options = {name: self._option(name) for name in self.read("tuple(options)", "")}
        result = self.read(self.guards.constant(function), "")(module, *arguments, **options)
        result = self.undoubted(result)
        parts = result if type(result) is tuple else [result]
        if not self.is_block and any(own is not None and type(own) is not Symbol for own in parts):
            self.refuse("it returns more than tensors")
        self.recorder.graph.output(opaque.nodes_of(self, result, takes_objects=True))

    def _option(self, name: str) -> Any:
        """A block passes on counts that change with each batch, such as its longest sequence."""
        variable, value = self.guards.read(f"options[{name!r}]")
        if not (self.is_block and type(value) is int and name.startswith(_COUNTS)):
            return self.read(f"options[{name!r}]", name, is_argument=True)
        self.guards.require(f"type({variable}) is int")
        return Unknown(self, self.inputs.node_for(variable, name))

    def refuse(self, reason: str, is_final: bool = False) -> NoReturn:
        """One that `is_final` ends the whole trace, and not just an attempt."""
        if not self.reason and self.children:
            child = self.children[-1]
            reason = f"in {child.label}, a {_name_of(type(child.value))}, {reason}"
        self.reason, self._is_final = self.reason or reason, self._is_final or is_final
        raise _Refusal

    def undoubted(self, result: Any) -> Any:
        if self.doubts or self.reason:
            self.refuse(self.reason or self.doubts[0])
        return result

    @contextmanager
    def attempt(self, keeps_guards: bool = False) -> Iterator[None]:
        """If the code inside is refused, all that it read and recorded is forgotten."""
        self.undoubted(None)
        graph = self.recorder.graph
        records: list[Any] = [
            self._seen,
            self.inputs.placeholders,
            self._instances,
            self.writes,
            self.doubts,
            *self.guards.records(keeps_guards),
        ]
        sizes, nodes, described = (
            list(map(len, records)),
            len(graph.nodes),
            len(self.inputs.described),
        )
        try:
            yield
        except _Refusal as refusal:
            # Its frames are a cycle, which would keep the module until the next collection.
            refusal.__traceback__ = refusal.__context__ = None
            if self._is_final:
                raise
            self.last_refusal, self.reason = self.reason, ""
            self._forget_stand_ins(sizes[0])
            for record, size in zip(records, sizes, strict=True):
                while len(record) > size:
                    record.popitem() if isinstance(record, dict) else record.pop()
            while len(self.inputs.described) > described:
                del self.inputs.described.pop().meta["example_value"]
            for node in reversed(list(graph.nodes)[nodes:]):
                graph.erase_node(node)

    def count_calls(self) -> int:
        return len(self.recorder.graph.nodes) - len(self.inputs.placeholders)

    def require_distinct(self) -> None:
        """The code may have asked whether two objects are one."""
        # This hash is the address. `id` would call each audit hook, and filelock installs one.
        addresses = f"map(object.__hash__, [{', '.join(self._instances)}])"
        self.guards.require(f"len(set({addresses})) == {len(self._instances)}")

    def forget(self) -> None:
        self._forget_stand_ins(0)
        vars(self.inputs).clear()
        vars(self).clear()

    def _forget_stand_ins(self, first: int) -> None:
        for _, stand_in in list(self._seen.values())[first:]:
            if type(stand_in) is StandIn:
                object.__delattr__(stand_in, "source")

    def read(self, expression: str, label: str, is_argument: bool = False) -> Any:
        """What the traced code gets for the expression's value."""
        variable, value = self.guards.read(expression)
        kind, guards = type(value), self.guards
        if value is MISSING or value is None or kind is bool or isinstance(value, enum.Enum):
            guards.require(f"{variable} is {guards.constant(value)}")
            return value
        if id(value) in self._seen:
            first, stand_in = self._seen[id(value)]
            if first != variable:
                guards.require(f"{variable} is {first}")
            return stand_in
        if isinstance(value, type | ModuleType) or (
            kind is BuiltinFunctionType and type(value.__self__) in (ModuleType, type(None))
        ):
            guards.require(f"{variable} is {guards.constant(value)}")
            if id(value) in _PURE or (isinstance(value, type) and issubclass(value, Exception)):
                return value
        elif isinstance(value, Tensor):
            self._instances.append(variable)
            symbol = self.inputs.tensor(variable, label, is_argument)
            self._seen[id(value)] = variable, symbol
            return symbol
        else:
            self._require_class(variable, kind)
            if kind in _CONSTANTS:
                guards.require(f"{variable} == {guards.constant(value)}")
                return value
            if kind is tuple:
                guards.require(f"len({variable}) == {len(value)}")
                return tuple(
                    self.read(f"{variable}[{i}]", label, is_argument) for i in range(len(value))
                )
            self._instances.append(variable)
        stand_in = StandIn(Source(self, variable, label, value))
        self._seen[id(value)] = variable, stand_in
        return stand_in

    def _require_class(self, variable: str, kind: type) -> None:
        """peft parametrizes at each call, and so makes a new class that adds only properties."""
        constant, found = self.guards.constant, f"type({variable})"
        if kind.__module__ == parametrize.__name__ and kind.__name__.startswith("Parametrized"):
            self.guards.require(f"{found}.__module__ == {kind.__module__!r}")
            self.guards.require(f"{found}.__base__ is {constant(kind.__base__)}")
            self.guards.require(f"tuple(vars({found})) == {tuple(vars(kind))!r}")
        else:
            self.guards.require(f"{found} is {constant(kind)}")

    def attribute(self, variable: str, label: str, name: str) -> Any:
        _, owner = self.guards.read(variable)
        label = f"{label}.{name}".removeprefix(".")
        self.check_unwritten(owner, label, name)
        static = inspect.getattr_static(type(owner), name, None)
        if type(static) is property and isinstance(static.fget, FunctionType):
            return self.read(f"type({variable}).{name}.fget", label)(self.stand_in_for(owner))
        if type(owner) in CONTAINERS:
            return partial(self._call_container, variable, label, name)
        value = self.read(f"getattr({variable}, {name!r}, MISSING)", label)
        if value is MISSING:
            raise AttributeError(name)
        return value

    def check_unwritten(self, owner: Any, label: str, name: str = "") -> None:
        if any(own.cover(owner, name) for own in self.writes):
            self.refuse(f"it reads {label} after a call that may change it")

    def _call_container(self, variable: str, label: str, name: str, *arguments: Any) -> Any:
        if name not in _READING_METHODS:
            self.refuse("it has side effects")
        call = f"{variable}.{name}({', '.join(map(self.spelled, arguments))})"
        return self.read(call if name == "get" else f"tuple({call})", label.rpartition(".")[0])

    def spelled(self, value: Any) -> str:
        """For use in a guard."""
        if type(value) is StandIn:
            return source_of(value).variable
        if type(value) not in _CONSTANTS:
            self.refuse("it looks something up by a computed key")
        return self.guards.constant(value)

    def stand_in_for(self, value: Any) -> Any:
        """Of an object that has been read."""
        return self._seen[id(value)][1]

    def call(self, source: Source, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return call(self, source, arguments, options)

    def require_unpatched(self, method: str) -> None:
        self.require_torchs(f"{self.guards.constant(Tensor)}.{method}", f"Tensor.{method}")

    def require_torchs(self, expression: str, label: str) -> None:
        variable, function = self.guards.read(expression)
        self.guards.require(f"{variable} is {self.guards.constant(function)}")
        name = expression.rpartition(".")[2].strip("_")
        is_other = (
            isinstance(function, MethodDescriptorType) and function.__name__.strip("_") != name
        )
        if is_other or not is_torchs(function):
            self.refuse(f"{label} has been replaced")

    def result_of(self, target: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return ops.result_of(self, target, arguments, options)


def _name_of(kind: type) -> str:
    return (
        kind.__name__
        if kind.__module__.startswith("torch.")
        else f"{kind.__module__}.{kind.__name__}"
    )
