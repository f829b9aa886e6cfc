"""A module's traces, each rewritten into a function and kept for as long as its guards hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import Module

from .._patterns.rewrite import Span, rewrite
from .._tracing.guards import Check
from .._tracing.tracer import Trace
from .site import SITE, Site

_OWN_PLANS, _SHARED_PLANS, _MOST_NUMBERS = 8, 64, 4
_FREE_TRACES, _CALLS_FOR_A_TRACE = 32, 1000
"""A trace takes some milliseconds, so a module that changes at every call gets only a few."""


def _never(*others: Any) -> None:
    return None


class Plan(NamedTuple):
    check: Check
    read: Check
    run: Callable[..., Any] | None
    """From the inputs that those give. None if the stock code must run, for `reason`."""
    reason: str = ""
    function: str = ""
    outcomes: tuple[tuple[int, str, bool, bool], ...] = ()
    """For each site in it: its token's place among the inputs, and the arguments of its `count`."""

    @staticmethod
    def of_stock(reason: str, check: Check = _never) -> "Plan":
        return Plan(check, _never, None, reason)


_UNSETTLED = Plan.of_stock("what it reads changes from call to call")


def plan_for(
    site: Site, trace: Callable[..., Trace], module: Module, arguments: Any, options: Any
) -> tuple[Plan, Any]:
    """With its inputs. `trace` takes the last three arguments."""
    for plan in site.plans:
        if (inputs := plan.check(module, arguments, options)) is not None:
            return plan, inputs
    shared = site.group.plans.setdefault(type(module), [])
    for plan in shared:
        if (inputs := plan.check(module, arguments, options)) is not None:
            break
    else:
        if site.traces >= _FREE_TRACES + site.entered // _CALLS_FOR_A_TRACE or _counts_up(
            site, module, [*arguments, *options.values()]
        ):
            return _UNSETTLED, None
        site.traces += 1
        plan = plan_of(trace(module, arguments, options), module, arguments, options)
        if (inputs := plan.check(module, arguments, options)) is None:
            return (_UNSETTLED if plan.run else plan), None
        # New lists, since another thread may be reading the old ones.
        site.group.plans[type(module)] = [plan, *shared][:_SHARED_PLANS]
    site.plans = [plan, *site.plans][:_OWN_PLANS]
    return plan, inputs


def _counts_up(site: Site, module: Module, values: list[Any]) -> bool:
    """Whether its arguments have a number that is new at each call, such as a position to decode.

    Once one layer shows that, the others need not find it out.
    """
    numbers = tuple(own for own in values if type(own) is int)
    key = type(module), torch.is_grad_enabled()
    seen = site.numbers.setdefault(key[1], set())
    if len(seen) >= _MOST_NUMBERS:
        site.group.counting.add(key)
    if seen and numbers not in seen and key in site.group.counting:
        return True
    seen.add(numbers)
    return False


def plan_of(trace: Trace, module: Module, arguments: Any, options: Any) -> Plan:
    if trace.graph is None:
        return Plan.of_stock(_wrapper_in(module) or trace.reason, trace.check)
    try:
        spans = rewrite(trace.graph)
    except Exception as error:
        return Plan.of_stock(f"matching its steps raised {error!r:.120}", trace.check)
    own = spans[-1]
    # A block's plan serves its parts, whatever it adds to them.
    if own.reason and own.mark.kind != "block":
        return Plan.of_stock(_wrapper_in(module) or own.reason, trace.check)
    inputs = trace.graph.find_nodes(op="placeholder")
    values = dict(zip(inputs, trace.read(module, arguments, options) or (), strict=False))
    # A head counts its call once it knows what became of the logits.
    outcomes = tuple(
        (inputs.index(span.token), _reason_of(span, values), span.mark.is_training, span.by_torch)
        for span in spans
        if span.reason or span.mark.kind != "head"
    )
    run = fx.GraphModule(Module(), trace.graph).forward
    return Plan(trace.check, trace.read, run, "", own.function, outcomes)


def _reason_of(span: Span, values: dict[fx.Node, Any]) -> str:
    module = values[span.token].site().module if span.reason and values else None
    return (module and _wrapper_in(module())) or span.reason


def _wrapper_in(module: Module) -> str:
    """An adapter is a clearer reason than the first step of its code that did not suit."""
    for name, child in module.named_children():
        if "base_layer" not in child._modules:
            continue
        if reason := fault_of_adapter(child):
            return f"in {name}, {reason}"
        if getattr(child, SITE, None) is None:
            return f"{name} is a {type(child).__module__}.{type(child).__name__}"
    return fault_of_adapter(module)


def fault_of_adapter(layer: Any) -> str:
    """Of the ways in which peft's LoRA layer is known not to fuse."""
    if "lora_A" not in layer._modules or not hasattr(layer, "active_adapters"):
        return ""
    active = [own for own in layer.active_adapters if own in layer.lora_A]
    if any(getattr(layer, "use_dora", {}).get(own) for own in active):
        return "its adapter is DoRA"
    return "it has several active adapters" * (len(active) > 1)
