"""A linear layer whose bias and activation run in the product's epilogue: csrc/binding/layers."""

from typing import Any

from torch import Tensor

from .._ops import prologue
from .._ops.activations import Activation, check_activation
from .._ops.call import ops, within_int64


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
    result = prologue.diverted(linear, {"x": x, "weight": weight, "bias": bias}, options, ("bias",))
    if result is not None:
        return result
    prologue.check_shapes("linear", x.shape, weight, bias, "weight", "bias")
    dtype = prologue.fp8_result_dtype("linear", x, weight, bias) if fp8 else None
    return ops._linear.default(x, weight, bias, activation, dtype, kernel, within_int64(split_k))  # type: ignore[no-any-return]
