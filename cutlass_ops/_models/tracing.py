"""The call of an optimized module, as our tracer and Dynamo follow it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._patterns.rewrite import BLOCK_KINDS, LAYER_KINDS, mark
from .._tracing.objects import source_of
from .._tracing.opaque import is_transformers_attention
from .._tracing.ops import settled
from .._tracing.tensors import Unknown
from .._tracing.tracer import Trace, Tracer, trace
from ..nn import Linear
from . import experts, packed
from .site import SITE


def is_traced() -> bool:
    """Our tracer replaces this call with True."""
    return torch.compiler.is_dynamo_compiling()


def traced(module: Any, stock: Any, name: str, arguments: Any, options: Any) -> Any:
    """The stock code between two marks. Both tracers guard on all that this reads."""
    site, method = getattr(module, SITE), getattr(stock, name)
    is_training = module.training and torch.is_grad_enabled()
    if site.kind == "experts":
        return _traced_experts(module, stock, is_training, arguments, options)
    # A compiled backward pass cannot add to `.grad`.
    if site.kind == "embedding" and torch.compiler.is_dynamo_compiling():
        return method(module, *arguments, **options)
    if site.kind in LAYER_KINDS and arguments:
        arguments = _settled(module, arguments[0]), *arguments[1:]
    if site.kind == "packed":
        return _traced_packed(module, stock, is_training, arguments, options)
    reason, lends_weight = "", False
    if site.kind == "head":
        reason = "" if module.training else "it is not in training mode"
        lends_weight = bool(module._forward_hooks) or hasattr(module, "_is_fsdp_managed_module")
    if method is Linear.forward and not module.fp8 and not reason:
        method = Linear._in_torch_functions
    _mark(site.token, (site.kind, is_training, reason, lends_weight, site.input_may_change))
    result = method(module, *arguments, **options)
    _mark(site.token, ())
    return result


def _mark(token: Tensor, fields: tuple[Any, ...]) -> None:
    from . import compiled

    compiled.comptime(compiled.add_mark)


def _traced_experts(
    module: Any, stock: Any, is_training: bool, arguments: Any, options: Any
) -> Any:
    from . import compiled

    site = getattr(module, SITE)
    verdict, weights = compiled.judged_experts(module, stock)
    tensors, reason = experts.bound(site, verdict, weights, arguments, options)
    _mark(site.token, ("experts", is_training, reason))
    _mark(site.token, ())
    if reason:
        return stock.forward(module, *arguments, **options)
    return experts.run(site, verdict, module, weights, tensors)


def _traced_packed(module: Any, stock: Any, is_training: bool, arguments: Any, options: Any) -> Any:
    token, is_usual = getattr(module, SITE).token, len(arguments) == 1 and not options
    reason = packed.fault_of(module, stock, arguments[0]) if is_usual else "it got a keyword"
    _mark(token, ("packed", is_training, reason))
    result = (
        stock.forward(module, *arguments, **options)
        if reason
        else packed.linear(module, stock, arguments[0])
    )
    _mark(token, ())
    return result


def _settled(module: Any, x: Any) -> Any:
    return x


def _record_settled(tracer: Tracer, module: Any, x: Any) -> Any:
    """What attention gives is not traced, but an adapter's code asks for its dtype."""
    tokens, constant = tracer.inputs.tokens, tracer.guards.constant
    if type(x) is not Unknown or x.leading is None or tokens is None:
        return x
    layer = source_of(module)
    own = tracer.read(f"{constant(_dtype_taken_by)}({layer.variable})", "")
    cast = tracer.inputs.autocast_dtype(tokens.device)
    # A 4-bit layer gives the dtype that it gets, so there a guess will not do.
    is_known = is_transformers_attention(x.node) if own is None else cast or own == tokens.dtype
    if not is_known or own == torch.float64:
        return x
    return settled(tracer, x, module.in_features, cast or tokens.dtype)


def _dtype_taken_by(layer: Any) -> torch.dtype | None:
    base = getattr(layer, "base_layer", layer)
    return None if hasattr(base, "compute_dtype") else base.weight.dtype


def _record_mark(tracer: Tracer, token: Any, fields: tuple[Any, ...]) -> None:
    tracer.recorder.graph.call_function(mark, (token.node, *fields))
    # It ends with the module's call.
    if fields:
        tracer.leaves_calls = tracer.is_block and fields[0] in BLOCK_KINDS


_SPECIAL: dict[Any, Any] = {
    is_traced: lambda tracer: True,
    _mark: _record_mark,
    _settled: _record_settled,
    packed.fault_of: packed.record_fault,
    packed.linear: packed.record_linear,
}


def trace_call(module: Module, arguments: Any, options: Any, by_shape: bool = False) -> Trace:
    """`arguments` begin with the stock class and the method's name."""
    is_block = getattr(module, SITE).kind in BLOCK_KINDS
    return trace(
        _call, module, arguments, options, special=_SPECIAL, by_shape=by_shape, is_block=is_block
    )


def _call(module: Module, stock: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    return traced(module, stock, name, arguments, options)
