"""Takes a head and what follows it out of a compiled graph, so that its logits can be deferred."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.nn import Module

from .._patterns.nodes import CASTS, VIEWS, is_tensor, name_of

_LOSSES = "cross_entropy", "nll_loss"
_DEFERRED_STEPS = {*CASTS, *VIEWS, "mul", "div", "add", "tanh", "log_softmax", "getitem"}
_DEFERRED_STEPS |= {"transpose", "permute", "squeeze", "unsqueeze", "clone", "detach"}
_PRODUCTS = "linear", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention"


def suits(head: fx.Node) -> bool:
    """Whether only a loss or the caller gets the logits, and no layer is left to compile."""
    logits = {head}
    for node in _after(head):
        name = name_of(node)
        if name in _PRODUCTS or node.op in ("get_attr", "call_module"):
            return False
        if is_tensor(node) and name not in _LOSSES and logits.intersection(node.all_input_nodes):
            if name not in _DEFERRED_STEPS:
                return False
            logits.add(node)
    return True


def split_off(root: fx.GraphModule, head: fx.Node | None) -> Callable[[Any], Any]:
    """Ends the graph before `head`. The result makes the whole call from the compiled rest."""
    if head is None:
        return lambda compiled: compiled
    graph = root.graph
    inputs, nodes = graph.find_nodes(op="placeholder"), [head, *_after(head)]
    nodes = [node for node in nodes if node.op != "placeholder"]
    before = [node for node in graph.nodes if node not in {*nodes, *inputs}]
    regions = [
        own for own in before if own.target is _enter_autocast and not set(own.users) & set(before)
    ]
    grad_modes = [own for own in before if own.target is torch._C._set_grad_enabled][-1:]
    needed = {own for node in nodes for own in node.all_input_nodes}
    passed = [own for own in before if own in needed and own not in regions]

    tail = fx.Graph()
    twins = {own: tail.placeholder(own.name) for own in (*inputs, *passed)}
    for node in (*grad_modes, *regions, *nodes):
        twins[node] = tail.node_copy(node, twins.__getitem__)
    finish = fx.GraphModule(Module(), tail).forward

    for node in reversed(nodes):
        graph.erase_node(node)
    for region in reversed(regions):
        graph.call_function(_exit_autocast, (region,))
    graph.output(tuple(passed))
    return lambda compiled: lambda *arguments: finish(*arguments, *compiled(*arguments))


def _after(node: fx.Node) -> list[fx.Node]:
    nodes = list(node.graph.nodes)
    return nodes[nodes.index(node) + 1 :]
