"""A module's stacked weights and its gate, as `experts` takes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.experts import experts_unchecked
from .._ops import prologue
from .._ops.gate import Gate
from .._ops.quantize import BLOCK
from .._patterns.expert_gate import gate_of
from .._patterns.fp8_gain import experts_gain, weight_gains
from .._patterns.hardware import fault_of
from .._patterns.nodes import Mismatch, spelled
from .._plain import is_plain_tensor
from .._tracing.guards import Check
from .._tracing.recorder import unobserved
from .._tracing.tracer import trace
from .shapes import shape_of

_MOST_GATES = 16


class Verdict(NamedTuple):
    reason: str = ""
    """Why the stock code must run, if so."""
    gate: Gate = Gate("silu")
    gating: str = ""
    """The way in which the stock code gates: see `gated`."""
    names: tuple[str, ...] = ()
    """Of the stock call's arguments."""
    fp8: bool = False
    """Whether a call with enough tokens takes FP8."""


class Weights(NamedTuple):
    """As a module has them. A call reads them once, since a parametrization computes each read."""

    gate_up: Any
    down: Any
    gate_up_bias: Any
    down_bias: Any
    is_transposed: bool
    has_bias: bool = False

    def facts(self) -> list[Any]:
        """All that a verdict asks of them."""
        return [
            (type(own), own.layout, own.dtype, own.device, own.shape)
            if isinstance(own, Tensor)
            else None
            for own in self[: 4 if self.has_bias else 2]
        ]

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the two weights, as (experts, outputs, inputs)."""
        shapes = [shape_of(own) for own in self[:2]]
        return [(own[0], own[2], own[1]) for own in shapes] if self.is_transposed else shapes

    def example(self) -> Tensor:
        """Of the gate's input, with no rows."""
        weight = self.gate_up
        return torch.empty(0, self.shapes()[0][1], dtype=weight.dtype, device=weight.device)


def gated(module: Any, gating: str, preactivations: Tensor) -> Any:
    if gating == "method":
        return module._apply_gate(preactivations)
    if gating == "activation":
        return module.act_fn(preactivations)
    gate, up = preactivations.chunk(2, -1)
    return module.act_fn(gate) * up


class TracedGate(NamedTuple):
    check: Check
    arguments: tuple[str, Tensor]
    gate: Gate | None
    reason: str

    def holds_for(self, module: Any) -> bool:
        return self.check(module, self.arguments, {}) is not None


_gates: list[TracedGate] = []


def traced_gate(module: Any, gating: str, weights: Weights, by_shape: bool) -> TracedGate:
    with unobserved():
        # Weights that have yet to be loaded may be on any device, in any dtype.
        width = weights.shapes()[0][1]
        arguments = gating, torch.empty(0, width, device="cpu") if by_shape else weights.example()
    for known in _gates:
        if known.check(module, arguments, {}) is not None:
            return known._replace(arguments=arguments)
    traced = trace(gated, module, arguments, {}, special={})
    gate, reason = None, traced.reason
    if traced.graph is not None:
        try:
            gate = gate_of(traced.graph)
        except Mismatch as mismatch:
            reason = str(mismatch) or f"it computes {spelled(traced.graph.nodes)}"
    reason = reason and f"its gate or its activation is not known: {reason}"
    found = TracedGate(traced.check, arguments, gate, reason)
    _gates[:] = [found, *_gates][:_MOST_GATES]
    return found


def fault_of_shapes(weights: Weights, is_gated: bool) -> str:
    tensors = weights[: 4 if weights.has_bias else 2]
    if not all(isinstance(own, Tensor) for own in tensors):
        return "its weights do not have the usual names"
    if any(len(shape_of(own)) != 3 for own in weights[:2]):
        return "its weights are not stacks of matrices"
    gate_up, down = weights.shapes()
    biases = [shape_of(own) for own in tensors[2:]]
    if gate_up[:2] != (down[0], (1 + is_gated) * down[2]) or biases not in (
        [],
        [gate_up[:2], down[:2]],
    ):
        return "the shapes of its weights do not suit each other"
    return ""


def fault_of_kinds(weights: Weights, by_shape: bool) -> str:
    """Of their classes, dtypes and device, all of which may change before the first call."""
    first, tensors = weights.gate_up, [own for own in weights[:4] if own is not None]
    if by_shape:
        return fault_of(first.device) if first.is_cuda else ""
    for own in tensors:
        if not is_plain_tensor(own):
            return f"its weights are of the class {type(own).__name__}"
        if own.layout != torch.strided or not own.is_floating_point() or own.element_size() < 2:
            return "its weights are sparse or quantized"
        if (own.dtype, own.device) != (first.dtype, first.device):
            return "its weights differ in dtype or device"
    is_cast = torch.is_autocast_enabled("cuda") and first.dtype == torch.float32
    if first.is_cuda and not (is_cast or first.element_size() == 2):
        return f"groups of {first.dtype} have only the plain kernel"
    return fault_of(first.device)


def fault_of_fp8(weights: Weights, gate: Gate) -> str:
    """Why no call would gain by it, if so."""
    (*_, width), (_, n, k) = weights.shapes()
    device, dtype = weights.down.device, weights.down.dtype
    if not weight_gains(n, k, of_experts=True):
        return f"weights of {n} x {k} are too small to gain"
    if width % BLOCK or n % BLOCK or k % BLOCK:
        return f"widths that are not multiples of {BLOCK} take a padded copy"
    if gate.layout == "interleaved":
        return "interleaved weights take a copy"
    if dtype not in prologue.FLOATS:
        return f"its weights are {dtype}"
    return fault_of(device, fp8=True) if device.type == "cuda" else ""


def run(verdict: Verdict, weights: Weights, x: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
    """In the dtype of its products."""
    gate_up, down, gate_up_bias, down_bias, is_transposed, _ = weights
    if is_transposed:
        gate_up, down = gate_up.mT, down.mT
    if x.dtype != down.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.dtype)
    fp8 = verdict.fp8 and experts_gain(ids.numel(), down.size(0), x, factors, *weights[:4])
    return experts_unchecked(
        x, gate_up, down, ids, factors, verdict.gate, gate_up_bias, down_bias, fp8
    )
