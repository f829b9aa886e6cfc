"""An embedding whose backward pass touches only the rows that it looked up, where it can."""

from typing import Any

import torch
from torch import Tensor

from .._ops import prologue
from .gradients import Destination

_LEAST_ROWS_FOR_A_TOKEN = 4
"""With fewer, a whole gradient costs no more than the passes over the tokens' rows."""
_aten = torch.ops.aten


def embedding(weight: Tensor, ids: Tensor, padding: int) -> Tensor:
    """As `torch.embedding`."""
    has_few = ids.numel() * _LEAST_ROWS_FOR_A_TOKEN <= len(weight)
    if not (has_few and prologue.needs_graph(weight)) or prologue.is_transformed(weight):
        result: Tensor = _aten.embedding.default(weight, ids, padding)
    else:
        result = _Embedding.apply(weight, ids, padding)
    return result


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.padding = len(weight), padding
        result: Tensor = _aten.embedding.default(weight, ids, padding)
        # For ids of several axes that is a view, which could not be changed in place.
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None, None]:
        (grad,), (ids,) = grads, ctx.saved_tensors
        whole = Destination.of_input(0, grad.dtype).grad
        if whole is None:
            return _sums(grad, ids, ctx.rows, ctx.padding), None, None
        ids, count = ids.flatten(), ids.numel()
        # Tokens of one id share a place, and so each writes the same sum back.
        places = torch.searchsorted(ids.sort().values, ids)
        if ctx.padding >= 0:
            places.masked_fill_(ids == ctx.padding, count)
        sums = _sums(prologue.rows_of(grad), places, count + 1, count)
        whole.index_copy_(
            0, ids.long(), whole.index_select(0, ids).add_(sums.index_select(0, places))
        )
        return None, None, None


def _sums(grad: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    sums: Tensor = _aten.embedding_dense_backward.default(grad, ids, rows, padding, False)
    return sums
