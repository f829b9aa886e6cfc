"""Checks a result against float64, with torch's own error as the yardstick."""

import math

import torch
from torch import Tensor

from .._measure.case import Case, Operands

TOLERANCE = 0.02
"""Of two results, relative to their norm: a few roundings of bfloat16."""


def fp8_tolerance(products: int) -> float:
    """For so many in a chain. Rounding both operands of one to e4m3 costs 3.8%."""
    return 0.05 * math.sqrt(products)


def is_near(expected: Tensor, result: Tensor, tolerance: float = TOLERANCE) -> bool:
    """For work of several steps, which has no exact reference."""
    return bool((result - expected).float().norm() <= tolerance * expected.float().norm())


class Yardstick:
    """Allows twice torch's largest error, and one rounding."""

    def __init__(self, case: Case, operands: Operands) -> None:
        self._exact = case.exactly(*operands)
        theirs = case.with_torch(*operands)
        step = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0
        rounding = step * float(self._exact.abs().max())
        # In float64 the reference is torch's own result, and as inexact as any other order of sums.
        error = rounding * math.sqrt(case.k) / 4 if case.out == "fp64" else self.error(theirs)
        self.allowed = (4 if case.dtype == "tf32x3" else 2) * error + rounding
        if "out_dtype" in case.scalars:
            # torch's error then depends on how it slices K. See docs/numerics.md; mixed signs stay
            # under a quarter of the bound there.
            self.allowed = max(self.allowed, rounding * (case.k + 32) / 32)

    def error(self, result: Tensor) -> float:
        return float((self._exact - result).abs_().max())

    def accepts(self, result: Tensor) -> bool:
        return result.shape == self._exact.shape and self.error(result) <= self.allowed
