"""`vmap` of `gemm` or `gram` is one call with one more batch dimension."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native  # noqa: F401


def _batched(
    op: Any, factors: int, info: Any, dims: tuple[int | None, ...], *arguments: Any, **options: Any
) -> tuple[Tensor, int]:
    """The op's first arguments are so many factors, and then `c`."""
    operands = list(zip(arguments[: factors + 1], dims, strict=False))
    ranks = [0 if t is None else t.dim() - (dim is not None) for t, dim in operands]
    rank = max(ranks[:factors])
    if min(ranks[:factors]) < 2 or max(ranks) > rank:
        raise RuntimeError(
            f"{'gemm: a and b need' if factors == 2 else 'gram: x needs'} at least 2 dimensions "
            f"and c no more than that, but under vmap their ranks are {ranks}"
        )

    def leading(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None or dim is None:
            return tensor
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    a, *others = (leading(*operand) for operand in operands)
    # c never widens the result, so if it alone is mapped, a must.
    if a is not None and all(dim is None for dim in dims[:factors]):
        a = leading(a.expand(info.batch_size, *a.shape), 0)
    return op(a, *others, *arguments[factors + 1 :], **options), 0


for _op, _factors in ((torch.ops.cutlass_ops.gemm, 2), (torch.ops.cutlass_ops._gram, 1)):
    torch.library.register_vmap(_op.default, partial(_batched, _op.default, _factors))
