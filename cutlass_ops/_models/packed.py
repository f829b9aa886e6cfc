"""The call of bitsandbytes' `Linear4bit`, as a tracer is shown it."""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._configure import BATCH_INVARIANT
from .._ops import prologue
from .._ops.call import ops
from .._patterns.hardware import fault_of_layer
from .._patterns.operands import PACKING_SIZE, SCALES_IN_OUTER_BLOCK
from .._tracing.objects import source_of
from .._tracing.origin import is_from
from .._tracing.tensors import Symbol
from .._tracing.tracer import Tracer
from .site import SETTLES_ITSELF

_LEAST_TOKENS = 64
"""For fewer, outside training, bitsandbytes' own kernel reads the codes faster than a pass."""


class Form(NamedTuple):
    """All that a graph depends on."""

    fault: str
    dtype: Any = None
    shape: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    """Of the tensors of its packing."""

    def taking(self, x: Any) -> "Form":
        """With no `compute_dtype`, it multiplies in that of x."""
        return Form(self.fault, self.dtype or x.dtype, self.shape, self.sizes)


def is_packed(module: Module) -> bool:
    forward = type(module).forward
    return is_from("bitsandbytes", forward) and forward.__qualname__ == "Linear4bit.forward"


def state_of(module: Any, forward: Any) -> tuple[Form, tuple[Tensor, ...]]:
    """With its packing. `forward` is that of its stock class."""
    functions = forward, sys.modules["bitsandbytes"].matmul_4bit
    if not all(is_from("bitsandbytes", own) for own in functions):
        return Form("bitsandbytes has been patched"), ()
    # FSDP gives it a plain weight.
    state = getattr(module.weight, "quant_state", None) or module.quant_state
    if state is None or getattr(state, "packing_format_for_cpu", False) or len(state.shape) != 2:
        return Form("its weight is not packed as usual"), ()
    packing: tuple[Tensor, ...] = state.code, state.absmax
    if state.nested:
        packing += state.state2.code, state.state2.absmax, state.offset
    floats = packing[:1] + packing[1 + state.nested :]
    is_usual = (
        not math.prod(state.shape) % state.blocksize
        and not state.shape[1] % 2
        and (not state.nested or state.state2.blocksize == SCALES_IN_OUTER_BLOCK)
        and all(getattr(own, "dtype", None) == torch.float32 for own in floats)
    )
    if not is_usual:
        return Form("its weight is not packed as usual"), ()
    fault = "" if module.compute_type_is_set else SETTLES_ITSELF
    sizes = tuple([own.numel() for own in packing])
    return Form(fault, module.compute_dtype, tuple(state.shape), sizes), packing


def fault_of(module: Any, stock: Any, x: Tensor) -> str:
    """Why its own code must run, if so. Dynamo traces this one, and `linear`."""
    form = state_of(module, stock.forward)[0].taking(x)
    return _judge(form, module.training or BATCH_INVARIANT.value, x, prologue.autocast_dtype(x))


def linear(module: Any, stock: Any, x: Tensor) -> Any:
    form, packing = state_of(module, stock.forward)
    form = form.taking(x)
    padded = [*packing, None, None, None][:PACKING_SIZE]
    bias = None if module.bias is None else module.bias.to(form.dtype)
    product = ops._linear.attached(
        [], [], padded, [], x.to(form.dtype), module.weight, bias, None, None
    )
    return product.to(x.dtype)


def record_fault(tracer: Tracer, module: Any, stock: Any, x: Any) -> str:
    """As `fault_of`, for the tracer. Its own code cannot be traced."""
    if type(x) is not Symbol:
        tracer.refuse("it takes a result that is not traced")
    form = _read_state(tracer, module, stock, x)[1]
    takes_any = module.training or tracer.guards.holds(
        f"{tracer.guards.constant(BATCH_INVARIANT)}.value"
    )
    if fault := _judge(form, takes_any, x, tracer.inputs.autocast_dtype(x.device)):
        tracer.refuse(fault)
    return ""


def record_linear(tracer: Tracer, module: Any, stock: Any, x: Symbol) -> Any:
    recorder, (state, form) = tracer.recorder, _read_state(tracer, module, stock, x)

    def placeholder(expression: str, size: int) -> Any:
        node = tracer.inputs.node_for(tracer.guards.read(expression)[0], "packed")
        node.meta["example_value"] = recorder.empty([size], torch.uint8, x.device)
        return node

    packing = [placeholder(f"{state}[1][{i}]", size) for i, size in enumerate(form.sizes)]
    weight = placeholder(f"{source_of(module).variable}.weight", 0)
    bias = getattr(module.bias, "node", None)
    given: Any = [], [], packing, [], x.to(form.dtype).node, weight, bias, None, None
    example = recorder.empty((*x.example().shape[:-1], form.shape[0]), form.dtype, x.device)
    return Symbol(tracer, recorder.add(ops._linear.attached, given, {}, example)).to(x.dtype)


def _read_state(tracer: Tracer, module: Any, stock: Any, x: Symbol) -> tuple[str, Form]:
    """With one guard, since the weight's class makes each read of it slow."""
    guards, owner = tracer.guards, source_of(module).variable
    state, (form, _) = guards.read(
        f"{guards.constant(state_of)}({owner}, {source_of(stock).variable}.forward)"
    )
    guards.require(f"{state}[0] == {guards.constant(form)}")
    is_probed = tracer.inputs.by_shape and form.shape
    return state, form._replace(fault="", dtype=x.dtype) if is_probed else form.taking(x)


def _judge(form: Form, takes_any: bool, x: Any, cast: torch.dtype | None) -> str:
    if fault := form.fault or fault_of_layer(x.device, form.dtype):
        return fault
    if cast not in (None, form.dtype):
        return f"it multiplies in {form.dtype}, which is not autocast's dtype"
    if x.shape[-1] != form.shape[1]:
        return "its input is not as wide as its weight"
    is_decoding = not takes_any and math.prod(x.shape[:-1]) < _LEAST_TOKENS
    return "it is decoding a few tokens" if is_decoding else ""
