"""The cross-entropy of some rows' logits, and its gradient in the form that two products take."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import registry
from .._ops.call import call_of, ops
from .._ops.prologue import wide

_PADDING = 64
"""Rows of logits start on cache lines, whatever the vocabulary's size."""
_UNFUSED_ELEMENTS = 1 << 25
_MOST_FUSED_CAP = 1000
"""The epilogue's tanh is exact to a rounding of the cap, not of the logit."""
_MOST_FUSED_SMOOTHING = 0.5
"""Over it, the smoothed target can cancel most of a term that is already rounded."""
_NO_LABEL, _NO_REDUCTION = torch.iinfo(torch.int64).min, 0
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

    def losses_of(self, logits: Tensor, target: Tensor, logs: Tensor | None = None) -> Tensor:
        """`logs` is the log_softmax of the logits, if that is at hand."""
        logs = logits.log_softmax(1) if logs is None else logs
        losses: Tensor = _aten.nll_loss(logs, target, None, _NO_REDUCTION, _NO_LABEL)
        if self.smoothing:
            losses = (1 - self.smoothing) * losses - self.smoothing * logs.mean(1)
        return losses + self.z_loss * logits.logsumexp(1).square() if self.z_loss else losses

    def gradient_of(self, logits: Tensor, target: Tensor, logs: Tensor) -> Tensor:
        """Of each row's loss, by its sums. It takes the memory of `logs`."""
        grad = logs.exp_()
        if self.z_loss:
            grad *= 1 + 2 * self.z_loss * logits.logsumexp(1, keepdim=True)
        grad.scatter_add_(1, target[:, None], grad.new_full((len(grad), 1), self.smoothing - 1))
        if self.smoothing:
            grad -= self.smoothing / logits.size(1)
        if self.cap:
            grad *= 1 - (logits / self.cap).square()
        return grad if self.scale == 1 else grad.mul_(self.scale)


def multiply(
    out: Tensor, a: Tensor, b: Tensor, c: Tensor | None, by_torch: bool, kernel: str | None = None
) -> None:
    """`out = a @ b + c`, in the dtype of `out`."""
    if not by_torch and c is out:
        ops._add_product.default(out, a, b, kernel)
        return
    if not by_torch:
        ops._gemm_out.default(out, a, b, c, kernel_name=kernel)
        return
    options: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if c is None:
        torch.mm(a, b, **options, out=out)
    else:
        torch.addmm(c, a, b, **options, out=out)


def logit_terms(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    objective: list[float],
    kernel_name: str | None,
    row_grads: Tensor | None = None,
    wants_gradient: bool = True,
    by_torch: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its padded terms, and the factor that makes them the gradient of its sums.

    `row_grads`, those of the losses, go into the terms themselves.
    """
    own, vocabulary = Objective(*objective), weight.size(0)
    padded = empty_terms(x, vocabulary)
    terms, target = padded[:, :vocabulary], target.contiguous()
    bias = padded_bias(bias)
    # With a cap and smoothing, a term would need its row's sum before the cap's derivative.
    suits = not (own.cap and own.smoothing) and own.cap <= _MOST_FUSED_CAP
    suits &= own.smoothing <= _MOST_FUSED_SMOOTHING
    if x.is_cuda and x.element_size() == 2 and suits and not by_torch:
        is_inside = (target.clamp(0, vocabulary - 1) == target).all()
        torch._assert_async(is_inside, "linear_cross_entropy: a target is outside the vocabulary")
        of_targets = _target_sums(x, weight, bias, target)
        call = logits_call(
            x, weight.T, bias, target, of_targets, own.scale, own.cap, kernel=kernel_name
        )
        fused = call.exponentiate(terms, row_grads, own.smoothing, own.z_loss, wants_gradient)
        if fused:
            losses, factors = fused
            if own.smoothing:
                losses += own.smoothing * own.scale * (of_targets - _mean_sums(x, weight, bias))
            return losses, padded, factors
    else:
        multiply(terms, x, weight.T, bias, by_torch, kernel_name)

    losses = x.new_empty(len(x), dtype=wide(x))
    step = max(1, _UNFUSED_ELEMENTS // vocabulary)
    for rows in (slice(first, first + step) for first in range(0, len(x), step)):
        logits = own.logits_of(terms[rows])
        logs = logits.log_softmax(1)
        losses[rows] = own.losses_of(logits, target[rows], logs)
        if wants_gradient:
            grad = own.gradient_of(logits, target[rows], logs)
            terms[rows] = grad if row_grads is None else grad.mul_(row_grads[rows, None])
    return losses, padded, torch.ones_like(losses)


@registry.fake_of("_logit_terms", logit_terms)
def _fake_terms(x: Tensor, weight: Tensor, *others: object) -> tuple[Tensor, Tensor, Tensor]:
    losses = x.new_empty(call_of(x, weight.T).result_shape()[0], dtype=wide(x))
    return losses, empty_terms(x, weight.size(0)), torch.empty_like(losses)


def logits_call(
    x: Tensor, columns: Tensor, bias: Tensor | None, target: Tensor, of_targets: Tensor,
    scale: float, cap: float, **options: Any,
) -> Any:  # fmt: skip
    """`of_targets` is the accumulator in each row's target."""
    return call_of(
        x, columns, bias, epilogue="exp", activation="tanh" if cap else None,
        inputs=(target, of_targets), scalars=(scale, cap), **options,
    )  # fmt: skip


def padded_bias(bias: Tensor | None) -> Tensor | None:
    return bias if bias is None else F.pad(bias, (0, _PADDING))[..., :-_PADDING]


def empty_terms(x: Tensor, vocabulary: int) -> Tensor:
    return x.new_empty(x.size(0), (vocabulary + _PADDING - 1) // _PADDING * _PADDING)


def _target_sums(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    rows = weight.index_select(0, target)[:, :, None]
    added = None if bias is None else bias.index_select(0, target)[:, None, None]
    sums: Tensor = ops.gemm.default(x[:, None], rows, added, out_dtype=torch.float32)
    return sums.view(-1)


def _mean_sums(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    means = (x * weight.mean(0, dtype=torch.float32)).sum(1)
    return means if bias is None else means + bias.mean(dtype=torch.float32)
