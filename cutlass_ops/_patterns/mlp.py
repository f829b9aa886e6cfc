"""The patterns of an MLP, gated or not, and of its first half alone."""

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from .._ops.quantize import BLOCK
from . import fused
from .affine import Affine, affine_at
from .gate import GateMatch, gate_at
from .hardware import fault_of
from .nodes import (
    Mismatch,
    check_members,
    is_same_size,
    keeps_rows,
    keeps_values,
    replace,
    value_of,
)
from .operands import has_halves


def fuse_mlp(last: Node, nodes: Collection[Node]) -> str:
    """Of the `nodes`, those that end in `last`. Gives the fused layer's name."""
    down = affine_at(last)
    if down is None:
        raise Mismatch
    gate, layers = _first_half(down.x, nodes)
    x, views = _shared_input(layers, nodes)
    members = {*gate.members, *views, *(own for layer in (*layers, down) for own in layer.members)}
    _check(members, last, x, layers)
    narrow = [layer.fp8 for layer in (*layers, down)]
    is_gated = len(gate.operands) == 2
    has_bias = any(layer.bias is not None for layer in (*layers, down))
    has_adapter = any(layer.adapter for layer in (*layers, down))
    # Adapters read gate and up side by side, with no padding between them.
    is_ragged = any(narrow) and has_adapter and value_of(down.x).size(-1) % BLOCK != 0
    if any(narrow) and (not all(narrow) or not is_gated or has_bias or is_ragged):
        raise Mismatch("its layers run in FP8, each by itself")
    if layers[0].packing and len(gate.operands) > len(layers):
        _, _, scales, *nested = layers[0].packing
        if not has_halves(value_of(scales).numel(), bool(nested)):
            raise Mismatch("its gate and up share a block of 4-bit scales")
    operands = [layer.operands for layer in (*layers, down)]
    shared = x, operands, gate.activation, value_of(last).dim() == 2
    if is_gated:
        replace(members, last, fused.gated_mlp, *shared, gate.operands[0].half)
        return "gated_mlp"
    replace(members, last, fused.mlp, *shared)
    return "mlp"


def fuse_activation(last: Node, nodes: Collection[Node]) -> str:
    """A layer and its activation, where the second layer is in another module."""
    gate, layers = _first_half(last, nodes)
    if len(gate.operands) != 1 or layers[0].fp8:
        raise Mismatch
    members = {*gate.members, *layers[0].members}
    _check(members, last, layers[0].x, layers)
    operands = [layers[0].operands]
    replace(
        members, last, fused.mlp, layers[0].x, operands, gate.activation, value_of(last).dim() == 2
    )
    return "linear"


def _first_half(hidden: Node, nodes: Collection[Node]) -> tuple[GateMatch, list[Affine]]:
    """The layers are gate and up, or one."""
    gate = gate_at(hidden, nodes, lambda own: own in nodes and affine_at(own) is not None)
    sources = dict.fromkeys(own.source for own in gate.operands)
    halves = {own.half for own in gate.operands}
    if halves != {None} and (halves != {0, 1} or len(sources) != 1):
        raise Mismatch
    return gate, [layer for layer in map(affine_at, sources) if layer]


def _shared_input(layers: list[Affine], nodes: Collection[Node]) -> tuple[Node, set[Node]]:
    """And the steps by which each layer regroups it for itself, as GPT-2's Conv1D does."""
    inputs: list[Any] = [layer.x for layer in layers]
    steps = set()
    if inputs[0] is not inputs[-1]:
        for place in range(2):
            while inputs[place] in nodes and (
                keeps_rows(inputs[place]) or keeps_values(inputs[place])
            ):
                steps.add(inputs[place])
                inputs[place] = inputs[place].args[0]
        if inputs[0] is not inputs[1] or value_of(inputs[0]).dtype != value_of(layers[0].x).dtype:
            raise Mismatch
    return inputs[0], steps


def _check(members: set[Node], last: Node, x: Node, layers: list[Affine]) -> None:
    result = value_of(last)
    if result.dim() != 2 and not is_same_size(result.shape[:-1], value_of(x).shape[:-1]):
        raise Mismatch("it regroups its tokens")
    if any(value_of(layer.result).dtype != result.dtype for layer in layers):
        raise Mismatch("its layers have different dtypes")
    check_members(members, last, [result.dtype])
    if fault := fault_of(result.device):
        raise Mismatch(fault)
