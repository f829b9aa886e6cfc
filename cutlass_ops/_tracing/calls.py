"""Decides what each call means in a trace: more code to follow, an op to record, or the end."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from .._plain import has_global_hooks, has_hooks
from . import hub_kernels, opaque
from .functions import Globals, rebuilt
from .objects import Source, StandIn, source_of
from .origin import is_from, is_linear, is_torchs
from .tensors import Extent, Symbol, Unknown

if TYPE_CHECKING:
    from .tracer import Tracer

_STATE = {
    *map(id, (torch.is_grad_enabled, torch.is_inference_mode_enabled)),
    *map(id, (torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype)),
    *map(id, (torch.is_autocast_cpu_enabled, torch.get_autocast_gpu_dtype)),
}
"""The guards call these again."""
_REFLECTION = isinstance, callable, locals, vars, eval, exec
"""In a graph, they would not see what they see in the code."""
_NO_OVERRIDES = {
    id(getattr(torch._C, f"_has_torch_function{form}")) for form in ("", "_unary", "_variadic")
}


def call(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """In a block, a call with tensors that cannot be followed is left to run as it is."""
    value = source.value
    is_method = isinstance(value, MethodType) and not _is_autograd_function(value)
    # A method's function comes here next. A module is left whole, so that its own site sees it.
    is_step = not (
        is_method or is_from("cutlass_ops", value) or getattr(value, "__name__", "") == "forward"
    )
    if not (
        tracer.leaves_calls
        and is_step
        and list(opaque.recorded_among(*arguments, *options.values()))
    ):
        return _follow(tracer, source, arguments, options)
    is_layer = _is_linear_layer(value)
    if opaque.kind_of(value) == "other":
        # What keeps a layer from being followed may pass, as a change of adapter shows.
        with tracer.attempt(keeps_guards=is_layer):
            return tracer.undoubted(_follow(tracer, source, arguments, options))
    else:
        tracer.guards.require(f"{source.variable} is {tracer.guards.constant(value)}")
    if isinstance(value, type) or any(value is own for own in _REFLECTION):
        tracer.refuse(f"it calls {source.label}")
    result = opaque.record_call(tracer, source, arguments, options)
    if is_layer:
        result.node.meta[opaque.REFUSAL] = tracer.last_refusal
    return result


def _is_linear_layer(value: Any) -> bool:
    """Perhaps with children, as one with an adapter has."""
    return isinstance(value, Module) and hasattr(value, "in_features")


def _is_autograd_function(method: MethodType) -> bool:
    return isinstance(method.__self__, torch.autograd.function.FunctionMeta)


def _follow(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    _, variable, label, value = source
    if isinstance(value, FunctionType) and value in tracer.special:
        tracer.guards.require(f"{variable} is {tracer.guards.constant(value)}")
        return tracer.special[value](tracer, *arguments, **options)
    if is_linear(value):
        tracer.guards.require(f"{variable} is {tracer.guards.constant(value)}")
        return tracer.result_of(torch._C._nn.linear, arguments, options)
    if isinstance(value, FunctionType) and hub_kernels.is_wrapper(value):
        return hub_kernels.follow(tracer, source, arguments, options)
    if isinstance(value, FunctionType):
        return rebuilt(tracer, source)(*arguments, **options)
    if isinstance(value, MethodType):
        if _is_autograd_function(value):
            tracer.refuse("it calls a custom autograd function")
        function = tracer.read(f"{variable}.__func__", label)
        return function(tracer.read(f"{variable}.__self__", label), *arguments, **options)
    if type(value) is partial:
        function, first, named = (
            tracer.read(f"{variable}.{own}", label) for own in ("func", "args", "keywords")
        )
        return function(*first, *arguments, **{**dict(named.items()), **options})
    if isinstance(value, Module):
        return _call_module(tracer, source, arguments, options)
    if isinstance(type(value).__call__, FunctionType) and not isinstance(value, type):
        method = tracer.read(f"type({variable}).__call__", label)
        return method(tracer.stand_in_for(value), *arguments, **options)
    return _call_builtin(tracer, source, arguments, options)


def _call_builtin(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    _, variable, label, value = source
    if id(value) in _NO_OVERRIDES:
        return False
    if id(value) in _STATE and not (options or tracer.recorder.casts_nothing):
        return tracer.read(f"{variable}({', '.join(map(tracer.spelled, arguments))})", label)
    if value in (torch.autocast, torch.cuda.amp.autocast) and options.get("enabled") is False:
        return _without_autocast(tracer)
    if value is super:
        return _super(tracer, *arguments)
    if value is type and len(arguments) == 1:
        return _type_of(tracer, *arguments)
    if value is isinstance:
        return issubclass(_real(_type_of(tracer, arguments[0])), _real(arguments[1]))
    if value is callable and type(arguments[0]) is not Unknown:
        return callable(_real(*arguments))
    if isinstance(value, BuiltinFunctionType) and is_torchs(value):
        return tracer.result_of(value, arguments, options)
    tracer.refuse(f"it calls {label}")


@contextmanager
def _without_autocast(tracer: "Tracer") -> Iterator[None]:
    before, tracer.recorder.casts_nothing = tracer.recorder.casts_nothing, True
    yield
    tracer.recorder.casts_nothing = before


def _type_of(tracer: "Tracer", value: Any) -> Any:
    if type(value) is StandIn:
        return tracer.read(f"type({source_of(value).variable})", "")
    if type(value) is Symbol and value.variable:
        return tracer.read(f"type({value.variable})", "")
    if type(value) is Unknown:
        tracer.refuse("it reads the type of a result that is not traced")
    kinds: dict[type, type] = {Symbol: Tensor, Extent: int}
    return tracer.read(tracer.guards.constant(kinds.get(type(value), type(value))), "")


def _super(tracer: "Tracer", *arguments: Any) -> Any:
    if not arguments:
        frame: Any = sys._getframe()
        while not isinstance(frame.f_globals, Globals):
            frame = frame.f_back
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return tracer.read(f"super({', '.join(map(tracer.spelled, arguments))})", "super()")


def _call_module(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    _, variable, label, module = source
    guards = tracer.guards
    if label.endswith("_modules"):
        source = source._replace(label=(label := f"its {type(module).__name__}"))
    if guards.holds(f"{guards.constant(has_hooks)}({variable})"):
        tracer.refuse(f"{label} has a hook", is_final=True)
    if guards.holds(f"{guards.constant(has_global_hooks)}()"):
        tracer.refuse("all modules have a hook", is_final=True)
    for name in ("__call__", "_call_impl"):
        tracer.require_torchs(f"type({variable}).{name}", f"{name} of {label}")
    if guards.holds(f"{variable}._compiled_call_impl is not None"):
        tracer.refuse(f"{label} is compiled")
    has_unknowns = any(
        type(own) is Unknown for own in opaque.recorded_among(*arguments, *options.values())
    )
    if has_unknowns and module._modules and not _is_linear_layer(module):
        tracer.refuse(f"{label} takes a result that is not traced")
    count, leaves_calls = tracer.count_calls(), tracer.leaves_calls
    tracer.children.append(source)
    tracer.leaves_calls = False
    try:
        result = tracer.attribute(variable, label, "forward")(*arguments, **options)
    finally:
        tracer.children.pop()
        tracer.leaves_calls = leaves_calls
    # No pattern matches steps of unknown shapes, but the module's own site may.
    if has_unknowns and type(result) is not Symbol and tracer.count_calls() > count + 1:
        tracer.refuse(f"{label} takes a result that is not traced")
    return result


def _real(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return source_of(value).value if type(value) is StandIn else value
