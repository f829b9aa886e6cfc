"""Keeps peft from merging an adapter into a weight when an activation lies between the two."""

import warnings
from functools import partial
from typing import Any

import torch

from ..nn import Linear

_ADVICE = "Use cutlass_ops.nn.MLP, or a Linear with no activation and then an activation module."
_MERGES = ("merge", "merge_adapter", "merge_and_unload")


def _activation_of(layer: Any) -> str | None:
    while hasattr(layer, "base_layer"):
        layer = layer.base_layer
    return layer.activation if isinstance(layer, Linear) else None


def _is_pefts(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _keeps_activation_last(wrapper: Any) -> bool:
    """These change only the layer's input or parameters, and then call it."""
    kind = type(wrapper)
    return (
        kind.__name__ in ("ParamWrapper", "LNTuningLayer")
        or kind.__module__.startswith("peft.tuners.oft.")
        or getattr(wrapper, "is_feedforward", False)
    )


def _checked(owner: torch.nn.Module, method: str, *arguments: Any, **options: Any) -> Any:
    """Looks at every adapter first, so that a model is never left half merged."""
    for name, module in owner.named_modules():
        activation = hasattr(module, "base_layer") and _activation_of(module)
        if activation and not _keeps_activation_last(module):
            raise RuntimeError(
                f"the adapter of {name or 'this layer'} does not act before the {activation} of "
                "its cutlass_ops.nn.Linear, so merging it would change the output. Nothing was "
                f"merged. {_ADVICE}"
            )
    return getattr(type(owner), method)(owner, *arguments, **options)


def _notice_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """peft names a wrapped layer `base_layer`, and the whole that a tuner adapts `model`."""
    if name not in ("base_layer", "model") or child is None or not _is_pefts(parent):
        return
    if not any(map(_activation_of, child.modules())):
        return
    for method in _MERGES:
        if hasattr(type(parent), method):
            setattr(parent, method, partial(_checked, parent, method))
    if name == "base_layer" and _activation_of(child) and not _keeps_activation_last(parent):
        warnings.warn(
            "peft takes a cutlass_ops.nn.Linear with an activation for a plain one. Most adapters "
            f"then act after the activation or skip it, and cannot be merged. {_ADVICE}",
            stacklevel=3,
        )


torch.nn.modules.module.register_module_module_registration_hook(_notice_child)
