"""Keeps peft from merging an adapter that acts after a layer's activation into its weight."""

import warnings
from functools import partial
from typing import Any

import torch

from ..nn import Linear

_ADVICE = "Use cutlass_ops.nn.MLP, or a Linear with no activation and then an activation module."


def _activation_under(layer: Any) -> str | None:
    while hasattr(layer, "base_layer"):
        layer = layer.base_layer
    return layer.activation if isinstance(layer, Linear) else None


def _acts_before_activation(wrapper: Any) -> bool:
    """These change only the input or the weight of the layer, and then call it."""
    kind = type(wrapper)
    return (
        kind.__name__ == "ParamWrapper"
        or kind.__module__.startswith("peft.tuners.oft.")
        or getattr(wrapper, "is_feedforward", False)
    )


def _checked_merge(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    activation = _activation_under(wrapper)
    if activation and not _acts_before_activation(wrapper):
        raise RuntimeError(
            f"this adapter acts after the {activation} of its cutlass_ops.nn.Linear, so merging it "
            f"into the weight would change the output. It still works unmerged. {_ADVICE}"
        )
    return type(wrapper).merge(wrapper, *arguments, **options)


def _notice_wrapper(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    if name != "base_layer" or not hasattr(parent, "merge") or not _activation_under(child):
        return
    parent.merge = partial(_checked_merge, parent)
    if not _acts_before_activation(parent):
        warnings.warn(
            "peft takes a cutlass_ops.nn.Linear with an activation for a plain one. An adapter "
            f"that changes its output acts after the activation, and cannot be merged. {_ADVICE}",
            stacklevel=3,
        )


torch.nn.modules.module.register_module_module_registration_hook(_notice_wrapper)
