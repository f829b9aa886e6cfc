"""A gated MLP, with the gate in a forward epilogue and its derivative in a backward one."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import fp8 as in_fp8
from . import gradients, layer, registry
from .activations import ACTIVATIONS, Activation, backpropagate, check_activation
from .call import call_of, ops
from .linear import affine


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: Activation = "silu",
    fp8: bool = False,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T`.

    Args:
        x: Shape (..., in_features).
        gate: Shape (hidden_features, in_features), and so is `up`. They may share a tensor.
        down: Shape (out_features, hidden_features).
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        fp8: Multiplies in FP8, forward and backward.
        kernel: Forces the product with `gate` and `up`.
        backward_kernel: Forces the one that takes the gate's derivative, `grad @ down`.
    """
    check_activation(activation)
    options: dict[str, Any] = {
        "activation": activation,
        "fp8": fp8,
        "kernel": kernel,
        "backward_kernel": backward_kernel,
    }
    if isinstance(x, Proxy) or isinstance(gate, Proxy):
        return layer.recorded(gated_mlp, x, gate, up, down, **options)
    layer.check_types("gated_mlp", x=x, gate=gate, up=up, down=down)
    if x.is_nested:
        return layer.on_components(x, lambda dense: gated_mlp(dense, gate, up, down, **options))
    layer.check_shapes("gated_mlp", x.shape, gate, None, "gate")
    if up.shape != gate.shape:
        raise RuntimeError(
            f"gated_mlp: gate has shape {list(gate.shape)}, but up has shape {list(up.shape)}"
        )
    layer.check_shapes("gated_mlp", (*x.shape[:-1], gate.size(0)), down, None, "down")
    tensors, others = (layer.rows_of(x), gate, up, down), (activation, kernel, backward_kernel)
    if fp8:
        dtype = in_fp8.result_dtype("gated_mlp", *tensors)
        return layer.shaped_like(x, in_fp8.gated_mlp(*tensors, dtype, *others))
    return layer.shaped_like(x, _run(*layer.autocast(*tensors), *others))


def _gated_mlp_of_rows(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    kernel_name: str | None,
    backward_kernel: str | None,
) -> Tensor:
    if layer.is_transformed_or_wrapped(x, gate, up, down):
        of_gate, of_up = (affine(x, weight, None, kernel_name) for weight in (gate, up))
        return affine(ACTIVATIONS[activation](of_gate) * of_up, down, None)
    if layer.needs_graph(x, gate, up):
        result: Tensor = _GatedMlp.apply(
            x, gate, up, down, activation, kernel_name, backward_kernel
        )[0]
        return result
    hidden, _, _ = ops._gated.default(x, gate.T, up.T, activation, 0, kernel_name)
    return affine(hidden, down, None)


_run = registry.recorded_whole("_gated_mlp", _gated_mlp_of_rows)


@torch.library.register_fake("cutlass_ops::_gated")
def _gated(
    a: Tensor, gate: Tensor, up: Tensor, activation: str, keep_inputs: int, *forced: Any
) -> tuple[Tensor, ...]:
    rows, cols = call_of(a, gate, activation=activation, up=up).result_shape()
    kept = cols if keep_inputs else 0
    return tuple(a.new_empty(rows, width) for width in (cols, kept, kept))


@torch.library.register_fake("cutlass_ops::_backpropagated_gate")
def _backpropagated_gate(
    a: Tensor, b: Tensor, gate: Tensor, up: Tensor, activation: str, *forced: Any
) -> tuple[Tensor, Tensor]:
    shape = call_of(a, b, gate, activation=activation, backward=True, up=up).result_shape()
    return a.new_empty(shape), a.new_empty(shape)


class _GatedMlp(torch.autograd.Function):
    """Also returns the gate's inputs, so that a second derivative finds them in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        activation: str,
        kernel: str | None,
        backward_kernel: str | None,
    ) -> tuple[Tensor, ...]:
        wants_x, wants_gate, wants_up, wants_down, *_ = ctx.needs_input_grad
        hidden, *inner = ops._gated.default(x, gate.T, up.T, activation, 1, kernel)
        ctx.save_for_backward(
            x if wants_gate or wants_up else None,
            *((gate, up) if wants_x else (None, None)),
            down,
            hidden if wants_down else None,
            *inner,
        )
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.kernel = activation, backward_kernel
        return affine(hidden, down, None), *inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_gate, of_up = grads
        x, gate, up, down, hidden, *inner = ctx.saved_tensors
        # So that each hidden tensor is freed after its last use, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        wants_x, wants_gate, wants_up, wants_down, *_ = gradients.asked_for(ctx)
        if torch.is_grad_enabled():
            hidden = ACTIVATIONS[ctx.activation](inner[0]) * inner[1]
        _, of_down, _ = gradients.of_product((False, wants_down, False), grad, hidden, down)
        del hidden
        if grad is not None and (wants_x or wants_gate or wants_up):
            first, second = _inner_gradients(grad, down, inner, ctx.activation, ctx.kernel)
            of_gate, of_up = gradients.plus(first, of_gate), gradients.plus(second, of_up)
        del inner

        of_x, of_weights = None, []
        for own, weight, wanted in ((of_gate, gate, wants_gate), (of_up, up, wants_up)):
            if wants_x and own is not None:
                of_x = ops.gemm.default(own, weight, of_x)
            of_weights.append(gradients.of_product((False, wanted, False), own, x, weight)[1])
        return of_x, *of_weights, of_down, None, None, None


def _inner_gradients(
    grad: Tensor, down: Tensor, inner: list[Tensor], activation: str, kernel: str | None
) -> tuple[Tensor, Tensor]:
    gate, up = inner
    if not torch.is_grad_enabled():
        of_gate, of_up = ops._backpropagated_gate.default(grad, down, gate, up, activation, kernel)
        return of_gate, of_up
    grad = ops.gemm.default(grad, down, kernel=kernel)
    return backpropagate(grad * up, gate, activation), grad * ACTIVATIONS[activation](gate)
