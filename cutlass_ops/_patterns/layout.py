"""Tells how much the readers of a tensor care about its strides and its dtype."""

from collections.abc import Iterator

from torch.fx import Node

from .._tracing.opaque import CALLEE
from .nodes import CASTS, is_fused, is_in_place, is_same_size, is_tensor, name_of, value_of

AXIS_MOVES = "transpose", "permute"
_MAY_BE_VIEWS = {*AXIS_MOVES, *CASTS, "getitem", "expand", "unsqueeze", "squeeze", "reshape"}
_MAY_BE_VIEWS |= {"unflatten", "flatten", "chunk", "split", "tensor_split", "unbind", "getattr"}
_NEED_STRIDES = "view", "view_as", "as_strided", "stride", "is_contiguous", "view_as_complex"
_ATTENTION = "scaled_dot_product_attention"


def splits_into_heads(node: Node) -> bool:
    """From (outer, inner, heads * width) to (..., heads, width). Any strides allow it."""
    if (
        name_of(node) not in ("view", "reshape", "unflatten")
        or not is_tensor(node)
        or not is_tensor(node.args[0])
    ):
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return (
        (before.dim(), after.dim()) == (3, 4)
        and before.dtype == after.dtype
        and is_same_size(before.shape[:2], after.shape[:2])
    )


def takes_any_strides(node: Node) -> bool:
    """And whether it may share memory with another tensor."""
    for reader in _readers(node, _MAY_BE_VIEWS - {"contiguous"}):
        name = name_of(reader)
        is_known = name or reader.meta.get(CALLEE) in ("attention", "cache") or is_fused(reader)
        if not is_known or name in _NEED_STRIDES or (name and _writes_first(reader)):
            return False
    return True


def only_attention_reads(node: Node) -> bool:
    return all(
        reader.meta.get(CALLEE) == "attention"
        or (
            name_of(reader) == _ATTENTION
            and (not is_tensor(reader) or value_of(reader).element_size() == 2)
        )
        for reader in _readers(
            node, {*AXIS_MOVES, "getitem", "expand", "reshape", "contiguous", "repeat_interleave"}
        )
    )


def _writes_first(node: Node) -> bool:
    # Copying into a cache only reads what is copied.
    return is_in_place(node) and name_of(node) not in ("index_copy", "copy")


def _readers(node: Node, views: set[str]) -> Iterator[Node]:
    for user in node.users:
        if (name_of(user) in views and not is_in_place(user)) or splits_into_heads(user):
            yield from _readers(user, views)
        elif name_of(user) != "size":
            yield user
