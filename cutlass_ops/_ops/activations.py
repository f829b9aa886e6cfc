"""The activations by name."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(activation: object, *others: str) -> None:
    if not isinstance(activation, str) or not (activation in ACTIVATIONS or activation in others):
        names = ", ".join(map(repr, (*ACTIVATIONS, *others)))
        raise ValueError(f"activation must be one of {names}, not {activation!r}")


def needs_preactivation(activation: str | None) -> bool:
    """For its derivative. That of ReLU can be taken at its result."""
    return activation not in (None, "relu")
