"""A head and its loss as one layer, which holds float32 logits only if they are few."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._configure import BATCH_INVARIANT
from .._native import native
from .._ops import prologue, registry
from .._ops.call import ops
from . import head_passes
from .head_checks import Reduction, cast_head, check_options, checked_labels
from .head_passes import Inputs, Settings
from .logits import Objective

MOST_UNFUSED_LOGITS = 1 << 25
"""With so few, torch's three passes take less time than the host needs for the fused steps."""
_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0,
    logit_scale: float = 1,
    softcap: float | None = None,
    z_loss: float = 0,
    class_weight: Tensor | None = None,
    chunk_size: int | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The cross-entropy of `z = logit_scale * (x @ weight.T + bias)`, in float32 or float64.

    Args:
        x: Shape (..., in_features).
        weight: Shape (vocabulary, in_features).
        target: Integers of shape (...). One outside the vocabulary is an error, as in torch.
        bias: Shape (vocabulary,).
        ignore_index: As in `F.cross_entropy`, and so are `reduction` and `label_smoothing`.
        softcap: Replaces z with `softcap * tanh(z / softcap)`.
        z_loss: Each token that counts adds `z_loss * logsumexp(z) ** 2`.
        class_weight: Shape (vocabulary,). It is `weight` of `F.cross_entropy`, and also weighs a
            token's z-loss.
        chunk_size: The most tokens whose logits exist at once. By default they take 2 GiB,
            or 0.5 GiB for a frozen weight.
        kernel: Forces the product that makes the logits.
    """
    options = {
        "reduction": reduction, "label_smoothing": label_smoothing, "logit_scale": logit_scale,
        "softcap": softcap, "z_loss": z_loss, "chunk_size": chunk_size,
    }  # fmt: skip
    check_options(_NAME, **options)
    if prologue.has_proxy(x, weight, target, bias, class_weight):
        return prologue.recorded(
            linear_cross_entropy, x, weight, target, bias,
            ignore_index=ignore_index, class_weight=class_weight, kernel=kernel, **options,
        )  # fmt: skip
    labels = checked_labels(_NAME, x, weight, target, bias, ignore_index)
    if class_weight is not None:
        prologue.check_tensors(_NAME, x=x, class_weight=class_weight)
        prologue.check_shapes(_NAME, x.shape, weight, class_weight, "weight", "class_weight")
        if prologue.needs_graph(class_weight):
            raise RuntimeError(f"{_NAME}: class_weight has no derivative, as in torch; detach it")
    objective = [float(label_smoothing), float(logit_scale), float(softcap or 0), float(z_loss)]
    tensors = *cast_head(_NAME, x, weight, bias), labels, class_weight
    loss = _run(*tensors, weight, bias, ignore_index, reduction, objective, kernel, chunk_size)
    return loss.view(target.shape) if reduction == "none" else loss


def inputs_of(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, class_weight: Tensor | None,
    ignore_index: int, smoothing: float = 0,
) -> Inputs:  # fmt: skip
    counts = labels != ignore_index
    labels = labels * counts
    if class_weight is None:
        return Inputs(x, weight, bias, counts, None, None, (labels, None))
    class_weight = class_weight.to(prologue.wide(x))
    weights = torch.where(counts, class_weight[labels], 0)
    if not smoothing:
        return Inputs(x, weight, bias, counts, weights, weights.sum(), (labels, None))
    # Then all the classes' weights enter a token's loss. At most 1, they cannot overflow a term.
    most = class_weight.abs().amax().clamp_min(1e-30)
    return Inputs(x, weight, bias, counts, most, weights.sum(), (labels, class_weight / most))


def wide_logits(settings: Settings, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    sums = ops.gemm.default(x, weight.T, bias, out_dtype=prologue.wide(x), kernel=settings.kernel)
    return Objective(*settings.objective).logits_of(sums)


def _losses_in_steps(settings: Settings, inputs: Inputs) -> Tensor:
    logits = wide_logits(settings, *inputs[:3])
    objective = Objective(*settings.objective)
    return objective.losses_of(logits, logits.log_softmax(1), *inputs.others)[None]


def has_few_logits(x: Tensor, weight: Tensor, settings: Settings) -> bool:
    """Never for a traced tensor, whose graph must serve any number of rows."""
    is_free = not (settings.kernel or settings.chunk_size or BATCH_INVARIANT.value)
    is_few = is_free and x.is_cuda and type(x) is Tensor
    return is_few and x.size(0) * weight.size(0) <= MOST_UNFUSED_LOGITS


def _loss_of_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    uncast_weight: Tensor,
    uncast_bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    objective: list[float],
    kernel_name: str | None,
    chunk_size: int | None,
) -> Tensor:
    settings, own = (
        Settings("loss", reduction, objective, kernel_name, chunk_size),
        Objective(*objective),
    )
    is_few = has_few_logits(x, weight, settings)
    if is_few and type(target) is Tensor and not (own.z_loss or prologue.is_transformed(x)):
        # The fewest calls, since the host binds these.
        logits = own.logits_of(native.sums_without_ignored(x, weight, bias, target, ignore_index))
        weights = class_weight if class_weight is None else class_weight.to(logits.dtype)
        return F.cross_entropy(
            logits, target, weights, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=own.smoothing,
        )  # fmt: skip
    inputs = inputs_of(x, weight, bias, target, class_weight, ignore_index, own.smoothing)
    if is_few:
        return head_passes.in_steps(_losses_in_steps, settings, inputs)[0]
    return head_passes.run(settings, inputs, (uncast_weight, uncast_bias), _losses_in_steps)[0]


_run = registry.recorded_whole("_linear_cross_entropy", _loss_of_rows)
