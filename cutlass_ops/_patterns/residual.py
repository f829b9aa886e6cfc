"""Folds a block's residual adds into the products and the norms beside them, and a norm
into the FP8 layer that follows."""

import operator
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._tracing.recorder import HAS_OTHER_STRIDES
from . import fused
from .nodes import (
    Mismatch,
    are_ready,
    check_members,
    check_movable,
    factor_at,
    inserted,
    is_fused,
    is_in_place,
    is_pure,
    is_same_size,
    is_tensor,
    keeps_values,
    name_of,
    replace,
    value_of,
)
from .operands import Layer

_PRODUCTS = fused.linear, fused.projections, fused.mlp, fused.gated_mlp
_DTYPE = 5
"""Its place among a norm's arguments."""


class _Sum(NamedTuple):
    """`residual + scale * branch`."""

    result: Node
    residual: Node
    branch: Node
    scale: float
    members: set[Node]


def fuse_residuals(nodes: Collection[Node]) -> bool:
    """Tells whether anything changed."""
    norms = [own for own in nodes if own.target is fused.norm and not own._erased]
    changes = list(map(_narrow, norms))
    # A sum lies as its residual does, and our results are contiguous.
    inputs = next(iter(nodes)).graph.find_nodes(op="placeholder") if nodes else []
    if any(HAS_OTHER_STRIDES in own.meta for own in inputs):
        return any(changes)
    for node in nodes:
        if not node._erased and name_of(node) == "add" and not node.kwargs and is_tensor(node):
            changes.append(_fold(node, nodes))
    changes += [_pass_stream(own) for own in norms if own.target is fused.norm and not own._erased]
    return any(changes)


def defer_norms(graph: Graph) -> None:
    """A norm that only an FP8 layer reads leaves its result to that layer's quantizing pass."""
    for product in graph.nodes:
        if product.target not in _PRODUCTS:
            continue
        y, layers = product.args[0], _layers_of(product)
        norm = y.args[0] if y.target is operator.getitem and y.args[1] == 0 else y
        is_norm = norm.target is (fused.norm if norm is y else fused.norm_and_stream)
        is_only_reader = len(y.users) == 1 and y not in product.args[2:]
        if is_norm and is_only_reader and layers[0].fp8 and not any(own.adapter for own in layers):
            with suppress(Mismatch):
                check_movable([norm], product)
                norm.update_kwarg("defers", True)


def _narrow(norm: Node) -> bool:
    """Under autocast, products would each cast a float32 result."""
    if value_of(norm).dtype != torch.float32 or not all(
        _multiplies_by_weight(own, norm) for own in norm.users
    ):
        return False
    dtypes = {value_of(own).dtype for own in norm.users}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return False
    norm.update_arg(_DTYPE, dtypes.pop())
    return True


def _multiplies_by_weight(node: Node, x: Node) -> bool:
    is_product = node.target in _PRODUCTS or name_of(node) == "linear"
    return is_product and is_tensor(node) and node.args[:1] == (x,)


def _layers_of(product: Any) -> list[Layer]:
    layers = [product.args[1]] if product.target is fused.linear else product.args[1]
    return [Layer(*own) for own in layers]


def _fold(node: Node, nodes: Collection[Node]) -> bool:
    first, second = node.args
    if not (is_tensor(first) and is_tensor(second)) or first is second:
        return False
    if (
        not is_same_size(value_of(first).shape, value_of(second).shape)
        or not value_of(node).is_floating_point()
    ):
        return False
    # The branch is what was computed last.
    order: Any = sorted((first, second))
    sums = [
        found for own in (order, order[::-1]) if (found := _sum_at(node, own[0], own[1], nodes))
    ]
    for fuse in (_into_earlier_norm, _into_product, _into_next_norm, _into_one_step):
        for own in sums:
            with suppress(Mismatch):
                fuse(own, nodes)
                return True
    return False


