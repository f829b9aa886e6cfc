"""Puts our head in the place of TRL's own, for the trainers whose model is optimized.

TRL's trainers never call the model's head. They hand its weight to two private functions, which
they look up at each call. Those are replaced if they have the form that is known here, and each
replacement calls the original for any other trainer.
"""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._layers.divergence import linear_divergence
from .._layers.logits import NO_LABEL
from .._layers.logprobs import token_statistics
from .._patterns.hardware import fault_of
from .._plain import is_plain_tensor
from .._tracing.origin import is_from
from .site import SITE, Group, Site

_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_GROUPS: "weakref.WeakSet[Group]" = weakref.WeakSet()
"""Those that have asked for the replacements, and are not undone."""


def _logprobs(
    site: Site, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    temperature: float, chunk_size: int, final_logit_softcapping: float | None, logit_scale: float,
    outputs: tuple[str, ...], support_ids: Any, score_ids: Any, vocab_size: int | None,
) -> Any:  # fmt: skip
    if support_ids is not None or score_ids is not None or "log_sum_sq_probs" in outputs:
        return "TRL asks for support_ids, score_ids or log_sum_sq_probs"
    if fault := _fault_of(weight, bias):
        return fault
    weight, bias = _head(hidden, weight, bias, vocab_size)
    logprobs, entropy, is_top1, mean = token_statistics(
        hidden, weight, targets, bias, ignore_index=NO_LABEL,
        logit_scale=logit_scale, softcap=final_logit_softcapping, temperature=temperature,
        recomputes=site.trains_entropy,
    )  # fmt: skip
    if entropy.requires_grad:
        _note_use_of(entropy, logprobs, site)
    found = {"entropy": entropy.float(), "mean_logits": mean.float(), "is_top1": is_top1}
    return logprobs.float(), *(found[own] if own in outputs else None for own in _OUTPUTS), None


def _note_use_of(entropy: Tensor, logprobs: Tensor, site: Site) -> None:
    """The next step likely does as this one. The two hooks may run in either order."""
    is_used = False

    def note(of_entropy: bool, grad: Tensor | None) -> None:
        nonlocal is_used
        site.trains_entropy = is_used = is_used or (of_entropy and grad is not None)

    entropy.register_hook(partial(note, True))
    logprobs.register_hook(partial(note, False))


def _divergence(
    site: Site, student_hidden_states: Tensor, teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor, teacher_lm_head_weight: Tensor, completion_mask: Tensor,
    beta: float, num_items_in_batch: Any, student_lm_head_bias: Tensor | None,
    teacher_lm_head_bias: Tensor | None, student_logit_scale: float, teacher_logit_scale: float,
    student_final_logit_softcapping: float | None, teacher_final_logit_softcapping: float | None,
    temperature: float, vocab_size: int | None,
) -> Any:  # fmt: skip
    x, teacher_x = student_hidden_states, teacher_hidden_states
    student = student_lm_head_weight, student_lm_head_bias
    teacher = teacher_lm_head_weight, teacher_lm_head_bias
    student, teacher = ([_gathered(it) for it in own] for own in (student, teacher))  # type: ignore[assignment]
    if fault := _fault_of(*student, *teacher):
        return fault
    words = len(student[0]) if vocab_size is None else vocab_size
    weight, bias = _head(x, *student, words)
    teacher_weight, teacher_bias = _head(teacher_x, *teacher, words)
    loss, entropy = linear_divergence(
        x, weight, teacher_x, teacher_weight, beta=beta, temperature=temperature,
        mask=completion_mask != 0, reduction="sum", entropy=True,
        bias=bias, logit_scale=student_logit_scale, softcap=student_final_logit_softcapping,
        teacher_bias=teacher_bias, teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
    )  # fmt: skip
    count = completion_mask.count_nonzero()
    total = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return (
        loss / (total.to(loss.device) if isinstance(total, Tensor) else total),
        entropy.sum(),
        count,
    )


