"""Tells when `experts` can stand in for the experts of a model of transformers.

`expert_interface` and `llama4` each know one kind of stock code, through the same functions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from . import expert_forms, expert_interface, llama4
from .expert_forms import TracedGate, Verdict, Weights
from .programs import Program
from .site import Site


class _Judged(NamedTuple):
    premises: list[Any]
    gate: TracedGate | None
    verdict: Verdict


def takes(module: Module) -> bool:
    return expert_interface.takes(module) or llama4.takes(module)


def prepare(site: Site, module: Any, fp8: bool) -> str:
    """Fills in a new site, or tells why the module should have none."""
    site.mixture.has_router = llama4.takes(module)
    if not site.mixture.has_router:
        expert_interface.register(_implementation)
        site.mixture.implementation = module.config._experts_implementation
    holder, weights = weights_of(site, module)
    verdict = _judge_anew(site, module, type(module), holder, weights, by_shape=True)[0]
    if fp8 and not verdict.reason:
        if fault := expert_forms.fault_of_fp8(weights, verdict.gate):
            site.note = f" (not in FP8, since {fault})"
        else:
            site.mixture.fp8, site.function = True, "experts in FP8"
    return verdict.reason


def _code_of(site: Site | None) -> Any:
    return llama4 if site is not None and site.mixture.has_router else expert_interface


def weights_of(site: Site | None, module: Any) -> tuple[Module, Weights]:
    """After the module that holds them."""
    found: tuple[Module, Weights] = _code_of(site).weights_of(module)
    return found


def premises_of(site: Site | None, module: Any, stock: Any) -> list[Any]:
    """What a verdict follows from, besides the weights and the gate. None is a part of a model."""
    found: list[Any] = _code_of(site).premises_of(module, stock)
    return found if site is None else [*found, site.mixture.implementation, site.mixture.fp8]


def judge(site: Site | None, module: Any, stock: Any) -> tuple[Verdict, Weights]:
    """With no site, `experts` has been chosen for it, and only its form counts."""
    holder, weights = weights_of(site, module)
    if site is None:
        return _judge_anew(site, module, stock, holder, weights, by_shape=True)[0], weights
    premises = [
        premises_of(site, module, stock),
        weights.facts(),
        torch.is_autocast_enabled("cuda"),
    ]
    last: _Judged | None = site.mixture.judged
    if not (last and last.premises == premises and (not last.gate or last.gate.holds_for(holder))):
        verdict, gate = _judge_anew(site, module, stock, holder, weights, by_shape=False)
        site.mixture.judged = last = _Judged(premises, gate, verdict)
    return last.verdict, weights


def _judge_anew(
    site: Site | None, module: Any, stock: Any, holder: Module, weights: Weights, by_shape: bool
) -> tuple[Verdict, TracedGate | None]:
    verdict: Verdict = _code_of(site).judge(site, module, stock)
    is_gated = verdict.gating != "activation"
    reason = verdict.reason or expert_forms.fault_of_shapes(weights, is_gated)
    if not reason and site is not None:
        reason = expert_forms.fault_of_kinds(weights, by_shape)
        if not (reason or by_shape or site.mixture.has_router):
            reason = expert_interface.fault_of_count(module, weights.down.size(0))
    if reason:
        return Verdict(reason), None
    traced = expert_forms.traced_gate(holder, verdict.gating, weights, by_shape)
    if traced.gate is None or is_gated == (traced.gate.layout == "no_gate"):
        return Verdict(traced.reason or "its gate does not suit its weights"), traced
    fp8 = (
        site is not None
        and site.mixture.fp8
        and not expert_forms.fault_of_fp8(weights, traced.gate)
    )
    return verdict._replace(gate=traced.gate, fp8=fp8), traced


def bound(
    site: Site | None, verdict: Verdict, weights: Weights, arguments: Any, options: Any
) -> tuple[tuple[Any, ...], str]:
    """A call's arguments in their order, and why the stock code must run, if so."""
    if verdict.reason:
        return (), verdict.reason
    if len(arguments) + len(options) == len(verdict.names):
        if options:
            arguments = *arguments, *[options.get(own) for own in verdict.names[len(arguments) :]]
        if _code_of(site).suits(weights, arguments):
            return arguments, ""
    return (), "its arguments do not have the usual names, shapes, dtypes or device"


def run(site: Site | None, verdict: Verdict, module: Any, weights: Weights, tensors: Any) -> Any:
    return _code_of(site).run(verdict, module, weights, *tensors)


def program_for(site: Site, module: Any, arguments: Any, options: Any) -> tuple[Program, Any]:
    """With its inputs. `arguments` begin with the stock class and the method's name."""
    verdict, weights = judge(site, module, arguments[0])
    tensors, reason = bound(site, verdict, weights, arguments[2:], options)
    if reason:
        return Program.of_stock(reason), None

    def read(module: Any, arguments: Any, options: Any) -> tuple[Any, ...] | None:
        weights = weights_of(site, module)[1]
        tensors, reason = bound(site, verdict, weights, arguments[2:], options)
        return None if reason else (site.token, module, weights, tensors)

    def run_read(token: Tensor, module: Any, weights: Weights, tensors: Any) -> Any:
        return run(site, verdict, module, weights, tensors)

    outcome = 0, "", module.training and torch.is_grad_enabled(), False
    return Program(read, read, run_read, "", "", (outcome,)), (site.token, module, weights, tensors)


def _implementation(module: Any, *arguments: Tensor, **options: Tensor) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from . import compiled

        verdict, weights = compiled.judged_experts(module, None)
    else:
        verdict, weights = judge(None, module, None)
    tensors, reason = bound(None, verdict, weights, arguments, options)
    if reason:
        raise RuntimeError(f"cutlass_ops cannot run {type(module).__name__}: {reason}")
    return run(None, verdict, module, weights, tensors)
