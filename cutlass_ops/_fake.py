"""What the ops do to meta and fake tensors, which is all that torch.compile needs."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import operator_schemas

from ._native import native

# torch.fx reads each schema through this table, which lacks torch's own Stream type.
operator_schemas._type_eval_globals.setdefault("Stream", torch.Stream)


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
@torch.library.register_fake("cutlass_ops::_gemm")
def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *scalars: Any, **options: Any) -> Tensor:
    options.pop("kernel_name", None)
    shape = call_of(a, b, c, **options).result_shape()
    return a.new_empty(shape, dtype=options.get("out_dtype") or a.dtype)


@torch.library.register_fake("cutlass_ops::_gemm_out")
def _gemm_out(
    out: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None, *scalars: Any, **options: Any
) -> None:
    options.pop("kernel_name", None)
    options["out_dtype"] = options.get("out_dtype") or out.dtype
    call_of(a, b, c, **options).check_out(out)


@torch.library.register_fake("cutlass_ops::_activated")
def _activated(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, keep_inputs: int
) -> tuple[Tensor, Tensor]:
    rows, cols = call_of(a, b, bias).result_shape()
    return a.new_empty(rows, cols), a.new_empty(rows, cols if keep_inputs else 0)


@torch.library.register_fake("cutlass_ops::_backpropagated")
def _backpropagated(a: Tensor, b: Tensor, inputs: Tensor, activation: str) -> Tensor:
    return a.new_empty(call_of(a, b, inputs).result_shape())
