"""The two ops of a head, which take its tokens in chunks: one keeps terms, and one multiplies them.

Both begin with x, the weight, the bias, whether each token counts, the name of an objective, its
further tensors and its numbers, a kernel for the logits, whether torch multiplies, and a chunk's
most rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import native
from .._ops import registry
from .._ops.call import call_of, ops
from .._ops.prologue import wide
from .chunk import Chunk, Order, Terms, empty_terms, picked, picked_rows, places_of
from .logits import MEAN_LOGIT, entropy_terms, loss_terms
from .teacher import divergence_terms

TILE_ROWS = 128


class _Kind(NamedTuple):
    terms_of: Callable[..., Terms]
    values: int
    """For each token."""


_KINDS = {
    "loss": _Kind(loss_terms, 1),
    "logprobs": _Kind(partial(loss_terms, has_statistics=True), MEAN_LOGIT + 1),
    "entropy": _Kind(entropy_terms, 1),
    "divergence": _Kind(divergence_terms, 2),
}


def _spans(first: int, end: int, most: int) -> list[slice]:
    """Of about one size."""
    count = max(1, -(-(end - first) // most))
    step = min(most, max(1, -(-(end - first) // (count * TILE_ROWS))) * TILE_ROWS)
    return [slice(own, min(own + step, end)) for own in range(first, end, step)]


def _in_tokens_order(parts: list[Tensor], counts: Tensor) -> Tensor:
    values = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return picked(values, places_of(counts)).contiguous()


def logit_terms(
    x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor,
    kind: str, others: list[Tensor | None], objective: list[float],
    kernel_name: str | None, by_torch: bool, most_rows: int,
    kept_rows: int, headroom: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each token's values, and the terms and the factors of the first `kept_rows` in the order.

    Float16 terms are `headroom` times the gradient, since they would underflow.
    """
    order = Order(counts, weight, kernel_name, by_torch)
    parts, kept = [], None
    for rows in [slice(0, kept_rows)] * bool(kept_rows) + _spans(kept_rows, len(x), most_rows):
        chunk, is_kept = order.chunk(rows), rows.start < kept_rows
        scales = is_kept and x.dtype == torch.float16
        early = x.new_full([kept_rows], headroom, dtype=torch.float32) if scales else None
        head = picked_rows(x, chunk.order), weight, bias
        found: Any = _KINDS[kind].terms_of(chunk, head, others, objective, early, is_kept)
        parts.append(found.values)
        if is_kept:
            kept = found.terms, found.factors / headroom if scales else found.factors
    if kept:
        return _in_tokens_order(parts, counts), *kept
    values, terms, factors = _empty_kept(x, weight, kind, 0)
    return _in_tokens_order(parts, counts) if parts else values, terms, factors