def _sum_at(node: Node, residual: Node, branch: Any, nodes: Collection[Node]) -> _Sum | None:
    if value_of(residual).dtype != value_of(node).dtype or not value_of(node).is_contiguous():
        return None
    scale, members = 1.0, {node}
    while branch in nodes and len(branch.users) == 1 and not is_in_place(branch):
        if found := factor_at(branch):
            inner, scale = found[0], scale * found[1]
        elif keeps_values(branch):
            inner = branch.args[0]
        else:
            break
        members.add(branch)
        branch = inner
    is_float = is_tensor(branch) and value_of(branch).is_floating_point()
    return _Sum(node, residual, branch, scale, members) if is_float else None


def _take_branch(found: _Sum) -> set[Node]:
    """The members with the branch's own call, which then runs where the sum did."""
    members = {*found.members, found.branch}
    if found.scale != 1:
        raise Mismatch
    check_members(members, found.result, [value_of(found.branch).dtype])
    return members


def _into_earlier_norm(found: _Sum, nodes: Collection[Node]) -> None:
    if found.branch.target is not fused.norm or found.branch not in nodes:
        raise Mismatch
    settings = *found.branch.args[:_DTYPE], value_of(found.result).dtype
    replace(_take_branch(found), found.result, fused.norm_plus, *settings, found.residual)


def _into_product(found: _Sum, nodes: Collection[Node]) -> None:
    product: Any = found.branch
    if product not in nodes or product.target not in _PRODUCTS:
        raise Mismatch
    layers = _layers_of(product)
    is_whole = product.target is fused.linear or (
        product.target is not fused.projections and len(layers) > 1
    )
    has_residual = isinstance(product.args[-1], Node)
    has_bias = layers[-1].bias is not None
    dtypes = value_of(product).dtype, value_of(found.result).dtype
    # A norm's backward pass can round a float32 stream's gradient for the product as it goes.
    is_wider = dtypes[0].itemsize == 2 and dtypes[1] == torch.float32 and not _norm_of(found, nodes)
    if not is_whole or has_residual or has_bias or not (dtypes[0] == dtypes[1] or is_wider):
        raise Mismatch
    replace(_take_branch(found), found.result, product.target, *product.args, found.residual)


def _norm_of(found: _Sum, nodes: Collection[Node]) -> Node | None:
    """If that is the first to read the sum."""
    first: Any = min(found.result.users, default=None)
    is_norm = first in nodes and first.target is fused.norm and first.args[0] is found.result
    return first if is_norm else None


def _into_next_norm(found: _Sum, nodes: Collection[Node]) -> None:
    norm = _norm_of(found, nodes)
    if norm is None or not are_ready([norm.args[1]], found.result):
        raise Mismatch
    check_members(found.members, found.result, [value_of(found.branch).dtype])
    check_movable([found.result], norm)
    examples = [value_of(norm), value_of(found.result)]
    arguments = found.branch, *norm.args[1:], found.residual, found.scale
    call = inserted(found.result, examples, fused.norm_and_stream, *arguments)
    replace([], norm, operator.getitem, call, 0)
    replace(found.members, found.result, operator.getitem, call, 1)


def _into_one_step(found: _Sum, nodes: Collection[Node]) -> None:
    if found.scale == 1:
        raise Mismatch
    check_members(found.members, found.result, [value_of(found.branch).dtype])
    replace(found.members, found.result, torch.add, found.residual, found.branch)
    found.result.kwargs = {"alpha": found.scale}


def _pass_stream(norm: Node) -> bool:
    """Takes the residual from the norm, whose backward pass then adds up the two gradients."""
    x: Any = norm.args[0]
    others = [own for own in x.users if own is not norm and name_of(own) != "size"]
    adds = [own for own in others if own > norm and _adds_residual(own, x)]
    if (
        not adds
        or not all(own in adds or is_pure(own) for own in others)
        or not value_of(x).is_contiguous()
    ):
        return False
    call = inserted(norm, [value_of(norm), value_of(x)], fused.norm_and_stream, *norm.args)
    stream = inserted(norm, value_of(x), operator.getitem, call, 1)
    replace([], norm, operator.getitem, call, 0)
    for node in adds:
        node.replace_input_with(x, stream)
    return True


def _adds_residual(node: Node, x: Node) -> bool:
    if is_fused(node):
        return node.args[0] is not x and x in node.args[2:]
    return name_of(node) == "add" and not is_in_place(node)
