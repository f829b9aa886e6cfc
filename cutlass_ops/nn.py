"""Modules whose bias and activation run in the product's epilogue."""

import copyreg
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._layers.linear import linear
from ._layers.mlp import gated_mlp, mlp
from ._ops.activations import ACTIVATIONS, Activation, check_activation
from ._plain import is_plain_tensor, is_unhooked, needs_torch_functions

__all__ = ["MLP", "GatedMLP", "Linear"]


class Linear(torch.nn.Module):
    """A linear layer with torch's state dict, an optional activation, and optional FP8.

    With no activation, it is a `torch.nn.Linear`. With one it is not, since tools that replace such
    layers or merge into them would drop the activation.
    """

    in_features: int
    out_features: int
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None
    fp8 = False
    reset_parameters = torch.nn.Linear.reset_parameters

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
        kind: Any = type(self)
        self.__class__ = _as_torch_linear(kind)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.fp8 = activation, fp8

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if needs_torch_functions(weight):
            return self._in_torch_functions(input)
        return linear(input, weight, self.bias, activation=self.activation, fp8=self.fp8)

    def _in_torch_functions(self, input: Tensor) -> Tensor:
        result = F.linear(input, self.weight, self.bias)
        return ACTIVATIONS[self.activation](result) if self.activation else result

    def extra_repr(self) -> str:
        sizes = torch.nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return f"{sizes}, activation={self.activation!r}{', fp8=True' * self.fp8}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            self._take_class_for(value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """By the class that has a name."""
        reduced: Any = super().__reduce_ex__(2)
        create, (kind, *others), *rest = reduced
        if kind is _declared(kind):
            return create, (kind, *others), *rest
        return copyreg._reconstructor, (_declared(kind), object, None), *rest  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_class_for(self.activation)

    def _take_class_for(self, activation: Activation | None) -> None:
        kind = _declared(type(self))
        _watch_parents()
        if activation is not None:
            check_activation(activation)
            if issubclass(kind, torch.nn.Linear):
                raise TypeError(
                    f"{kind.__name__} is a torch.nn.Linear, so other tools would drop its "
                    "activation. Set that before the layer is sharded, parametrized or optimized, "
                    "and derive from cutlass_ops.nn.Linear alone."
                )
        self.__class__ = kind if activation else _as_torch_linear(kind)

    def __prepare_scriptable__(self) -> "Linear":
        if type(self).forward is Linear.forward:
            raise RuntimeError(
                "cutlass_ops does not support TorchScript. Use torch.compile or torch.export."
            )
        return self


@cache
def _watch_parents() -> None:
    """Two of torch's modules multiply by a child's weight in place of calling the child."""

    def adopt(parent: Any, name: str, child: torch.nn.Module | None) -> None:
        # Compiled autograd wraps a module under Dynamo, which cannot look at a half-made wrapper.
        if torch.compiler.is_compiling() or not isinstance(child, Linear):
            return
        if isinstance(parent, torch.nn.TransformerEncoderLayer):
            # Its mark for a layer that its fused inference cannot run.
            parent.activation_relu_or_gelu = 0
        elif child.activation and isinstance(parent, torch.nn.MultiheadAttention):
            raise TypeError(
                f"MultiheadAttention never calls its {name}, and would drop the activation. Apply "
                "that to its result."
            )

    torch.nn.modules.module.register_module_module_registration_hook(adopt)


@cache
def _as_torch_linear(kind: Any) -> Any:
    """The class of those layers of `kind` that have no activation."""
    if issubclass(kind, torch.nn.Linear):
        return kind
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_declared": kind}
    return type(kind)(kind.__name__, (kind, torch.nn.Linear), names)


def _declared(kind: type) -> Any:
    return vars(kind).get("_declared", kind)


PLAIN_LINEAR = _as_torch_linear(Linear)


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
        fp8 = type(down) is PLAIN_LINEAR and down.fp8
        if all(_is_plain(child, fp8) and child.bias is None for child in (gate, up, down)):
            weights = gate.weight, up.weight, down.weight
            return gated_mlp(input, *weights, activation=self.activation, fp8=fp8)
        result: Tensor = down(ACTIVATIONS[self.activation](gate(input)) * up(input))
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_plain(child: Any, fp8: bool = False) -> bool:
    """Whether calling it would do no more than multiply by its weight and add its bias."""
    if type(child) is PLAIN_LINEAR:
        return child.fp8 == fp8 and is_unhooked(child) and not needs_torch_functions(child.weight)
    is_torchs = type(child) is torch.nn.Linear and not fp8
    return is_torchs and is_unhooked(child) and is_plain_tensor(child.weight)
