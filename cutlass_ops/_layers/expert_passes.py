"""The forward and the backward pass of `experts`, for any form and any kind of weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import prologue, rows
from .._ops.call import ops
from .._ops.gate import Gate
from .._ops.quantize import BLOCK
from . import gradients
from .expert_weights import Dense, Fp8, Operand, Uses
from .slots import Routing


class Inputs(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    weights: Tensor
    """Of the slots."""
    gate_up_bias: Any
    down_bias: Any


class Wanted(NamedTuple):
    """Whether the gradient of each input is."""

    x: bool = False
    gate_up: bool = False
    down: bool = False
    weights: bool = False
    gate_up_bias: bool = False
    down_bias: bool = False


class Settings(NamedTuple):
    gate: Gate
    fp8_result: torch.dtype | None
    kernel: str | None
    backward_kernel: str | None

    def weights_of(self, inputs: Inputs, routing: Routing) -> tuple[Dense, Dense]:
        kind, dtype = Fp8 if self.fp8_result else Dense, self.fp8_result or inputs.x.dtype
        return kind(inputs.gate_up, routing, dtype), kind(inputs.down, routing, dtype)

    def weighs_first(self, inputs: Inputs) -> bool:
        """Whether the slots' weights scale the incoming gradient, as in torch. Their own gradient
        then needs the experts' outputs.

        Otherwise they join each gradient last. That takes outputs that are linear in `up`, and more
        range than float16 has.
        """
        has_bias = inputs.gate_up_bias is not None or inputs.down_bias is not None
        is_narrow = self.fp8_result is not None or inputs.x.dtype == torch.float16
        return is_narrow or has_bias or not self.gate.is_usual


def run(settings: Settings, inputs: Inputs, uncast: Sequence[Tensor], ids: Tensor) -> Tensor:
    """The gradients of the two weights go to the `uncast` ones."""
    routing = Routing.of(ids, inputs.down.size(0), BLOCK if settings.fp8_result else 1)
    if prologue.is_transformed(*inputs):
        return _in_steps(routing, settings.gate, inputs)
    if not prologue.needs_graph(*inputs):
        return _forward(settings, inputs, routing, False, False)[0]
    result: Tensor = _Experts.apply(inputs.x, *uncast, *inputs[3:], inputs, settings, *routing)
    return result


def _forward(
    settings: Settings, inputs: Inputs, routing: Routing, saves: bool, wants_down: bool
) -> tuple[Tensor, Tensor, Operand, Sequence[Tensor]]:
    """The result, and on its way the experts' outputs, the hidden values and any preactivations."""
    gate_up, down = settings.weights_of(inputs, routing)
    hidden, preactivations = gate_up.gated(
        gate_up.read_tokens(inputs.x, None, Uses(True, False)), inputs.gate_up_bias, settings.gate,
        settings.kernel, saves, Uses(True, wants_down),
    )  # fmt: skip
    del gate_up
    outputs = down.forward(hidden, inputs.down_bias)
    return routing.summed(outputs, inputs.weights), outputs, hidden, preactivations


def _in_steps(routing: Routing, gate: Gate, inputs: Inputs) -> Tensor:
    """Which autograd can follow."""
    x, gate_up, down, weights, *biases = inputs

    def product(values: Tensor, matrices: Tensor, bias: Tensor | None) -> Any:
        return ops._grouped.default(values, matrices.to(x.dtype).mT, routing.offsets, bias)

    hidden = gate.in_steps(product(x[routing.tokens], gate_up, biases[0]))
    return rows.summed_in_steps(product(hidden, down, biases[1]), routing.places, weights)


def _needs_preactivations(wanted: Wanted, weighs_first: bool) -> bool:
    return (
        wanted.x or wanted.gate_up or wanted.gate_up_bias or (wanted.weights and not weighs_first)
    )


