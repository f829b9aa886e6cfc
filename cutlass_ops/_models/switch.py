"""Gives one module another `forward`, which steps aside whenever its premises no longer hold."""

import inspect
from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch.fx import Proxy
from torch.nn import Module

from .expression import Skip, has_replaced_forward

Forward = Callable[..., Any]
Settings = tuple[tuple[str, Any], ...]
_MARK = "_is_fused_by_cutlass_ops"


def check_replaceable(module: Module) -> None:
    if has_replaced_forward(module):
        ours = _MARK in vars(module)
        raise Skip("it is optimized already" if ours else "another tool has replaced its forward")


def replace(module: Module, fused: Forward, settings: Settings) -> MethodType:
    """`settings` are attributes that `fused` takes for granted."""
    forward = MethodType(_switched(fused, type(module).forward, settings), module)
    vars(module).update({"forward": forward, _MARK: True})
    return forward


def restore(forward: MethodType) -> None:
    attributes = vars(forward.__self__)
    # A tool that has wrapped it since keeps its wrapper, and the mark alone turns it off.
    attributes.pop(_MARK, None)
    if getattr(attributes.get("forward"), "__func__", None) is forward.__func__:
        del attributes["forward"]


@cache
def _switched(fused: Forward, original: Forward, settings: Settings) -> Forward:
    # By this name, a pickled model gets the forward of its class and needs nothing of ours.
    def forward(module: Module, *arguments: Any, **options: Any) -> Any:
        current = type(module).forward
        holds = (
            getattr(module, _MARK, False)
            and current is original
            and all(getattr(module, name) == value for name, value in settings)
            and not any(isinstance(own, Proxy) for own in arguments)
            and not torch.jit.is_tracing()  # type: ignore[attr-defined]
        )
        return (fused if holds else current)(module, *arguments, **options)

    # Trainer and generate read it.
    vars(forward)["__signature__"] = inspect.signature(original)
    return forward
