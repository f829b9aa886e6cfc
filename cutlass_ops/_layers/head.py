"""The gradients of a head from its logits' terms, and the loop that takes tokens in chunks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._native import native
from .._ops import registry
from .._ops import rows as _defines_scaled  # noqa: F401
from .._ops.call import call_of, ops
from .._ops.prologue import wide
from .logits import logit_terms, multiply

_CHUNK_BYTES, _FROZEN_CHUNK_BYTES = 1 << 31, 1 << 29
"""For each chunk, a head that trains adds to its whole gradient. A frozen one has none."""
_TILE_ROWS = 128


def most_rows(x: Tensor, weight: Tensor, chunk_size: int | None, is_frozen: bool) -> int:
    fitting = (_FROZEN_CHUNK_BYTES if is_frozen else _CHUNK_BYTES) // (
        weight.size(0) * x.element_size()
    )
    return chunk_size or max(1, fitting // _TILE_ROWS) * _TILE_ROWS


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


def _multiply_terms(
    x: Tensor, weight: Tensor, terms: Tensor, factors: Tensor, row_grads: Tensor | None,
    wanted: list[bool], sums: Callable[[], Sequence[Tensor]], adds: Sequence[bool], by_torch: bool,
) -> Tensor | None:  # fmt: skip
    """Gives the gradient of x. Those of the weight and the bias go into `sums`, or add to them.

    It asks for those only once the wide gradient of x is gone, since a step's memory peaks here.
    """
    terms, of_x = terms[:, : weight.size(0)], None
    with _row_factors(terms, factors, row_grads) as factors:
        if wanted[0]:
            of_x = weight.new_empty(x.shape, dtype=wide(weight))
            multiply(of_x, terms, weight, None, by_torch)
            of_x = ops._scaled.default(of_x, factors, weight.dtype)
        of_weight, of_bias = sums()
        if wanted[1]:
            scaled = ops._scaled.default(x, factors, x.dtype)
            multiply(of_weight, terms.T, scaled, of_weight if adds[0] else None, by_torch)
        if wanted[2]:
            column = factors[:, None].to(x.dtype)
            multiply(of_bias, terms.T, column, of_bias if adds[1] else None, by_torch)
    return of_x


def head_gradients(
    x: Tensor,
    weight: Tensor,
    terms: Tensor,
    factors: Tensor,
    row_grads: Tensor,
    wanted: list[bool],
    by_torch: bool,
    dtype: torch.dtype,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The `wanted` ones of x, the weight and the bias, from what `logit_terms` gave.

    The last two have `dtype`. The weight's is added to `into`, which only a direct call may give.
    """
    shape, of_weight, of_bias = _gradient_shapes(x, weight, wanted)

    @cache
    def sums() -> tuple[Tensor, Tensor]:
        first = x.new_empty(of_weight, dtype=dtype) if into is None else into
        return first, x.new_empty(of_bias, dtype=dtype)

    of_x = _multiply_terms(
        x,
        weight,
        terms.contiguous(),
        factors,
        row_grads,
        wanted,
        sums,
        [into is not None, False],
        by_torch,
    )
    return x.new_empty(shape) if of_x is None else of_x, *sums()


@registry.fake_of("_head_gradients", head_gradients)
def _fake_gradients(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    of_x, *shapes = _gradient_shapes(x, weight, others[3])
    return x.new_empty(of_x), *(x.new_empty(own, dtype=others[5]) for own in shapes)


def chunked_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    objective: list[float],
    kernel_name: str | None,
    chunk_size: int | None,
    row_grads: Tensor | None,
    wanted: list[bool],
    by_torch: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, and the `wanted` gradients. Those of the weight and the bias are wide."""
    losses, of_x, *sums = _empty_results(x, weight, wanted)
    most = most_rows(x, weight, chunk_size, wanted[0] and not wanted[1])
    chunks = max(1, -(-len(x) // most))
    step = min(most, max(1, -(-len(x) // (chunks * _TILE_ROWS))) * _TILE_ROWS)
    # float16 lacks the range to leave a factor until later.
    early = x.dtype == torch.float16
    for first in range(0, max(1, len(x)), step):
        rows = slice(first, first + step)
        grads = None if row_grads is None else row_grads[rows]
        losses[rows], terms, factors = logit_terms(
            x[rows], weight, bias, target[rows], objective, kernel_name,
            grads if early else None, any(wanted), by_torch,
        )  # fmt: skip
        late = None if early else grads
        found = _multiply_terms(
            x[rows], weight, terms, factors, late, wanted, lambda: sums, [first > 0] * 2, by_torch
        )
        if found is not None:
            of_x[rows] = found
        del terms, found
    return losses, of_x, sums[0], sums[1]


@registry.fake_of("_chunked_loss", chunked_loss)
def _fake_loss(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    call_of(x, weight.T).result_shape()
    return _empty_results(x, weight, others[6])


def _gradient_shapes(x: Tensor, weight: Tensor, wanted: list[bool]) -> list[Sequence[int]]:
    shapes = x.shape, weight.shape, (weight.size(0), 1)
    return [shape if wants else (0, 0) for shape, wants in zip(shapes, wanted, strict=True)]


def _empty_results(x: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    of_x, *others = _gradient_shapes(x, weight, wanted)
    sums = (x.new_empty(shape, dtype=wide(x)) for shape in others)
    return x.new_empty(x.size(0), dtype=wide(x)), x.new_empty(of_x), *sums
