"""Passes over the rows of a matrix, with one rounding, and with no wide copy on the GPU."""

import torch
from torch import Tensor

from .._native import native
from . import registry


def _scaled(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """By a factor for each row, or by one for all."""
    result: Tensor = _fake_scaled(matrix, factors, dtype)
    if matrix.is_cuda and native.sum_rows(matrix, factors, None, result):
        return result
    return torch.mul(matrix, factors.reshape(factors.numel(), 1), out=result)


@registry.fake_of("_scaled", _scaled)
def _fake_scaled(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.new_empty(matrix.shape, dtype=dtype)


def summed_in_steps(matrix: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    """For each row of `places`, the sum of the rows that it names, each times its wide factor.

    A negative place is skipped.
    """
    terms = matrix[places] * factors.masked_fill(places < 0, 0)[..., None]
    terms = terms.masked_fill(places[..., None] < 0, 0)
    # In their order: that of torch's sum depends on the number of rows.
    return sum(terms.unbind(1), terms[:, :0].sum(1)).to(matrix.dtype)


def _summed(
    matrix: Tensor, places: Tensor, factors: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """With no factors, each row of `places` names one row, which is copied, or else gives zeros."""
    result: Tensor = _fake_summed(matrix, places, factors, dtype)
    if matrix.is_cuda and native.sum_rows(matrix, factors, places, result):
        return result
    if factors is None:
        return result.copy_(matrix[places.flatten()].masked_fill_(places < 0, 0))
    return result.copy_(summed_in_steps(matrix, places, factors))


@registry.fake_of("_summed", _summed)
def _fake_summed(
    matrix: Tensor, places: Tensor, factors: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    return matrix.new_empty(places.size(0), matrix.size(1), dtype=dtype)
