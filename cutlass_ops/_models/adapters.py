"""Gives peft's LoRA layers a site, whether they come before `optimize` or after."""

import weakref
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from .._patterns.hardware import fault_of_weights
from . import subclass
from .site import SITE, Group, Site
from .wrappers import is_wrapper

_WATCHED: "weakref.WeakKeyDictionary[Module, tuple[Group, str]]" = weakref.WeakKeyDictionary()
"""The layers that peft may yet wrap, with their names."""


def is_lora(module: Module) -> bool:
    """Around a linear layer that is no head. A trace tells what it computes."""
    if "lora_A" not in module._modules or not is_wrapper(module):
        return False
    site = getattr(module.base_layer, SITE, None)
    return _has_matrix(module.base_layer) and (site is None or site.kind in ("packed", "fp8"))


def _has_matrix(module: Any) -> bool:
    is_gpt2_conv1d = hasattr(module, "nf")
    return isinstance(module, torch.nn.Linear) or is_gpt2_conv1d


def new_site(name: str, group: Group) -> Site:
    return Site(name, "lora", "linear with LoRA", group)


def watch(names: dict[Module, str], group: Group) -> None:
    group.adopts = True
    _follow_wrapping()
    for module, name in names.items():
        if _has_matrix(module) and not getattr(_WATCHED.get(module, [None])[0], "adopts", False):
            _WATCHED[module] = group, name


@cache
def _follow_wrapping() -> None:
    def adopt(parent: Module, name: str, new: Module | None) -> None:
        if torch.compiler.is_compiling() or new is None or not is_lora(new):
            return
        # A deep copy is not watched, but has sites.
        around: Any = vars(parent).get(SITE)
        inherited = around and (around.group, f"{around.name}.{name}")
        group, whole_name = _WATCHED.get(new.get_submodule("base_layer")) or inherited or (None, "")
        if (
            not (group and group.adopts)
            or subclass.fault_of(new, "forward")
            or fault_of_weights(new)
        ):
            return
        subclass.install(new, "forward", site := new_site(whole_name, group))
        group.adopted = [*(own for own in group.adopted if own.module and own.module()), site]
        if inner := getattr(new.base_layer, SITE, None):
            inner.name = f"{whole_name}.base_layer"

    register_module_module_registration_hook(adopt)
