"""Modules whose bias and activation run in the product's epilogue."""

import torch
from torch import Tensor
from torch.nn.modules import module as _module

from ._ops.activations import ACTIVATIONS, Activation, check_activation
from ._ops.linear import linear
from ._ops.mlp import mlp

__all__ = ["MLP", "Linear"]

_TRACKERS = ("ModuleTracker", "ModTracker")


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
            check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"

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
        if _is_plain(fc1) and _is_plain(fc2) and not _has_global_hooks():
            return mlp(input, fc1.weight, fc1.bias, fc2.weight, fc2.bias, activation=activation)
        result: Tensor = fc2(ACTIVATIONS[activation](fc1(input)))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether calling it would do no more than multiply by its weight and add its bias."""
    if type(layer) is Linear:
        is_affine = layer.activation is None
    else:
        # A quantized weight is a subclass that knows only torch's own functions.
        is_affine = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
    return is_affine and not (
        "forward" in layer.__dict__
        or layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    )


def _has_global_hooks() -> bool:
    """A tracker, as in FlopCounterMode, only watches, and may see just half of a checkpoint."""
    hooks = [
        *_module._global_forward_pre_hooks.values(),
        *_module._global_forward_hooks.values(),
        *_module._global_backward_pre_hooks.values(),
        *_module._global_backward_hooks.values(),
    ]
    return any(type(getattr(hook, "__self__", None)).__name__ not in _TRACKERS for hook in hooks)
