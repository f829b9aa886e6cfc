"""Tells when `experts` can stand in for the experts of a model of transformers."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._layers.experts import experts
from .._patterns.gate import Operand, gate_at
from .._patterns.hardware import fault_of
from .._patterns.nodes import Mismatch, check_members, value_of
from .._plain import is_plain_tensor
from .._tracing.origin import is_from, is_linear, is_torchs
from .._tracing.tracer import Trace, trace
from .plans import Plan
from .site import Site

NAME = "cutlass_ops"
_HOME = "transformers.integrations.moe"
_STOCK = None, "auto", "eager", "grouped_mm", "batched_mm", NAME
_HELPERS = ["_grouped_linear", "_grouped_mm", "_batched_linear", "_unsort", "_weighted_sum"]
_HELPERS += ["grouped_mm_experts_forward", "batched_mm_experts_forward"]
_USUAL_LAYOUT = {
    "has_gate": (True, "it has no gate"),
    "has_bias": (False, "it has biases"),
    "has_post_expert_norm": (False, "it has a norm after each expert"),
    "is_transposed": (False, "its weights are transposed"),
    "is_concatenated": (True, "its gate and up are interleaved"),
}
"""A version of transformers that lacks a flag has only the usual value."""
_gates: list[tuple[Trace, str]] = []
_MOST_GATES = 16


def uses_interface(module: Module) -> bool:
    return _HOME in sys.modules and hasattr(module, "is_transposed") and hasattr(module, "config")


def register() -> None:
    sys.modules[_HOME].ExpertsInterface.register(NAME, _implementation)


def judge(module: Any, stock: Any, site: Site, by_shape: bool = False) -> tuple[str, str]:
    """Its activation, and why it cannot be fused now, if so."""
    activation, reason = activation_of(module)
    chosen = module.config._experts_implementation
    # `generate` changes to batched_mm for a while.
    if chosen not in _STOCK or chosen not in (site.implementation, "batched_mm"):
        reason = reason or f"its experts implementation is {chosen!r}"
    if not reason and not all(map(_is_stock, _functions_of(module, stock))):
        reason = "its forward, or a function that it calls, is not transformers' own"
    return activation, reason or _fault_of_weights(module, by_shape)


def plan_for(module: Any, stock: Any, site: Site) -> Plan:
    activation, reason = judge(module, stock, site)
    if reason:
        return Plan.of_stock(reason)

    def read(module: Any, arguments: Any, options: Any) -> tuple[Any, ...]:
        return site.token, module, arguments[2:], options

    def run_read(token: Tensor, module: Any, arguments: Any, options: Any) -> Tensor:
        return run(module, activation, *arguments, **options)

    is_training = module.training and torch.is_grad_enabled()
    return Plan(read, read, run_read, outcomes=((0, "", is_training, False),))


def read_premises(module: Any, stock: Any, has_gate: bool) -> None:
    """Dynamo guards on what traced code reads. So this reads what `judge` does, to no other end."""
    values = [getattr(module, flag, None) for flag in _USUAL_LAYOUT]
    values += [module.config._experts_implementation, *_functions_of(module, stock)]
    for value in values:
        if value is stock or not value:
            continue
    if has_gate:
        _gate(module, module.gate_up_proj.new_empty(1, 2))


def run(
    module: Any, activation: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, gate_up, down = hidden_states, module.gate_up_proj, module.down_proj
    if not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.dtype)
    result = experts(x, gate_up, down, top_k_index, top_k_weights, activation=activation)
    return result.to(hidden_states.dtype)


def _implementation(module: Any, *arguments: Tensor, **options: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        from . import compiled

        activation, reason = "", ""
        compiled.comptime(compiled.judge_experts)
    else:
        activation, reason = activation_of(module)
    if reason:
        raise RuntimeError(f"cutlass_ops cannot run {type(module).__name__}: {reason}")
    return run(module, activation, *arguments, **options)


def activation_of(module: Any) -> tuple[str, str]:
    faults = [
        fault
        for flag, (usual, fault) in _USUAL_LAYOUT.items()
        if getattr(module, flag, usual) != usual
    ]
    activation = ""
    if getattr(module, "has_gate", True):
        traced, activation = _traced_gate(module)
        if not activation:
            fault = "it has a gate of its own, or its activation is not known"
            faults.append(f"{fault}: {traced.reason}" if traced.reason else fault)
    return activation, ", and ".join(faults)


def _gate(module: Any, gate_up: Tensor) -> Any:
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return module.act_fn(gate) * up


def _traced_gate(module: Any) -> tuple[Trace, str]:
    """And its activation, or an empty name if the gate is not the usual one."""
    arguments = (_EXAMPLE,)
    for known in _gates:
        if known[0].check(module, arguments, {}) is not None:
            return known
    traced, activation = trace(_gate, module, arguments, {}, special={}), ""
    if traced.graph is not None:
        source, *_, end = nodes = list(traced.graph.nodes)
        try:
            gate = gate_at(end.args[0], nodes, lambda own: own is source)
            check_members(gate.members, end.args[0], [value_of(source).dtype])
            if gate.operands == (Operand(source, 0), Operand(source, 1)):
                activation = gate.activation
        except Mismatch:
            pass
    _gates[:] = [(traced._replace(graph=None), activation), *_gates][:_MOST_GATES]
    return traced, activation


_EXAMPLE = torch.empty(0, 2, device="cpu")


def _functions_of(module: Any, stock: Any) -> list[Any]:
    """Those that its stock call may run."""
    home = sys.modules[_HOME]
    chosen = module.config._experts_implementation
    functions = [stock.forward, F.linear, torch.bmm, torch._grouped_mm]
    functions += [getattr(home, name) for name in _HELPERS if hasattr(home, name)]
    if hasattr(F, "grouped_mm"):
        functions.append(F.grouped_mm)
    for name in ("auto", "grouped_mm", "batched_mm"):
        if chosen in (name, "auto"):
            functions.append(home.ALL_EXPERTS_FUNCTIONS[name])
    return functions


def _is_stock(function: Callable[..., Any]) -> bool:
    return is_from("transformers", function) or is_torchs(function) or is_linear(function)


def _fault_of_weights(module: Any, by_shape: bool) -> str:
    weights = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
    if not all(isinstance(own, Tensor) for own in weights):
        return "its weights are not gate_up_proj and down_proj"
    weight: Any = weights[0]
    if by_shape:
        return fault_of(weight.device) if weight.is_cuda else ""
    if not all(map(is_plain_tensor, weights)):  # type: ignore[arg-type]
        return f"its weights are of the class {type(weight).__name__}"
    is_cast = torch.is_autocast_enabled("cuda") and weight.dtype == torch.float32
    if weight.is_cuda and not (is_cast or weight.element_size() == 2):
        return f"groups of {weight.dtype} have only the plain kernel"
    return fault_of(weight.device)
