"""A matrix times its own transpose. Its derivatives are in C++, and also serve torch.func."""

from typing import Any

import torch
from torch import Tensor

from . import prologue
from .call import Precision, call_of, ops


def gram(
    x: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    out_dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * x @ x.mT + beta * c`, from one triangle. Without `c` it is exactly symmetric.

    Args:
        x: Shape (..., M, K), with any strides.
        c: Broadcasts to (..., M, M), and need not be symmetric.
        alpha: As in `gemm`, and so are the others.
    """
    if prologue.has_proxy(x, c):
        options: dict[str, Any] = {"out_dtype": out_dtype, "precision": precision, "kernel": kernel}
        return prologue.recorded(gram, x, c, alpha, beta, **options)
    prologue.check_tensors("gram", {"c": c}, x=x)
    if x.dim() < 2:
        raise RuntimeError(f"gram: x needs at least 2 dimensions, but has shape {list(x.shape)}")
    cast, cast_c = prologue.autocast(x, None if c is None or c.dtype == out_dtype else c)
    if cast.dtype != x.dtype:
        precision = None
    c = c if cast_c is None else cast_c
    result: Tensor = ops._gram.default(cast, c, alpha, beta, out_dtype, precision, kernel)
    return result


@torch.library.register_fake("cutlass_ops::_gram")
def _gram(
    x: Tensor,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: Any,
    precision: Any,
    kernel: Any,
) -> Tensor:
    shape = call_of(x, x.mT, c, out_dtype=out_dtype, precision=precision).result_shape()
    return x.new_empty(shape, dtype=out_dtype or x.dtype)
