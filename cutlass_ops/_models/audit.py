"""Notices the sites that training goes around, which cannot report that themselves."""

from typing import Any

import torch
from torch import Tensor

from .site import SITE, Group


def after_backward_through(results: Any, group: Group) -> None:
    """A trainer may use the head's weight without calling it. The last site before the head calls
    this, since its result gets a gradient either way."""
    results = results if isinstance(results, tuple | list) else [results]
    node = next((own.grad_fn for own in results if isinstance(own, Tensor) and own.grad_fn), None)
    # A checkpoint's second pass comes after the head.
    if node is None or torch._C._current_graph_task_id() != -1:
        return
    # From the call before, in case this site runs after the head.
    before, group.head_calls_seen = group.head_calls_seen, group.head_calls[0]

    def check(grads: Any) -> None:
        find_unreachable(group)
        for site in group.sites if group.head_calls[0] == before else ():
            if site.kind == "head" and site.is_active and not site.is_guess:
                site.count("the loss did not call it, as a trainer's own head may not", True)

    node.register_prehook(check)


def find_unreachable(group: Group, model: torch.nn.Module | None = None) -> None:
    """Those that have fallen behind all others, and for a reason. With `model`, more are found."""
    lost = {}
    present = None if model is None else set(model.modules())
    for site in group.sites:
        module = site.module and site.module()
        if not (site.is_active and site.module):
            continue
        if module is None or (present is not None and module not in present):
            # To merge an adapter takes its layer away, which is no loss.
            if site.kind == "lora":
                site.is_guess = True
                continue
            lost[site] = "its module has been replaced"
        elif site.method in vars(module) or vars(module).get(SITE) is not site:
            lost[site] = f"another tool has replaced its {site.method}"
    if not lost:
        return
    least = min((own.entered for own in group.sites if own.entered and own not in lost), default=0)
    for site, reason in lost.items():
        if site.entered < least and site.bypass != reason:
            site.count(reason, True)