@registry.fake_of("_logit_terms", logit_terms)
def _fake_terms(
    x: Tensor, weight: Tensor, bias: Any, counts: Tensor, kind: str, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, kept_rows, _headroom = others
    return _empty_kept(x, weight, kind, kept_rows)


def _empty_kept(x: Tensor, weight: Tensor, kind: str, kept: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = call_of(x, weight.T).result_shape()[0]
    values = x.new_empty(_KINDS[kind].values, rows, dtype=wide(x))
    return values, empty_terms(x[:kept], weight.size(0)), values.new_empty(kept)


@contextmanager
def _row_factors(terms: Tensor, factors: Tensor, row_grads: Tensor | None) -> Iterator[Tensor]:
    """`factors * row_grads`. Where that would underflow, the terms take a share for the block."""
    if row_grads is None or not (terms.is_cuda and terms.dtype == torch.bfloat16):
        yield factors if row_grads is None else factors * row_grads
        return
    factors, row_grads = factors.contiguous(), row_grads.contiguous()
    products = torch.empty_like(factors)
    native.balance_terms(terms, factors, row_grads, products)
    try:
        yield products
    finally:
        native.balance_terms(terms, factors, row_grads, None)


class _Gradients:
    """Of x, the weight and the bias, as the chunks add to them."""

    def __init__(
        self, x: Tensor, weight: Tensor, counts: Tensor, wanted: Sequence[bool],
        dtypes: Sequence[torch.dtype | None], into: Tensor | None,
    ) -> None:  # fmt: skip
        self._x, self._weight, self._counts, self._wanted = x, weight, counts, wanted
        self._shapes, self._dtypes = _gradient_shapes(x, weight, wanted), dtypes
        self._adds, self._factors = [into is not None, False], list[Tensor]()
        self.found: list[Any] = [x.new_empty(self._shapes[0], dtype=wide(x)), into, None]

    def add(self, chunk: Chunk, rows: slice, terms: Tensor, factors: Tensor, is_late: bool) -> None:
        """`is_late` tells that the factors may be too small for float16."""
        x, weight, found = self._x, self._weight, self.found
        if self._wanted[0]:
            self._add_to_x(chunk, rows, terms[:, : len(weight)], factors)
        if is_late and x.dtype == torch.float16 and any(self._wanted[1:]):
            terms, factors = (
                ops._scaled.default(terms, factors, x.dtype),
                (chunk.order >= 0).float(),
            )
        # Only now that the wide gradient of x may be gone, since a step's memory peaks here.
        for place in (1, 2):
            if found[place] is None:
                found[place] = x.new_empty(self._shapes[place], dtype=self._dtypes[1])
            if not self._wanted[place]:
                continue
            scaled = (
                picked_rows(x, chunk.order, factors)
                if place == 1
                else torch.where(chunk.order >= 0, factors, 0)[:, None].to(x.dtype)
            )
            chunk.wgrad(found[place], terms[:, : len(weight)], scaled, self._adds[place - 1])
            self._adds[place - 1] = True

    def _add_to_x(self, chunk: Chunk, rows: slice, terms: Tensor, factors: Tensor) -> None:
        chunk.dgrad(self.found[0][rows], terms, self._weight)
        if self._dtypes[0] is None:
            self.found[0][rows].mul_(factors[:, None])
            return
        self._factors.append(factors)
        if rows.stop == len(self._x):
            places = places_of(self._counts)
            whole = torch.cat(self._factors) if rows.start else factors
            self.found[0] = picked_rows(self.found[0], places, whole[places], self._dtypes[0])


def chunked_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, counts: Tensor,
    kind: str, others: list[Tensor | None], objective: list[float],
    kernel_name: str | None, by_torch: bool, most_rows: int,
    row_grads: Tensor | None, wanted: list[bool], dtype: torch.dtype | None,
    terms: Tensor | None, factors: Tensor | None, into: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Each token's values, and the `wanted` gradients of x, the weight and the bias.

    With no `dtype` they are wide, and that of x is in the order. With one, this is a backward pass:
    it gives no values, and takes any `terms` and `factors` that `logit_terms` has kept. If those
    are all, the last two gradients have that dtype, and only a direct call may add one `into` a
    tensor.
    """
    if not len(x):
        empty = _empty_results(x, weight, kind, wanted, dtype, terms)
        return tuple(own.zero_() for own in empty)  # type: ignore[return-value]
    order = Order(counts, weight, kernel_name, by_torch)
    dtypes = dtype and x.dtype, _dtype_of_sums(x, dtype, terms)
    gradients, parts = _Gradients(x, weight, counts, wanted, dtypes, into), []
    grads = row_grads if row_grads is None else picked(row_grads, order.tokens)
    kept = 0 if terms is None else len(terms)
    for rows in [slice(0, kept)] * bool(kept) + _spans(kept, len(x), most_rows):
        chunk, late = order.chunk(rows), grads if grads is None else grads[rows]
        found: Any = Terms(x, terms, factors)  # type: ignore[arg-type]
        if rows.start >= kept:
            # float16 lacks the range to leave a factor until later.
            early, late = (late, None) if x.dtype == torch.float16 else (None, late)
            head = picked_rows(x, chunk.order), weight, bias
            found = _KINDS[kind].terms_of(chunk, head, others, objective, early, True)
            parts.append(found.values)
            del head
        with _row_factors(own := found.terms.contiguous(), found.factors, late) as products:
            gradients.add(chunk, rows, own, products, late is not None)
        del found, own
    values = x.new_empty(0, dtype=wide(x)) if dtype else _in_tokens_order(parts, counts)
    of_x, of_weight, of_bias = gradients.found
    return values, of_x if wanted[0] else of_x.to(dtypes[0] or of_x.dtype), of_weight, of_bias


@registry.fake_of("_chunked_loss", chunked_loss)
def _fake_loss(
    x: Tensor, weight: Tensor, bias: Any, counts: Tensor, kind: str, others: Any, objective: Any,
    kernel_name: Any, by_torch: bool, most_rows: int, row_grads: Any, wanted: list[bool],
    dtype: torch.dtype | None, terms: Tensor | None, *rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    return _empty_results(x, weight, kind, wanted, dtype, terms)


def _empty_results(
    x: Tensor, weight: Tensor, kind: str, wanted: Sequence[bool], dtype: torch.dtype | None,
    terms: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    rows = call_of(x, weight.T).result_shape()[0]
    shapes = (0,) if dtype else (_KINDS[kind].values, rows), *_gradient_shapes(x, weight, wanted)
    dtypes = wide(x), x.dtype if dtype else wide(x), *[_dtype_of_sums(x, dtype, terms)] * 2
    return tuple(x.new_empty(own, dtype=it) for own, it in zip(shapes, dtypes, strict=True))


def keeps_all(x: Tensor, terms: Tensor | None) -> bool:
    """Never for a dynamic number of rows, which to compare would tie the graph to one answer."""
    return terms is not None and isinstance(x.size(0), int) and terms.size(0) == x.size(0)


def _dtype_of_sums(x: Tensor, dtype: torch.dtype | None, terms: Tensor | None) -> torch.dtype:
    return dtype if dtype and keeps_all(x, terms) else wide(x)


def _gradient_shapes(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Sequence[int]]:
    shapes = x.shape, weight.shape, (weight.size(0), 1)
    return [shape if wants else (0, 0) for shape, wants in zip(shapes, wanted, strict=True)]
