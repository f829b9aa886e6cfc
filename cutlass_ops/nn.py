"""Modules whose bias and activation run in the product's epilogue."""

import torch
from torch import Tensor

from ._ops.activations import ACTIVATIONS, Activation, check_activation
from ._ops.gated_mlp import gated_mlp
from ._ops.linear import linear
from ._ops.mlp import mlp
from ._plain import is_plain_tensor, is_unhooked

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
        fp8 = getattr(down, "fp8", False)
        if _are_bare(gate, up, down, fp8=fp8):
            weights = gate.weight, up.weight, down.weight
            return gated_mlp(input, *weights, activation=self.activation, fp8=fp8)
        result: Tensor = down(ACTIVATIONS[self.activation](gate(input)) * up(input))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _are_bare(*layers: torch.nn.Module, fp8: bool = False) -> bool:
    return all(_is_plain(layer, fp8) and layer.bias is None for layer in layers)


def _is_plain(layer: torch.nn.Module, fp8: bool = False) -> bool:
    """Whether calling it would do no more than multiply by its weight and add its bias."""
    if getattr(layer, "fp8", False) != fp8:
        return False
    if type(layer) is Linear:
        return layer.activation is None and is_unhooked(layer)
    return type(layer) is torch.nn.Linear and is_plain_tensor(layer.weight) and is_unhooked(layer)
