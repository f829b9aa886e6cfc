"""The patterns of a linear layer with a low-rank adapter, with a 4-bit weight, or in FP8.

Each becomes a call of `fused.linear`, which the other patterns take for a linear layer.
"""

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from .._ops.call import ops
from .._ops.prologue import FLOATS
from . import fused
from .affine import Affine, affine_at
from .hardware import fault_of, fault_of_layer
from .nodes import (
    Mismatch,
    argument,
    check_members,
    constant,
    erase_unused,
    factor_at,
    in_dtype,
    is_same_size,
    is_tensor,
    keeps_rows,
    keeps_values,
    name_of,
    replace,
    value_of,
)
from .operands import Layer


def fuse_packed(nodes: Collection[Node]) -> None:
    """Of the call that _models/packed.py makes."""
    product: Any = next(own for own in nodes if own.target is ops._linear.attached)
    _, _, packing, _, cast, weight, bias, *_ = product.args
    tensors = [own for own in packing if own is not None]
    packed = value_of(product).dtype, *tensors
    operands = tuple(Layer(weight, bias, is_transposed=False, packing=packed))
    replace([cast], product, fused.linear, cast.args[0], operands)


def fuse_fp8(nodes: Collection[Node]) -> None:
    steps = list(filter(is_tensor, nodes))
    layer = next(filter(None, map(affine_at, reversed(steps))), None)
    if layer is None:
        raise Mismatch
    for value in map(value_of, steps):
        if value.dtype not in FLOATS:
            raise Mismatch(f"it computes in {value.dtype}")
        if fault := fault_of(value.device, fp8=True):
            raise Mismatch(fault)
    check_members(layer.members, layer.result, [value_of(layer.result).dtype])
    replace(layer.members, layer.result, fused.linear, layer.x, layer._replace(fp8=True).operands)


def fuse_adapter(nodes: Collection[Node], taken: Collection[Node]) -> None:
    """All of the nodes must be the one layer. Those that are `taken` have another fusion."""
    steps = dict.fromkeys(filter(is_tensor, nodes))
    if not steps or not steps.keys().isdisjoint(taken):
        raise Mismatch
    last, walk = max(steps), _Walk(steps)
    total = walk.source_of(last)
    if base := affine_at(total):
        call, adapter = total, None
    elif name_of(total) == "add" and not total.kwargs:
        walk.members.add(total)
        base, call, adapter = walk.summands_of(total)
    else:
        raise Mismatch
    walk.members.update(base.members)
    x, dtype = walk.source_of(base.x), value_of(base.result).dtype
    inputs = {x, *walk.inputs}
    if len(inputs) > 1 or not walk.members.issuperset(steps):
        raise Mismatch
    if base.adapter or value_of(base.x).dtype != value_of(x).dtype:
        raise Mismatch
    if not is_same_size(value_of(x).shape[:-1], value_of(last).shape[:-1]):
        raise Mismatch("it regroups its tokens")
    check_members(walk.members, last, [dtype])
    if fault := fault_of_layer(value_of(last).device, dtype):
        raise Mismatch(fault)

    operands = base._replace(adapter=adapter).operands
    if value_of(last).dtype == dtype:
        replace(walk.members, last, fused.linear, x, operands)
    elif call is last:
        raise Mismatch
    else:
        replace([], call, fused.linear, x, operands)
        call.meta["example_value"] = in_dtype(value_of(last), dtype)
        last.op, last.target, last.kwargs = "call_method", "to", {}
        last.args = call, value_of(last).dtype
        erase_unused(walk.members - {call, last})


class _Walk:
    """Goes from a layer's result toward its input, and collects what it passes."""

    def __init__(self, nodes: Collection[Node]) -> None:
        self._nodes = nodes
        self.members: set[Node] = set()
        self.inputs: list[Node] = []

    def source_of(self, node: Any) -> Node:
        """Before the steps that change no value."""
        while node in self._nodes and (
            keeps_values(node) or keeps_rows(node) or name_of(node) == "clone"
        ):
            self.members.add(node)
            node = node.args[0]
        return node  # type: ignore[no-any-return]

    def summands_of(self, total: Node) -> tuple[Affine, Node, tuple[Any, ...]]:
        """The base layer, the product with B, and the adapter."""
        first, second = sorted(map(self.source_of, filter(is_tensor, total.args)))
        base = affine_at(first)
        if base is None:
            raise Mismatch
        up, outer = self._layer_at(second)
        down, inner = self._layer_at(up.x)
        x, dropout = self.source_of(down.x), 0.0
        if x in self._nodes and name_of(x) == "dropout":
            self.members.add(x)
            x, dropout = self.source_of(x.args[0]), float(constant(argument(x, 1, "p", 0.5)))
        self.inputs.append(x)
        if not is_same_size(value_of(up.result).size(-1), value_of(base.result).size(-1)):
            raise Mismatch
        return base, up.result, (down.weight, up.weight, outer * inner, dropout)

    def _layer_at(self, node: Node) -> tuple[Affine, float]:
        """With the number that its result is multiplied by."""
        scale = 1.0
        while (node := self.source_of(node)) in self._nodes and (found := factor_at(node)):
            self.members.add(node)
            node, scale = found[0], scale * found[1]
        layer = affine_at(node) if node in self._nodes else None
        if layer is None or layer.is_transposed or layer.adapter or layer.packing:
            raise Mismatch
        if layer.bias is not None:
            raise Mismatch("its adapter has a bias")
        self.members.update(layer.members)
        return layer, scale
