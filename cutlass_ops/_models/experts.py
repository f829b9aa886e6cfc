"""Gives the experts of a model of transformers `experts`."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.activations import Activation
from .._ops.experts import experts
from .._plain import is_plain_tensor, is_unhooked
from . import mlp
from .expression import Skip

_NAME = "cutlass_ops"
_HOME = "transformers.integrations.moe"
_STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm", _NAME)
_ACTIVATIONS: dict[tuple[str, str], Activation] = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}


def is_candidate(module: Module) -> bool:
    is_named_so = type(module).__name__.endswith("Experts") and not mlp.is_candidate(module)
    return is_named_so or hasattr(module, "_apply_gate")


def forward_for(module: Any) -> Callable[..., Any]:
    home = sys.modules.get(_HOME)
    if home is None or getattr(type(module).forward, "__globals__", None) is not vars(home):
        raise Skip("it does not use the experts interface of transformers")
    home.ExpertsInterface.register(_NAME, _implementation)
    if faults := _faults_of(module):
        raise Skip(faults)
    if (implementation := module.config._experts_implementation) not in _STOCK:
        raise Skip(f"its experts implementation is {implementation!r}")
    return _fused_forward(implementation)


def _faults_of(module: Any) -> str:
    """Why `experts` cannot stand in for it, if so."""
    is_usual = type(module)._apply_gate.__name__ == "_default_apply_gate"
    faults = {
        "it has no gate": not module.has_gate,
        "it has biases": module.has_bias,
        "it has a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "its weights are transposed": module.is_transposed,
        "its gate and up are interleaved": not module.is_concatenated,
        "it has a gate of its own": not is_usual or "_apply_gate" in module.__dict__,
        "its activation is not known, or is hooked": _activation_of(module) is None,
    }
    return ", and ".join([fault for fault, found in faults.items() if found])


def _activation_of(module: Any) -> Any:
    function: Any = getattr(module, "act_fn", None)
    activation = _ACTIVATIONS.get((type(function).__module__, type(function).__name__))
    return activation if activation and is_unhooked(function) else None


def _implementation(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if faults := _faults_of(module):
        raise RuntimeError(f"cutlass_ops cannot run {type(module).__name__}: {faults}")
    x, gate_up, down = hidden_states, module.gate_up_proj, module.down_proj
    if not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.dtype)
    result = experts(
        x, gate_up, down, top_k_index, top_k_weights, activation=_activation_of(module)
    )
    return result.to(hidden_states.dtype)


@cache
def _fused_forward(implementation: str | None) -> Callable[..., Any]:
    """The model's config stays as it is, since a pickle of it must load where we are absent."""

    def forward(module: Any, *arguments: Tensor, **options: Tensor) -> Any:
        # `generate` changes to batched_mm for a while.
        is_chosen = module.config._experts_implementation in (implementation, "batched_mm")
        weights = module.gate_up_proj, module.down_proj
        suits = all(map(is_plain_tensor, weights)) and not _would_be_slower(weights[0])
        run = (
            _implementation
            if is_chosen and suits and not _faults_of(module)
            else type(module).forward
        )
        return run(module, *arguments, **options)

    return forward


def _would_be_slower(weight: Tensor) -> bool:
    """Off Hopper's tensor cores there is only the plain kernel."""
    if not weight.is_cuda:
        return not weight.is_cpu
    is_cast = torch.is_autocast_enabled("cuda") and weight.dtype == torch.float32
    is_hopper = torch.cuda.get_device_capability(weight.device) == (9, 0)
    return not (is_hopper and (is_cast or weight.element_size() == 2))