def _sums_of_groups(values: Tensor, routing: Routing) -> Any:
    ones = values.new_ones(values.size(0), 8)[:, :1]
    return ops._grouped.default(ones.T, values, routing.offsets, None, prologue.wide(values))[:, 0]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The first six arguments get the gradients, and the next has their casts."""
        (inputs, settings), routing = arguments[6:8], Routing(*arguments[8:])
        ctx.settings, ctx.weighs_first = settings, settings.weighs_first(inputs)
        dtype = settings.fp8_result or inputs.x.dtype
        ctx.dtypes = [gradients.dtype_for(own, dtype) for own in arguments[1:3]]
        wanted = Wanted(*ctx.needs_input_grad[:6])
        saves = _needs_preactivations(wanted, ctx.weighs_first)
        result, outputs, hidden, saved = _forward(settings, inputs, routing, saves, wanted.down)
        kept = hidden[2:4] if wanted.down else (None, None)
        needs_outputs = wanted.weights and ctx.weighs_first
        ctx.save_for_backward(*inputs, *routing, outputs if needs_outputs else None, *kept, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        # So that each tensor is freed after its last use, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        inputs, routing = Inputs(*saved[:6]), Routing(*saved[6:10])
        del saved[:10]
        settings, grad = ctx.settings, grads[0].contiguous()
        wanted = Wanted(*gradients.asked_for(ctx)[:6])
        if not torch.is_grad_enabled():
            return *_backward(ctx, inputs, routing, saved, grad, wanted), *[None] * 6
        if settings.fp8_result:
            raise RuntimeError(
                "fp8=True has no second derivative, and so takes no create_graph=True"
            )

        def again(*operands: Tensor) -> Tensor:
            return _in_steps(routing, settings.gate, Inputs(*operands))

        return *gradients.differentiated(again, inputs, wanted, grad), *[None] * 6


def _backward(
    ctx: Any, inputs: Inputs, routing: Routing, saved: list[Any], grad: Tensor, wanted: Wanted
) -> list[Tensor | None]:
    """It empties `saved`, which has the outputs, the hidden columns with their scales, and the
    preactivations."""
    settings, weighs_first = ctx.settings, ctx.weighs_first
    gate_up, down = settings.weights_of(inputs, routing)
    found: dict[str, Tensor] = {}
    outputs, hidden, preactivations = saved[0], Operand(None, None, *saved[1:3]), saved[3:]
    saved.clear()
    needs_inner = _needs_preactivations(wanted, weighs_first)
    # Narrow hidden values take the slots' weights for less than a second sorted gradient costs.
    weighs_hidden = not weighs_first and 2 * inputs.down.size(2) <= inputs.down.size(1)
    factors = routing.in_places(inputs.weights)
    if weighs_first:
        if wanted.weights:
            found["weights"] = routing.dots(grad, outputs, left_is_of_tokens=True)
        del outputs
        incoming = down.read_tokens(grad, factors, Uses(needs_inner, wanted.down))
        if wanted.down_bias:
            values = routing.spread(grad, factors) if settings.fp8_result else incoming.rows
            found["down_bias"] = _sums_of_groups(values, routing)
            del values
    elif wanted.down and weighs_hidden:
        incoming = down.read_tokens(grad, None, Uses(needs_inner, True))
        hidden = Operand(columns=ops._scaled.default(hidden.columns, factors, grad.dtype))
        found["down"] = down.wgrad(incoming, hidden, ctx.dtypes[1])
        del hidden
    else:
        incoming = down.read_tokens(grad, None, Uses(True, False))

    if needs_inner:
        dots_inner = wanted.weights and not weighs_first
        inner, values = down.dgated(
            incoming, preactivations, settings.gate, settings.backward_kernel,
            Uses(wanted.x, wanted.gate_up), dots_inner or wanted.gate_up_bias,
        )  # fmt: skip
        if not weighs_first:
            del incoming
        if dots_inner:
            # An expert's output is linear in `up`, so scaling the one is scaling the other.
            last = inputs.down.size(2)
            up = preactivations[-1][:, preactivations[-1].size(1) - last :]
            found["weights"] = routing.dots(values[:, last:], up)
            del up
        if wanted.gate_up_bias:
            found["gate_up_bias"] = _sums_of_groups(values, routing)
        del preactivations, values
        if wanted.x:
            weights = torch.ones_like(inputs.weights) if weighs_first else inputs.weights
            found["x"] = routing.summed(gate_up.dgrad(inner), weights)
        if wanted.gate_up:
            x = gate_up.read_tokens(inputs.x, None if weighs_first else factors, Uses(False, True))
            found["gate_up"] = gate_up.wgrad(inner, x, ctx.dtypes[0])
            del x
        del inner
    if wanted.down and not weighs_hidden:
        if not weighs_first:
            incoming = down.read_tokens(grad, factors, Uses(False, True))
        found["down"] = down.wgrad(incoming, hidden, ctx.dtypes[1])
    return [found.get(name) for name in Inputs._fields]
