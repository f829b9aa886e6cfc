"""Runs a function on stand-ins, and decides what each read means."""

import builtins
import enum
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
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

from .._plain import PLAIN_TENSORS, needs_torch_functions
from .calls import call
from .guards import MISSING, Check, Guards
from .objects import CONTAINERS, Source, StandIn, source_of
from .origin import is_torchs
from .tensors import PRIMES, Recorder, Symbol, unobserved

_CONSTANTS = {bool, int, float, str, bytes, type(None), type(...), torch.dtype, torch.device}
_CONSTANTS |= {torch.Size, torch.layout}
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
) -> Trace:
    """Of `function(module, *arguments, **options)`.

    Args:
        special: For some functions, what to call in their place, with the tracer first.
        by_shape: Takes every tensor for a float32 one on the CPU, to look at a model that has not
            been moved, cast or gathered yet. Such a graph must not be run.
    """
    tracer = Tracer(Guards(module, arguments, options), special, by_shape)
    with unobserved():
        try:
            tracer.run(function)
        except _Refusal:
            pass
        except Exception as error:
            tracer.reason = tracer.reason or f"tracing it raised {error!r:.120}"
    tracer.require_distinct()
    graph = None if tracer.reason else tracer.recorder.graph
    checks = [tracer.guards.check(tracer.inputs, only_reads) for only_reads in (False, True)]
    reason = tracer.reason
    # The tracer is part of cycles, which would keep the module until the next collection.
    tracer.forget()
    return Trace(checks[0], checks[1], graph, reason)


