"""The cross-entropy and the entropy of a chunk's logits, and their gradient as terms."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.call import call_of, ops
from .._ops.prologue import wide
from .chunk import Chunk, Terms, empty_terms, padded_bias, picked

_UNFUSED_ELEMENTS = 1 << 25
_MOST_FUSED_CAP = 1000
"""The epilogue's tanh is exact to a rounding of the cap, not of the logit."""
_MOST_FUSED_SMOOTHING = 0.5
"""Over it, the smoothed target can cancel most of a term that is already rounded."""
LEAST_LOG = -1e4
"""Its probability is 0 in any dtype, and unlike -inf it can be multiplied by that."""
LOSS, ENTROPY, IS_TOP1, LOG_TOTAL, MEAN_LOGIT = range(5)
"""The values of a row with its statistics."""
NO_LABEL = torch.iinfo(torch.int64).min
"""As an `ignore_index` it ignores nothing, where torch's default would hide a wrong label."""
_NO_REDUCTION = 0
_aten = torch.ops.aten


class Objective(NamedTuple):
    smoothing: float
    scale: float
    cap: float
    """0 for none."""
    z_loss: float

    def logits_of(self, sums: Tensor) -> Tensor:
        logits = sums if sums.element_size() > 2 else sums.float()
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def slope_at(self, logits: Tensor) -> Any:
        """Their derivative by the sums."""
        return self.scale * (1 - (logits / self.cap).square()) if self.cap else self.scale

    def losses_of(
        self, logits: Tensor, logs: Tensor, target: Tensor, class_weight: Tensor | None = None
    ) -> Tensor:
        """`logs` is the log_softmax of the logits."""
        losses: Tensor = _aten.nll_loss(logs, target, class_weight, _NO_REDUCTION, NO_LABEL)
        if self.smoothing:
            spread = logs if class_weight is None else logs * class_weight
            losses = (1 - self.smoothing) * losses - self.smoothing * spread.mean(1)
        if not self.z_loss:
            return losses
        own = 1 if class_weight is None else class_weight[target]
        return losses + self.z_loss * own * logits.logsumexp(1).square()

    def gradient_of(
        self, logits: Tensor, logs: Tensor, target: Tensor, class_weight: Tensor | None = None
    ) -> Tensor:
        """Of each row's loss, by its sums. It takes the memory of `logs`."""
        grad, own, spread = (
            logs.exp_(),
            logs.new_ones(len(logs), 1),
            self.smoothing / logits.size(1),
        )
        pull: Any = 1
        if class_weight is not None:
            own = class_weight[target, None]
            pull = (1 - self.smoothing) * own + self.smoothing * class_weight.mean()
        if self.z_loss:
            pull = pull + 2 * self.z_loss * own * logits.logsumexp(1, keepdim=True)
        if isinstance(pull, Tensor):
            grad *= pull
        grad.scatter_add_(1, target[:, None], own * (self.smoothing - 1))
        if self.smoothing:
            grad -= spread if class_weight is None else spread * class_weight
        return grad.mul_(self.slope_at(logits)) if self.cap or self.scale != 1 else grad


def statistics_of(logits: Tensor, logs: Tensor, target: Tensor) -> Tensor:
    """In steps that autograd can follow. The loss of a token that is nearly sure keeps its bits."""
    own = _aten.nll_loss(logits, target, None, _NO_REDUCTION, NO_LABEL)
    others = logits.scatter(1, target[:, None], torch.finfo(logits.dtype).min).logsumexp(1)
    # Unlike logaddexp's, its second derivative is finite however far apart the two are.
    losses = torch.nn.functional.softplus(others + own, threshold=40)
    entropy = -(logs.exp() * logs.clamp_min(LEAST_LOG)).sum(1)
    is_top1 = (logits.argmax(1) == target).to(logits.dtype)
    return torch.stack([losses, entropy, is_top1, logits.logsumexp(1), logits.mean(1)])


