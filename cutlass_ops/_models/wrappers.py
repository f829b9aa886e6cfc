"""The layers that peft wraps around others, and why one keeps a module from fusing."""

from typing import Any

from torch.nn import Module

from .site import SITE


def is_wrapper(module: Module) -> bool:
    return "base_layer" in module._modules


def wrapper_in(module: Module) -> str:
    """An adapter is a clearer reason than the first step of its code that did not suit."""
    for name, child in module.named_children():
        if not is_wrapper(child):
            continue
        if reason := fault_of_adapter(child):
            return f"in {name}, {reason}"
        if getattr(child, SITE, None) is None:
            return f"{name} is a {type(child).__module__}.{type(child).__name__}"
    return fault_of_adapter(module)


def fault_of_adapter(layer: Any) -> str:
    """Of the ways in which peft's LoRA layer is known not to fuse."""
    if "lora_A" not in layer._modules or not hasattr(layer, "active_adapters"):
        return ""
    active = [own for own in layer.active_adapters if own in layer.lora_A]
    if any(getattr(layer, "use_dora", {}).get(own) for own in active):
        return "its adapter is DoRA"
    return "it has several active adapters" * (len(active) > 1)
