"""A head and its loss as one layer, which holds float32 logits only if they are few."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .._configure import BATCH_INVARIANT
from .._ops import prologue, registry
from .._ops.call import ops
from . import gradients, head
from .logits import Objective

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(Reduction)
MOST_UNFUSED_LOGITS = 1 << 25
"""With so few, torch's three passes take less time than the host needs for the fused steps."""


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
        chunk_size: The most tokens whose logits exist at once. By default they take 2 GiB,
            or 0.5 GiB for a frozen weight.
        kernel: Forces the product that makes the logits.
    """
    _check_options(reduction, label_smoothing, logit_scale, softcap, z_loss, chunk_size)
    if isinstance(x, Proxy) or isinstance(weight, Proxy) or isinstance(target, Proxy):
        return prologue.recorded(
            linear_cross_entropy, x, weight, target, bias,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
            logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
            chunk_size=chunk_size, kernel=kernel,
        )  # fmt: skip
    _check_tensors(x, weight, target, bias)
    objective = [float(label_smoothing), float(logit_scale), float(softcap or 0), float(z_loss)]
    labels = (
        target if target.dim() == 1 and target.dtype == torch.int64 else target.reshape(-1).long()
    )
    tensors = *prologue.autocast(prologue.rows_of(x), weight, bias), labels
    loss = _run(*tensors, weight, bias, ignore_index, reduction, objective, kernel, chunk_size)
    return loss.view(target.shape) if reduction == "none" else loss


def _check_options(
    reduction: str,
    smoothing: float,
    scale: float,
    softcap: float | None,
    z_loss: float,
    chunk_size: int | None,
) -> None:
    if any(isinstance(own, Tensor) for own in (smoothing, scale, softcap, z_loss)):
        raise TypeError("linear_cross_entropy: its options are numbers. To learn a scale, scale x")
    counts = chunk_size is None or (not isinstance(chunk_size, float) and chunk_size >= 1)
    rules = [
        ("reduction", reduction, reduction in _REDUCTIONS, "'mean', 'sum' or 'none'"),
        ("label_smoothing", smoothing, 0 <= smoothing <= 1, "from 0 to 1"),
        ("logit_scale", scale, abs(scale) < 1e38, "finite"),
        ("softcap", softcap, softcap is None or 0 < softcap < 1e38, "None, or finite and over 0"),
        ("z_loss", z_loss, abs(z_loss) < 1e38, "finite"),
        ("chunk_size", chunk_size, counts, "None, or an integer from 1 on"),
    ]
    for name, value, holds, rule in rules:
        if not holds:
            raise ValueError(f"linear_cross_entropy: {name} must be {rule}, not {value!r}")


def _check_tensors(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    name = "linear_cross_entropy"
    prologue.check_tensors(name, {"bias": bias}, x=x, weight=weight, target=target)
    prologue.check_shapes(name, x.shape, weight, bias, "weight")
    if weight.size(0) == 0:
        raise RuntimeError(f"{name}: weight has no rows, so the vocabulary is empty")
    if not prologue.holds_indices(target):
        raise RuntimeError(f"{name}: target must hold class indices, not {target.dtype}")
    if target.shape != x.shape[:-1]:
        raise RuntimeError(
            f"{name}: target has shape {list(target.shape)}, but x of shape {list(x.shape)} "
            f"needs {list(x.shape[:-1])}"
        )


class Settings(NamedTuple):
    reduction: str
    objective: list[float]
    kernel: str | None
    chunk_size: int | None
    by_torch: bool = False
    """Whether torch multiplies. Only `optimize` may ask for that."""

    def reduced(self, losses: Tensor, counts: Tensor) -> Tensor:
        """`counts` tells for each token whether it does."""
        losses = torch.where(counts, losses, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() / counts.sum() if self.reduction == "mean" else losses.sum()

    def row_grads(self, grad: Tensor, counts: Tensor) -> Tensor:
        return torch.where(counts, grad / counts.sum() if self.reduction == "mean" else grad, 0)

    def in_chunks(
        self, tensors: tuple[Any, ...], row_grads: Tensor | None = None, wanted: Any = (False,) * 3
    ) -> Any:
        options = self.objective, self.kernel, self.chunk_size
        return ops._chunked_loss.default(*tensors, *options, row_grads, list(wanted), self.by_torch)

    def forward(
        self, tensors: tuple[Any, ...], counts: Tensor, wanted: Sequence[bool]
    ) -> tuple[Tensor, str | None, list[Tensor]]:
        """The loss, what it keeps for `backward`, and those tensors.

        That is the terms if they are one chunk, or else the gradients for an incoming 1. Where that
        gradient differs by row, and in float16, `backward` computes the terms again instead.
        """
        x, weight, *_ = tensors
        if not any(wanted) or x.dtype == torch.float16:
            return self.reduced(self.in_chunks(tensors)[0], counts), None, []
        # With a gradient for each row, several chunks would cost another product.
        is_frozen = wanted[0] and not wanted[1] and self.reduction != "none"
        rows, most = x.size(0), head.most_rows(x, weight, self.chunk_size, is_frozen)
        # To compare a dynamic number of rows would tie the graph to one answer.
        if isinstance(rows, int) and isinstance(most, int) and rows <= most:
            options = self.objective, self.kernel, None, True, self.by_torch
            losses, *kept = ops._logit_terms.default(*tensors, *options)
            return self.reduced(losses, counts), "terms", kept
        if self.reduction == "none":
            return self.forward(tensors, counts, ())
        row_grads = self.row_grads(x.new_ones((), dtype=prologue.wide(x)), counts)
        losses, *kept = self.in_chunks(tensors, row_grads, wanted)
        return self.reduced(losses, counts), "gradients", kept

    def backward(
        self,
        keeps: str | None,
        saved: Sequence[Any],
        grad: Tensor,
        wanted: Sequence[bool],
        to: gradients.Destination,
    ) -> list[Tensor | None]:
        """Of x, the weight and the bias. `saved` is what `forward` took, and then what it kept."""
        x, weight, bias, target, counts, *kept = saved
        found: list[Any]
        if keeps == "gradients":
            each = zip(kept, wanted, (x.dtype, to.dtype, to.dtype), strict=True)
            found = [wants and ops._scaled.default(own, grad, dtype) for own, wants, dtype in each]
        elif keeps == "terms":
            options = self.row_grads(grad, counts), list(wanted), self.by_torch, to.dtype
            if to.grad is None:
                found = ops._head_gradients.default(x, weight, *kept, *options)
            else:
                found = list(head.head_gradients(x, weight, kept[0], kept[1], *options, to.grad))
                found[1] = None
        else:
            row_grads = self.row_grads(grad, counts)
            found = self.in_chunks((x, weight, bias, target), row_grads, wanted)[1:]
        of_x, of_weight, of_bias = (
            own if wants else None for own, wants in zip(found, wanted, strict=True)
        )
        return [of_x, to.deliver(of_weight), of_bias if of_bias is None else of_bias.view(-1)]

    def unfused(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int
    ) -> Tensor:
        """In steps that autograd can follow."""
        own = Objective(*self.objective)
        logits = own.logits_of(
            ops.gemm.default(x, weight.T, bias, out_dtype=prologue.wide(x), kernel=self.kernel)
        )
        loss = partial(F.cross_entropy, ignore_index=ignore_index, label_smoothing=own.smoothing)
        # For a DTensor, torch's mean is that of each rank's mean.
        if type(logits) is Tensor and not own.z_loss:
            return loss(logits, target, reduction=self.reduction)
        losses = loss(logits, target, reduction="none")
        losses = losses + own.z_loss * logits.logsumexp(1).square() if own.z_loss else losses
        return self.reduced(losses, target != ignore_index)

    def has_few_logits(self, x: Tensor, weight: Tensor) -> bool:
        """Never for a traced tensor, whose graph must serve any number of rows."""
        is_free = not (self.kernel or self.chunk_size or BATCH_INVARIANT.value)
        return (
            is_free
            and x.is_cuda
            and type(x) is Tensor
            and x.size(0) * weight.size(0) <= MOST_UNFUSED_LOGITS
        )


def _loss_of_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    uncast_weight: Tensor,
    uncast_bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    objective: list[float],
    kernel_name: str | None,
    chunk_size: int | None,
) -> Tensor:
    settings = Settings(reduction, objective, kernel_name, chunk_size)
    if settings.has_few_logits(x, weight) or prologue.is_transformed_or_wrapped(x, weight, bias):
        return settings.unfused(x, weight, bias, target, ignore_index)
    counts = target != ignore_index
    tensors = x, weight, bias, target * counts
    if prologue.needs_graph(x, weight, bias):
        loss: Tensor = _Loss.apply(x, uncast_weight, uncast_bias, tensors, counts, settings)
        return loss
    return settings.forward(tensors, counts, ())[0]


_run = registry.recorded_whole("_linear_cross_entropy", _loss_of_rows)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The first three arguments get the gradients, and `tensors` has their casts."""
        x, weight, _, tensors, counts, ctx.settings = arguments
        ctx.dtype = gradients.dtype_for(weight, x)
        settings: Settings = ctx.settings
        loss, ctx.keeps, kept = settings.forward(tensors, counts, ctx.needs_input_grad[:3])
        ctx.save_for_backward(*tensors, counts, *kept)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), settings, wanted = grads, ctx.settings, gradients.asked_for(ctx)[:3]
        x, weight, bias, target, counts, *_ = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            found = gradients.differentiated(
                partial(settings.unfused, target=torch.where(counts, target, -1), ignore_index=-1),
                (x, weight, bias),
                wanted,
                grad,
            )
        else:
            found = settings.backward(
                ctx.keeps, saved, grad, wanted, gradients.Destination.of_input(1, ctx.dtype)
            )
        return *found, None, None, None
