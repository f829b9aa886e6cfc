"""Formulas for FlopCounterMode. As for torch's own ops, only the product counts."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._ops import experts, head  # noqa: F401
from .._ops.call import ops


def _of_product(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    batch: int = math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return 2 * batch * a[-2] * a[-1] * b[-1]


def _of_product_into(out: torch.Size, *operands: Any, **options: Any) -> int:
    return _of_product(*operands)


def _of_gram(x: torch.Size, *others: Any, **options: Any) -> int:
    """As torch counts `x @ x.mT`."""
    return 2 * x.numel() * x[-2]


def _of_gate(a: torch.Size, gate: torch.Size, *others: Any, **options: Any) -> int:
    return 2 * _of_product(a, gate)


def _of_logits(x: torch.Size, weight: torch.Size, *others: Any, **options: Any) -> int:
    return 2 * x[0] * weight.numel()


def _of_chunks(x: torch.Size, weight: torch.Size, *others: Any, **options: Any) -> int:
    wants_x, wants_weight, _ = others[-1]
    products: int = 1 + wants_x + wants_weight
    return products * _of_logits(x, weight)


def _of_head_gradients(x: torch.Size, weight: torch.Size, *others: Any, **options: Any) -> int:
    return _of_chunks(x, weight, *others) - _of_logits(x, weight)


def _of_groups(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    """As if every row were in a group, which only the device knows."""
    return 2 * a.numel() * b[-1]


def _of_gathered(
    x: torch.Size, tokens: torch.Size | None, weights: torch.Size, *others: Any, **options: Any
) -> int:
    return 2 * (tokens or x)[0] * weights[1] * weights[2]


register_flop_formula(ops._gram)(_of_gram)
register_flop_formula(ops._grouped)(_of_groups)
register_flop_formula([ops._grouped_gate, ops._grouped_backpropagated_gate])(_of_gathered)
register_flop_formula(
    [ops.gemm, ops._gemm, ops._activated, ops._backpropagated, ops._backpropagated_gate]
)(_of_product)
register_flop_formula(ops._scaled_gemm)(_of_product)
register_flop_formula(ops._gemm_out)(_of_product_into)
register_flop_formula(ops._gated)(_of_gate)
register_flop_formula(ops._logit_terms)(_of_logits)
register_flop_formula(ops._chunked_loss)(_of_chunks)
register_flop_formula(ops._head_gradients)(_of_head_gradients)
