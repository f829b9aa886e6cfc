"""Recognizes a gated MLP, and gives it `gated_mlp`."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.activations import Activation
from .._plain import is_unhooked
from ..nn import _fused
from .expression import Skip, expression_of

_ACTIVATIONS: dict[str, Activation] = {
    "silu({0})": "silu",
    "relu({0})": "relu",
    "gelu({0})": "gelu",
    "gelu({0}, approximate='none')": "gelu",
    "gelu({0}, approximate='tanh')": "gelu_tanh",
    "mul(mul(0.5, {0}), add(1.0, tanh(mul(0.7978845608028654, "
    "add({0}, mul(0.044715, pow({0}, 3.0)))))))": "gelu_tanh",
}


def is_candidate(module: Module) -> bool:
    children = dict(module.named_children())
    return "down_proj" in children or type(module).__name__.endswith(("MLP", "FeedForward"))


def forward_for(module: Module) -> Callable[..., Any]:
    children = dict(module.named_children())
    weighted = [name for name, child in children.items() if list(child.parameters())]
    if len(weighted) not in (2, 3):
        raise Skip("it is not a gated MLP")
    for name in weighted:
        child = children[name]
        if type(child).forward is not torch.nn.Linear.forward:
            raise Skip(f"{name} is a {type(child).__module__}.{type(child).__name__}")
        if child.bias is not None:
            raise Skip(f"{name} has a bias")
    expression = expression_of(module)
    others: Any = tuple((name, type(own)) for name, own in children.items() if name not in weighted)
    for names in permutations(weighted):
        for form, activation in _forms(names):
            if form == expression and len({children[own].out_features for own in names[:-1]}) == 1:
                return _fused_forward(names, activation, others)
    raise Skip(f"it computes {expression}")


def _forms(names: tuple[str, ...]) -> Iterator[tuple[str, Activation]]:
    """The children are gate and up, or one that holds both, and then down."""
    *firsts, down = names
    gate, up = (
        [f"{name}(x)" for name in firsts]
        if len(firsts) == 2
        else [f"getitem(chunk({firsts[0]}(x), 2, dim=-1), {half})" for half in (0, 1)]
    )
    for form, activation in _ACTIVATIONS.items():
        for left, right in permutations((form.format(gate), up)):
            yield f"{down}(mul({left}, {right}))", activation


@cache
def _fused_forward(
    names: tuple[str, ...], activation: Activation, others: tuple[tuple[str, type], ...]
) -> Callable[..., Any]:
    def forward(module: Module, *arguments: Tensor, **options: Tensor) -> Any:
        # Adapters and hooks can be added at any time.
        layers, result = [getattr(module, name) for name in names], None
        if all(
            type(getattr(module, name)) is kind and is_unhooked(getattr(module, name))
            for name, kind in others
        ):
            (x,) = (*arguments, *options.values())
            result = _fused(x, layers, activation)
        return type(module).forward(module, *arguments, **options) if result is None else result

    return forward
