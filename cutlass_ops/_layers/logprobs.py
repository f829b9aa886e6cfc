"""A head's log-probability of each token, with its entropy and whether it comes first."""

from typing import Any, NamedTuple

from torch import Tensor

from .._ops import prologue, registry
from . import head_passes
from .cross_entropy import inputs_of, wide_logits
from .head_checks import cast_head, check_options, checked_labels
from .head_passes import Inputs, Settings
from .logits import IS_TOP1, MEAN_LOGIT, statistics_of

_NAME = "token_logprobs"


class TokenLogprobs(NamedTuple):
    """Each has the shape of the target, and is 0 or False where that is ignored."""

    logprobs: Tensor
    entropy: Tensor | None
    is_top1: Tensor


def token_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1,
    softcap: float | None = None,
    temperature: float = 1,
    entropy: bool = False,
    chunk_size: int | None = None,
) -> TokenLogprobs:
    """Of the targets, under `softmax(z / temperature)`, with z as in `linear_cross_entropy`.

    The log-probabilities and the entropy are float32, or float64, and have derivatives. `is_top1`
    is `z.argmax(-1) == target`.

    Args:
        entropy: Whether to return it. It costs the backward pass nothing unless it is used.
        chunk_size: The most tokens whose logits exist at once.
    """
    options: dict[str, Any] = {
        "ignore_index": ignore_index, "logit_scale": logit_scale, "softcap": softcap,
        "temperature": temperature, "chunk_size": chunk_size,
    }  # fmt: skip
    if prologue.has_proxy(x, weight, target, bias):
        given = x, weight, target, bias
        return prologue.recorded(token_logprobs, *given, entropy=entropy, **options)  # type: ignore[return-value]
    logprobs, entropies, is_top1, _ = token_statistics(x, weight, target, bias, **options)
    return TokenLogprobs(logprobs, entropies if entropy else None, is_top1)


def token_statistics(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *, ignore_index: int,
    logit_scale: float, softcap: float | None, temperature: float, chunk_size: int | None = None,
    recomputes: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Those three, and the mean of each token's logits."""
    check_options(
        _NAME,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        chunk_size=chunk_size,
    )
    labels = checked_labels(_NAME, x, weight, target, bias, ignore_index)
    objective = [0.0, logit_scale / temperature, (softcap or 0) / temperature, 0.0]
    tensors = *cast_head(_NAME, x, weight, bias), labels, weight, bias
    loss, entropy, values = _run(*tensors, ignore_index, objective, chunk_size, recomputes)
    found = 0 - loss, entropy, values[IS_TOP1] > 0, values[MEAN_LOGIT]
    return tuple(own.view(target.shape) for own in found)  # type: ignore[return-value]


def _statistics_in_steps(settings: Settings, inputs: Inputs) -> Tensor:
    logits = wide_logits(settings, *inputs[:3])
    return statistics_of(logits, logits.log_softmax(1), inputs.others[0])


def _statistics_of_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    uncast_weight: Tensor, uncast_bias: Tensor | None,
    ignore_index: int, objective: list[float], chunk_size: int | None, recomputes: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    settings = Settings("logprobs", "none", objective, None, chunk_size, False, recomputes)
    inputs = inputs_of(x, weight, bias, target, None, ignore_index)
    return head_passes.run(settings, inputs, (uncast_weight, uncast_bias), _statistics_in_steps)


_run = registry.recorded_whole("_token_logprobs", _statistics_of_rows)
