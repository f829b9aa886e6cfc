"""Knows any gate that `experts` has by its values.

Samples cannot show where a clamp sets in, so the bounds come from the graph. Without its clamps the
gate is smooth, and is sampled as a dense one is. Then it is sampled whole, around each bound.
"""

import math
from collections.abc import Collection
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from .._ops.gate import Gate, Layout
from .gate import CLAMPS, REFERENCES, Operand, agrees, evaluated, samples, steps_to
from .nodes import (
    Mismatch,
    argument,
    check_members,
    constant,
    is_tensor,
    name_of,
    sampling,
    value_of,
)

_LARGEST = 1e30
"""Of a number that the kernels take, in float32."""


def gate_of(graph: fx.Graph) -> Gate:
    """That a graph computes, of its first input."""
    source, *_, end = nodes = list(graph.nodes)
    result = end.args[0]
    if not isinstance(result, Node):
        raise Mismatch
    operands, members = steps_to(result, nodes, lambda own: own is source)
    check_members(members, result, [value_of(source).dtype])
    layout = _layout_of(set(operands.values()), source)
    clamps = [own for own in sorted(members) if name_of(own) in CLAMPS]

    def values_of(node: Node, parts: tuple[Tensor, Tensor], skipped: Collection[Node]) -> Tensor:
        known = {own: parts[operand.half or 0] for own, operand in operands.items()}
        return evaluated(node, known, skipped)

    with sampling():
        parts = samples()
        gate = _smooth_gate(values_of(result, parts, clamps), parts, layout, _numbers_in(members))
        for clamp in clamps:
            gate = _limited(gate, clamp, values_of(clamp, parts, clamps), parts)
        parts = samples(*filter(math.isfinite, (gate.gate_limit, gate.up_limit)))
        if not _computes(gate, values_of(result, parts, ()), parts):
            raise Mismatch
    return gate


def _layout_of(operands: set[Operand], source: Node) -> Layout:
    layouts: dict[Layout, set[Operand]] = {
        "no_gate": {Operand(source, None)},
        "halves": {Operand(source, 0), Operand(source, 1)},
        "interleaved": {Operand(source, 0, True), Operand(source, 1, True)},
    }
    for layout, expected in layouts.items():
        if operands == expected:
            return layout
    raise Mismatch


def _numbers_in(members: Collection[Node]) -> list[float]:
    steps = [own for own in sorted(members) if name_of(own) in ("add", "sub", "mul", "div")]
    numbers = [constant(own) for step in steps for own in step.args if not is_tensor(own)]
    return [float(own) for own in dict.fromkeys(numbers) if 1 / _LARGEST < abs(own) < _LARGEST]


def _smooth_gate(
    found: Tensor, parts: tuple[Tensor, Tensor], layout: Layout, numbers: list[float]
) -> Gate:
    """Its alpha and its offset are among the numbers that its code has."""
    sizes = list(map(abs, numbers))
    alphas = [1.0, *sizes, *(1 / own for own in sizes)]
    offsets = [0.0] if layout == "no_gate" else [0.0, *sizes, *(-own for own in sizes)]
    for offset, alpha, activation in product(offsets, alphas, [*REFERENCES, "relu2"]):
        gate = Gate(activation, layout, alpha=alpha, up_offset=offset)
        if _computes(gate, found, parts):
            return gate
    raise Mismatch


def _limited(gate: Gate, clamp: Node, clamped: Tensor, parts: tuple[Tensor, Tensor]) -> Gate:
    """With the limit that a clamp of those values stands for."""
    low, high = _bounds_of(clamp)
    if torch.equal(clamped, parts[1]) and low <= 0 <= high:
        name, limits = "up_limit", {-low, high}
    elif low > -math.inf or high < -_LARGEST:
        raise Mismatch
    elif torch.equal(clamped, parts[0]):
        name, limits = "gate_limit", {high}
    elif high > 0 and agrees(clamped, *_activated(gate, parts[0])):
        name, limits = "gate_limit", {_input_for(gate, high)}
    else:
        raise Mismatch
    limits = {*limits, getattr(gate, name)} - {math.inf}
    if len(limits) > 1:
        raise Mismatch
    change: dict[str, Any] = {name: min(limits, default=math.inf)}
    return gate._replace(**change)


def _bounds_of(clamp: Node) -> tuple[float, float]:
    low = None if name_of(clamp) == "clamp_max" else argument(clamp, 1, "min")
    high = argument(clamp, 1 if name_of(clamp) == "clamp_max" else 2, "max")
    return (
        -math.inf if low is None else float(constant(low)),
        math.inf if high is None else float(constant(high)),
    )


def _input_for(gate: Gate, value: float) -> float:
    """At which the activation has that value. Each one only rises wherever it is over 0."""
    if value == math.inf:
        return value
    low, high = 0.0, 2 * value + 1
    while low < (middle := (low + high) / 2) < high:
        found = _activated(gate, torch.tensor(middle, dtype=torch.float64, device="cpu"))[0]
        low, high = (middle, high) if found < value else (low, middle)
    return high


def _activated(gate: Gate, values: Tensor) -> tuple[Tensor, Tensor]:
    """And the size against which to measure an error."""
    if gate.activation == "relu2":
        return REFERENCES["relu"](values) ** 2, values**2
    return REFERENCES[gate.activation](values * gate.alpha) / gate.alpha, values


def _computes(gate: Gate, found: Tensor, parts: tuple[Tensor, Tensor]) -> bool:
    expected, size = _activated(gate, parts[0].clamp_max(gate.gate_limit))
    if gate.layout == "no_gate":
        return agrees(found, expected, size)
    up = parts[1].clamp(-gate.up_limit, gate.up_limit)
    return agrees(found, expected * (up + gate.up_offset), size * (up.abs() + abs(gate.up_offset)))
