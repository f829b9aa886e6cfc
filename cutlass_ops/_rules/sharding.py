"""Which placements of DTensors the ops can take on one mesh dimension, and what comes out."""

from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._ops.call import ops

Rules = list[tuple[list[Any], list[Any]]]


def _along(operand: Any, dim: int, size: int) -> Placement:
    """Shards a dimension counted from the end, unless the operand is broadcast along it."""
    present = operand.ndim >= -dim and operand.shape[dim] == size
    return Shard(operand.ndim + dim) if present else Replicate()


def _independent(a: Any, b: Any, c: Any) -> Rules:
    """The ways in which each rank has whole sums: replicated, or split by batch, M or N."""
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    rules: Rules = [([Replicate()], [Replicate()] * (2 if c is None else 3))]
    for dim in range(-len(shape), 0):
        if shape[dim] > 1:
            inputs = [
                Replicate() if dim == -1 else _along(a, dim, shape[dim]),
                Replicate() if dim == -2 else _along(b, dim, shape[dim]),
                *([] if c is None else [_along(c, dim, shape[dim])]),
            ]
            rules.append(([Shard(len(shape) + dim)], inputs))
    return rules


def _gemm(a: Any, b: Any, c: Any = None, *scalars: Any, **options: Any) -> Rules:
    split_k = [Shard(a.ndim - 1), Shard(b.ndim - 2), *([] if c is None else [Partial()])]
    return [*_independent(a, b, c), ([Partial()], split_k)]


def _gram(x: Any, c: Any, *others: Any) -> Rules:
    """Each rank needs all of a matrix's rows, so it takes some of the batch or of K."""

    def rule(result: Placement, of_x: Placement, of_c: Placement) -> tuple[list[Any], list[Any]]:
        return [result], [of_x] if c is None else [of_x, of_c]

    rules = [rule(*[Replicate()] * 3), rule(Partial(), Shard(x.ndim - 1), Partial())]
    for dim, size in enumerate(x.shape[:-2]):
        of_c = Replicate() if c is None else _along(c, dim - x.ndim, size)
        rules.append(rule(Shard(dim), Shard(dim), of_c))
    return rules


def _activated(a: Any, b: Any, bias: Any, activation: str, keep_inputs: int, *forced: Any) -> Rules:
    return [
        ([result, result if keep_inputs else Replicate()], inputs)
        for (result,), inputs in _independent(a, b, bias)
    ]


def _backpropagated(a: Any, b: Any, inputs: Any, activation: str, *forced: Any) -> Rules:
    return _independent(a, b, inputs)


register_sharding(ops.gemm.default)(_gemm)
register_sharding(ops._gram.default)(_gram)
register_sharding(ops._activated.default)(_activated)
register_sharding(ops._backpropagated.default)(_backpropagated)
