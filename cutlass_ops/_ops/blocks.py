"""The operands of the FP8 layers: e4m3 values with block scales, in one layout or in both."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import native
from . import registry
from .call import ops
from .quantize import BLOCK, STEP, empty_quantized, fill_in_steps, readable

_BLOCKS = "1x128", "128x128", "marked"
"""As `Blocks` of csrc/kernels/passes/quantize.h."""


def _in_blocks(
    sources: Sequence[Tensor], activation: str | None, plain: str | None, transposed: str | None,
    picks: Tensor | None = None, factors: Tensor | None = None, gain: Tensor | None = None,
    gain_offset: float = 0.0,
) -> list[Tensor]:  # fmt: skip
    """The values and scales of a matrix, and then of its transpose, from one read of it.

    Args:
        sources: The matrix, in parts from top to bottom. With an activation, the two inputs of a
            gate, whose result is the matrix. With the gradient of that as a third, the gradients of
            both inputs are, side by side. Each part starts a new block, after zeros.
        plain: The scaling of the matrix as it is, or None to leave that out; and so `transposed`.
        picks: Of a single source, the row for each of the matrix's, or -1 for zeros.
        factors: Multiply each row of the matrix, and `gain_offset + gain` each column.
    """
    shape, corners = _layout(sources, activation, picks)
    results = _empty_results(sources[0], shape, plain, transposed)
    found = [own for result in results if result for own in result[:2]]
    weighting = picks, factors, gain, gain_offset
    if not sources[0].is_cuda:
        matrix = sources[0].new_zeros(shape)
        parts = [_weighted(own, *weighting) for own in _gated(sources, activation)]
        for own, (row, col) in zip(parts, corners, strict=True):
            matrix[row : row + own.size(0), col : col + own.size(1)] = own
        for own, result in zip((matrix, matrix.T), results, strict=True):
            if result:
                fill_in_steps(own, result[0], result[1], _BLOCKS[result[2]])
        return found

    axis = int(activation is not None)
    if any(own.size(axis) % BLOCK for own in sources[: len(corners) - 1]):
        torch._foreach_zero_(found)
    if gain is not None and gain.size(0) % STEP:
        weighting = picks, factors, F.pad(gain, (0, -gain.size(0) % STEP)), gain_offset
    targets = [
        [result and (*result, *own) for result, own in zip(results, (at, at[::-1]), strict=True)]
        for at in corners
    ]
    if activation and sources[0].element_size() == 2:
        given = [readable(own, True) for own in sources]
        native.quantize(given, activation, list(chain(*targets)), None, False, weighting)
    else:
        for own, target in zip(_gated(sources, activation), targets, strict=True):
            native.quantize([readable(own, True)], None, target, None, False, weighting)
    return found


@registry.fake_of("_in_blocks", _in_blocks)
def _fake_in_blocks(
    sources: Sequence[Tensor], activation: str | None, plain: str | None, transposed: str | None,
    picks: Tensor | None = None, *weighting: Any,
) -> list[Tensor]:  # fmt: skip
    results = _empty_results(sources[0], _layout(sources, activation, picks)[0], plain, transposed)
    return [own for result in results if result for own in result[:2]]


def in_whole_blocks(extent: int) -> int:
    return (extent + BLOCK - 1) // BLOCK * BLOCK


def _layout(
    sources: Sequence[Tensor], activation: str | None, picks: Tensor | None
) -> tuple[tuple[int, int], list[tuple[int, int]]]:
    """The shape of the matrix, and where each part starts."""
    rows, cols = (sources[-1] if picks is None else picks).size(0), sources[0].size(1)
    if activation is None:
        starts = list(accumulate((in_whole_blocks(own.size(0)) for own in sources[:-1]), initial=0))
        return (starts[-1] + rows, cols), [(own, 0) for own in starts]
    starts = [0, in_whole_blocks(cols)][: len(sources) - 1]
    return (rows, starts[-1] + cols), [(0, own) for own in starts]


def _empty_results(
    like: Tensor, shape: Sequence[int], plain: str | None, transposed: str | None
) -> list[Any]:
    # The kernel sees the padding of the columns as rows of the transpose.
    forms = [(plain, shape, 0), (transposed, shape[::-1], -shape[1] % STEP)]
    return [
        (*empty_quantized(like, own, torch.float8_e4m3fn, scaling, spare), _BLOCKS.index(scaling))
        if scaling
        else None
        for scaling, own, spare in forms
    ]


def _gated(sources: Sequence[Tensor], activation: str | None) -> Sequence[Tensor]:
    if activation is None:
        return sources
    wide = [own.float() for own in sources]
    name, accumulators, inputs = ("dgate", wide[2:], wide[:2]) if wide[2:] else ("gate", wide, [])
    with torch.no_grad():
        results = ops._epilogue.default(name, accumulators, inputs, activation)
    return [own.to(sources[0].dtype) for own in results]


def _weighted(
    x: Tensor, picks: Tensor | None, factors: Tensor | None, gain: Tensor | None, offset: float
) -> Tensor:
    rows = x if picks is None else F.pad(x, (0, 0, 0, 1))[picks]
    if factors is not None:
        rows = rows * (factors if picks is None else factors.masked_fill(picks < 0, 0))[:, None]
    return (rows if gain is None else rows * (gain.float() + offset)).to(x.dtype)
