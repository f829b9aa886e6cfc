"""Finds the linear layers that give a model's logits."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from ..nn import Linear
from . import subclass
from .site import SITE
from .wrappers import is_wrapper

_NAME = r"(\w+_)?heads?|classifier|score"
_NAMED = re.compile(rf"(^|\.)({_NAME})(\.\d+)?$|^output$")
_INSIDE_NAMED = re.compile(r"(^|\.)((\w+_)?head|classifier|score)\.|^output\.")


def is_linear_layer(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | Linear)


class Heads:
    """A wrong guess costs little, since logits that no cross-entropy takes are just computed."""

    def __init__(self, model: Module) -> None:
        layers: dict[str, Any] = {
            name: own for name, own in model.named_modules() if is_linear_layer(own)
        }
        embeddings = [own for own in model.modules() if isinstance(own, torch.nn.Embedding)]
        sizes = {own.num_embeddings for own in embeddings}
        tied = {id(own._parameters.get("weight")) for own in embeddings} - {id(None)}
        declared = {inner for head in _declared_by(model) for inner in head.modules()}
        named = {own for name, own in layers.items() if _NAMED.search(name)}
        adapters = {
            inner: own for own in model.modules() if is_wrapper(own) for inner in own.modules()
        }
        last = [own for own in layers.values() if own not in adapters][-1:]
        if not declared.intersection(layers.values()):
            declared = {
                own
                for own in layers.values()
                if id(own._parameters.get("weight")) in tied
                or (own.out_features in sizes and (own in named or own in last))
            }
        found = {own for own in layers.values() if own in declared}
        self.wrapped = {adapters[own] for own in found if own in adapters}
        """Heads with an adapter, whose result is a sum."""
        self.of_words = found - adapters.keys()
        inside = [own for name, own in layers.items() if _INSIDE_NAMED.search(name)]
        widest = max(sizes, default=None)
        wide = {own for own in layers.values() if own.in_features != own.out_features == widest}
        guesses = set() if found else {*named, *wide, *inside[-1:], *last} - adapters.keys()
        self.guessed = {own for own in guesses if own.out_features > 1}
        """Of a classifier, perhaps."""
        self.need_bits = {*found, *named, *inside, *(() if found else wide)}
        """FP8 is too coarse for these."""
        self.are_missing = bool(embeddings) and not found


def _declared_by(model: Module) -> Iterator[Module]:
    modules: list[Any] = [
        own for own in model.modules() if hasattr(type(own), "get_output_embeddings")
    ]
    for module in modules:
        try:
            head = module.get_output_embeddings()
        except (NotImplementedError, AttributeError):
            continue
        if isinstance(head, Module):
            yield head


@cache
def follow_replacements() -> None:
    """`resize_token_embeddings` puts a new layer in the head's place, which takes over its site."""

    def pass_on(parent: Module, name: str, new: Module | None) -> None:
        if torch.compiler.is_compiling():
            return
        site: Any = getattr(parent._modules.get(name), SITE, None)
        is_head = site and site.kind == "head" and site.is_active
        if is_head and type(new) is torch.nn.Linear and not subclass.fault_of(new, "forward"):
            subclass.install(new, "forward", site)

    register_module_module_registration_hook(pass_on)
