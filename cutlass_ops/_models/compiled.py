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
from .._ops.gate import Gate
from .._patterns.nodes import constant, value_of
from .._patterns.rewrite import ROOT_TOKEN, Span, mark, rewrite
from . import audit, expert_forms, experts, tail, trainers
from .expert_forms import Verdict, Weights
from .site import SITE

__all__ = ["add_mark", "comptime", "judged_experts"]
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


def judged_experts(module: Any, stock: Any) -> tuple[Verdict, Weights]:
    """For Dynamo to trace. It guards on what traced code reads, so this reads all that the verdict
    follows from, to no other end. With no `stock` class, only the experts' form is judged."""
    site = None if stock is None else getattr(module, SITE)
    fields: Any = ()
    comptime(_judge_experts)
    verdict = Verdict(fields[0], Gate(*fields[1]), *fields[2:])
    for value in experts.premises_of(site, module, stock):
        if value is Verdict or not value:
            continue
    holder, weights = experts.weights_of(site, module)
    if not verdict.reason:
        gated = expert_forms.gated(holder, verdict.gating, weights.example())  # noqa: F841
        comptime(_pin_numbers)
    return verdict, weights


def _judge_experts(context: ComptimeContext) -> None:
    """Sets the caller's local `fields` to those of a verdict, from its `module` and `stock`."""
    variables = _translator(context).symbolic_locals
    module, stock = (variables[name].realize().value for name in ("module", "stock"))
    site = None if stock is None else getattr(module, SITE)
    reason, gate, *others = experts.judge(site, module, stock)[0]
    variables["fields"] = ConstantVariable.create((reason, tuple(gate), *others))


def _pin_numbers(context: ComptimeContext) -> None:
    """Guards on each number that the caller's local `gated` came from. Dynamo makes an input of
    one that changes, while the verdict has it as a constant."""
    result: Any = context.get_local("gated").as_proxy()
    nodes = [result.node]
    for node in nodes:
        if isinstance(value_of(node), torch.SymFloat | torch.SymInt):
            constant(node)
        else:
            nodes += [own for own in node.all_input_nodes if own not in nodes]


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