def _gathered(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, words: int | None) -> list[Any]:
    """TRL multiplies in the dtype of x, unless autocast chooses."""
    keeps_dtype = torch.is_autocast_enabled(x.device.type)
    found = [
        own if own is None or words in (None, len(own)) else own[:words] for own in (weight, bias)
    ]
    return [own if own is None or keeps_dtype else own.to(x.dtype) for own in found]


def _fault_of(weight: Tensor, *others: Tensor | None) -> str:
    for own in (weight, *others):
        if hasattr(own, "ds_id"):
            return "ZeRO-3 must gather its weight again for the backward pass"
        if own is not None and not is_plain_tensor(own):
            return f"its weight is a {type(own).__name__}"
    return fault_of(weight.device)


class _Hook(NamedTuple):
    module: str
    name: str
    ours: Callable[..., Any]
    """Takes a site, then the original's arguments. Gives the result, or why it has none."""
    function: str
    """For the report."""


_HOOKS = (
    _Hook("trl.trainer.utils", "_ChunkedLogProbFunction", _logprobs, "token_logprobs"),
    _Hook(
        "trl.trainer.distillation_trainer",
        "_chunked_divergence_loss",
        _divergence,
        "linear_divergence",
    ),
)


class _Replacement:
    """Of a function, or of an autograd function."""

    def __init__(self, hook: _Hook, original: Any) -> None:
        self.hook, self.original = hook, original
        is_class = isinstance(original, type)
        self._call = getattr(original, "apply", original) if is_class else original
        body = getattr(original, "forward", None) if is_class else original
        self._signature, self._context = None, [None] * is_class
        if is_from("trl", body):
            signature, ours = inspect.signature(body), list(inspect.signature(hook.ours).parameters)  # type: ignore[arg-type]
            outputs = body.__globals__.get("OPTIONAL_OUTPUTS", _OUTPUTS)  # type: ignore[union-attr]
            if list(signature.parameters)[is_class:] == ours[1:] and outputs == _OUTPUTS:
                self._signature = signature

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        site = _site_of_caller()
        if site is None:
            return self._call(*arguments, **options)
        found = f"this TRL's {self.hook.name} has a form that is not known"
        module = site.module and site.module()
        if module is not None and site.method in vars(module):
            found = f"another tool has replaced its {site.method}"
        elif self._signature is not None:
            given = self._signature.bind(*self._context, *arguments, **options)
            given.apply_defaults()
            found = self.hook.ours(site, *given.args[len(self._context) :])
        site.enter()
        site.function = self.hook.function
        site.count(found if isinstance(found, str) else "", torch.is_grad_enabled())
        return self._call(*arguments, **options) if isinstance(found, str) else found

    apply = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> Any:
        """As the original, like a pickled model."""
        return operator.getitem, ([self.original], 0)


def _site_of_caller() -> Site | None:
    """That of the head of the trainer's own model, which speaks for references and teachers too."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("trl."):
            owner = frame.f_locals.get("self")
            # A model comes first, which is all there is in a thread of DataParallel.
            model = owner if isinstance(owner, Module) else getattr(owner, "model", None)
            if site := _head_site_of(model):
                return site
        frame = frame.f_back
    return None


def _head_site_of(model: Any) -> Site | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    sites = (getattr(own, SITE, None) for own in (head.modules() if head is not None else ()))
    return next((own for own in sites if own and own.kind == "head" and own.is_active), None)


def take_over(group: Group) -> None:
    """Of the modules that are imported by now. So each pass through the model asks again."""
    for hook in _HOOKS if group.has_head else ():
        module = sys.modules.get(hook.module)
        if (original := getattr(module, hook.name, None)) is not None:
            _GROUPS.add(group)
            if not isinstance(original, _Replacement):
                setattr(module, hook.name, _Replacement(hook, original))


def restore(group: Group) -> None:
    """TRL gets its functions back once no group needs ours."""
    _GROUPS.discard(group)
    for hook in () if _GROUPS else _HOOKS:
        module = sys.modules.get(hook.module)
        if isinstance(own := getattr(module, hook.name, None), _Replacement):
            setattr(module, hook.name, own.original)
