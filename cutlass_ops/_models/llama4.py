"""Llama 4's mixture, whose stock code multiplies every token by every expert.

Its router's scores scale the tokens before the experts, and are 0 for all but the chosen ones. A
gated expert with no bias gives 0 for those, and gradients of 0, so only the chosen ones need run.
No trace can follow the routing, so the code is known by where it is from and by what it names.
"""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import Module

from .._plain import has_global_hooks, has_hooks, is_unhooked
from .._tracing.origin import is_from, is_torchs
from . import expert_forms
from .expert_forms import Verdict, Weights
from .site import Site
from .wrappers import is_wrapper

_NAMED_BY = {
    "Llama4TextMoe.forward": "hidden_dim router repeat transpose experts shared_expert add_ sum",
    "Llama4TextExperts.forward": "gate_up_proj hidden_size torch bmm chunk act_fn down_proj",
    "Llama4Router.forward": "super forward torch topk top_k full_like float scatter_ nn functional "
    "sigmoid to dtype",
}
_RESHAPING = {"shape", "view", "reshape"}


def takes(module: Module) -> bool:
    return any(own.__name__ == "Llama4TextMoe" for own in type(module).__mro__)


def weights_of(module: Any) -> tuple[Module, Weights]:
    experts = _layers_of(module.experts)[-1]
    stacks = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
    return experts, Weights(stacks[0], stacks[1], None, None, is_transposed=True)


def premises_of(module: Any, stock: Any) -> list[Any]:
    """All that `judge` reads, but for the weights."""
    found = [stock.forward, has_global_hooks(), *_torch_functions().values()]
    for own in _layers_of(module.experts):
        found += [type(own).forward, is_unhooked(own), _is_sharded(own), _is_merged(own)]
    for own in _layers_of(module.router):
        found += [type(own).forward, "forward" in own.__dict__, *own._forward_hooks]
    return found


def judge(site: Site | None, module: Any, stock: Any) -> Verdict:
    experts, routers = _layers_of(module.experts), _layers_of(module.router)
    is_patched = any(
        not is_torchs(own) or own.__name__ != name for name, own in _torch_functions().items()
    )
    if is_patched or not _is_known(stock.forward, "Llama4TextMoe"):
        return Verdict("its forward, or a function that it calls, is not transformers' own")
    if has_global_hooks():
        return Verdict("all modules have a hook")
    if any(has_hooks(own) or _is_sharded(own) for own in experts):
        return Verdict("its experts have a hook, or are an FSDP unit of their own")
    if not _runs(experts, "Llama4TextExperts"):
        return Verdict("its experts are wrapped, or their forward is not transformers' own")
    if any(map(_is_merged, experts)):
        return Verdict("an adapter of its experts is merged")
    hooks = [hook for own in routers for hook in own._forward_hooks.values()]
    if not (_runs(routers, "Llama4Router") and all(map(_only_records, hooks))):
        return Verdict("its router is changed or hooked, and may choose more experts than top_k")
    return Verdict(gating="halves", names=("hidden_states",))


def suits(weights: Weights, tensors: tuple[Any, ...]) -> bool:
    x = tensors[0]
    return isinstance(x, Tensor) and not x.is_nested and x.device == weights.gate_up.device


def run(verdict: Verdict, module: Any, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.reshape(-1, module.hidden_dim)
    scores, logits = module.router(x)
    if (weights.gate_up.size(0), weights.gate_up.size(1)) != (scores.size(1), x.size(1)):
        raise RuntimeError(
            f"experts of shape {list(weights.gate_up.shape)} do not suit tokens of shape "
            f"{list(x.shape)} with scores of shape {list(scores.shape)}"
        )
    top = _layers_of(module.router)[-1].top_k
    scores, ids = scores.topk(top, 1, sorted=False)
    # Each slot has an input of its own, and so counts as a token with one expert.
    slots = (x[:, None] * scores[..., None]).flatten(0, 1)
    ones = slots.new_ones(slots.size(0), 1, dtype=torch.float32)
    if wrappers := [own for own in _layers_of(module.experts)[:-1] if not own.disable_adapters]:
        weights = _adapted(module, wrappers)
    routed = expert_forms.run(verdict, weights, slots, ids.reshape(-1, 1), ones)
    if top != 1:
        routed = routed.unflatten(0, (x.size(0), top)).sum(1)
    return module.shared_expert(x).add_(routed), logits


# Dynamo cannot trace a parametrization that comes and goes.
@_disable_dynamo
def _adapted(module: Any, wrappers: list[Any]) -> Weights:
    """The weights as they would be inside the call of peft's wrappers."""
    with ExitStack() as stack:
        for own in wrappers:
            stack.enter_context(own._activate_lora(own.active_adapters))
        return weights_of(module)[1]


def _layers_of(module: Any) -> list[Any]:
    """It, and what it wraps. peft has one wrapper for each parameter that it adapts."""
    layers = [module]
    while is_wrapper(layers[-1]):
        layers.append(layers[-1].base_layer)
    return layers


def _runs(layers: list[Any], name: str) -> bool:
    """Whether a call of the first runs the code of that class, with adapted weights at most."""
    *wrappers, inner = (type(own).forward for own in layers)
    return (
        not any("forward" in vars(own) for own in layers)
        and _is_known(inner, name)
        and all(
            is_from("peft", own)
            and own.__qualname__ == "ParamWrapper.forward"
            and "_activate_lora" in own.__code__.co_names
            for own in wrappers
        )
    )


def _is_known(function: Any, owner: str) -> bool:
    """Another version of that code is likely to name something else."""
    name = f"{owner}.forward"
    return (
        is_from("transformers", function)
        and function.__qualname__ == name
        and set(function.__code__.co_names) - _RESHAPING == set(_NAMED_BY[name].split())
    )


def _only_records(hook: Any) -> bool:
    """As the hook does that `output_router_logits=True` leaves."""
    return is_from("transformers", hook) and hook.__name__ == "output_capturing_hook"


def _is_sharded(module: Module) -> bool:
    return hasattr(type(module), "unshard")


def _is_merged(module: Any) -> bool:
    return is_wrapper(module) and bool(getattr(module, "merged", False))


def _torch_functions() -> dict[str, Any]:
    return {
        "bmm": torch.bmm,
        "topk": torch.topk,
        "full_like": torch.full_like,
        "sigmoid": F.sigmoid,
    }
