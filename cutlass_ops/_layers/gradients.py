"""What the backward passes that are in Python share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import native


def asked_for(ctx: Any) -> tuple[bool, ...]:
    """In `backward`: `needs_input_grad`, less the inputs that `autograd.grad` did not ask for."""
    return tuple(native.gradients_asked_for(ctx.needs_input_grad))


def factors_needed(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each serves only the other's gradient."""
    wants_x, wants_weight, *_ = ctx.needs_input_grad
    return x if wants_weight else None, weight if wants_x else None


def differentiated(
    function: Callable[..., Tensor], tensors: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Gradients that have derivatives themselves, from running an unfused `function` again."""
    # Views, so that one tensor in two slots gets each slot's gradient once.
    leaves: list[Any] = [own if own is None else own.view_as(own) for own in tensors]
    asked = [leaf for leaf, wants in zip(leaves, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(function(*leaves), asked, grad, create_graph=True))
    return [next(found) if wants else None for wants in wanted]
