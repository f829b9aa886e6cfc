"""Recognizes an RMS norm that is a chain of pointwise ops, and gives it torch's fused one."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._plain import is_plain_tensor
from .expression import Skip, expression_of

_NORMALIZED = re.compile(
    r"mul\((float\(x\)|to\(x, torch\.float32\)), "
    r"rsqrt\(add\(mean\(pow\(\1, 2\), -1, keepdim=True\), (?P<eps>[\d.e-]+)\)\)\)"
)
_ADDS_ONE = {
    "mul(weight, to(N, getattr(x, 'dtype')))": False,
    "to(mul(weight, N), getattr(x, 'dtype'))": False,
    "mul(type_as(N, x), weight)": False,
    "type_as(mul(N, add(1.0, float(weight))), x)": True,
}
"""By what a norm does with N, its normalized input."""


def is_candidate(module: Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and not isinstance(module, torch.nn.RMSNorm)


def forward_for(module: Module) -> Callable[..., Any]:
    expression = expression_of(module)
    normalized, form = _NORMALIZED.search(expression), _NORMALIZED.sub("N", expression)
    if not normalized or form not in _ADDS_ONE:
        raise Skip(f"it computes {expression}")
    return _fused_forward(float(normalized["eps"]), _ADDS_ONE[form])


@cache
def _fused_forward(eps: float, adds_one: bool) -> Callable[..., Any]:
    def forward(module: Any, *arguments: Tensor, **options: Tensor) -> Any:
        (x,), weight = (*arguments, *options.values()), module.weight
        is_alike = weight.shape == x.shape[-1:] and (adds_one or weight.dtype == x.dtype)
        if not (is_alike and is_plain_tensor(weight)) or x.dtype == torch.float64 or x.is_meta:
            return type(module).forward(module, x)
        with torch.autocast(x.device.type, enabled=False):
            if adds_one:
                # 1 + weight needs the bits of float32.
                return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).type_as(x)
            return F.rms_norm(x, weight.shape, weight, eps)

    return forward
