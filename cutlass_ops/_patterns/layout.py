"""Tells how much the readers of a tensor care about its strides and its dtype."""

from torch.fx import Node

from .._tracing.opaque import CALLEE
from . import fused
from .nodes import is_fused, is_in_place, is_same_size, is_tensor, keeps_values, name_of, value_of

AXIS_MOVES = "transpose", "permute"
_HAVE_OWN_STRIDES = {
    "contiguous",
    "linear",
    "matmul",
    "bmm",
    "addmm",
    "einsum",
    "size",
    "sum",
    "mean",
}
"""Any other op may give a view of its input, or a result that lies as the input does."""
_FUSED_WITH_OWN_STRIDES = (
    fused.linear,
    fused.projections,
    fused.heads,
    fused.norm_and_stream,
)
_NEED_STRIDES = "view", "view_as", "as_strided", "stride", "is_contiguous", "view_as_complex"
_ONLY_ARRANGE = {*AXIS_MOVES, "getitem", "expand", "reshape", "contiguous", "repeat_interleave"}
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
    reached, fresh = {node}, [node]
    while fresh:
        source = fresh.pop()
        for user in source.users:
            name = name_of(user)
            if name and is_in_place(user):
                # Copying into a cache only reads what is copied.
                if user.args[0] is source or "out" in user.kwargs:
                    return False
            elif (
                user.meta.get(CALLEE) in ("attention", "cache")
                or user.target in _FUSED_WITH_OWN_STRIDES
            ):
                continue
            elif not (name or is_fused(user)) or _needs_strides(user):
                return False
            elif user not in reached and not _has_own_strides(user):
                reached.add(user)
                fresh.append(user)
    return True


def _needs_strides(node: Node) -> bool:
    """Dropout draws its mask in the order of memory."""
    if name_of(node) == "dropout":
        return not keeps_values(node)
    return name_of(node) in _NEED_STRIDES and not splits_into_heads(node)


def _has_own_strides(node: Node) -> bool:
    # `contiguous` gives its very input when there is one token.
    is_written = name_of(node) == "contiguous" and any(map(is_in_place, node.users))
    return name_of(node) in _HAVE_OWN_STRIDES and not is_written


def only_attention_reads(node: Node) -> bool:
    return all(
        only_attention_reads(user)
        if name_of(user) in _ONLY_ARRANGE
        else name_of(user) == "size"
        or user.meta.get(CALLEE) == "attention"
        or (
            name_of(user) == _ATTENTION
            and (not is_tensor(user) or value_of(user).element_size() == 2)
        )
        for user in node.users
    )
