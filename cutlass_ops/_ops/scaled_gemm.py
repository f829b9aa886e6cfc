"""The product of 8-bit operands and their scales."""

from typing import Any

import torch
from torch import Tensor

from .._native import native
from . import prologue
from .call import call_of, ops, within_int64
from .prologue import FLOATS
from .underived import underived


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    c: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_sums: bool = False,
    kernel: str | None = None,
    split_k: int | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Computes `(a * a_scale) @ (b * b_scale) + c`. It has no derivative: backward is an error.

    Args:
        a: Shape (M, K), of float8_e4m3fn, float8_e5m2 or int8. Fastest if it is row-major.
        b: Shape (K, N), of FP8 if `a` is, and else of int8. Fastest if it is column-major.
        a_scale: float32, and so is `b_scale`. Each dimension is 1, its operand's extent, or that
            extent over 128 rounded up. With int8, both may be None.
        c: Broadcasts to the result. Fastest if it has the result's dtype.
        out_dtype: bfloat16, float16 or float32; or int32, with no scales.
        fast_sums: Lets FP8 sums stay in the tensor cores, which keep only about 14 bits.
        kernel: As in `gemm`, and so is `split_k`, which int8 ignores.
        offsets: Makes it a product of groups, with the shapes of `grouped_gemm` and `c` as its
            bias. If `b` has a matrix for each group, so has `b_scale`.
    """
    if prologue.has_proxy(a, b, a_scale, b_scale, c, offsets):
        options: dict[str, Any] = {"fast_sums": fast_sums, "kernel": kernel, "split_k": split_k}
        return prologue.recorded(
            scaled_gemm, a, b, a_scale, b_scale, c, out_dtype=out_dtype, offsets=offsets, **options
        )
    given = {"a_scale": a_scale, "b_scale": b_scale, "c": c}
    prologue.check_tensors("scaled_gemm", given | {"offsets": offsets}, a=a, b=b)
    inputs = a, b, a_scale, b_scale, c
    a, b, a_scale, b_scale, c = map(_detached, inputs)
    dtype = out_dtype
    if c is not None and c.dtype != out_dtype and c.dtype in FLOATS and out_dtype in FLOATS:
        c, dtype = c.float(), torch.float32
    result: Tensor = ops._scaled_gemm.default(
        a, b, a_scale, b_scale, c, dtype, fast_sums, kernel, within_int64(split_k), offsets
    )
    return underived(result.to(out_dtype), *inputs)


def _detached(tensor: Any) -> Any:
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


@torch.library.register_fake("cutlass_ops::_scaled_gemm")
def _scaled_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    c: Tensor | None,
    out_dtype: torch.dtype,
    fast_sums: bool = False,
    kernel_name: str | None = None,
    split_k: int | None = None,
    offsets: Tensor | None = None,
    marked: bool = False,
) -> Tensor:
    scaled = native.Scaled(a_scale, b_scale)
    shape = call_of(a, b, c, out_dtype=out_dtype, scaled=scaled, offsets=offsets).result_shape()
    return a.new_empty(shape, dtype=out_dtype)
