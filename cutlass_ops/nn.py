"""Modules whose bias and activation run in the product's epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops.activations import ACTIVATIONS, Activation, check_activation
from ._ops.fp8 import suits_fp8
from ._ops.gated_mlp import gated_mlp
from ._ops.linear import linear
from ._ops.mlp import mlp
from ._plain import has_no_hooks, is_converted_to_fp8, is_plain_tensor, is_unhooked

__all__ = ["MLP", "GatedMLP", "Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same state dict, an optional activation, and optional FP8."""

    fp8 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        fp8: bool = False,
    ) -> None:
        if activation is not None:
            check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.fp8 = activation, fp8

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation, fp8=self.fp8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}{', fp8=True' * self.fp8}"

    def __prepare_scriptable__(self) -> "Linear":
        if type(self).forward is Linear.forward:
            raise RuntimeError(
                "cutlass_ops does not support TorchScript. Use torch.compile or torch.export."
            )
        return self


class MLP(torch.nn.Module):
    """`fc2(activation(fc1(x)))`, where `out_features` is `in_features` unless it is given.

    It is one fused call, unless `fc1` or `fc2` is wrapped, subclassed or hooked. Then each runs its
    own `forward`.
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
        check_activation(activation)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        fc1, fc2, activation = self.fc1, self.fc2, self.activation
        if _is_plain(fc1) and _is_plain(fc2):
            return mlp(input, fc1.weight, fc1.bias, fc2.weight, fc2.bias, activation=activation)
        result: Tensor = fc2(ACTIVATIONS[activation](fc1(input)))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with no biases, as in Llama.

    It is one fused call, unless a child is wrapped, subclassed or hooked. Then each runs its own
    `forward`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        fp8: bool = False,
    ) -> None:
        check_activation(activation)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.gate_proj = Linear(in_features, hidden_features, False, device, dtype, fp8=fp8)
        self.up_proj = Linear(in_features, hidden_features, False, device, dtype, fp8=fp8)
        self.down_proj = Linear(hidden_features, out_features, False, device, dtype, fp8=fp8)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        result = _fused(input, (gate, up, down), self.activation)
        if result is None:
            result = down(ACTIVATIONS[self.activation](gate(input)) * up(input))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_plain(layer: torch.nn.Module, fp8: bool = False) -> bool:
    """Whether calling it would do no more than multiply by its weight and add its bias."""
    is_own = has_no_hooks(layer) if is_converted_to_fp8(layer) else is_unhooked(layer)
    if _is_in_fp8(layer) != fp8 or not is_own:
        return False
    if type(layer) is Linear:
        return layer.activation is None
    return type(layer) is torch.nn.Linear and is_plain_tensor(layer.weight)


def _is_in_fp8(layer: torch.nn.Module) -> bool:
    return (type(layer) is Linear and layer.fp8) or is_converted_to_fp8(layer)


def _fused(x: Tensor, layers: Sequence[Any], activation: Activation) -> Tensor | None:
    """The gated MLP of these layers, if it may stand in for them. Gate and up may be one layer."""
    fp8 = _is_in_fp8(layers[-1])
    if not all(_is_plain(layer, fp8) and layer.bias is None for layer in layers):
        return None
    *firsts, down = (layer.weight for layer in layers)
    if is_converted_to_fp8(layers[-1]) and not suits_fp8(x, *firsts, down):
        return None
    gate, up = firsts if len(firsts) == 2 else firsts[0].chunk(2)
    return gated_mlp(x, gate, up, down, activation=activation, fp8=fp8)
