"""A call as the compiled module sees it, to check, plan or run."""

import sys
from typing import Any, Literal

import torch
from torch import Tensor

from .._native import native
from .activations import needs_inputs

Precision = Literal["ieee", "tf32", "tf32x3"]
ops = torch.ops.cutlass_ops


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
    activation: str | None = None,
    backward: bool = False,
    up: Tensor | None = None,
    offsets: Tensor | None = None,
    rows: Tensor | None = None,
    scaled: Any = None,
) -> Any:
    """A forward call with an activation is as in training. `rows` are gathered from `a`.

    8-bit operands need a `native.Scaled`.
    """
    return native.Call(
        a, b, c, alpha, beta, out_dtype, precision, kernel, split_k,
        activation, backward, up is not None or needs_inputs(activation), up, offsets, rows, scaled,
    )  # fmt: skip


def within_int64(split_k: int | None) -> int | None:
    """The op lowers or refuses it further."""
    if split_k is not None and abs(split_k) > sys.maxsize:
        return sys.maxsize if split_k > 0 else -sys.maxsize
    return split_k
