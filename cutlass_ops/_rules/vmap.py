"""`vmap` of `gemm` is one call with one more batch dimension."""

from typing import Any

import torch
from torch import Tensor

from .. import _native  # noqa: F401


def _batched_gemm(
    info: Any, dims: tuple[int | None, ...], *arguments: Any, **options: Any
) -> tuple[Tensor, int]:
    operands = list(zip(arguments[:3], dims, strict=False))
    ranks = [0 if t is None else t.dim() - (dim is not None) for t, dim in operands]
    rank = max(ranks[:2])
    if min(ranks[:2]) < 2 or max(ranks) > rank:
        raise RuntimeError(
            "gemm: a and b need at least 2 dimensions and c no more than they, but under vmap "
            f"their ranks are {ranks}"
        )

    def leading(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None or dim is None:
            return tensor
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    a, b, *c = (leading(*operand) for operand in operands)
    # c never widens the result, so if it alone is mapped, a must.
    if a is not None and dims[0] is None and dims[1] is None:
        a = leading(a.expand(info.batch_size, *a.shape), 0)
    return torch.ops.cutlass_ops.gemm.default(a, b, *c, *arguments[3:], **options), 0


torch.library.register_vmap("cutlass_ops::gemm", _batched_gemm)