def few_rows_at_a_time(logits: Tensor) -> Iterator[slice]:
    step = max(1, _UNFUSED_ELEMENTS // logits.size(1))
    return (slice(first, first + step) for first in range(0, len(logits), step))


def loss_terms(
    chunk: Chunk, head: Sequence[Any], others: Sequence[Any], objective: Sequence[float],
    row_grads: Tensor | None, stores: bool, has_statistics: bool = False,
) -> Terms:  # fmt: skip
    """`others` are the labels, and perhaps class weights. `row_grads` go into the terms."""
    (x, weight, bias), own = head, Objective(*objective)
    target, class_weight, vocabulary = others[0][chunk.order], others[1], len(weight)
    bias, padded = padded_bias(bias), empty_terms(x, vocabulary) if stores else None
    # With a cap and smoothing, a term would need its row's sum before the cap's derivative.
    suits = not (own.cap and own.smoothing) and own.smoothing <= _MOST_FUSED_SMOOTHING
    tries_to_fuse = suits and class_weight is None and _has_epilogues(chunk, x, own)
    if tries_to_fuse:
        inside = target.clamp(0, vocabulary - 1)
        of_targets = _target_sums(x, weight, bias, inside)
        call = logits_call(
            x, weight.T, bias, inside, of_targets, own.scale, own.cap, has_statistics,
            kernel=chunk.kernel, bound=chunk.bound,
        )  # fmt: skip
        terms = padded if padded is None else padded[:, :vocabulary]
        fused = call.exponentiate(terms, row_grads, own.smoothing, own.z_loss)
        # After the product's launch, for which the GPU may be waiting.
        is_inside = (inside == target).all()
        torch._assert_async(is_inside, "cutlass_ops: a target is outside the vocabulary")
        if fused:
            values, factors = fused
            if own.smoothing:
                values += own.smoothing * own.scale * (of_targets - _mean_sums(x, weight, bias))
            return Terms(values, padded, factors)
    sums = (empty_terms(x, vocabulary) if padded is None else padded)[:, :vocabulary]
    # A plan that did not fuse has left its accumulators in the terms.
    if not (tries_to_fuse and stores):
        chunk.multiply(sums, x, weight.T, bias, chunk.kernel)

    values = x.new_empty(MEAN_LOGIT + 1 if has_statistics else 1, len(x), dtype=wide(x))
    for rows in few_rows_at_a_time(sums):
        logits = own.logits_of(sums[rows])
        given = logits, logits.log_softmax(1), target[rows]
        values[:, rows] = (
            statistics_of(*given) if has_statistics else own.losses_of(*given, class_weight)
        )
        if stores:
            grad = own.gradient_of(*given, class_weight)
            sums[rows] = grad if row_grads is None else grad.mul_(row_grads[rows, None])
    return Terms(values, padded, torch.ones_like(values[0]))


def entropy_terms(
    chunk: Chunk, head: Sequence[Any], others: Sequence[Any], objective: Sequence[float],
    *unused: Any,
) -> Terms:  # fmt: skip
    """The whole gradient of a loss and an entropy. `others` are the labels, the values that
    `loss_terms` gave, and the gradients of the two, which are 0 for an ignored token."""
    (x, weight, bias), own = head, Objective(*objective)
    target = others[0][chunk.order]
    values, (of_loss, of_entropy) = (picked(it, chunk.order) for it in others[1:])
    bias, padded = padded_bias(bias), empty_terms(x, len(weight))
    terms, log_total = padded[:, : len(weight)], values[LOG_TOTAL]
    # Each logit's gradient is p * (pull - of_entropy * log p), and the target's has one more term.
    pull = of_loss - of_entropy * values[ENTROPY]
    is_fused = False
    if _has_epilogues(chunk, x, own):
        inputs = log_total / math.log(2), own.scale * pull, -own.scale * math.log(2) * of_entropy
        is_fused = call_of(
            x, weight.T, bias, epilogue="dentropy", activation="tanh" if own.cap else None,
            inputs=inputs, scalars=(own.scale, own.cap), kernel=chunk.kernel, bound=chunk.bound,
        ).fuse_into(terms)  # fmt: skip
    else:
        chunk.multiply(terms, x, weight.T, bias)
    for rows in () if is_fused else few_rows_at_a_time(terms):
        logits = own.logits_of(terms[rows])
        logs = (logits - log_total[rows, None]).clamp(LEAST_LOG, 0)
        grad = logs.exp() * (pull[rows, None] - of_entropy[rows, None] * logs)
        terms[rows] = grad * own.slope_at(logits)
    log = (-values[LOSS]).clamp_min(LEAST_LOG)
    of_target = of_loss * log.expm1() - of_entropy * log.exp() * (log + values[ENTROPY])
    of_target = of_target * own.slope_at(log + log_total)
    terms.scatter_(1, target[:, None], of_target[:, None].to(terms.dtype))
    return Terms(values[:1], padded, torch.ones_like(log))


def logits_call(
    x: Tensor, columns: Tensor, bias: Tensor | None, target: Tensor, of_targets: Tensor,
    scale: float, cap: float, has_statistics: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """`of_targets` is the accumulator in each row's target."""
    return call_of(
        x, columns, bias, epilogue="exp_statistics" if has_statistics else "exp",
        activation="tanh" if cap else None, inputs=(target, of_targets), scalars=(scale, cap),
        **options,
    )  # fmt: skip


def _has_epilogues(chunk: Chunk, x: Tensor, own: Objective) -> bool:
    is_ours = x.is_cuda and x.element_size() == 2 and not chunk.by_torch
    return is_ours and own.cap <= _MOST_FUSED_CAP


def _target_sums(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    rows = weight.index_select(0, target)[:, :, None]
    added = None if bias is None else bias.index_select(0, target)[:, None, None]
    sums: Tensor = ops.gemm.default(x[:, None], rows, added, out_dtype=torch.float32)
    return sums.view(-1)


def _mean_sums(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    means = (x * weight.mean(0, dtype=torch.float32)).sum(1)
    return means if bias is None else means + bias.mean(dtype=torch.float32)
