"""Products whose rows, or whose sums, are divided into groups by offsets on the device.

The derivatives are in C++, where they also serve torch.func.
"""

from typing import Any

import torch
from torch import Tensor

from . import prologue
from .call import call_of, ops


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """One product for each group: (T, K) @ (G, K, N) -> (T, N), or (M, T) @ (T, N) -> (G, M, N).

    Args:
        offsets: Where each group ends along T, as G values of int32 on the operands' device. One
            under the one before counts as that, and one over T as T. What lies past the last is
            ignored, and such rows of the result are 0.
        bias: Shape (G, N), added to each row of its group's result.
        out_dtype: As in `gemm`, and so is `kernel`.
    """
    options: dict[str, Any] = {"bias": bias, "out_dtype": out_dtype, "kernel": kernel}
    if prologue.has_proxy(a, b, offsets, bias):
        return prologue.recorded(grouped_gemm, a, b, offsets, **options)
    prologue.check_tensors("grouped_gemm", {"bias": bias}, a=a, b=b, offsets=offsets)
    a, b, bias = prologue.autocast(a, b, bias)
    result: Tensor = ops._grouped.default(a, b, offsets, bias, out_dtype, kernel)
    return result


@torch.library.register_fake("cutlass_ops::_grouped")
def _grouped(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel_name: str | None = None,
) -> Tensor:
    shape = call_of(a, b, bias, out_dtype=out_dtype, offsets=offsets).result_shape()
    return a.new_empty(shape, dtype=out_dtype or a.dtype)