class Tracer:
    def __init__(
        self, guards: Guards, special: Mapping[Any, Callable[..., Any]], by_shape: bool
    ) -> None:
        self.guards, self.recorder = guards, Recorder(self.refuse)
        self.inputs: list[str] = []
        """The variables that the graph's placeholders stand for."""
        self.reason = ""
        self.special, self._by_shape = special, by_shape
        self._seen: dict[int, tuple[str, Any]] = {}
        """By an object's id, its variable and its stand-in."""
        self._instances: list[str] = []
        self._tokens: str | None = None
        """The variable of the first tensor among the arguments."""
        self.children: list[Source] = []
        """Those that are being called."""

    def run(self, function: Callable[..., Any]) -> None:
        module = self.read("module", "")
        count = self.read("len(arguments)", "")
        arguments = [self.read(f"arguments[{i}]", "x", is_argument=True) for i in range(count)]
        options = {
            name: self.read(f"options[{name!r}]", name, is_argument=True)
            for name in self.read("tuple(options)", "")
        }
        result = self.read(self.guards.constant(function), "")(module, *arguments, **options)
        parts = result if type(result) is tuple else [result]
        if any(own is not None and type(own) is not Symbol for own in parts):
            self.refuse("it returns more than tensors")
        nodes = tuple(own if own is None else own.node for own in parts)
        self.recorder.graph.output(nodes if type(result) is tuple else nodes[0])

    def refuse(self, reason: str) -> NoReturn:
        if not self.reason and self.children:
            child = self.children[-1]
            reason = f"in {child.label}, a {_name_of(type(child.value))}, {reason}"
        self.reason = self.reason or reason
        raise _Refusal

    def require_distinct(self) -> None:
        """The code may have asked whether two objects are one."""
        names = ", ".join(f"id({name})" for name in self._instances)
        self.guards.require(f"len({{{names}}}) == {len(self._instances)}")

    def forget(self) -> None:
        for _, stand_in in self._seen.values():
            if type(stand_in) is StandIn:
                object.__delattr__(stand_in, "source")
        vars(self).clear()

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
            symbol = self._tensor(variable, label, value, is_argument)
            self._seen[id(value)] = variable, symbol
            return symbol
        else:
            guards.require(f"type({variable}) is {guards.constant(kind)}")
            if kind in _CONSTANTS:
                guards.require(f"{variable} == {guards.constant(value)}")
                return value
            if kind is tuple:
                guards.require(f"len({variable}) == {len(value)}")
                return tuple(self.read(f"{variable}[{i}]", label) for i in range(len(value)))
            self._instances.append(variable)
        stand_in = StandIn(Source(self, variable, label, value))
        self._seen[id(value)] = variable, stand_in
        return stand_in

    def _tensor(self, variable: str, label: str, tensor: Tensor, is_argument: bool) -> Symbol:
        guards = self.guards
        self._instances.append(variable)
        if self._by_shape:
            dtype, device = torch.float32, torch.device("cpu")
            is_plain = not guards.holds(f"{guards.constant(needs_torch_functions)}({variable})")
            # ZeRO-3 empties a parameter between its uses.
            shape_of = f"getattr({variable}, 'ds_shape', {variable}.shape)"
        else:
            kinds, strided = map(guards.constant, (PLAIN_TENSORS, torch.strided))
            dense = f"{variable}.layout is {strided} and not {variable}.is_nested"
            is_plain = guards.holds(f"type({variable}) in {kinds} and {dense}")
            shape_of = f"{variable}.shape"
        if not is_plain:
            kind = type(tensor).__name__ if tensor.layout == torch.strided else str(tensor.layout)
            self.refuse(f"{label} is a {kind} tensor")
        if not self._by_shape:
            dtype, device = (self.read(f"{variable}.{own}", "") for own in ("dtype", "device"))
        self._read_autocast(device)
        varies = is_argument and guards.holds(f"1 < {variable}.ndim <= {len(PRIMES) + 1}")
        shape = self._shape_of_tokens(variable) if varies else self.read(shape_of, "")
        self.inputs.append(variable)
        return Symbol(self, self.recorder.input(label, shape, dtype, device, varies), variable)

    def _shape_of_tokens(self, variable: str) -> tuple[int, ...]:
        self._tokens = self._tokens or variable
        if variable != self._tokens and not self.guards.holds(
            f"{variable}.shape[:-1] == {self._tokens}.shape[:-1]"
        ):
            self.refuse("its arguments have different tokens")
        rank, width = (self.read(f"{variable}.{own}", "") for own in ("ndim", "shape[-1]"))
        return (*PRIMES[rank - 1], width)

    def _read_autocast(self, device: torch.device) -> None:
        """It decides the dtypes in the graph."""
        if torch.amp.autocast_mode.is_autocast_available(device.type):
            is_on, dtype_of = map(
                self.guards.constant, (torch.is_autocast_enabled, torch.get_autocast_dtype)
            )
            if self.guards.holds(f"{is_on}({device.type!r})"):
                self.read(f"{dtype_of}({device.type!r})", "")

    def attribute(self, variable: str, label: str, name: str) -> Any:
        _, owner = self.guards.read(variable)
        label = f"{label}.{name}".removeprefix(".")
        static = inspect.getattr_static(type(owner), name, None)
        if type(static) is property and isinstance(static.fget, FunctionType):
            return self.read(f"type({variable}).{name}.fget", label)(self.stand_in_for(owner))
        if type(owner) in CONTAINERS:
            return partial(self._call_container, variable, label, name)
        value = self.read(f"getattr({variable}, {name!r}, MISSING)", label)
        if value is MISSING:
            raise AttributeError(name)
        return value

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
        is_other = isinstance(function, MethodDescriptorType) and not expression.endswith(
            f".{function.__name__}"
        )
        if is_other or not is_torchs(function):
            self.refuse(f"{label} has been replaced")

    def result_of(self, target: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        node = self.recorder.record(target, arguments, options)
        value = node.meta["example_value"]
        if isinstance(value, Tensor):
            return Symbol(self, node)
        if not isinstance(value, tuple | list):
            self.refuse("it reads a tensor's type")
        return tuple(self.result_of(operator.getitem, (node, i), {}) for i in range(len(value)))


def _name_of(kind: type) -> str:
    return (
        kind.__name__
        if kind.__module__.startswith("torch.")
        else f"{kind.__module__}.{kind.__name__}"
    )
