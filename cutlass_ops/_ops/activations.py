"""The activations and their derivatives, in ATen."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation must be one of {names}, not {activation!r}")


def needs_inputs(activation: str | None) -> bool:
    """For its derivative. That of ReLU can be taken at its result."""
    return activation not in (None, "relu")


def backpropagate(grad: Tensor, inner: Tensor, activation: str) -> Tensor:
    result: Tensor
    if activation == "relu":
        result = _aten.threshold_backward(grad, inner, 0)
    elif activation != "silu":
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        result = _aten.gelu_backward(grad, inner, approximate=approximate)
    elif torch.is_grad_enabled():
        # silu_backward has no derivative.
        sigmoid = inner.sigmoid()
        result = grad * sigmoid * (1 + inner * (1 - sigmoid))
    else:
        result = _aten.silu_backward(grad, inner)
    return result
