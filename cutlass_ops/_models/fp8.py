"""Picks the linear layers that gain by FP8, and gives them `linear(fp8=True)`."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.fp8 import suits_fp8
from .._ops.linear import linear
from .._ops.quantize import FLOATS
from .._plain import is_plain_tensor
from .._planning.menu import kernels
from ..nn import PLAIN_LINEAR, Linear
from .expression import Skip

_LEAST_USES = 768
"""Of K * N / (K + N): the products that a layer computes for each value that it quantizes."""
_HEAD = re.compile(r"(^|[._])head$|(^|\.)(classifier|score)$|^output$")


def is_candidate(module: Any) -> bool:
    return type(module) in (torch.nn.Linear, Linear, PLAIN_LINEAR)


def heads_of(model: Module) -> set[Module]:
    """With all that they hold, since an adapter may wrap one."""
    modules: list[Any] = list(model.modules())
    heads = {
        own.get_output_embeddings() for own in modules if hasattr(own, "get_output_embeddings")
    }
    heads.discard(None)
    if not heads:
        sizes = [own.num_embeddings for own in modules if isinstance(own, torch.nn.Embedding)]
        vocabulary = max(sizes, default=None)
        heads = {own for own in filter(is_candidate, modules) if own.out_features == vocabulary}
    heads |= {own for name, own in model.named_modules() if _HEAD.search(name)}
    return {inner for head in heads for inner in head.modules()}


def forward_for(layer: Any) -> Callable[..., Any]:
    weight, k, n = layer.weight, layer.in_features, layer.out_features
    if k * n < _LEAST_USES * (k + n):
        raise Skip(f"a weight of {n} x {k} is too small to gain by FP8")
    if weight.dtype not in FLOATS:
        raise Skip(f"its weight is {weight.dtype}")
    if weight.is_cuda and torch.cuda.get_device_capability(weight.device) != (9, 0):
        raise Skip("this GPU has no FP8 kernels on the menu")
    if weight.is_cuda and not _is_built():
        raise Skip("this build has no FP8 kernels; build for 9.0")
    return _forward


@cache
def _is_built() -> bool:
    return any(row.built and row.dtype == torch.float8_e4m3fn for row in kernels())


def _forward(module: Any, input: Tensor) -> Any:
    weight, bias, activation = module.weight, module.bias, getattr(module, "activation", None)
    if not (is_plain_tensor(weight) and suits_fp8(input, weight, bias)):
        return type(module).forward(module, input)
    return linear(input, weight, bias, activation=activation, fp8=True)
