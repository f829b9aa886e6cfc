"""The plain product. Its derivative is in C++, which takes less host time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import operator_schemas

from .call import Precision, call_of, ops, within_int64

# torch.fx reads each schema through this table, which lacks torch's own Stream type.
operator_schemas._type_eval_globals.setdefault("Stream", torch.Stream)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    out_dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
    split_k: int | None = None,
    stream: torch.Stream | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `alpha * a @ b + beta * c`, as a new contiguous tensor or into `out`.

    Args:
        a: Shape (..., M, K), with any strides; float16, bfloat16, float32 or float64.
        b: Shape (..., K, N), of a's dtype. Batch dimensions broadcast as in `torch.matmul`.
        c: Broadcasts to the result, and has a's dtype or the result's.
        alpha: With 0, a and b are not read.
        beta: With 0, c is not read.
        out_dtype: `torch.float32` gives a float32 result from 16-bit inputs.
        precision: For float32 inputs. None follows torch's TF32 setting.
        kernel: A name from `kernels()`, in place of the automatic choice.
        split_k: The number of K slices, lowered if K has fewer tiles than that.
        stream: Runs as if under `with torch.cuda.stream(stream)`.
        out: Receives the result, and may be `c`. It takes no part in autograd or autocast.
    """
    if stream is not None and not isinstance(stream, torch.Stream):
        raise TypeError(f"gemm: stream must be a torch.cuda.Stream, not {type(stream).__name__}")
    split_k = within_int64(split_k)
    options = {"out_dtype": out_dtype, "precision": precision, "split_k": split_k, "stream": stream}
    if out is not None:
        ops._gemm_out.default(out, a, b, c, alpha, beta, kernel_name=kernel, **options)
        return out
    result: Tensor = ops.gemm.default(a, b, c, alpha, beta, kernel=kernel, **options)
    return result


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
