"""What the ops do to meta and fake tensors, which is all that torch.compile needs."""

from typing import Any

import torch
from torch import Tensor

from ._native import native


def call_of(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    kernel: str | None = None,
    split_k: int | None = None,
    stream: torch.Stream | None = None,
) -> Any:
    return native.Call(a, b, c, alpha, beta, out_dtype, precision, kernel, split_k)


@torch.library.register_fake("cutlass_ops::gemm")
def _gemm(a: Tensor, *rest: Any, **options: Any) -> Tensor:
    shape = call_of(a, *rest, **options).result_shape()
    return a.new_empty(shape, dtype=options.get("out_dtype") or a.dtype)


@torch.library.register_fake("cutlass_ops::_gemm_out")
def _gemm_out(out: Tensor, *rest: Any, out_dtype: torch.dtype | None = None, **options: Any) -> None:
    call_of(*rest, out_dtype=out_dtype or out.dtype, **options).check_out(out)
