"""Fuses the nodes between each optimized module's marks, and tells what came of each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from .._deferred.logits import defer
from .._layers.embedding import embedding
from .adapter import fuse_adapter, fuse_fp8, fuse_packed
from .affine import affine_at
from .attention import fuse_attention
from .hardware import fault_of
from .mlp import fuse_activation, fuse_mlp
from .nodes import Mismatch, check_members, is_open, is_tensor, name_of, replace, spelled, value_of
from .norm import fuse_norm
from .residual import defer_norms, fuse_residuals

Kind = Literal[
    "mlp",
    "activation",
    "norm",
    "fp8",
    "head",
    "experts",
    "attention",
    "block",
    "embedding",
    "lora",
    "packed",
]
BLOCK_KINDS = "attention", "block"
"""Their code calls attention, which stays as it is."""
LAYER_KINDS = "packed", "lora"
"""Linear layers with more than a weight, which the patterns around them take in."""
ROOT_TOKEN = "cutlass_ops_token"


class Mark(NamedTuple):
    """What a module knew when it was called."""

    kind: Kind
    is_training: bool
    """In training mode, with gradients."""
    reason: str = ""
    """Why it must not be fused, if so."""
    lends_weight: bool = False
    """A hook or a sharding tool may take its weight away after the call."""
    input_may_change: bool = False


@fx.node.has_side_effect
def mark(token: Tensor, *fields: Any) -> None:
    """With the fields of a `Mark` it opens a module's nodes, and with none it closes them."""


@dataclass
class Span:
    input: Node
    """The token among the inputs of the whole graph. In a subgraph, `token` is another node."""
    token: Node
    mark: Mark
    nodes: list[Node] = field(default_factory=list)
    function: str = ""
    """The fused layer that it now runs."""
    reason: str = ""
    """Why it does not."""
    by_torch: bool = False
    """Whether it leaves its products to torch."""


def rewrite(graph: fx.Graph) -> list[Span]:
    """In place, and it removes the marks. Inner spans come first."""
    spans = _take_spans(graph)
    _drop_sizes(graph)
    _name_no_input(graph)
    heads = {node for span in spans if span.mark.kind == "head" for node in span.nodes}
    _fuse_layers(spans, heads)
    for kind, fuse in _PATTERNS.items():
        for span in spans:
            if span.mark.kind == kind and not span.reason:
                _fuse_span(span, fuse, heads if kind != "head" else ())
    _fuse_blocks(spans)
    defer_norms(graph)
    return spans


def _fuse_layers(spans: Sequence[Span], taken: Collection[Node]) -> None:
    patterns: dict[Kind, Callable[[Collection[Node]], None]] = {
        "fp8": fuse_fp8,
        "packed": fuse_packed,
        "lora": lambda steps: fuse_adapter(steps, taken),
    }
    for span in spans:
        if span.mark.kind in patterns and not span.reason:
            steps = _steps_of(span)
            try:
                patterns[span.mark.kind](steps)
                span.function = "linear in FP8" if span.mark.kind == "fp8" else "linear"
            except Mismatch as mismatch:
                span.reason = str(mismatch) or f"it computes {spelled(steps)}"
    for span in spans:
        span.nodes = [own for own in span.nodes if not own._erased]


def _fuse_blocks(spans: Sequence[Span]) -> None:
    # A compiler does better with all of an unfused adapter than with what our products leave of it.
    left = {own for span in spans if span.reason and span.mark.kind == "lora" for own in span.nodes}
    spans = [span for span in spans if not span.reason]
    blocks = [span for span in spans if span.mark.kind == "block"]
    for span in blocks:
        # Those that are no site: torch's own modules, and norms that are written out.
        _fuse_span(span, _PATTERNS["norm"], ())
    for span in spans:
        if span.mark.kind == "attention":
            try:
                span.by_torch = fuse_attention([own for own in _steps_of(span) if own not in left])
            except Mismatch as mismatch:
                span.reason = str(mismatch) or "it has no plain linear layer, and no RoPE"
    for span in blocks:
        is_changed = fuse_residuals(_steps_of(span)) or span.function
        span.reason = "" if is_changed else "no residual add of its own is beside a fused layer"


