"""Rewrites the graphs that Dynamo makes of optimized modules, for any backend.

Dynamo's own guards keep them right. Only traced code imports this, since Dynamo is slow to import.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import fx
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import ConstantVariable

from .._deferred.logits import defer
from .._patterns.rewrite import ROOT_TOKEN, Span, mark, rewrite
from . import audit, experts, tail, trainers
from .site import SITE

__all__ = ["add_mark", "comptime", "judge_experts"]
_REWRITES = "_rewrites_for_cutlass_ops"


def add_mark(context: ComptimeContext) -> None:
    """Runs while Dynamo traces a function with the locals `token` and `fields`."""
    output = _translator(context).output
    if output.export or torch.compiler.is_exporting():
        return
    token: Any = context.get_local("token").as_proxy()
    fields = context.get_local("fields").as_python_constant()
    node = output.create_proxy("call_function", mark, (token, *fields), {}).node
    node.meta[ROOT_TOKEN] = token.node
    if not hasattr(output.compiler_fn, _REWRITES):
        output.compiler_fn = _rewriting(output.compiler_fn)


def judge_experts(context: ComptimeContext) -> None:
    """Sets the caller's locals `activation` and `reason`, from its `module` and `stock`."""
    variables = _translator(context).symbolic_locals
    module, stock = variables["module"].realize().value, variables.get("stock")
    if stock is None:
        verdict = experts.activation_of(module)
    else:
        verdict = experts.judge(module, stock.realize().value, getattr(module, SITE))
    for name, value in zip(("activation", "reason"), verdict, strict=True):
        variables[name] = ConstantVariable.create(value)


def _translator(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _rewriting(backend: Any) -> Any:
    @wraps(backend, updated=())
    def compile_rewritten(root: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        modules = [own for own in root.modules() if isinstance(own, fx.GraphModule)]
        spans = [span for own in modules for span in rewrite(own.graph)]
        finish = tail.split_off(root, _keep_one_head(root, spans))
        for own in modules:
            own.recompile()
        return _counting(finish(backend(root, examples)), root, spans)

    setattr(compile_rewritten, _REWRITES, True)
    return compile_rewritten


def _keep_one_head(root: fx.GraphModule, spans: Sequence[Span]) -> fx.Node | None:
    """The call of `defer` from which the graph can run eagerly. Others become products again."""
    heads = [(span, node) for span in spans for node in span.nodes if node.target is defer]
    chosen = None
    for span, node in reversed(heads):
        if chosen is None and node.graph is root.graph and tail.suits(node):
            chosen = node
        else:
            node.target, node.args = torch._C._nn.linear, node.args[:3]
            span.reason = "the compiled graph does more with its logits than a cross-entropy"
    return chosen


def _counting(
    run: Callable[..., Any], root: fx.GraphModule, spans: Sequence[Span]
) -> Callable[..., Any]:
    inputs = root.graph.find_nodes(op="placeholder")
    outcomes = [
        (
            inputs.index(span.input),
            span.reason,
            span.mark.is_training,
            span.by_torch,
            span.mark.kind,
        )
        for span in spans
    ]

    def counted(*arguments: Any) -> Any:
        results = run(*arguments)
        for place, reason, is_training, by_torch, kind in outcomes:
            site = arguments[place].site()
            site.enter()
            if reason or kind != "head":
                site.count(reason, is_training, by_torch)
            if site.watches:
                trainers.take_over(site.group)
            if site.watches and is_training:
                audit.after_backward_through(results, site.group)
        return results

    return counted
