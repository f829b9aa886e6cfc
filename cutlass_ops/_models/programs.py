"""A module's traces, each rewritten into a function and kept for as long as its guards hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import Module

from .._patterns.rewrite import Span, rewrite
from .._tracing.guards import Check
from .._tracing.tracer import Trace
from .site import Site
from .wrappers import wrapper_in

_OWN_PROGRAMS, _SHARED_PROGRAMS, _MOST_NUMBERS = 8, 64, 4
_FREE_TRACES, _CALLS_FOR_A_TRACE = 32, 1000
"""A trace takes some milliseconds, so a module that changes at every call gets only a few."""


def _never(*others: Any) -> None:
    return None


class Program(NamedTuple):
    check: Check
    read: Check
    run: Callable[..., Any] | None
    """From the inputs that those give. None if the stock code must run, for `reason`."""
    reason: str = ""
    function: str = ""
    outcomes: tuple[tuple[int, str, bool, bool], ...] = ()
    """For each site in it: its token's place among the inputs, and the arguments of its `count`."""

    @staticmethod
    def of_stock(reason: str, check: Check = _never) -> "Program":
        return Program(check, _never, None, reason)


_UNSETTLED = Program.of_stock("what it reads changes from call to call")


def program_for(
    site: Site, trace: Callable[..., Trace], module: Module, arguments: Any, options: Any
) -> tuple[Program, Any]:
    """With its inputs. `trace` takes the last three arguments."""
    for program in site.programs:
        if (inputs := program.check(module, arguments, options)) is not None:
            return program, inputs
    shared = site.group.programs.setdefault(type(module), [])
    for program in shared:
        if (inputs := program.check(module, arguments, options)) is not None:
            break
    else:
        if site.traces >= _FREE_TRACES + site.entered // _CALLS_FOR_A_TRACE or _counts_up(
            site, module, [*arguments, *options.values()]
        ):
            return _UNSETTLED, None
        site.traces += 1
        program = program_of(trace(module, arguments, options), module, arguments, options)
        if (inputs := program.check(module, arguments, options)) is None:
            return (_UNSETTLED if program.run else program), None
        # New lists, since another thread may be reading the old ones.
        site.group.programs[type(module)] = [program, *shared][:_SHARED_PROGRAMS]
    site.programs = [program, *site.programs][:_OWN_PROGRAMS]
    return program, inputs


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


def program_of(trace: Trace, module: Module, arguments: Any, options: Any) -> Program:
    if trace.graph is None:
        return Program.of_stock(wrapper_in(module) or trace.reason, trace.check)
    try:
        spans = rewrite(trace.graph)
    except Exception as error:
        return Program.of_stock(f"matching its steps raised {error!r:.120}", trace.check)
    own = spans[-1]
    # A block's program serves its parts, whatever it adds to them.
    if own.reason and own.mark.kind != "block":
        return Program.of_stock(wrapper_in(module) or own.reason, trace.check)
    inputs = trace.graph.find_nodes(op="placeholder")
    values = dict(zip(inputs, trace.read(module, arguments, options) or (), strict=False))
    # A head counts its call once it knows what became of the logits.
    outcomes = tuple(
        (inputs.index(span.token), _reason_of(span, values), span.mark.is_training, span.by_torch)
        for span in spans
        if span.reason or span.mark.kind != "head"
    )
    run = fx.GraphModule(Module(), trace.graph).forward
    return Program(trace.check, trace.read, run, "", own.function, outcomes)


def _reason_of(span: Span, values: dict[fx.Node, Any]) -> str:
    module = values[span.token].site().module if span.reason and values else None
    return (module and wrapper_in(module())) or span.reason
