"""The divergence of one head's distribution from a teacher's, with no logits kept."""

from typing import Any

import torch
from torch import Tensor

from .._ops import prologue, registry
from .._ops.call import ops
from . import head_passes
from .head_checks import Reduction, cast_head, check_head, check_options, check_tokens
from .head_passes import Inputs, Settings
from .teacher import Divergence

_NAME = "linear_divergence"


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0,
    temperature: float = 1,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    bias: Tensor | None = None,
    logit_scale: float = 1,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1,
    teacher_softcap: float | None = None,
    entropy: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Between each head's `softmax(z / temperature)`, with z as in `linear_cross_entropy`.

    It is float32, or float64. The teacher gets no gradient.

    Args:
        x: Shape (..., in_features). The teacher's has the same tokens, and may have another width.
        weight: Shape (vocabulary, in_features). The teacher's has the same vocabulary.
        beta: 0 gives KL(teacher, student), and 1 the reverse. Between them it is
            `beta * KL(teacher, m) + (1 - beta) * KL(student, m)`, where m is
            `beta * teacher + (1 - beta) * student`.
        mask: Booleans or integers of shape (...). A token counts where it is not 0.
        reduction: Over the tokens that count. With "none", the others have 0.
        entropy: Returns a pair, whose second is each token's entropy under the student. That has no
            derivative.
        chunk_size: The most tokens whose logits exist at once.
    """
    options: dict[str, Any] = {
        "beta": beta, "temperature": temperature, "reduction": reduction, "chunk_size": chunk_size,
        "logit_scale": logit_scale, "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale, "teacher_softcap": teacher_softcap,
    }  # fmt: skip
    check_options(_NAME, **options)
    given = {"x": x, "weight": weight, "teacher_x": teacher_x, "teacher_weight": teacher_weight}
    optional = {"bias": bias, "teacher_bias": teacher_bias, "mask": mask}
    if prologue.has_proxy(*given.values(), *optional.values()):
        return prologue.recorded(
            linear_divergence, *given.values(), entropy=entropy, **optional, **options
        )
    prologue.check_tensors(_NAME, optional, **given)
    check_head(_NAME, x, weight, bias)
    check_head(_NAME, teacher_x, teacher_weight, teacher_bias, "teacher_")
    check_tokens(_NAME, "teacher_x without its last dimension", teacher_x.shape[:-1], x)
    if weight.size(0) != teacher_weight.size(0):
        raise RuntimeError(
            f"{_NAME}: weight has {weight.size(0)} words, but teacher_weight has "
            f"{teacher_weight.size(0)}. Slice both to the vocabulary that they share"
        )
    student = cast_head(_NAME, x, weight, bias)
    teacher = map(_constant, cast_head(_NAME, teacher_x, teacher_weight, teacher_bias, "teacher_"))
    if mask is None:
        counts = x.new_ones(student[0].size(0), dtype=torch.bool)
    elif mask.is_floating_point():
        raise RuntimeError(f"{_NAME}: mask is {mask.dtype}, but it weighs nothing; pass mask != 0")
    else:
        check_tokens(_NAME, "mask", mask.shape, x)
        counts = mask.reshape(-1) != 0
    numbers = logit_scale, softcap or 0, teacher_logit_scale, teacher_softcap or 0
    objective = [*(own / temperature for own in numbers), float(beta)]
    tensors = *student, *teacher, counts, weight, bias
    loss, entropies = _run(*tensors, reduction, objective, chunk_size)
    loss = loss.view(x.shape[:-1]) if reduction == "none" else loss
    return (loss, entropies.view(x.shape[:-1])) if entropy else loss


def _constant(tensor: Tensor | None) -> Tensor | None:
    """A teacher may run in inference mode, whose tensors cannot be saved."""
    if tensor is None:
        return None
    may_be_saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return tensor.clone() if may_be_saved and tensor.is_inference() else tensor.detach()


def _divergences_in_steps(settings: Settings, inputs: Inputs) -> Tensor:
    teacher_x, *others = inputs.others
    teacher = torch.where(inputs.counts[:, None], teacher_x, 0), *others
    sums = (
        ops.gemm.default(x, weight.T, bias, out_dtype=prologue.wide(x))
        for x, weight, bias in (inputs[:3], teacher)
    )
    return Divergence(*settings.objective).in_steps(*sums)[0]


def _divergence_of_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    teacher_x: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None, counts: Tensor,
    uncast_weight: Tensor, uncast_bias: Tensor | None,
    reduction: str, objective: list[float], chunk_size: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    settings = Settings("divergence", reduction, objective, None, chunk_size)
    inputs = Inputs(x, weight, bias, counts, None, None, (teacher_x, teacher_weight, teacher_bias))
    loss, entropy, _ = head_passes.run(
        settings, inputs, (uncast_weight, uncast_bias), _divergences_in_steps
    )
    return loss, entropy.detach()


_run = registry.recorded_whole("_linear_divergence", _divergence_of_rows)
