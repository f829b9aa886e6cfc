"""What a node of a graph does, whatever its spelling."""

import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from .._tracing.origin import is_linear, is_torchs
from .._tracing.recorder import SPLITS, unobserved
from . import fused

CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
VIEWS = {"view", "reshape", "flatten", "unflatten"}
_INSERTED = "cutlass_ops_inserted"
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"}
_SYNONYMS |= {"mm": "matmul", "special_expit": "sigmoid", "special_erf": "erf"}
_AUGMENTED = {
    getattr(operator, f"i{name}"): name
    for name in [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "matmul",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ]
}


class Mismatch(Exception):
    """The nodes are not the pattern. A message tells why one that is cannot be fused."""


def name_of(node: Node) -> str:
    """Of torch's op, in place or not. Empty for an input, or for anyone else's function."""
    target: Any = node.target
    if node.op == "call_method":
        name = target
    elif node.op != "call_function":
        return ""
    elif target in _AUGMENTED:
        name = _AUGMENTED[target]
    elif is_linear(target):
        name = "linear"
    elif is_torchs(target) or getattr(target, "__module__", "") in ("_operator", "builtins"):
        name = target.__name__
    else:
        return ""
    name = name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def is_fused(node: Node) -> bool:
    """A call of a fused layer, or a step that one has replaced."""
    return node._erased or getattr(node.target, "__module__", "") == fused.__name__


def is_open(node: Node) -> bool:
    """Whether a pattern may still take it. A lone linear layer may join a larger one."""
    return not is_fused(node) or (node.target is fused.linear and not node._erased)


def is_in_place(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    flag = {"relu": 1, "silu": 1, "dropout": 3}.get(name)
    return (
        node.target in _AUGMENTED
        or name in ("setitem", "__setitem__")
        or name.split(".")[0].endswith("_")
        or "out" in node.kwargs
        or bool(node.kwargs.get("inplace"))
        or (flag is not None and bool(argument(node, flag, "inplace")))
    )


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """And not a number that was only wrapped in one, as in `torch.tensor(2 / math.pi).sqrt()`."""
    return isinstance(value_of(node), Tensor) and not _is_wrapped_number(node)


def _is_wrapped_number(node: Any) -> bool:
    value = value_of(node)
    if getattr(value, "constant", None) is None or value.dim() or not node.op.startswith("call"):
        return False
    return all(map(_is_wrapped_number, node.all_input_nodes))


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def constant(given: Any) -> Any:
    """Dynamo may hold a number as a symbol, and guards on its value once that is asked for."""
    value = value_of(given)
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return float(value) if isinstance(value, torch.SymFloat) else int(value)
    if _is_wrapped_number(given):
        with unobserved():
            return value.constant.item()
    if isinstance(given, Node):
        raise Mismatch
    return given


def factor_at(node: Node) -> tuple[Node, float] | None:
    """If it is a tensor times a number."""
    if name_of(node) != "mul" or node.kwargs:
        return None
    inner, number = sorted(node.args, key=is_tensor, reverse=True)
    is_number = isinstance(value_of(number), int | float | torch.SymFloat)
    return (inner, constant(number)) if is_number else None  # type: ignore[return-value]


def in_dtype(example: Any, dtype: torch.dtype) -> Tensor:
    with example.fake_mode:
        return example.to(dtype)  # type: ignore[no-any-return]


def is_same_size(first: Any, second: Any) -> bool:
    """With no new guard."""
    return str(first) == str(second)


def keeps_values(node: Node) -> bool:
    """A cast, or a dropout that drops nothing. `check_members` judges the dtypes."""
    name = name_of(node)
    if name == "dropout":
        is_training = argument(node, 2, "training", node.kwargs.get("train", True))
        return not is_training or constant(argument(node, 1, "p", 0.5)) == 0
    return name in CASTS and is_tensor(node)


def keeps_rows(node: Node) -> bool:
    """A view that only regroups the tokens."""
    if name_of(node) not in VIEWS:
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return after.dtype == before.dtype and is_same_size(after.shape[-1:], before.shape[-1:])


class Columns(NamedTuple):
    whole: Node
    columns: range
    steps: list[Node]


def columns_at(node: Node) -> Columns:
    """The node as some columns of another, by a slice or a split."""
    whole: Any = node.args[0] if name_of(node) == "getitem" else None
    if value_of(whole) is None:
        raise Mismatch
    index: Any = fx.map_arg(node.args[1], constant)
    if name_of(whole) in SPLITS - {"unbind"}:
        sizes = [int(part.size(-1)) for part in value_of(whole)]
        place, source = range(len(sizes))[index], argument(whole, 0, "input")
        found = Columns(source, range(sum(sizes[:place]), sum(sizes[: place + 1])), [node, whole])
    elif is_tensor(whole) and isinstance(index, tuple) and index and isinstance(index[-1], slice):
        if index[:-1] not in ((...,), (slice(None),) * (value_of(whole).dim() - 1)):
            raise Mismatch
        found = Columns(whole, range(value_of(whole).size(-1))[index[-1]], [node])
    else:
        raise Mismatch
    if not is_same_size(value_of(found.whole).shape[:-1], value_of(node).shape[:-1]):
        raise Mismatch
    return found


def check_members(members: Collection[Node], last: Node, least: Iterable[torch.dtype]) -> None:
    """That one call in the place of `last` can stand for all the members.

    Args:
        least: The dtypes to which the members may round. Wider ones are fine.
    """
    dtypes, device = set(least), value_of(last).device
    for node in members:
        value = value_of(node)
        for own in [value, *map(value_of, filter(is_tensor, node.all_input_nodes))]:
            if isinstance(own, Tensor) and not _is_plain(own):
                raise Mismatch("it takes a wrapped or sparse tensor")
        if isinstance(value, Tensor):
            dtype = _OF_PARTS.get(value.dtype, value.dtype)
            rounds = all(dtype not in (own, *_WIDER.get(own, ())) for own in dtypes)
            if rounds or value.device != device:
                raise Mismatch(f"one of its steps gives {value.dtype} on {value.device}")
        if node is not last and any(user not in members for user in node.users):
            raise Mismatch("one of its steps is used elsewhere")
        if is_in_place(node) and not _writes_only_its_own(node, members):
            raise Mismatch("it changes a tensor in place")
    check_movable(members, last)


def check_movable(members: Collection[Node], place: Node) -> None:
    """That the members, of which none comes after `place`, may all run there."""
    node, left = place, set(members) - {place}
    while left:
        node = node.prev
        if node not in left and not is_pure(node):
            raise Mismatch("something else may happen between its steps")
        left.discard(node)


_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}
_OF_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _is_plain(value: Tensor) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided


