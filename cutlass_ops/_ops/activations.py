"""The activations by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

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


def needs_preactivation(activation: str | None) -> bool:
    """For its derivative. That of ReLU can be taken at its result."""
    return activation not in (None, "relu")


def gated(preactivations: Sequence[Tensor], activation: str) -> Tensor:
    """`activation(gate) * up` by the epilogue's reference, which autograd can follow."""
    hidden: Tensor = torch.ops.cutlass_ops._epilogue.default(
        "gate", preactivations, [], activation
    )[0]
    return hidden
