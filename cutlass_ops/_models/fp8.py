"""Picks the linear layers that gain by FP8, and gives them `linear(fp8=True)`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.layer import is_transformed_or_wrapped
from .._ops.linear import linear
from .._plain import is_plain_tensor
from ..nn import Linear
from .expression import Skip

_LEAST_USES = 768
"""Of K * N / (K + N): the products that a layer computes for each value that it quantizes."""
_HEAD = re.compile(r"(^|[._])head(\.|$)|(^|\.)(classifier|score|output)$")


def is_candidate(module: Module) -> bool:
    return type(module) in (torch.nn.Linear, Linear)


def heads_of(model: Module) -> set[Module]:
    """By their name, and as the model's output embeddings or else by its vocabulary's size."""
    modules: list[Any] = list(model.modules())
    owners = [own for own in modules if hasattr(own, "get_output_embeddings")]
    sizes = [own.num_embeddings for own in modules if isinstance(own, torch.nn.Embedding)]
    vocabulary = None if owners else max(sizes, default=None)
    return {owner.get_output_embeddings() for owner in owners} | {
        module
        for name, module in model.named_modules()
        if is_candidate(module) and (_HEAD.search(name) or module.out_features == vocabulary)
    }


def check_gains(layer: Any) -> None:
    weight, k, n = layer.weight, layer.in_features, layer.out_features
    if k * n < _LEAST_USES * (k + n):
        raise Skip(f"a weight of {n} x {k} is too small to gain by FP8")
    if weight.is_cuda and torch.cuda.get_device_capability(weight.device) != (9, 0):
        raise Skip("this GPU has no FP8 kernels on the menu")


def suits(x: Tensor) -> bool:
    return x.dtype != torch.float64 and not is_transformed_or_wrapped(x)


def forward_for(module: Module) -> Callable[..., Any]:
    check_gains(module)
    return _forward


def _forward(module: Any, input: Tensor) -> Any:
    weight, activation = module.weight, getattr(module, "activation", None)
    if not (is_plain_tensor(weight) and suits(input)):
        return type(module).forward(module, input)
    return linear(input, weight, module.bias, activation=activation, fp8=True)
