"""Tells whether a module's work may be done for it, without calling it."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as _module

PLAIN_TENSORS = torch.nn.Parameter, Tensor
_TRACKERS = ("ModuleTracker", "ModTracker")


def is_plain_tensor(tensor: Tensor) -> bool:
    """A quantized or sharded weight is a subclass that knows only torch's own functions."""
    return type(tensor) in PLAIN_TENSORS


def needs_torch_functions(weight: Tensor) -> bool:
    """A quantized or sparse weight. Our ops know the tensors of DTensor and of tracing."""
    weight = getattr(weight, "_local_tensor", weight)
    if not isinstance(weight, Tensor):
        return False
    kind = type(weight)
    wraps = hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith("torch.distr")
    return wraps or weight.layout != torch.strided


def is_unhooked(module: Module) -> bool:
    """Whether calling it would only run the `forward` of its class."""
    return not (has_hooks(module) or "forward" in module.__dict__ or has_global_hooks())


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_global_hooks() -> bool:
    """A tracker, as in FlopCounterMode, only watches, and may see just half of a checkpoint."""
    for hooks in (
        _module._global_forward_pre_hooks,
        _module._global_forward_hooks,
        _module._global_backward_pre_hooks,
        _module._global_backward_hooks,
    ):
        for hook in hooks.values() if hooks else ():
            if type(getattr(hook, "__self__", None)).__name__ not in _TRACKERS:
                return True
    return False