def _steps_of(span: Span) -> dict[Node, None]:
    return dict.fromkeys(own for own in span.nodes if own.op.startswith("call") and not own._erased)


def _take_spans(graph: fx.Graph) -> list[Span]:
    opened: list[Span] = []
    closed = []
    for node in list(graph.nodes):
        if node.target is not mark:
            for span in opened:
                span.nodes.append(node)
            continue
        token, *fields = node.args
        if fields:
            opened.append(
                Span(
                    node.meta.get(ROOT_TOKEN, token), token, own := Mark(*fields), reason=own.reason
                )
            )
        elif opened:
            closed.append(opened.pop())
        graph.erase_node(node)
    for span in opened:
        span.reason = "a graph break divides it"
    return closed + opened


def _drop_sizes(graph: fx.Graph) -> None:
    """Dynamo asks a step's result for its size, which would count as a use of that result."""
    known: dict[str, Node] = {}
    for node in graph.nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt) and known.setdefault(str(value), node) is not node:
            node.replace_all_uses_with(known[str(value)])
    for node in reversed(graph.nodes):
        is_size = isinstance(value_of(node), torch.SymInt | torch.Size | int)
        if is_size and not node.users and name_of(node) in ("size", "getitem", "getattr"):
            graph.erase_node(node)


def _name_no_input(graph: fx.Graph) -> None:
    """The patterns look for it in the first place."""
    for node in graph.nodes:
        name = next((own for own in ("input", "tensors") if own in node.kwargs), None)
        if name and not node.args and name_of(node):
            others = dict(node.kwargs)
            node.args, node.kwargs = (others.pop(name),), others


def _fuse_span(span: Span, fuse: "_Fuse", others: Collection[Node]) -> None:
    steps = [node for node in span.nodes if node.op.startswith("call")]
    if span.mark.kind == "activation" and not all(map(is_open, steps)):
        span.function = "a part of its parent's layer"
        return
    nodes = dict.fromkeys(own for own in steps if is_open(own) and own not in others)
    for last in reversed(nodes):
        if is_tensor(last) and is_open(last):
            try:
                span.function = fuse(span, last, nodes)
            except Mismatch as mismatch:
                span.reason = span.reason or str(mismatch)
    if span.function:
        span.reason = ""
    elif not span.reason:
        span.reason = f"it computes {spelled(nodes)}"


def _fuse_head(span: Span, last: Node, *others: Any) -> str:
    layer, logits = affine_at(last), value_of(last)
    if layer is None:
        raise Mismatch
    check_members(layer.members, last, [logits.dtype])
    if span.function or layer.is_transposed:
        raise Mismatch
    fault = fault_of(logits.device)
    # In float16 the loss takes a fourth product, which only our epilogue pays for.
    if fault and (not logits.is_cuda or logits.dtype == torch.float16):
        raise Mismatch(fault)
    options = span.token, span.mark.is_training, span.mark.lends_weight, bool(fault)
    replace(layer.members, last, defer, layer.x, layer.weight, layer.bias, *options)
    return "linear_cross_entropy"


def _fuse_embedding(span: Span, last: Node, *others: Any) -> str:
    if name_of(last) != "embedding" or len(last.args) != 5 or any(last.args[3:]):
        raise Mismatch
    replace([], last, embedding, *last.args[:3])
    return "embedding"


_Fuse = Callable[[Span, Node, Collection[Node]], str]
_PATTERNS: dict[Kind, _Fuse] = {
    "mlp": lambda _, *others: fuse_mlp(*others),
    "activation": lambda _, *others: fuse_activation(*others),
    "norm": lambda span, last, nodes: fuse_norm(last, nodes, span.mark.input_may_change),
    "head": _fuse_head,
    "embedding": _fuse_embedding,
}
