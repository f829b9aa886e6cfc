"""Gives a causal language model of transformers `linear_cross_entropy` for its head and loss."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from .._ops.cross_entropy import linear_cross_entropy
from .._plain import is_plain_tensor, is_unhooked
from ..nn import _is_plain
from .expression import Skip

Options = Callable[[Any], dict[str, Any]]


def _causal(families: str, options: Options) -> dict[str, Options]:
    return {f"{family}ForCausalLM": options for family in families.split()}


def _unchanged(model: Any) -> dict[str, Any]:
    return {}


def _capped(model: Any) -> dict[str, Any]:
    return {"softcap": model.config.final_logit_softcapping}


_MODELS: dict[str, Options] = {
    **_causal("Llama Mistral Qwen2 Qwen3 Gemma Phi3 Olmo2 Olmo3 SmolLM3", _unchanged),
    **_causal("Mixtral Qwen2Moe Qwen3Moe Olmoe DeepseekV3", _unchanged),
    **_causal("Gemma2 Gemma3", _capped),
    **_causal("Granite", lambda model: {"logit_scale": 1 / model.config.logits_scaling}),
    **_causal("Cohere Cohere2", lambda model: {"logit_scale": model.logit_scale}),
    "Gemma3ForConditionalGeneration": _unchanged,
    "GPT2LMHeadModel": _unchanged,
}
"""What each does to its logits between the head and the loss."""


def is_candidate(module: Module) -> bool:
    return "lm_head" in dict(module.named_children())


def forward_for(model: Any) -> Callable[..., Any]:
    original = inspect.unwrap(type(model).forward)
    name = original.__qualname__.removesuffix(".forward")
    if not _is_from_transformers(type(model).forward) or name not in _MODELS:
        raise Skip(f"what {original.__qualname__} does with its logits is not known")
    used = original.__code__.co_names
    if "loss_function" not in used or ("tanh" in used) != (_MODELS[name] is _capped):
        raise Skip(f"this version of transformers computes the loss of {name} in another way")
    usual = model.loss_function
    if not _is_from_transformers(usual) or usual.__name__ != "ForCausalLMLoss":
        raise Skip("it has a loss_function of its own")
    if type(head := model.lm_head).forward is not torch.nn.Linear.forward or is_parametrized(head):
        raise Skip(f"lm_head is a {type(head).__module__}.{type(head).__name__}")
    place = list(inspect.signature(original).parameters).index("labels") - 1
    return _fused_forward(_MODELS[name], usual, place)


@cache
def _fused_forward(
    options_of: Options, usual_loss: Any, place_of_labels: int
) -> Callable[..., Any]:
    def forward(model: Any, *arguments: Any, **options: Any) -> Any:
        given = len(arguments) > place_of_labels
        labels = arguments[place_of_labels] if given else options.get("labels")
        head = model.lm_head
        fuses = model.training and labels is not None and model.loss_function is usual_loss
        if not (fuses and (_is_plain(head) or _is_fsdp_unit(head))):
            return type(model).forward(model, *arguments, **options)
        output = type(model).forward(_StandIn(model, options_of(model)), *arguments, **options)
        if isinstance(output, tuple):
            return tuple(None if _is_placeholder(own) else own for own in output)
        fields = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        return type(output)(**{**fields, "logits": None})

    return forward


class _StandIn:
    """The model for the length of one call, but with a head that leaves its work to the loss."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options = model, options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden.new_empty(0)

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        head = self._model.lm_head
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        reduction = "mean" if num_items_in_batch is None else "sum"
        options = {**self._options, "ignore_index": ignore_index, "reduction": reduction}
        loss_of = partial(_loss, head, shift_labels, options)
        loss = (
            _inside(head, loss_of, self._hidden) if _is_fsdp_unit(head) else loss_of(self._hidden)
        )
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def _loss(head: Any, labels: Tensor, options: dict[str, Any], hidden: Tensor) -> Tensor:
    rows, labels = hidden.flatten(0, -2), labels.flatten().to(hidden.device)
    return linear_cross_entropy(rows, head.weight, labels, head.bias, **options)


def _inside(head: Any, loss_of: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """FSDP2 gathers a unit's weights only for a call of that unit."""
    head.forward = loss_of
    try:
        loss: Tensor = head(hidden)
        return loss
    finally:
        del head.forward


def _is_fsdp_unit(head: Any) -> bool:
    """With no other hook, which would expect logits."""
    return (
        type(head).__name__ == "FSDPLinear"
        and type(head).forward is torch.nn.Linear.forward
        and is_unhooked(head, but_for="torch.distributed.fsdp")
        and is_plain_tensor(getattr(head.weight, "_local_tensor", head.weight))
        # It would round the loss.
        and head._get_fsdp_state()._mp_policy.output_dtype in (None, torch.float32)
    )


def _is_from_transformers(function: Any) -> bool:
    """With all its wrappers, which may have taken its name and its `__module__`."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
        return False
    return not hasattr(function, "__wrapped__") or _is_from_transformers(function.__wrapped__)


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == (0,)
