"""What the experts interface of transformers computes for a module, under each implementation."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._tracing.origin import is_from, is_linear, is_torchs
from . import expert_forms
from .expert_forms import Verdict, Weights
from .site import Site

NAME = "cutlass_ops"
_HOME = "transformers.integrations.moe"
_EAGER = None, "eager"
_STOCK = *_EAGER, "auto", "grouped_mm", "batched_mm", NAME
_HELPERS = ["_grouped_linear", "_grouped_mm", "_batched_linear", "_unsort", "_weighted_sum"]
_HELPERS += ["grouped_mm_experts_forward", "batched_mm_experts_forward"]
_FLAGS = {
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_transposed": False,
}
"""With the values for a version that lacks them. The gate's own code tells how it is laid out."""
_ARGUMENTS = "hidden_states", "top_k_index", "top_k_weights"
_IDS = torch.int64, torch.int32


def takes(module: Module) -> bool:
    return _HOME in sys.modules and hasattr(module, "is_transposed") and hasattr(module, "config")


def register(implementation: Callable[..., Tensor]) -> None:
    sys.modules[_HOME].ExpertsInterface.register(NAME, implementation)


def weights_of(module: Any) -> tuple[Module, Weights]:
    name = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    has_bias = getattr(module, "has_bias", False)
    return module, Weights(
        getattr(module, name, None),
        getattr(module, "down_proj", None),
        getattr(module, f"{name}_bias", None) if has_bias else None,
        getattr(module, "down_proj_bias", None) if has_bias else None,
        module.is_transposed,
        has_bias,
    )


def premises_of(module: Any, stock: Any) -> list[Any]:
    """All that `judge` reads, but for the weights."""
    chosen = module.config._experts_implementation
    flags = [getattr(module, flag, None) for flag in _FLAGS]
    functions = _functions_of(stock, chosen) if stock else []
    return [chosen, getattr(module, "num_experts", None), *flags, *functions]


def judge(site: Site | None, module: Any, stock: Any) -> Verdict:
    """Of its code. With no site, that is the implementation which we registered."""
    chosen = NAME if site is None else module.config._experts_implementation
    flags = {flag: getattr(module, flag, usual) for flag, usual in _FLAGS.items()}
    if flags["has_post_expert_norm"]:
        return Verdict("it has a norm after each expert")
    if site is not None:
        # `generate` changes to batched_mm for a while.
        if chosen not in _STOCK or chosen not in (site.mixture.implementation, "batched_mm"):
            return Verdict(f"its experts implementation is {chosen!r}")
        if not all(map(_is_stock, _functions_of(stock, chosen))):
            return Verdict("its forward, or a function that it calls, is not transformers' own")
    if chosen in _EAGER:
        return _judge_own_forward(stock, flags)
    gating = "method" if hasattr(module, "_apply_gate") else "halves"
    return Verdict(gating=gating if flags["has_gate"] else "activation", names=_ARGUMENTS)


def _judge_own_forward(stock: Any, flags: dict[str, bool]) -> Verdict:
    """A class's own code reads no flag, names its arguments as it likes, and may gate by itself."""
    owner: Any = next(own for own in stock.__mro__ if "forward" in vars(own))
    code = inspect.unwrap(stock.forward).__code__
    # The interface's decorator leaves its arguments there.
    declared = inspect.getclosurevars(owner.__init__).nonlocals
    if any(flags[flag] != declared.get(flag, usual) for flag, usual in _FLAGS.items()):
        return Verdict("its flags are not those that its own forward was written for")
    if "float" in code.co_names:
        return Verdict("its own forward multiplies in float32")
    gating = "method" if "_apply_gate" in code.co_names else "halves"
    names = code.co_varnames[1 : code.co_argcount]
    return Verdict(gating=gating if flags["has_gate"] else "activation", names=names)


def fault_of_count(module: Any, count: int) -> str:
    """The stock code skips the ids from `num_experts` on."""
    is_same = getattr(module, "num_experts", count) == count
    return "" if is_same else "its num_experts is not that of its weights"


def suits(weights: Weights, tensors: tuple[Any, ...]) -> bool:
    """Whether those are rows of tokens, with ids and routing weights for each."""
    if len(tensors) != 3:
        return False
    x, ids, factors = tensors
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(factors, Tensor)):
        return False
    if x.is_nested or not (x.is_floating_point() and factors.is_floating_point()):
        return False
    weight, slots = weights.gate_up, ids.shape
    return (
        len(slots) == 2
        and x.shape == (slots[0], weight.size(1 if weights.is_transposed else 2))
        and factors.shape == slots
        and ids.dtype in _IDS
        and x.device == ids.device == factors.device == weight.device
    )


def run(
    verdict: Verdict, module: Any, weights: Weights, x: Tensor, ids: Tensor, factors: Tensor
) -> Tensor:
    result = expert_forms.run(verdict, weights, x, ids, factors)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def _functions_of(stock: Any, chosen: str | None) -> list[Any]:
    """Those that its stock call may run. None stands for one that this version lacks."""
    home = sys.modules[_HOME]
    functions = [stock.forward, F.linear, torch.bmm, torch._grouped_mm]
    functions += [getattr(F, "grouped_mm", None), *[getattr(home, own, None) for own in _HELPERS]]
    for name in ("auto", "grouped_mm", "batched_mm"):
        if chosen in (name, "auto"):
            functions.append(home.ALL_EXPERTS_FUNCTIONS[name])
    return functions


def _is_stock(function: Any) -> bool:
    return (
        function is None
        or is_from("transformers", function)
        or is_torchs(function)
        or is_linear(function)
    )
