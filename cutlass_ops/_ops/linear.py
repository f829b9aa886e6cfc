"""A linear layer whose bias and activation run in the product's epilogue."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import fp8 as in_fp8
from . import gradients, layer, registry
from .activations import ACTIVATIONS, Activation, backpropagate, check_activation, needs_inputs
from .call import call_of, ops, within_int64


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    fp8: bool = False,
    kernel: str | None = None,
    split_k: int | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)`.

    Args:
        x: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,).
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        fp8: Multiplies in FP8, forward and backward. The activation is then not fused.
        kernel: As in `gemm`, for the forward product, and so is `split_k`.
    """
    if activation is not None:
        check_activation(activation)
    options: dict[str, Any] = {
        "activation": activation,
        "fp8": fp8,
        "kernel": kernel,
        "split_k": split_k,
    }
    if isinstance(x, Proxy) or isinstance(weight, Proxy):
        return layer.recorded(linear, x, weight, bias, **options)
    layer.check_types("linear", {"bias": bias}, x=x, weight=weight)
    if x.is_nested:
        return layer.on_components(x, lambda dense: linear(dense, weight, bias, **options))
    layer.check_shapes("linear", x.shape, weight, bias, "weight", "bias")
    rows, split_k = layer.rows_of(x), within_int64(split_k)
    if fp8:
        dtype = in_fp8.result_dtype("linear", rows, weight, bias)
        result = in_fp8.linear(rows, weight, bias, dtype, kernel, split_k)
        return layer.shaped_like(x, ACTIVATIONS[activation](result) if activation else result)
    rows, weight, bias = layer.autocast(rows, weight, bias)
    if activation is None:
        return layer.shaped_like(x, affine(rows, weight, bias, kernel, split_k))
    return layer.shaped_like(x, linear_of_rows(rows, weight, bias, activation, kernel, split_k))


def affine(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: str | None = None,
    split_k: int | None = None,
) -> Tensor:
    result: Tensor = ops.gemm.default(x, weight.T, bias, kernel=kernel, split_k=split_k)
    return result


def linear_of_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    kernel_name: str | None = None,
    split_k: int | None = None,
) -> Tensor:
    result: Tensor
    arguments = x, weight, bias, activation, kernel_name, split_k
    if layer.is_transformed(x, weight, bias):
        result = ACTIVATIONS[activation](affine(x, weight, bias, kernel_name, split_k))
    elif torch.compiler.is_dynamo_compiling():
        result = ops._linear.default(*arguments)
    elif layer.needs_graph(x, weight, bias):
        result, _ = _Linear.apply(*arguments)
    else:
        result, _ = activated(*arguments, for_backward=False)
    return result


registry.define_composite("_linear", linear_of_rows)


def activated(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    *forced: Any,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and what the derivative is taken at."""
    keep = for_backward and needs_inputs(activation)
    result, inner = ops._activated.default(x, weight.T, bias, activation, int(keep), *forced)
    return result, inner if keep else result


@torch.library.register_fake("cutlass_ops::_activated")
def _activated(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, keep_inputs: int, *forced: Any
) -> tuple[Tensor, Tensor]:
    rows, cols = call_of(a, b, bias).result_shape()
    return a.new_empty(rows, cols), a.new_empty(rows, cols if keep_inputs else 0)


class _Linear(torch.autograd.Function):
    """Also returns the activation's inputs, so that a second derivative finds them in the graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, *forced: Any
    ) -> tuple[Tensor, Tensor | None]:
        result, inner = activated(x, weight, bias, activation, *forced, for_backward=True)
        ctx.save_for_backward(*gradients.factors_needed(ctx, x, weight), inner)
        ctx.set_materialize_grads(False)
        ctx.activation = activation
        return result, None if inner is result else inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_inner = grads
        x, weight, inner = ctx.saved_tensors
        if grad is not None:
            of_inner = gradients.plus(backpropagate(grad, inner, ctx.activation), of_inner)
        return (
            *gradients.of_product(gradients.asked_for(ctx)[:3], of_inner, x, weight),
            None,
            None,
            None,
        )
