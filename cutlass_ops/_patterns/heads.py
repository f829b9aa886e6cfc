"""The pattern of q, k or v on its way from a projection to attention."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from .._tracing.recorder import is_fixed
from . import fused, layout
from .fused import Step
from .nodes import (
    Columns,
    Mismatch,
    are_ready,
    check_members,
    check_movable,
    columns_at,
    constant,
    erase_unused,
    inserted,
    is_pure,
    is_same_size,
    is_same_value,
    is_tensor,
    keeps_values,
    name_of,
    value_of,
)
from .rotation import Rotation, rotation_from

Order = tuple[int, ...]
"""For each of a tensor's first three axes: 0 and 1 for the tokens', and 2 for the heads'."""
_TOKENS_FIRST, _HEADS_FIRST = (0, 1, 2), (0, 2, 1)


@dataclass(frozen=True)
class _Part:
    start: Node
    first_order: Order
    end: Node
    order: Order
    members: frozenset[Node] = field(default_factory=frozenset)
    """After `start`."""
    norm: Node | None = None
    rotation: Rotation | None = None
    table_order: Order = _TOKENS_FIRST

    @property
    def has_work(self) -> bool:
        return bool(self.norm or self.rotation)

    @property
    def steps(self) -> int:
        steps = (
            Step.NORMALIZES * bool(self.norm)
            | Step.ROTATES * bool(self.rotation)
            | Step.HEADS_FIRST * (self.order == _HEADS_FIRST)
        )
        if layout.takes_any_strides(self.end):
            return int(steps | Step.MAY_SHARE)
        value = value_of(self.end)
        is_tokens_major = is_same_size(value.stride(self.order.index(2)), value.size(3))
        return int(steps | Step.HEADS_MAJOR * (not is_tokens_major))


def fuse_heads(nodes: Collection[Node]) -> bool:
    """Tells whether there were any."""
    is_found = False
    siblings: dict[Node, list[tuple[Columns, _Part]]] = defaultdict(list)
    for node in filter(layout.splits_into_heads, nodes):
        with suppress(Mismatch):
            columns = columns_at(node.args[0])  # type: ignore[arg-type]
            siblings[columns.whole].append((columns, _part_from(node, _TOKENS_FIRST, nodes)))
    for whole, found in siblings.items():
        with suppress(Mismatch):
            _fuse_together(whole, sorted(found, key=lambda own: own[0].columns.start))
            is_found = True
    for node in nodes:
        is_heads = (
            not node._erased
            and is_tensor(node)
            and value_of(node).dim() == 4
            and value_of(node).is_floating_point()
        )
        for order in (_TOKENS_FIRST, _HEADS_FIRST) if is_heads else ():
            with suppress(Mismatch):
                if (part := _part_from(node, order, nodes)).rotation:
                    _fuse(
                        [part],
                        [],
                        lambda place, own=part: _in_order(own.start, own.first_order, place),
                    )
                    is_found = True
                    break
    return is_found


def _part_from(start: Node, order: Order, nodes: Collection[Node]) -> _Part:
    """As far as one pass can follow it."""
    if not is_fixed(value_of(start).size(order.index(2))) or not is_fixed(value_of(start).size(3)):
        raise Mismatch
    best = part = _Part(start, order, start, order)
    while part := _extended(part, nodes):  # type: ignore[assignment]
        keeps_dtype = part.has_work or value_of(part.end).dtype in (
            value_of(start).dtype,
            torch.float32,
        )
        if part.order in (_TOKENS_FIRST, _HEADS_FIRST) and keeps_dtype:
            with suppress(Mismatch):
                check_members(part.members, part.end, [value_of(start).dtype])
                best = part
    return best


def _extended(part: _Part, nodes: Collection[Node]) -> _Part | None:
    if part.rotation is None:
        with suppress(Mismatch):
            rotation, end, steps = rotation_from(part.end, nodes)
            shapes = [(1, 1, 1, *value_of(own).shape)[-4:] for own in (rotation.cos, rotation.sin)]
            if all(is_same_size(own[part.order.index(2)], 1) for own in shapes):
                return replace(
                    part,
                    end=end,
                    members=part.members | steps,
                    rotation=rotation,
                    table_order=part.order,
                )
    user = next(iter(part.end.users), None)
    if (
        user is None
        or len(part.end.users) != 1
        or user not in nodes
        or not is_tensor(user)
        or user.args[:1] != (part.end,)
    ):
        return None
    further = replace(part, end=user, members=part.members | {user})
    if user.target is fused.norm:
        centers = user.args[4]
        return None if part.has_work or centers else replace(further, norm=user)
    if name_of(user) in layout.AXIS_MOVES and (axes := _axes_of(user))[-1] == 3:
        return replace(further, order=tuple(part.order[own] for own in axes[:3]))
    return further if keeps_values(user) else None


def _axes_of(move: Node) -> list[int]:
    given: Any = [*move.args[1:], *move.kwargs.values()]
    axes = [
        constant(own) % 4 for own in (given[0] if isinstance(given[0], tuple | list) else given)
    ]
    if name_of(move) == "permute":
        return axes
    return [{axes[0]: axes[1], axes[1]: axes[0]}.get(own, own) for own in range(4)]


def _fuse_together(whole: Node, found: Sequence[tuple[Columns, _Part]]) -> None:
    """All the columns of one tensor, whose gradient one pass then writes."""
    parts = [part for _, part in found]
    steps = [*(own for columns, _ in found for own in columns.steps), *(own.start for own in parts)]
    members = {*steps, *(own for part in parts for own in part.members)}
    ends = {own.end for own in parts}
    columns = [column for own, _ in found for column in own.columns]
    widths = {int(value_of(own.start).size(3)) for own in parts}
    if (
        columns != list(range(value_of(whole).size(-1)))
        or len(widths) != 1
        or len(parts) > fused.MOST_PARTS
    ):
        raise Mismatch
    if any(user not in members for node in members - ends for user in node.users):
        raise Mismatch
    shape = len(columns) // min(widths), min(widths)
    _fuse(parts, steps, lambda place: inserted(place, None, torch.unflatten, whole, -1, shape))


def _fuse(parts: Sequence[_Part], steps: Sequence[Node], source_at: Any) -> None:
    """`source_at` gives the tensor of all their heads, before a place in the graph."""
    rotated = [own for own in parts if own.rotation]
    rotation: Any = rotated[0].rotation if rotated else None
    norms = {own.norm.args[2:4] for own in parts if own.norm}
    dtypes = {value_of(own.end).dtype for own in parts if own.has_work} or {
        value_of(parts[0].start).dtype
    }
    differ = any(
        not is_same_value(rotation, own.rotation) or own.table_order != rotated[0].table_order
        for own in rotated
    )
    if differ or len(norms) > 1 or len(dtypes) > 1:
        raise Mismatch
    members = {*steps, *(own for part in parts for own in part.members)}
    # Before the first step that reads a result, and after the last input.
    place = min([max(members).next, *(user for own in parts for user in own.end.users)])
    gains = [own.norm and own.norm.args[1] for own in parts]
    if not are_ready([*gains, *(rotation[:2] if rotation else ())], place):
        raise Mismatch
    check_movable(members, max(members))

    tables = _tables_of(rotation, rotated[0].table_order, place) if rotation else (None, None)
    counts = [int(value_of(own.start).size(own.first_order.index(2))) for own in parts]
    form = (rotation.width, rotation.is_interleaved) if rotation else (0, False)
    settings = gains, counts, [own.steps for own in parts], *form, *next(iter(norms), (0.0, 0.0))
    dtype = dtypes.pop()
    may_narrow = dtype == torch.float32 and all(
        layout.only_attention_reads(own.end) for own in parts if own.has_work
    )
    examples = [value_of(own.end) for own in parts]
    call = inserted(
        place, examples, fused.heads, source_at(place), *tables, settings, dtype, may_narrow
    )
    for index, part in enumerate(parts):
        result = inserted(place, examples[index], operator.getitem, call, index)
        if not part.has_work and examples[index].dtype != value_of(part.start).dtype:
            is_needless = layout.only_attention_reads(part.end)
            result = inserted(place, examples[index], fused.widened, result, is_needless)
        part.end.replace_all_uses_with(result)
    of_tables = {
        own
        for node in members
        for own in node.all_input_nodes
        if name_of(own) in ("neg", "unsqueeze") and is_pure(own)
    }
    erase_unused(members | of_tables)


def _tables_of(rotation: Rotation, order: Order, place: Node) -> tuple[Node, Node]:
    """With the axes of the tokens first."""
    cos, sin = rotation.cos, rotation.sin
    rank = [value_of(own).dim() for own in (cos, sin)]
    if cos is sin:
        cos, sin = (inserted(place, None, own, cos) for own in (torch.real, torch.imag))
    if rotation.negates_sin:
        sin = inserted(place, None, torch.neg, sin)
    tables = [
        own if axes == 4 else inserted(place, None, operator.getitem, own, (None,) * (4 - axes))
        for own, axes in zip((cos, sin), rank, strict=True)
    ]
    return _in_order(tables[0], order, place), _in_order(tables[1], order, place)


def _in_order(node: Node, order: Order, place: Node) -> Node:
    if order == _TOKENS_FIRST:
        return node
    if order == _HEADS_FIRST and name_of(node) == "unsqueeze" and node.args[1:] == (1,):
        return inserted(place, None, torch.unsqueeze, node.args[0], 2)
    return inserted(place, None, torch.permute, node, (*map(order.index, range(3)), 3))
