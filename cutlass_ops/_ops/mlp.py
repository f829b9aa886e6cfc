"""Two linear layers, with the activation's derivative in a backward product's epilogue."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import gradients, layer, registry
from .activations import ACTIVATIONS, Activation, backpropagate, check_activation
from .call import call_of, ops
from .linear import activated, affine, linear_of_rows


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: Activation = "gelu",
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """`linear(linear(x, w1, b1, activation=activation), w2, b2)`, with a faster backward pass.

    Args:
        kernel: Forces the product that takes the activation, `x @ w1.T`.
        backward_kernel: Forces the one that takes its derivative, `grad @ w2`.
    """
    check_activation(activation)
    options: dict[str, Any] = {
        "activation": activation,
        "kernel": kernel,
        "backward_kernel": backward_kernel,
    }
    if isinstance(x, Proxy) or isinstance(w1, Proxy):
        return layer.recorded(mlp, x, w1, b1, w2, b2, **options)
    layer.check_types("mlp", {"b1": b1, "b2": b2}, x=x, w1=w1, w2=w2)
    if x.is_nested:
        return layer.on_components(x, lambda dense: mlp(dense, w1, b1, w2, b2, **options))
    layer.check_shapes("mlp", x.shape, w1, b1, "w1", "b1")
    layer.check_shapes("mlp", (*x.shape[:-1], w1.size(0)), w2, b2, "w2", "b2")
    rows, w1, b1, w2, b2 = layer.autocast(layer.rows_of(x), w1, b1, w2, b2)
    # A non-strict export would keep only the forward ops, and so lose the backward kernel.
    run = ops._mlp.default if backward_kernel and torch.compiler.is_exporting() else _mlp_of_rows
    return layer.shaped_like(x, run(rows, w1, b1, w2, b2, activation, kernel, backward_kernel))


def _mlp_of_rows(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: str,
    kernel_name: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    result: Tensor
    arguments = x, w1, b1, w2, b2, activation, kernel_name, backward_kernel
    if layer.is_transformed(x, w1, b1, w2, b2):
        result = affine(linear_of_rows(x, w1, b1, activation, kernel_name), w2, b2)
    elif torch.compiler.is_dynamo_compiling():
        result = ops._mlp.default(*arguments)
    elif layer.needs_graph(x, w1, b1):
        result, _ = _Mlp.apply(*arguments)
    else:
        hidden, _ = activated(x, w1, b1, activation, kernel_name, for_backward=False)
        result = affine(hidden, w2, b2)
    return result


registry.define_composite("_mlp", _mlp_of_rows)


@torch.library.register_fake("cutlass_ops::_backpropagated")
def _backpropagated(a: Tensor, b: Tensor, inputs: Tensor, activation: str, *forced: Any) -> Tensor:
    return a.new_empty(call_of(a, b, inputs).result_shape())


class _Mlp(torch.autograd.Function):
    """Also returns the activation's inputs, so that a second derivative finds them in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None,
        activation: str,
        kernel: str | None,
        backward_kernel: str | None,
    ) -> tuple[Tensor, Tensor]:
        hidden, inner = activated(x, w1, b1, activation, kernel, for_backward=True)
        kept_hidden = hidden if ctx.needs_input_grad[3] else None
        ctx.save_for_backward(*gradients.factors_needed(ctx, x, w1), w2, kept_hidden, inner)
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.kernel = activation, backward_kernel
        return affine(hidden, w2, b2), inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_inner = grads
        x, w1, w2, hidden, inner = ctx.saved_tensors
        wanted = gradients.asked_for(ctx)
        if torch.is_grad_enabled():
            hidden = ACTIVATIONS[ctx.activation](inner)
        _, *second = gradients.of_product((False, *wanted[3:5]), grad, hidden, w2)
        if grad is not None and any(wanted[:3]):
            if torch.is_grad_enabled():
                of_hidden = ops.gemm.default(grad, w2, kernel=ctx.kernel)
                grad = backpropagate(of_hidden, inner, ctx.activation)
            else:
                grad = ops._backpropagated.default(grad, w2, inner, ctx.activation, ctx.kernel)
            of_inner = gradients.plus(grad, of_inner)
        return *gradients.of_product(wanted[:3], of_inner, x, w1), *second, None, None, None
