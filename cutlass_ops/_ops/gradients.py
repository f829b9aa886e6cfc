"""What the layers' backward passes share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import native
from .call import ops

_LEAST_ROWS_TO_MULTIPLY = 2048


def asked_for(ctx: Any) -> tuple[bool, ...]:
    """In `backward`: `needs_input_grad`, less the inputs that `autograd.grad` did not ask for."""
    return tuple(native.gradients_asked_for(ctx.needs_input_grad))


def factors_needed(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each serves only the other's gradient."""
    wants_x, wants_weight, *_ = ctx.needs_input_grad
    return x if wants_weight else None, weight if wants_x else None


def plus(grad: Any, other: Tensor | None) -> Any:
    return grad if other is None else grad + other


def of_product(
    wanted: tuple[bool, ...], grad: Tensor | None, x: Tensor, weight: Tensor
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    return (
        ops.gemm.default(grad, weight) if wanted[0] else None,
        ops.gemm.default(grad.T, x) if wanted[1] else None,
        column_sums(grad) if wanted[2] else None,
    )


def differentiated(
    function: Callable[..., Tensor], tensors: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Gradients that have derivatives themselves, from running an unfused `function` again."""
    # Views, so that one tensor in two slots gets each slot's gradient once.
    leaves: list[Any] = [own if own is None else own.view_as(own) for own in tensors]
    asked = [leaf for leaf, wants in zip(leaves, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(function(*leaves), asked, grad, create_graph=True))
    return [next(found) if wants else None for wants in wanted]


def column_sums(grad: Tensor) -> Tensor:
    """A product with ones reads a tall matrix at the memory's rate, and `sum` at far less."""
    rows, cols = grad.shape
    # A dynamic number of rows counts as many: to compare it would tie the graph to one answer.
    is_short = isinstance(rows, int) and rows < _LEAST_ROWS_TO_MULTIPLY
    if is_short or not (
        grad.is_cuda and grad.element_size() == 2 and cols % 8 == 0 and grad.is_contiguous()
    ):
        return grad.sum(0)
    sums: Tensor = ops.gemm.default(grad.new_ones(1, rows), grad)
    return sums.squeeze(0)
