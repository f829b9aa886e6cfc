"""The pattern of a norm: a product of x, a gain, and (mean(x ** 2) + eps) ** -0.5.

That is an RMS norm, or a layer norm with no bias if x is another tensor less its mean.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._ops import prologue
from . import fused
from .nodes import (
    Mismatch,
    argument,
    check_members,
    constant,
    inserted,
    is_in_place,
    is_tensor,
    keeps_values,
    name_of,
    replace,
    value_of,
)

_TORCHS = "rms_norm", "layer_norm"
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}


class _Product(NamedTuple):
    number: float
    powers: dict[Node, float]

    def times(self, other: "_Product") -> "_Product":
        powers = dict(self.powers)
        for node, power in other.powers.items():
            # x / x is not 1 where x is 0.
            if powers.get(node, 0) * power < 0:
                raise Mismatch
            powers[node] = powers.get(node, 0) + power
        return _Product(self.number * other.number, powers)

    def to_the(self, exponent: float) -> "_Product":
        # Nor is sqrt(x ** 2) the same as x.
        has_root = exponent % 1 == 0 or [abs(own) for own in self.powers.values()] in ([], [1])
        if not (has_root and self.number > 0):
            raise Mismatch
        powers = {node: power * exponent for node, power in self.powers.items()}
        return _Product(self.number**exponent, powers)


def fuse_norm(last: Node, nodes: Collection[Node], input_may_change: bool) -> str:
    name = _fuse(last, nodes)
    x: Any = last.args[0]
    is_written = input_may_change or any(is_in_place(own) and own.args[0] is x for own in x.users)
    # The stock code saves a wider copy of x, and so allows `x += ...` after it.
    if is_written and value_of(x).element_size() == 2:
        last.update_arg(0, inserted(last, value_of(x), torch.clone, x))
    return name


def _fuse(last: Node, nodes: Collection[Node]) -> str:
    members: set[Node] = set()
    centered: dict[Node, Node] = {}
    """For a tensor, the first node that takes its mean from it. Code may do that twice."""

    def product_at(node: Any) -> _Product:
        if not is_tensor(node):
            return _Product(constant(node), {})
        name = name_of(node) if node in nodes and node.kwargs.keys() <= {"exponent"} else ""
        if node in nodes and keeps_values(node):
            product = product_at(node.args[0])
        elif name in ("mul", "div"):
            first, second = map(product_at, node.args)
            product = first.times(second if name == "mul" else second.to_the(-1))
        elif name in _POWERS or name == "pow":
            product = product_at(node.args[0]).to_the(
                _POWERS.get(name) or constant(argument(node, 1, "exponent"))
            )
        elif name == "sub" and (inner := centered_in(node)):
            product = _Product(1, {centered.setdefault(inner, node): 1})
        else:
            return _Product(1, {node: 1})
        members.add(node)
        return product

    def centered_in(node: Node) -> Node | None:
        mean: Any = node.args[1]
        if mean not in nodes or name_of(mean) != "mean" or not _sums_rows(mean, False):
            return None
        inner, casts = _uncast(node.args[0], nodes)
        of_mean, more = _uncast(mean.args[0], nodes)
        if inner is not of_mean:
            return None
        members.update([mean, *casts, *more])
        return inner

    def only_factor(product: _Product, power: float, names: Collection[str]) -> Node:
        found = [node for node, own in product.powers.items() if own == power]
        if len(found) != 1 or found[0] not in nodes or name_of(found[0]) not in names:
            raise Mismatch
        members.add(found[0])
        return found[0]

    whole = product_at(last)
    own_op = next((own for own in whole.powers if own in nodes and name_of(own) in _TORCHS), None)
    if own_op is not None:
        return _fuse_torchs(own_op, whole, last, members, nodes)
    variance = only_factor(whole, -0.5, ["add"])
    if variance.kwargs:
        raise Mismatch
    mean, eps = sorted(variance.args, key=is_tensor, reverse=True)
    eps, scaled = constant(eps), product_at(mean)
    total: Any = only_factor(scaled, 1, ["mean", "sum", "unsqueeze"])
    is_unsqueezed = name_of(total) == "unsqueeze"
    if is_unsqueezed:
        if argument(total, 1, "dim") not in (-1, value_of(total).dim() - 1):
            raise Mismatch
        total = only_factor(_Product(1, {total.args[0]: 1}), 1, ["mean", "sum"])
    squares = product_at(total.args[0])
    x = next(iter(squares.powers), None)
    if (
        x is None
        or squares.powers != {x: 2}
        or len(scaled.powers) != 1
        or not _sums_rows(total, is_unsqueezed)
    ):
        raise Mismatch
    count = int(value_of(x).size(-1)) if name_of(total) == "sum" else 1
    if (
        not math.isclose(scaled.number * squares.number * count, 1, rel_tol=1e-12)
        or whole.powers.get(x) != 1
    ):
        raise Mismatch
    if (
        torch.float64 in (value_of(x).dtype, value_of(last).dtype)
        and value_of(total).dtype != torch.float64
    ):
        raise Mismatch("it rounds float64")
    gain = _gain_in(whole, x, variance)
    inner = next((own for own, first in centered.items() if first is x), None)
    return _replace(members, last, nodes, inner or x, gain, eps, centers=inner is not None)


def _fuse_torchs(
    node: Node, whole: _Product, last: Node, members: set[Node], nodes: Collection[Node]
) -> str:
    """Around `F.rms_norm` or `F.layer_norm`."""
    centers = name_of(node) == "layer_norm"
    x, casts = _uncast(argument(node, 0, "input"), nodes)
    gains = [own for own in (argument(node, 2, "weight"), _gain_in(whole, node)) if own is not None]
    eps = constant(argument(node, 3 + centers, "eps", 1e-5 if centers else None))
    if (
        not is_tensor(x)
        or whole.powers[node] != 1
        or len(gains) > 1
        or (centers and argument(node, 3, "bias") is not None)
    ):
        raise Mismatch
    axes = value_of(argument(node, 1, "normalized_shape"))
    if not isinstance(axes, tuple | list) or len(axes) != 1:
        raise Mismatch
    if eps is None:
        eps = torch.finfo(prologue.wide(value_of(node))).eps
    return _replace(
        {*members, *casts, node}, last, nodes, x, gains[0] if gains else None, eps, centers
    )


def _gain_in(whole: _Product, *others: Node) -> Node | None:
    gains = {node: power for node, power in whole.powers.items() if node not in others}
    if whole.number != 1 or list(gains.values()) not in ([], [1]):
        raise Mismatch
    return next(iter(gains), None)


def _replace(
    members: set[Node],
    last: Node,
    nodes: Collection[Node],
    x: Node,
    gain: Any,
    eps: float,
    centers: bool,
) -> str:
    value, offset = value_of(x), 0.0
    if (
        (gain is not None and value_of(gain).shape != value.shape[-1:])
        or not value.is_floating_point()
        or value.is_meta
    ):
        raise Mismatch
    if (
        gain in nodes
        and name_of(gain) == "add"
        and value_of(gain).element_size() > 2
        and not (gain.kwargs or is_in_place(gain))
    ):
        # Gemma's 1 + weight.
        weight, number = sorted(gain.args, key=is_tensor, reverse=True)
        if not isinstance(number, Node) and len(gain.users) == 1:
            members.add(gain)
            gain, casts = _uncast(weight, [own for own in nodes if _only_widens(own)])
            offset = float(number)
            members.update(casts)
    dtypes = value.dtype, value_of(last).dtype
    # Llama's rounds to the dtype of x before the gain, and T5's to that of the gain.
    check_members(members, last, dtypes)
    replace(members, last, fused.norm, x, gain, float(eps), offset, centers, dtypes[1])
    return "layer_norm" if centers else "rms_norm"


def _only_widens(node: Node) -> bool:
    return (
        not node._erased
        and keeps_values(node)
        and value_of(node).element_size() > 2
        and len(node.users) == 1
    )


def _uncast(node: Any, nodes: Collection[Node]) -> tuple[Node, list[Node]]:
    casts = []
    while node in nodes and keeps_values(node):
        casts.append(node)
        node = node.args[0]
    return node, casts


def _sums_rows(node: Node, drops_axis: bool) -> bool:
    axes = argument(node, 1, "dim", node.kwargs.get("axis"))
    axes = list(axes) if isinstance(axes, list | tuple) else [axes]
    keeps_axis = argument(node, 2, "keepdim", node.kwargs.get("keepdims"))
    return bool(keeps_axis) != drops_axis and axes in ([-1], [value_of(node.args[0]).dim() - 1])
