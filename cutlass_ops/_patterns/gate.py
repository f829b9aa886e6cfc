"""Knows an activation or a gate by its values, so that its spelling does not matter.

The steps that it accepts are smooth, but for a ReLU of an input. Such a function cannot agree with
one of ours at every sample, from tiny to huge, and still differ from it in between.
"""

from collections.abc import Callable, Collection
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from .nodes import (
    Mismatch,
    argument,
    columns_at,
    constant,
    is_same_size,
    is_tensor,
    keeps_rows,
    keeps_values,
    name_of,
    sampling,
    value_of,
)

_SMOOTH = {"add", "sub", "mul", "div", "neg", "pow", "square", "reciprocal"}
_SMOOTH |= {"exp", "erf", "tanh", "sigmoid", "gelu", "silu"}
CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_TOLERANCE = 2e-6
"""Of an input's size. Models spell sqrt(2) and sqrt(2 / pi) with as few as six digits."""


class Operand(NamedTuple):
    source: Node
    half: int | None
    """Of its columns. None for all."""
    is_interleaved: bool = False
    """Whether that half is every second column."""


class GateMatch(NamedTuple):
    activation: str
    operands: tuple[Operand, ...]
    """The activation's input, and then the factor if there is one."""
    members: set[Node]


def gate_at(result: Node, nodes: Collection[Node], is_source: Callable[[Node], bool]) -> GateMatch:
    """`result` as `activation(a)` or `activation(a) * b`, where a and b are sources or halves."""
    operands, members = steps_to(result, nodes, is_source)
    distinct = list(dict.fromkeys(operands.values()))
    has_clamps = any(name_of(own) in CLAMPS for own in members)
    if has_clamps or any(own.is_interleaved for own in distinct):
        raise Mismatch
    with sampling():
        values = dict(zip(distinct, samples(), strict=False))
        found = evaluated(result, {node: values[own] for node, own in operands.items()})
        for order in permutations(distinct):
            inner, *factors = (values[own] for own in order)
            factor = factors[0] if factors else 1
            for name, function in REFERENCES.items():
                if agrees(found, function(inner) * factor, inner * factor):
                    return GateMatch(name, order, members)
    raise Mismatch


def steps_to(
    result: Node, nodes: Collection[Node], is_source: Callable[[Node], bool]
) -> tuple[dict[Node, Operand], set[Node]]:
    """Its one or two operands, and the pointwise steps from them, which are smooth or clamps."""
    members: set[Node] = set()
    operands: dict[Node, Operand] = {}

    def visit(node: Node) -> None:
        if node in members or node in operands:
            return
        if is_source(node):
            operands[node] = Operand(node, None)
        elif node not in nodes:
            raise Mismatch
        elif name_of(node) == "getitem":
            operands[node] = _half_at(node, members, is_source)
        elif keeps_values(node) or keeps_rows(node):
            members.add(node)
            visit(node.args[0])  # type: ignore[arg-type]
        elif name_of(node) in CLAMPS or _is_smooth(node, is_source):
            members.add(node)
            for own in filter(is_tensor, node.all_input_nodes):
                visit(own)
        else:
            raise Mismatch

    visit(result)
    is_pointwise = all(
        is_same_size(value_of(own).numel(), value_of(result).numel()) for own in operands
    )
    if len(set(operands.values())) > 2 or not is_pointwise:
        raise Mismatch
    return operands, members


def agrees(found: Tensor, expected: Tensor, size: Tensor) -> bool:
    return bool(((found - expected).abs() <= _TOLERANCE * size.abs()).all())


# Not torch.nn.functional's, which a program may have patched.
REFERENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.ops.aten.relu.default,
    "gelu": torch.ops.aten.gelu.default,
    "gelu_tanh": lambda x: torch.ops.aten.gelu.default(x, approximate="tanh"),
    "silu": torch.ops.aten.silu.default,
}


def _is_smooth(node: Node, is_source: Callable[[Node], bool]) -> bool:
    name = name_of(node)
    if name == "relu":
        inner: Any = node.args[0]
        while keeps_values(inner) or keeps_rows(inner) or name_of(inner) in CLAMPS:
            inner = inner.args[0]
        return is_source(inner) or name_of(inner) == "getitem"
    if name == "pow":
        return float(constant(argument(node, 1, "exponent"))).is_integer()
    return name in _SMOOTH and "rounding_mode" not in node.kwargs


def _half_at(node: Node, members: set[Node], is_source: Callable[[Node], bool]) -> Operand:
    whole: Any
    whole, columns, steps = columns_at(node)
    width = int(value_of(whole).size(-1))
    halves = range(width // 2), range(width // 2, width), range(0, width, 2), range(1, width, 2)
    if width % 2 or columns not in halves:
        raise Mismatch
    while not is_source(whole):
        if not (keeps_values(whole) or keeps_rows(whole)):
            raise Mismatch
        steps.append(whole)
        whole = whole.args[0]
    members.update(steps)
    place = halves.index(columns)
    return Operand(whole, place % 2, place > 1)


def samples(*bounds: float) -> tuple[Tensor, Tensor]:
    """Every pair of some values of both signs, with some on either side of each bound."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    near = [bound * ratio for bound in bounds for ratio in (0.5, 0.99, 1.01, 2)]
    spread = torch.logspace(-6, 30, 25, **options), torch.linspace(0.1, 7, 24, **options)
    sizes = torch.cat([*spread, torch.tensor(near, **options)])
    first, second = torch.meshgrid(*[torch.cat([sizes, -sizes])] * 2, indexing="ij")
    return first, second


def evaluated(node: Node, known: dict[Node, Tensor], skipped: Collection[Node] = ()) -> Tensor:
    """It adds the steps' values to `known`. A `skipped` step gives its input."""

    def value(own: Node) -> Any:
        if is_tensor(own):
            return evaluated(own, known, skipped).clone()
        is_wrapped = isinstance(value_of(own), Tensor)
        return torch.tensor(constant(own), dtype=torch.float64) if is_wrapped else constant(own)

    if node not in known:
        if node in skipped or keeps_values(node) or keeps_rows(node):
            return evaluated(node.args[0], known, skipped)  # type: ignore[arg-type]
        target: Any = node.target
        function = getattr(Tensor, target) if node.op == "call_method" else target
        given, named = fx.map_arg((node.args, node.kwargs), value)
        known[node] = function(*given, **named)
    return known[node]
