"""A gated MLP, with the gate in a forward epilogue and its derivative in a backward one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import fp8 as in_fp8
from . import gradients, layer, registry
from .activations import ACTIVATIONS, Activation, backpropagate, check_activation
from .call import call_of, ops
from .linear import affine

_BIASES = "biases[0]", "biases[1]", "biases[2]"


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    biases: Sequence[Tensor | None] = (None, None, None),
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
        biases: Those of `gate`, `up` and `down`. With either of the first two, only the gate's
            derivative is fused. FP8 takes none.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        fp8: Multiplies in FP8, forward and backward.
        kernel: Forces the product with `gate` and `up`.
        backward_kernel: Forces the one that takes the gate's derivative, `grad @ down`.
    """
    check_activation(activation)
    options: dict[str, Any] = {
        "biases": tuple(biases),
        "activation": activation,
        "fp8": fp8,
        "kernel": kernel,
        "backward_kernel": backward_kernel,
    }
    if isinstance(x, Proxy) or isinstance(gate, Proxy):
        return layer.recorded(gated_mlp, x, gate, up, down, **options)
    if len(biases) != 3:
        raise ValueError(f"gated_mlp: biases are those of gate, up and down, not {len(biases)}")
    named = dict(zip(_BIASES, biases, strict=True))
    layer.check_types("gated_mlp", named, x=x, gate=gate, up=up, down=down)
    if x.is_nested:
        return layer.on_components(x, lambda dense: gated_mlp(dense, gate, up, down, **options))
    layer.check_shapes("gated_mlp", x.shape, gate, biases[0], "gate", _BIASES[0])
    if up.shape != gate.shape:
        raise RuntimeError(
            f"gated_mlp: gate has shape {list(gate.shape)}, but up has shape {list(up.shape)}"
        )
    layer.check_shapes("gated_mlp", x.shape, up, biases[1], "up", _BIASES[1])
    hidden = *x.shape[:-1], gate.size(0)
    layer.check_shapes("gated_mlp", hidden, down, biases[2], "down", _BIASES[2])
    others = activation, kernel, backward_kernel
    if not fp8:
        return gated_mlp_unchecked(x, (gate, up, down), biases, *others)
    if any(bias is not None for bias in biases):
        raise ValueError("gated_mlp: fp8=True takes no biases")
    tensors = layer.rows_of(x), gate, up, down
    dtype = in_fp8.result_dtype("gated_mlp", *tensors)
    return layer.shaped_like(x, in_fp8.gated_mlp(*tensors, dtype, *others))


def gated_mlp_unchecked(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], *options: str | None
) -> Tensor:
    """`options` are the activation and the two kernels."""
    tensors = layer.autocast(layer.rows_of(x), *weights, *biases)
    return layer.shaped_like(x, _run(*tensors[:4], *options, *tensors[4:]))


def _gated_mlp_of_rows(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    kernel_name: str | None,
    backward_kernel: str | None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    first_half = x, gate, up, gate_bias, up_bias
    if layer.is_transformed_or_wrapped(*first_half, down, down_bias):
        hidden, _, _ = _in_steps(*first_half, activation, kernel_name)
    elif layer.needs_graph(*first_half):
        options = activation, kernel_name, backward_kernel
        result: Tensor = _GatedMlp.apply(*first_half, down, down_bias, *options)[0]
        return result
    else:
        hidden, _, _ = _hidden(*first_half, activation, kernel_name, keep_inputs=0)
    return affine(hidden, down, down_bias)


def _in_steps(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    kernel: str | None,
) -> tuple[Tensor, ...]:
    of_gate, of_up = affine(x, gate, gate_bias, kernel), affine(x, up, up_bias, kernel)
    return ACTIVATIONS[activation](of_gate) * of_up, of_gate, of_up


def _hidden(*arguments: Any, keep_inputs: int) -> tuple[Tensor, ...]:
    """The gate's result and its inputs, from the arguments of `_in_steps`."""
    x, gate, up, gate_bias, up_bias, activation, kernel = arguments
    if gate_bias is not None or up_bias is not None:
        return _in_steps(*arguments)
    return tuple(ops._gated.default(x, gate.T, up.T, activation, keep_inputs, kernel))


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
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        activation: str,
        kernel: str | None,
        backward_kernel: str | None,
    ) -> tuple[Tensor, ...]:
        wants_x, wants_gate, wants_up, _, _, wants_down, *_ = ctx.needs_input_grad
        hidden, *inner = _hidden(x, gate, up, gate_bias, up_bias, activation, kernel, keep_inputs=1)
        ctx.save_for_backward(
            x if wants_gate or wants_up else None,
            *((gate, up) if wants_x else (None, None)),
            down,
            hidden if wants_down else None,
            *inner,
        )
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.kernel = activation, backward_kernel
        return affine(hidden, down, down_bias), *inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_gate, of_up = grads
        x, gate, up, down, hidden, *inner = ctx.saved_tensors
        # So that each hidden tensor is freed after its last use, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        wanted = gradients.asked_for(ctx)
        if torch.is_grad_enabled():
            hidden = ACTIVATIONS[ctx.activation](inner[0]) * inner[1]
        _, *of_down = gradients.of_product((False, *wanted[5:7]), grad, hidden, down)
        del hidden
        if grad is not None and any(wanted[:5]):
            first, second = _inner_gradients(grad, down, inner, ctx.activation, ctx.kernel)
            of_gate, of_up = gradients.plus(first, of_gate), gradients.plus(second, of_up)
        del inner

        of_x, of_weights, of_biases = None, [], []
        for place, own, weight in ((1, of_gate, gate), (2, of_up, up)):
            if wanted[0] and own is not None:
                of_x = ops.gemm.default(own, weight, of_x)
            found = gradients.of_product((False, wanted[place], wanted[place + 2]), own, x, weight)
            of_weights.append(found[1])
            of_biases.append(found[2])
        return of_x, *of_weights, *of_biases, *of_down, None, None, None


def _inner_gradients(
    grad: Tensor, down: Tensor, inner: list[Tensor], activation: str, kernel: str | None
) -> tuple[Tensor, Tensor]:
    gate, up = inner
    if not torch.is_grad_enabled():
        of_gate, of_up = ops._backpropagated_gate.default(grad, down, gate, up, activation, kernel)
        return of_gate, of_up
    grad = ops.gemm.default(grad, down, kernel=kernel)
    return backpropagate(grad * up, gate, activation), grad * ACTIVATIONS[activation](gate)
