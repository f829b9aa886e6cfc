"""Formulas for FlopCounterMode. As for torch's own ops, only the product counts."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

_ops = torch.ops.cutlass_ops


def _of_product(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    batch: int = math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return 2 * batch * a[-2] * a[-1] * b[-1]


def _of_product_into(out: torch.Size, *operands: Any, **options: Any) -> int:
    return _of_product(*operands)


register_flop_formula([_ops.gemm, _ops._gemm, _ops._activated, _ops._backpropagated])(_of_product)
register_flop_formula(_ops._gemm_out)(_of_product_into)
