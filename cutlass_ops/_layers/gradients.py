"""What the backward passes that are in Python share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import native


def asked_for(ctx: Any) -> tuple[bool, ...]:
    """In `backward`: `needs_input_grad`, less the inputs that `autograd.grad` did not ask for."""
    return tuple(native.gradients_asked_for(ctx.needs_input_grad))


def dtype_for(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Of a weight's gradient. A float32 one is not rounded to the dtype of its products."""
    return weight.dtype if weight.dtype == torch.float32 else dtype


class Destination(NamedTuple):
    """Where a weight's gradient goes."""

    dtype: torch.dtype
    leaf: Tensor | None = None
    """The weight, if the backward pass may itself add to its `.grad`, and give nothing."""

    @staticmethod
    def of_input(place: int, dtype: torch.dtype) -> "Destination":
        """In `backward`, for the tensor at that place among the inputs."""
        leaf = None if torch.compiler.is_compiling() else native.input_to_add_to(place)
        suits = leaf is not None and leaf.dtype == getattr(leaf, "grad_dtype", dtype) == dtype
        return Destination(dtype, leaf if suits else None)

    @property
    def grad(self) -> Tensor | None:
        return None if self.leaf is None else self.leaf.grad

    def deliver(self, grad: Tensor | None) -> Tensor | None:
        """Gives what is left for autograd. The first gradient of a tied head is `.grad` at once,
        so that the embedding can add its few rows there."""
        if grad is None or self.leaf is None or self.leaf.grad is not None:
            return grad
        self.leaf.grad = grad.to(self.dtype)
        return None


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
