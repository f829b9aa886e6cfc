"""A mixture of gated MLPs, in which each token chooses some."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from .._ops import grouped_gemm, prologue, registry, rows  # noqa: F401
from .._ops.activations import Activation, check_activation, gated
from .._ops.call import ops
from . import gradients, slots  # noqa: F401


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation = "silu",
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of `gated_mlp` by the experts that it chose.

    Args:
        x: Shape (..., in_features).
        gate_up: Shape (experts, 2 * hidden_features, in_features), with the gate's rows first.
        down: Shape (experts, out_features, hidden_features).
        expert_ids: Integers of shape (..., top). One that names no expert is skipped.
        expert_weights: Of the same shape, in any floating-point dtype.
        activation: As in `gated_mlp`, and so are `kernel` and `backward_kernel`.
    """
    check_activation(activation)
    tensors = x, gate_up, down, expert_ids, expert_weights
    if any(isinstance(own, Proxy) for own in tensors):
        return prologue.recorded(
            experts, *tensors, activation=activation, kernel=kernel, backward_kernel=backward_kernel
        )
    prologue.check_tensors(
        "experts", x=x, gate_up=gate_up, down=down,
        expert_ids=expert_ids, expert_weights=expert_weights,
    )  # fmt: skip
    uncast = gate_up, down
    x, gate_up, down = prologue.autocast(x, gate_up, down)
    _check(x, gate_up, down, expert_ids, expert_weights)
    ids, weights = (
        prologue.rows_of(expert_ids).long(),
        prologue.rows_of(expert_weights).to(prologue.wide(x)),
    )
    result = _run(
        prologue.rows_of(x),
        gate_up,
        down,
        *uncast,
        weights,
        ids,
        activation,
        kernel,
        backward_kernel,
    )
    return prologue.shaped_like(x, result)


