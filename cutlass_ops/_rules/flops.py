"""Formulas for FlopCounterMode. As for torch's own ops, only the product counts."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._layers import head  # noqa: F401
from .._ops.call import ops


def _of_product(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    batch: int = math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return 2 * batch * a[-2] * a[-1] * b[-1]


def _of_product_into(out: torch.Size, *operands: Any, **options: Any) -> int:
    return _of_product(*operands)


def _of_gram(x: torch.Size, *others: Any, **options: Any) -> int:
    """As torch counts `x @ x.mT`."""
    return 2 * x.numel() * x[-2]


def _of_segments(
    a: list[torch.Size], b: list[torch.Size], *others: Any, out_shape: Any, **options: Any
) -> int:
    rows: int = math.prod(out_shape[0][:-1])
    return sum(2 * rows * own[-2] * own[-1] for own in b)


def _of_adapters(x: torch.Size, a: list[Any], b: list[Any], *others: Any, **options: Any) -> int:
    """With the low-rank term that they hand to a product, less its padding."""
    return sum(2 * x[0] * own.numel() for own in (*a, *b))


def _of_adapter_gradients(
    dy: list[Any], x: Any, t: Any, a: list[Any], b: list[Any], *others: Any, **options: Any
) -> int:
    *_, wants_x, _ = others
    uses = [(own, wants_x + (x is not None)) for own in a] + [
        (own, 1 + (t is not None)) for own in b
    ]
    return sum(2 * dy[0][0] * own.numel() * count for own, count in uses)


def _of_logits(
    x: torch.Size, weight: torch.Size, bias: Any, counts: Any, kind: str, others: list[Any],
    *rest: Any, **options: Any,
) -> int:  # fmt: skip
    """As if every token counted, which only the device knows."""
    teacher: int = others[1].numel() if kind == "divergence" else 0
    return 2 * x[0] * (weight.numel() + teacher)


def _of_chunks(
    x: torch.Size, weight: torch.Size, bias: Any, counts: Any, kind: str, others: list[Any],
    objective: Any, kernel_name: Any, by_torch: bool, most_rows: int, row_grads: Any,
    wanted: list[bool], dtype: Any, terms: torch.Size | None, *rest: Any, **options: Any,
) -> int:  # fmt: skip
    anew = torch.Size([x[0] - (0 if terms is None else terms[0])])
    gradients = 2 * x[0] * weight.numel() * sum(wanted[:2])
    return gradients + _of_logits(anew, weight, bias, counts, kind, others)


def _of_groups(a: torch.Size, b: torch.Size, *others: Any, **options: Any) -> int:
    """As if every row were in a group, which only the device knows."""
    return 2 * a.numel() * b[-1]


register_flop_formula(ops._gram)(_of_gram)
register_flop_formula([ops._grouped, ops._scaled_gemm])(_of_groups)
register_flop_formula([ops.gemm, ops._gemm])(_of_product)
register_flop_formula([ops._gemm_out, ops._add_product])(_of_product_into)
register_flop_formula(ops._product)(_of_segments)
register_flop_formula(ops._adapters_forward)(_of_adapters)
register_flop_formula(ops._adapters_backward)(_of_adapter_gradients)
register_flop_formula(ops._logit_terms)(_of_logits)
register_flop_formula(ops._chunked_loss)(_of_chunks)
