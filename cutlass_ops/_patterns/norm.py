"""The pattern of an RMS norm: a product of x, a gain, and (mean(x ** 2) + eps) ** -0.5."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from . import fused
from .nodes import (
    Mismatch,
    argument,
    check_members,
    constant,
    is_tensor,
    keeps_values,
    name_of,
    replace,
    value_of,
)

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


def fuse_norm(last: Node, nodes: Collection[Node]) -> str:
    members: set[Node] = set()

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
        else:
            return _Product(1, {node: 1})
        members.add(node)
        return product

    def only_factor(product: _Product, power: float, names: Collection[str]) -> Node:
        found = [node for node, own in product.powers.items() if own == power]
        if len(found) != 1 or found[0] not in nodes or name_of(found[0]) not in names:
            raise Mismatch
        members.add(found[0])
        return found[0]

    whole = product_at(last)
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
    shape = value_of(x).shape
    count = int(shape[-1]) if name_of(total) == "sum" else 1
    gains = {node: power for node, power in whole.powers.items() if node not in (x, variance)}
    gain = next(iter(gains), None)
    if (
        not math.isclose(scaled.number * squares.number * count, 1, rel_tol=1e-12)
        or whole.number != 1
        or whole.powers.get(x) != 1
        or list(gains.values()) not in ([], [1])
        or (gain is not None and value_of(gain).shape != shape[-1:])
        or not value_of(x).is_floating_point()
        or value_of(x).is_meta
    ):
        raise Mismatch
    dtypes = value_of(x).dtype, value_of(last).dtype
    if torch.float64 in dtypes and value_of(total).dtype != torch.float64:
        raise Mismatch("it rounds float64")
    # Llama's rounds to the dtype of x before the gain, and T5's to that of the gain.
    check_members(members, last, dtypes)
    replace(members, last, fused.rms_norm, x, gain, float(eps), dtypes[1])
    return "rms_norm"


def _sums_rows(node: Node, drops_axis: bool) -> bool:
    axes = argument(node, 1, "dim", node.kwargs.get("axis"))
    axes = list(axes) if isinstance(axes, list | tuple) else [axes]
    keeps_axis = argument(node, 2, "keepdim", node.kwargs.get("keepdims"))
    return bool(keeps_axis) != drops_axis and axes in ([-1], [value_of(node.args[0]).dim() - 1])