def _check(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> None:
    suits = gate_up.dim() == down.dim() == 3 and x.dim() > 0
    if not suits or gate_up.shape != (down.size(0), 2 * down.size(2), x.size(-1)):
        raise RuntimeError(
            "experts: x, gate_up and down must be (..., d), (E, 2h, d) and (E, out, h), not "
            f"{list(x.shape)}, {list(gate_up.shape)} and {list(down.shape)}"
        )
    if not (ids.dim() == x.dim() and ids.shape[:-1] == x.shape[:-1] and weights.shape == ids.shape):
        raise RuntimeError(
            f"experts: x of shape {list(x.shape)} needs a row of expert_ids and of expert_weights "
            f"for each token, but their shapes are {list(ids.shape)} and {list(weights.shape)}"
        )
    if not prologue.holds_indices(ids) or not weights.is_floating_point():
        raise RuntimeError(
            "experts: expert_ids must hold integers and expert_weights floats, not "
            f"{ids.dtype} and {weights.dtype}"
        )
    if not x.dtype == gate_up.dtype == down.dtype:
        raise RuntimeError(
            f"experts: x is {x.dtype}, gate_up is {gate_up.dtype} and down is {down.dtype}"
        )


class _Routing(NamedTuple):
    """As `_sorted_slots` gives it, and the token in each place."""

    offsets: Tensor
    slots: Tensor
    places: Tensor
    tokens: Tensor

    def product(self, a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        result: Tensor = ops._grouped.default(a, b, self.offsets, None, dtype)
        return result

    def summed(self, of_places: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = ops._summed.default(of_places, self.places, weights)
        return result

    def of_slots(self, of_places: Tensor) -> Tensor:
        return of_places[self.places].masked_fill(self.places < 0, 0)

    def gathered(self, of_tokens: Tensor) -> Tensor:
        result: Tensor = ops._summed.default(of_tokens, self.tokens[:, None], None)
        return result

    def weighted(self, of_tokens: Tensor, weights: Tensor) -> Tensor:
        factors = weights.flatten().index_select(0, self.slots)
        result: Tensor = ops._summed.default(of_tokens, self.tokens[:, None], factors[:, None])
        return result


def _experts_of_rows(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    uncast_gate_up: Tensor,
    uncast_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: str,
    kernel_name: str | None,
    backward_kernel: str | None,
) -> Tensor:
    offsets, in_places, places = ops._sorted_slots.default(ids, down.size(0))
    routing = _Routing(offsets, in_places, places, in_places // ids.size(1))
    tensors = x.contiguous(), gate_up, down, weights.contiguous()
    if prologue.is_transformed(*tensors):
        return _unfused(routing, activation, *tensors)
    if prologue.needs_graph(*tensors):
        result: Tensor = _Experts.apply(
            tensors[0],
            uncast_gate_up,
            uncast_down,
            tensors[3],
            tensors,
            activation,
            kernel_name,
            backward_kernel,
            *routing,
        )
        return result
    return _fused(routing, activation, kernel_name, False, *tensors)[0]


_run = registry.recorded_whole("_experts", _experts_of_rows)


def _fused(
    routing: _Routing, activation: str, kernel: str | None, saves: bool, *tensors: Tensor
) -> tuple[Tensor, ...]:
    """The result, and on its way the experts' outputs, the hidden values and any preactivations."""
    x, gate_up, down, weights = tensors
    hidden, *inner = ops._product.default(
        [x], gate_up.mT.tensor_split(2, 2), None, "gate", (), activation, int(saves), kernel, None,
        routing.offsets, routing.tokens,
    )  # fmt: skip
    outputs = routing.product(hidden, down.mT)
    return routing.summed(outputs, weights), outputs, hidden, *inner


def _unfused(routing: _Routing, activation: str, *tensors: Tensor) -> Tensor:
    """In steps that autograd can follow."""
    x, gate_up, down, weights = tensors
    inner = routing.product(x[routing.tokens], gate_up.mT).tensor_split(2, 1)
    outputs = routing.product(gated(inner, activation), down.mT)
    return rows.summed_in_steps(outputs, routing.places, weights)


class _Experts(torch.autograd.Function):
    """The routing weights join each gradient last, so the experts' outputs need not be kept.

    float16 lacks the range for that, so there they scale the incoming gradient first, as in torch.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The first four arguments get the gradients, and the fifth has their casts."""
        tensors, ctx.activation, kernel, ctx.kernel = arguments[4:8]
        routing = _Routing(*arguments[8:])
        ctx.dtypes = [gradients.dtype_for(own, tensors[0]) for own in arguments[1:3]]
        wants_x, wants_gate_up, wants_down, wants_weights, *_ = ctx.needs_input_grad
        ctx.weighs_first = tensors[0].dtype == torch.float16
        saves = wants_x or wants_gate_up or (wants_weights and not ctx.weighs_first)
        result, outputs, hidden, *inner = _fused(routing, ctx.activation, kernel, saves, *tensors)
        kept = (
            outputs if wants_weights and ctx.weighs_first else None,
            hidden if wants_down else None,
        )
        ctx.save_for_backward(*tensors, *kept, *routing, *inner)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, weights, outputs, hidden, *saved = ctx.saved_tensors
        # So that each hidden tensor is freed after its last use, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        routing, inner = _Routing(*saved[:4]), saved[4:]
        del saved
        grad, others = grads[0].contiguous(), (None,) * 8
        wants_x, wants_gate_up, wants_down, wants_weights = wanted = gradients.asked_for(ctx)[:4]
        if torch.is_grad_enabled():
            unfused = partial(_unfused, routing, ctx.activation)
            return *gradients.differentiated(
                unfused, (x, gate_up, down, weights), wanted, grad
            ), *others

        of_x = of_gate_up = of_down = of_weights = None
        of_inner: Any = None
        tokens: Tensor | None = routing.tokens
        last_weights = weights
        if ctx.weighs_first:
            if wants_weights:
                of_weights = routing.of_slots(_row_dots(routing.gathered(grad), outputs))
            del outputs
            grad, tokens = routing.weighted(grad, weights), None
            last_weights = torch.ones_like(weights)
        takes_inner = wants_weights and not ctx.weighs_first
        if wants_x or wants_gate_up or takes_inner:
            (of_inner,) = ops._product.default(
                [grad], [down], None, "dgate", inner, ctx.activation, 0, ctx.kernel, None,
                routing.offsets, tokens, side_by_side=True,
            )  # fmt: skip
        if takes_inner:
            # An expert's output is linear in `up`, so scaling the one is scaling the other.
            of_weights = routing.of_slots(_row_dots(of_inner[:, down.size(2) :], inner[1]))
        del inner
        if wants_x:
            of_x = routing.summed(routing.product(of_inner, gate_up), last_weights)
        if wants_gate_up:
            of_gate_up = routing.product(
                of_inner.T, routing.weighted(x, last_weights), ctx.dtypes[0]
            )
        del of_inner
        if wants_down:
            weighted = grad if ctx.weighs_first else routing.weighted(grad, weights)
            of_down = routing.product(weighted.T, hidden, ctx.dtypes[1])
        return of_x, of_gate_up, of_down, of_weights, *others


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    dots: Tensor = ops._gemm.default(
        left[:, None], right[:, :, None], out_dtype=prologue.wide(left)
    )
    return dots.reshape(-1)
