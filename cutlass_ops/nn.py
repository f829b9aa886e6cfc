"""Modules whose bias and activation run in the product's epilogue."""

import torch
from torch import Tensor

from . import _layers
from ._layers import Activation

__all__ = ["MLP", "Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same state dict, and an optional activation."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        if activation is not None:
            _layers.check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return _layers.linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class MLP(torch.nn.Module):
    """`fc2(activation(fc1(x)))`, where `out_features` is `in_features` unless it is given.

    `fc1` and `fc2` only hold the parameters: their `forward`, and so their hooks, do not run.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "gelu",
    ) -> None:
        _layers.check_activation(activation)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        parameters = (self.fc1.weight, self.fc1.bias, self.fc2.weight, self.fc2.bias)
        return _layers.mlp(input, *parameters, activation=self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
