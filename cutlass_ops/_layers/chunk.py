"""Some of a head's tokens, from an order that has the ignored ones last.

Only the GPU knows how many count. Its products stop there, so the others cost nothing, and no
result of theirs is written: see csrc/core/bound.h.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._configure import BATCH_INVARIANT
from .._ops.call import ops
from .._ops.prologue import wide

LEAST_BOUNDED_WEIGHT = 1 << 21
"""The gradient of a smaller one needs slices of K to fill the GPU, which a bound rules out."""
_PADDING = 64
"""Rows of logits start on cache lines, whatever the vocabulary's size."""
_SLICES_BYTES, _MOST_SLICES, _LEAST_SLICE = 1 << 28, 8, 1024


def places_of(counts: Tensor) -> Tensor:
    """Of each token in the order, or -1 if it is ignored."""
    return torch.where(counts, counts.cumsum(0, dtype=torch.int32), 0) - 1


def order_of(counts: Tensor) -> Tensor:
    """The tokens that count, and then -1 for each of the others."""
    return torch.nonzero_static(counts, size=len(counts)).view(-1).int()


def picked(values: Tensor, places: Tensor) -> Tensor:
    """Along the last axis, with 0 for a place of -1."""
    return F.pad(values, (0, 1))[..., places]


def picked_rows(
    matrix: Tensor, places: Tensor, factors: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Likewise, each times its factor. A row that is not named may hold NaN."""
    factors = factors if factors is None else factors[:, None]
    rows: Tensor = ops._summed.default(matrix.contiguous(), places[:, None], factors, dtype)
    return rows


def padded_bias(bias: Tensor | None) -> Tensor | None:
    return bias if bias is None else F.pad(bias, (0, _PADDING))[..., :-_PADDING]


def empty_terms(x: Tensor, vocabulary: int, dtype: torch.dtype | None = None) -> Tensor:
    columns = (vocabulary + _PADDING - 1) // _PADDING * _PADDING
    return x.new_empty(x.size(0), columns, dtype=dtype)


class Chunk(NamedTuple):
    order: Tensor
    bound: Tensor | None
    """How many of its rows count, if its products are to stop there."""
    kernel: str | None
    """For the logits."""
    by_torch: bool

    def multiply(
        self, out: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None, kernel: str | None = None
    ) -> None:
        """`out = a @ b + c`, in the dtype of `out` and for all rows."""
        if self.by_torch:
            wider: Any = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
            product: Any = torch.mm if c is None else partial(torch.addmm, c)
            product(a, b, **wider, out=out)
        elif c is out:
            ops._add_product.default(out, a, b, kernel)
        else:
            ops._gemm_out.default(out, a, b, c, kernel_name=kernel)

    def wide_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        sums = empty_terms(x, len(weight), wide(x))[:, : len(weight)]
        if self.bound is None:
            self.multiply(sums, x, weight.T, bias)
        else:
            ops._bounded_product.default(sums, x, weight.T, padded_bias(bias), self.bound, False)
        return sums

    def dgrad(self, out: Tensor, terms: Tensor, weight: Tensor) -> None:
        """A few rows have too few tiles for the GPU, so it may take K in slices."""
        if self.bound is None:
            return self.multiply(out, terms, weight)
        room = min(_SLICES_BYTES // out.nbytes, len(weight) // _LEAST_SLICE, _MOST_SLICES)
        slices = 1 if BATCH_INVARIANT.value else max(1, room)
        ops._bounded_product.default(out, terms, weight, None, self.bound, False, None, slices)

    def wgrad(self, out: Tensor, terms: Tensor, x: Tensor, adds: bool) -> None:
        if self.bound is None:
            return self.multiply(out, terms.T, x, out if adds else None)
        ops._bounded_product.default(out, terms.T, x, out if adds else None, self.bound, True)


class Order:
    def __init__(self, counts: Tensor, weight: Tensor, kernel: str | None, by_torch: bool) -> None:
        self.tokens, self._others = order_of(counts), (kernel, by_torch)
        suits = weight.is_cuda and weight.element_size() == 2 and not by_torch
        is_bounded = suits and len(counts) and weight.numel() >= LEAST_BOUNDED_WEIGHT
        self._count = counts.sum(dtype=torch.int32) if is_bounded else None

    def chunk(self, rows: slice) -> Chunk:
        bound = self._count
        if bound is not None:
            # The first chunk writes the weight's gradient, even if no token counts.
            bound = bound - rows.start if rows.start else bound.clamp_min(1)
        return Chunk(self.tokens[rows], bound, *self._others)


class Terms(NamedTuple):
    """What an objective makes of a chunk's logits."""

    values: Tensor
    """For each row its loss, and any further values, as (values, rows)."""
    terms: Tensor | None
    """Padded. A row of them times its factor is the gradient of its sums."""
    factors: Tensor
