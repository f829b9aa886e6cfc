"""The MLP, with a gate or without. Its products and derivatives are in csrc/binding/layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._ops import prologue
from .._ops.activations import Activation, check_activation
from .._ops.call import ops

_BIASES = "biases[0]", "biases[1]", "biases[2]"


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
    tensors = {"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
    result = prologue.diverted(mlp, tensors, options, ("b1", "b2"))
    if result is not None:
        return result
    prologue.check_shapes("mlp", x.shape, w1, b1, "w1", "b1")
    prologue.check_shapes("mlp", (*x.shape[:-1], w1.size(0)), w2, b2, "w2", "b2")
    return ops._mlp.default(x, w1, b1, w2, b2, activation, None, kernel, backward_kernel)  # type: ignore[no-any-return]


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
    result = prologue.diverted(gated_mlp, {"x": x, "gate": gate, "up": up, "down": down}, options)
    if result is not None:
        return result
    if len(biases) != 3:
        raise ValueError(f"gated_mlp: biases are those of gate, up and down, not {len(biases)}")
    prologue.check_types("gated_mlp", dict(zip(_BIASES, biases, strict=True)))
    prologue.check_shapes("gated_mlp", x.shape, gate, biases[0], "gate", _BIASES[0])
    if up.shape != gate.shape:
        raise RuntimeError(
            f"gated_mlp: gate has shape {list(gate.shape)}, but up has shape {list(up.shape)}"
        )
    prologue.check_shapes("gated_mlp", x.shape, up, biases[1], "up", _BIASES[1])
    hidden = *x.shape[:-1], gate.size(0)
    prologue.check_shapes("gated_mlp", hidden, down, biases[2], "down", _BIASES[2])
    if fp8 and any(bias is not None for bias in biases):
        raise ValueError("gated_mlp: fp8=True takes no biases")
    dtype = prologue.fp8_result_dtype("gated_mlp", x, gate, up, down) if fp8 else None
    return ops._mlp.default(  # type: ignore[no-any-return]
        x,
        gate,
        biases[0],
        down,
        biases[2],
        activation,
        dtype,
        kernel,
        backward_kernel,
        up,
        biases[1],
    )
