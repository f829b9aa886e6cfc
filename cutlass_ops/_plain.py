"""Tells whether a module's work may be done for it, without calling it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as _module

_TRACKERS = ("ModuleTracker", "ModTracker")
FP8_FORWARDS: set[Any] = set()
"""Those that `optimize` gives to linear layers."""


def is_plain_tensor(tensor: Tensor) -> bool:
    """A quantized or sharded weight is a subclass that knows only torch's own functions."""
    return type(tensor) in (torch.nn.Parameter, Tensor)


def needs_torch_functions(weight: Tensor) -> bool:
    """A quantized or sparse weight. Our ops know the tensors of DTensor and of tracing."""
    weight = getattr(weight, "_local_tensor", weight)
    if not isinstance(weight, Tensor):
        return False
    kind = type(weight)
    wraps = hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith("torch.distr")
    return wraps or weight.layout != torch.strided


def _hooks_of(module: Module) -> list[Any]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def is_unhooked(module: Module, but_for: str | None = None) -> bool:
    """Whether calling it would only run the `forward` of its class, and one package's hooks."""
    return "forward" not in module.__dict__ and has_no_hooks(module, but_for)


def is_converted_to_fp8(module: Module) -> bool:
    return (
        "forward" in module.__dict__ and getattr(module.forward, "__func__", None) in FP8_FORWARDS
    )


def has_no_hooks(module: Module, but_for: str | None = None) -> bool:
    return not _has_global_hooks() and all(
        but_for and getattr(hook, "__module__", "").startswith(but_for)
        for hook in _hooks_of(module)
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
