"""Knows RoPE by its values, so that its spelling does not matter.

The steps that it accepts only move, add and multiply values within a head. Such a polynomial cannot
agree with a rotation on random numbers, and still differ from it on others.
"""

from collections.abc import Collection
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from .._ops.call import ops
from .._tracing.recorder import SPLITS
from .fused import Step
from .nodes import (
    VIEWS,
    Mismatch,
    constant,
    is_same_size,
    is_same_value,
    is_tensor,
    keeps_values,
    name_of,
    sampling,
    value_of,
)

_RESHAPES = {*VIEWS, "view_as", "reshape_as"}
_STEPS = {*SPLITS, *_RESHAPES, "getitem", "neg", "mul", "add", "sub", "cat", "concat", "stack"}
_STEPS |= {"view_as_complex", "view_as_real"}
_LEADING = 3
"""The tokens' two axes and the heads', in any order."""


class Rotation(NamedTuple):
    cos: Node
    sin: Node
    """The same node as `cos` if that is complex."""
    width: int
    is_interleaved: bool
    negates_sin: bool


def rotation_from(x: Node, nodes: Collection[Node]) -> tuple[Rotation, Node, set[Node]]:
    """Of a tensor of four axes. Also gives the rotated tensor, and the steps to it."""
    reached = _reached_from(x, nodes)
    for last in reversed(reached):
        if is_tensor(last) and is_same_size(value_of(last).shape, value_of(x).shape):
            steps = _steps_to(last, set(reached))
            if rotation := _rotation_in(x, sorted(steps)):
                return rotation, last, steps
    raise Mismatch


def _reached_from(x: Node, nodes: Collection[Node]) -> list[Node]:
    reached, fresh = set(), [x]
    while fresh:
        for user in fresh.pop().users:
            if user in reached or user not in nodes or value_of(user) is None:
                continue
            values = (
                value_of(user) if isinstance(value_of(user), tuple | list) else [value_of(user)]
            )
            keeps_heads = all(
                isinstance(own, Tensor)
                and is_same_size(own.shape[:_LEADING], value_of(x).shape[:_LEADING])
                for own in values
            )
            if keeps_heads and (name_of(user) in _STEPS or keeps_values(user)):
                reached.add(user)
                fresh.append(user)
    return sorted(reached)


def _steps_to(last: Node, reached: set[Node]) -> set[Node]:
    steps, fresh = {last}, [last]
    while fresh:
        found = reached.intersection(fresh.pop().all_input_nodes) - steps
        steps |= found
        fresh += found
    return steps


def _rotation_in(x: Node, steps: list[Node]) -> Rotation | None:
    factors = [own for step in steps if name_of(step) == "mul" for own in step.all_input_nodes]
    factors = [own for own in factors if own is not x and own not in steps and is_tensor(own)]
    negated: dict[Node, Any] = {own: own.args[0] for own in factors if name_of(own) == "neg"}
    factors = [negated.get(own, own) for own in factors]
    same = {own: next(first for first in factors if is_same_value(first, own)) for own in factors}
    tables = list(dict.fromkeys(same.values()))
    is_complex = [value_of(own).is_complex() for own in tables]
    if is_complex not in ([False, False], [True]) or any(
        not 1 <= value_of(own).dim() <= _LEADING + 1 for own in tables
    ):
        return None
    generator = torch.Generator().manual_seed(0)

    def sample(node: Node) -> Tensor:
        dtype = torch.complex128 if value_of(node).is_complex() else torch.float64
        return torch.randn(
            1, 1, 1, int(value_of(node).size(-1)), dtype=dtype, device="cpu", generator=generator
        )

    with sampling():
        known = {own: sample(own) for own in (x, *tables)}
        known |= {own: known[first] for own, first in same.items()}
        known |= {own: -known[inner] for own, inner in negated.items()}
        try:
            for step in steps:
                known[step] = _evaluated(step, known)
        except (Mismatch, RuntimeError, IndexError):
            return None
        return _form_of(known[x], known[steps[-1]], {own: known[own] for own in tables})


def _evaluated(step: Node, known: dict[Node, Any]) -> Any:
    def value(own: Any) -> Any:
        if own not in known:
            return constant(own)
        return known[own].clone() if isinstance(known[own], Tensor) else known[own]

    if keeps_values(step) or name_of(step) in _RESHAPES:
        source = step.args[0]
        changes_kind = value_of(source).is_complex() != value_of(step).is_complex()
        is_bit_cast = name_of(step) == "view" and value_of(source).dtype != value_of(step).dtype
        if source not in known or changes_kind or is_bit_cast:
            raise Mismatch
        return value(source).reshape(1, 1, 1, *map(int, value_of(step).shape[_LEADING:]))
    # A table that lines up with another axis than the last would not be one for each column.
    if name_of(step) == "mul" and any(
        own in known and is_tensor(own) and value_of(step).dim() != known[own].dim()
        for own in step.all_input_nodes
    ):
        raise Mismatch
    target: Any = step.target
    given, named = fx.map_arg((step.args, step.kwargs), value)
    return (getattr(Tensor, target) if step.op == "call_method" else target)(*given, **named)


def _form_of(x: Tensor, found: Tensor, tables: dict[Node, Tensor]) -> Rotation | None:
    (first, values), *others = tables.items()
    orders: Any = (
        permutations(tables.items()) if others else [((first, values.real), (first, values.imag))]
    )
    size = values.size(-1)
    if (
        found.shape != x.shape
        or found.is_complex()
        or any(own.size(-1) != size for _, own in others)
    ):
        return None
    widths = [own for own in (size, 2 * size) if own % 2 == 0 and 0 < own <= x.size(-1)]
    for ((cos, of_cos), (sin, of_sin)), width, is_interleaved, negates in product(
        orders, widths, *[(False, True)] * 2
    ):
        settings = [None], [1], [Step.ROTATES], width, is_interleaved, 0.0, 0.0, x.dtype
        (expected,) = ops._heads.default(x, of_cos, -of_sin if negates else of_sin, *settings)
        if torch.allclose(found, expected, rtol=1e-12, atol=1e-12):
            return Rotation(cos, sin, width, is_interleaved, negates)
    return None
