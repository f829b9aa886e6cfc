"""The eager call of an optimized module."""

from typing import Any, NoReturn

import torch
from torch._compile import _disable_dynamo
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import Module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .._tracing.opaque import ChangedMidCall
from . import audit, experts, trainers
from .checkpoints import checkpoint_hook, chosen_once, lasting_among, run_holding
from .programs import Program, program_for
from .site import SITE, Site
from .tracing import trace_call

UNFUSED = object()


# Dynamo may have given up on the caller's frame, and would then try each of ours.
@_disable_dynamo
def fused(module: Module, stock: Any, name: str, arguments: Any, options: Any) -> Any:
    """The call's result, or `UNFUSED` if the stock code must run."""
    site: Site = getattr(module, SITE)
    site.enter()
    if site.watches or site.kind == "embedding":
        trainers.take_over(site.group)
    if torch._C._get_tracing_state() or _is_recorded():
        return UNFUSED
    given, inputs = (stock, name, *arguments), None

    def choose() -> Program:
        nonlocal inputs
        if reason := site.fault or _fault_of_modes(site):
            return Program.of_stock(reason)
        if site.kind == "experts":
            program, inputs = experts.program_for(site, module, given, options)
        else:
            program, inputs = program_for(site, trace_call, module, given, options)
        return program

    def choose_for_checkpoint() -> tuple[Program, list[int]]:
        return choose(), lasting_among(inputs or (), site.group.parameters)

    hook = checkpoint_hook()
    program, lasting = chosen_once(hook, site, choose_for_checkpoint) if hook else (choose(), [])
    if program.run is not None and inputs is None:
        inputs = program.read(module, given, options)
    is_training = module.training and torch.is_grad_enabled()
    result = UNFUSED
    if program.run is None or inputs is None:
        site.count(program.reason or "it has changed", is_training)
    else:
        try:
            result = run_holding(program.run, inputs, lasting) if lasting else program.run(*inputs)
        except ChangedMidCall:
            _give_up(site)
        for place, *outcome in program.outcomes:
            inputs[place].site().count(*outcome)
    if site.watches and is_training:
        if result is UNFUSED:
            result = getattr(stock, name)(module, *arguments, **options)
        audit.after_backward_through(result, site.group)
    return result


def _give_up(site: Site) -> NoReturn:
    site.fault = "a call inside it changes what its code reads after that call"
    raise RuntimeError(
        f"cutlass_ops: {site.name or 'the model'} cannot finish this fused call: {site.fault}. It "
        "runs its own code from now on. To have that from the start, pass optimize() "
        "attention=False."
    ) from None


def _is_recorded() -> bool:
    """By torch.fx or torch.export, whose graphs are those of the stock model."""
    return torch.compiler.is_exporting() or is_fx_symbolic_tracing()


def _fault_of_modes(site: Site) -> str:
    if torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack():
            if type(mode) is not DeviceContext:
                return f"a TorchFunctionMode, {type(mode).__name__}, is active"
    if site.kind == "head" and torch.is_inference_mode_enabled():
        return "it runs in inference mode"
    return ""
