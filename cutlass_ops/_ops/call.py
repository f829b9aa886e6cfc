"""A call as the compiled module sees it, to check, plan or run."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._native import native

Precision = Literal["ieee", "tf32", "tf32x3"]
ops = torch.ops.cutlass_ops


def call_of(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    kernel: str | None = None,
    split_k: int | None = None,
    stream: torch.Stream | None = None,
    epilogue: str = "linear",
    activation: str | None = None,
    saves: bool = False,
    inputs: Sequence[Tensor] = (),
    scalars: Sequence[float] = (),
    offsets: Tensor | None = None,
    rows: Tensor | None = None,
    scaled: Any = None,
    low_rank: Sequence[Tensor] = (),
    bound: Tensor | None = None,
    bounds_k: bool = False,
) -> Any:
    """With the arguments of `gemm` and of the op `_product`, and a `native.Scaled` for 8 bits."""
    a, b = ([own] if isinstance(own, Tensor) else own for own in (a, b))
    return native.Call(
        a, b, c, alpha, beta, out_dtype, precision, kernel, split_k,
        native.Epilogue(epilogue, activation, saves), inputs, scalars, offsets, rows, scaled,
        low_rank, bound, bounds_k,
    )  # fmt: skip


def within_int64(split_k: int | None) -> int | None:
    """The op lowers or refuses it further."""
    if split_k is not None and abs(split_k) > sys.maxsize:
        return sys.maxsize if split_k > 0 else -sys.maxsize
    return split_k
