"""Which placements of DTensors the ops can take on one mesh dimension, and what comes out."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._ops.call import ops

Rules = list[tuple[list[Any], list[Any]]]
_OUTPUTS = {"activate": (1, 2), "dactivate": (1, 1), "gate": (1, 3), "dgate": (2, 2)}
"""How many an epilogue has, without those that it saves and with them."""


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


def _product(a: Any, b: Any, bias: Any, name: str, inputs: Any, *others: Any) -> Rules:
    """For the layers' calls. Segments are placed alike, and so are all inputs and outputs."""
    if name not in (*_OUTPUTS, "linear") or (name == "linear" and len(a) != len(b)):
        raise RuntimeError(f"DTensors have no rule for this call of the epilogue {name}")
    added = inputs or [bias] * (bias is not None)
    rules = (_gemm if name == "linear" else _independent)(a[0], b[0], added[0] if added else None)
    return [
        (result, [of_a] * len(a) + [of_b] * len(b) + of_c * len(added))
        for result, (of_a, of_b, *of_c) in rules
    ]


register_sharding(ops.gemm.default)(_gemm)
register_sharding(ops._gram.default)(_gram)
register_sharding(ops._product.default)(_product)
_STRATEGIES = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
_of_first_output = _STRATEGIES[ops._product.default]


def _of_each_output(schema: Any) -> Any:
    """`register_sharding` takes a list for one output. All of ours are placed alike."""
    strategy: Any = _of_first_output(schema)
    name, saves = schema.args_schema[3], sum(schema.args_schema[6:7])
    for own in strategy.strategies:
        own.output_specs = (own.output_specs,) * _OUTPUTS.get(name, (1, 1))[saves]
    return strategy


_STRATEGIES[ops._product.default] = _of_each_output