def _writes_only_its_own(node: Node, members: Collection[Node]) -> bool:
    """Not an input's memory, which a cast may share, and nothing that another step reads."""
    written: Any = node.args[0]
    if "out" in node.kwargs:
        return False
    while written in members and len(written.users) == 1:
        if not (keeps_values(written) or name_of(written) in (*VIEWS, "getitem")):
            return True
        written = written.args[0]
    return False


def is_pure(node: Node) -> bool:
    is_number = isinstance(value_of(node), torch.SymInt | torch.SymFloat | torch.Size)
    if (
        is_number
        or node.op in ("placeholder", "get_attr")
        or is_fused(node)
        or _INSERTED in node.meta
    ):
        return True
    return bool(name_of(node)) and not is_in_place(node) and value_of(node) is not None


def replace(members: Collection[Node], last: Node, function: Any, *arguments: Any) -> None:
    """`last` becomes the call, so that its users and its example stay."""
    last.op, last.target, last.args, last.kwargs = "call_function", function, arguments, {}
    erase_unused(set(members) - {last})


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(nodes, reverse=True):
        if not (node.users or node._erased):
            node.graph.erase_node(node)


def inserted(before: Node, example: Any, function: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments)
    node.meta.update({"example_value": example, _INSERTED: True})
    return node


def are_ready(nodes: Iterable[Any], place: Node) -> bool:
    """Whether they are computed before it. An input may stand anywhere in a graph."""
    return all(not isinstance(own, Node) or own.op == "placeholder" or own < place for own in nodes)


def is_same_value(first: Any, second: Any) -> bool:
    """Code that takes `table[..., 0]` twice has two nodes for it."""
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(is_same_value, first, second))
    if isinstance(first, slice) and isinstance(second, slice):
        return is_same_value(
            (first.start, first.stop, first.step), (second.start, second.stop, second.step)
        )
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return type(first) is type(second) and bool(first == second)
    is_view = name_of(first) in (
        *CASTS,
        *VIEWS,
        "getitem",
        "getattr",
        "size",
        "unsqueeze",
        "transpose",
    )
    return (
        is_view
        and first.target == second.target
        and is_same_value(
            (first.args, list(first.kwargs.items())), (second.args, list(second.kwargs.items()))
        )
    )


def spelled(nodes: Iterable[Node]) -> str:
    """The ops among them, for a message."""
    names = [name_of(own) for own in nodes if is_tensor(own) and own.op.startswith("call")]
    shown = [name or "another function" for name in names if name not in (*CASTS, *VIEWS)]
    return ", ".join(shown[:12] + ["..."] * (len(shown) > 12)) or "nothing"


@contextmanager
def sampling() -> Iterator[None]:
    """For evaluating steps on samples, which no mode of the user's may see."""
    with unobserved(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield
