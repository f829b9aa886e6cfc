"""The patterns around attention: its projections, and what happens to their heads."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from .._ops.quantize import BLOCK
from .._tracing.opaque import REFUSAL
from . import fused, layout
from .affine import Affine, affine_at
from .hardware import fault_of
from .heads import fuse_heads
from .nodes import (
    VIEWS,
    Mismatch,
    are_ready,
    check_members,
    check_movable,
    in_dtype,
    inserted,
    is_open,
    is_tensor,
    keeps_values,
    name_of,
    replace,
    value_of,
)


def fuse_attention(nodes: Collection[Node]) -> bool:
    """Tells whether torch keeps the products."""
    layers, fault = _layers_in(nodes)
    by_input: dict[tuple[Node, bool], list[Affine]] = defaultdict(list)
    for layer in layers:
        by_input[layer.x, layer.fp8].append(layer)
    parts: list[Node] = []
    for found in by_input.values():
        for first in range(0, len(found), fused.MOST_PARTS):
            group = found[first : first + fused.MOST_PARTS]
            try:
                parts += _join(group)
            except Mismatch:
                for layer in group:
                    replace(layer.members, layer.result, fused.linear, layer.x, layer.operands)
    for part in parts:
        _widen_later(part)
    has_heads = fuse_heads(dict.fromkeys(own for own in nodes if not own._erased))
    for part in parts:
        if not (part._erased or layout.takes_any_strides(part)):
            dense = inserted(part.next, value_of(part), torch.clone, part)
            part.replace_all_uses_with(dense)
            dense.args = (part,)
    if not (layers or has_heads):
        raise Mismatch(
            fault or next((own.meta[REFUSAL] for own in nodes if REFUSAL in own.meta), "")
        )
    return bool(fault)


def _widen_later(part: Node) -> None:
    """A 4-bit layer gives its input's dtype. The pass of the heads can widen as it goes."""
    cast = next(iter(part.users), None)
    view = cast and next(iter(cast.users), None)
    if not (cast and view and len(part.users) == len(cast.users) == 1):
        return
    if (
        cast.target != "to"
        or cast.args[1:] != (torch.float32,)
        or not layout.splits_into_heads(view)
    ):
        return
    view.replace_all_uses_with(cast)
    view.replace_input_with(cast, part)
    view.append(cast)
    cast.args = view, value_of(view).dtype
    cast.meta["example_value"] = value_of(view)
    view.meta["example_value"] = in_dtype(value_of(view), value_of(part).dtype)


def _layers_in(nodes: Collection[Node]) -> tuple[list[Affine], str]:
    """Those that our products may serve, and why not if there are others."""
    layers: list[Affine] = []
    taken: set[Node] = set()
    fault = ""
    for node in sorted(nodes, reverse=True):
        layer = affine_at(node) if node not in taken and is_tensor(node) and is_open(node) else None
        if (
            layer is None
            or not all(own in nodes for own in layer.members)
            or not _is_weight(layer.weight)
        ):
            continue
        with suppress(Mismatch):
            check_members(layer.members, node, [value_of(node).dtype])
            taken.update(layer.members)
            if reason := fault_of(value_of(node).device):
                fault = reason
            else:
                layers.insert(0, layer)
    return layers, fault


def _is_weight(node: Node) -> bool:
    """And not the keys, in a product that is attention itself."""
    inputs = node.all_input_nodes[:1] if keeps_values(node) else node.all_input_nodes
    return node.op == "placeholder" or (len(inputs) == 1 and _is_weight(inputs[0]))


def _is_used(node: Node) -> bool:
    """Or else its weight must get no gradient, where a part of one product would get zeros."""
    views = *VIEWS, *layout.AXIS_MOVES
    return any(name_of(own) not in views or _is_used(own) for own in node.users)


def _join(layers: Sequence[Affine]) -> list[Node]:
    """Makes their results parts of one product's, and gives those."""
    results = [value_of(own.result) for own in layers]
    first, members = layers[0].result, {own for layer in layers for own in layer.members}
    widths = [int(own.size(-1)) for own in results]
    has_kernel = layers[0].fp8 or results[0].element_size() == 2 or results[0].device.type == "cpu"
    are_alike = (
        len({(value_of(own.result).dtype, own.is_transposed, bool(own.packing)) for own in layers})
        == 1
    )
    if len(layers) < 2 or not (has_kernel and are_alike and all(widths) and results[0].dim() > 1):
        raise Mismatch
    if layers[0].fp8 and any(own % BLOCK for own in widths):
        raise Mismatch
    operands: list[Any] = []
    fx.map_arg([own.operands for own in layers], operands.append)
    # Some layers cast their own weights.
    casts = [
        own
        for own in operands
        if not are_ready([own], first) and keeps_values(own) and are_ready(own.args, first)
    ]
    if not are_ready([own for own in operands if own not in casts], first) or not all(
        _is_used(own.result) for own in layers
    ):
        raise Mismatch
    check_movable(members, layers[-1].result)
    for cast in casts:
        first.prepend(cast)
    with results[0].fake_mode:
        example = results[0].new_empty(*results[0].shape[:-1], sum(widths))
    whole = inserted(
        first, example, fused.projections, layers[0].x, [own.operands for own in layers]
    )
    parts = inserted(first, results, torch.split, whole, widths, -1)
    for index, layer in enumerate(layers):
        replace(layer.members, layer.result, operator.getitem, parts, index)
    return [own.result for own in layers]
