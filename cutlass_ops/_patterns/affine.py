"""The pattern of a linear layer."""

from typing import Any, NamedTuple

from torch.fx import Node

from . import fused
from .nodes import argument, is_tensor, name_of, value_of
from .operands import Layer, Operands


class Affine(NamedTuple):
    """`x @ weight.T + bias`, or `x @ weight + bias` if it is transposed."""

    members: tuple[Node, ...]
    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool
    adapter: Any = None
    packing: Any = None
    fp8: bool = False

    @property
    def result(self) -> Node:
        return self.members[-1]

    @property
    def operands(self) -> Operands:
        return tuple(getattr(self, name) for name in Layer._fields)


def affine_at(node: Node) -> Affine | None:
    """The layer whose result the node is."""
    name, found = name_of(node), None
    arguments: Any = node.args
    if node.target is fused.linear and len(arguments) == 2:
        return Affine((node,), arguments[0], *arguments[1])
    if name == "linear":
        x, weight, bias = (argument(node, *own) for own in enumerate(("input", "weight", "bias")))
        found = Affine((node,), x, weight, bias, False)
    elif node.kwargs or not all(map(is_tensor, arguments)):
        return None
    elif name == "addmm":
        found = Affine((node,), arguments[1], arguments[2], arguments[0], True)
    elif name == "matmul":
        found = Affine((node,), arguments[0], arguments[1], None, True)
    elif name == "add":
        for product, bias in (arguments, arguments[::-1]):
            inner = affine_at(product) if name_of(product) in ("linear", "matmul") else None
            # Under autocast, a float32 bias that is added apart makes the sum float32.
            if inner and inner.bias is None and value_of(product).dtype == value_of(node).dtype:
                found = inner._replace(members=(product, node), bias=bias)
    if (
        found is None
        or not is_tensor(found.weight)
        or not (found.bias is None or is_tensor(found.bias))
    ):
        return None
    if (
        not is_tensor(node)
        or value_of(found.weight).dim() != 2
        or not value_of(node).is_floating_point()
    ):
        return None
    return (
        found
        if found.bias is None or value_of(found.bias).shape == value_of(node).shape[-1:]
        else None
    )
