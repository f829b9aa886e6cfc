"""A head's forward and backward pass: what the one keeps for the other, for any objective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import prologue
from .._ops.call import ops
from .._ops.prologue import wide
from . import gradients, head
from .chunk import picked_rows, places_of
from .logits import ENTROPY, Objective
from .teacher import Divergence

_CHUNK_BYTES, _SMALL_CHUNK_BYTES = 1 << 31, 1 << 29
"""For each chunk, a head that trains adds to its whole gradient. A frozen one has none."""
_KEPT_BYTES = 4_100_000_000
"""Of log-probabilities: their terms, with the wide gradient of the weight."""
_DIVERGENCE_BYTES, _WIDE_LOGITS_BYTES = 2_750_000_000, 8


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    counts: Tensor
    """For each token, whether it does."""
    weights: Tensor | None
    """Of each token's loss."""
    total: Tensor | None
    """What a mean divides by, if that is not the count."""
    others: Sequence[Any]
    """The objective's own."""

    def flat(self) -> tuple[Any, ...]:
        return *self[:-1], *self.others

    @staticmethod
    def of(flat: Sequence[Any]) -> "Inputs":
        x, weight, bias, counts, weights, total, *others = flat
        return Inputs(x, weight, bias, counts, weights, total, others)


class Forward(NamedTuple):
    loss: Tensor
    values: Tensor
    keeps_gradients: bool
    """Or else terms, of all rows, of some or of none."""
    kept: Sequence[Tensor]


class Settings(NamedTuple):
    kind: str
    """Of objective, as the ops of `head` name it."""
    reduction: str
    objective: list[float]
    kernel: str | None = None
    chunk_size: int | None = None
    by_torch: bool = False
    """Whether torch multiplies. Only `optimize` may ask for that."""
    recomputes: bool = False
    """Whether to keep nothing, since the entropy's gradient will need the logits again."""

    def reduced(self, losses: Tensor, inputs: Inputs) -> Tensor:
        losses = losses if inputs.weights is None else losses * inputs.weights
        losses = torch.where(inputs.counts, losses, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() / self._total(inputs) if self.reduction == "mean" else losses.sum()

    def forward(self, inputs: Inputs, wanted: Sequence[bool]) -> Forward:
        x, rows = inputs.x, inputs.x.size(0)
        is_frozen = wanted[0] and not any(wanted[1:])
        is_uniform = self.reduction != "none"
        most = self._most_rows(inputs, is_frozen)
        room = most if self.chunk_size else self._kept_rows(inputs, most, wanted[1])
        # To compare a dynamic number of rows would tie the graph to one answer.
        is_static = isinstance(rows, int) and isinstance(room, int)
        fits = is_static and rows <= room and not (is_frozen and self.kind != "loss")
        needs_any = any(wanted) and not self.recomputes
        if needs_any and not fits and (is_frozen or is_uniform):
            # The gradients for an incoming 1, which `backward` only scales.
            grads = self._row_grads(x.new_ones((), dtype=wide(x)), inputs)
            unit = x.new_ones((), dtype=wide(x))
            if x.dtype == torch.float16 and x.numel():
                unit = grads.abs().amax().clamp_min(1e-30) / self._headroom()
                grads = grads / unit
            given = *self._arguments(inputs, most), grads, list(wanted), None, None, None
            values, *found = ops._chunked_loss.default(*given)
            return Forward(self.reduced(values[0], inputs), values, True, [*found, unit])
        keeps_some = is_static and self.kind == "logprobs" and not self.chunk_size
        kept = min(rows, room) if needs_any and (fits or keeps_some) else 0
        given = *self._arguments(inputs, most), kept, self._headroom()
        values, *terms = ops._logit_terms.default(*given)
        return Forward(self.reduced(values[0], inputs), values, False, terms if kept else [])

    def backward(
        self, inputs: Inputs, keeps_gradients: bool, kept: Sequence[Tensor], grad: Tensor,
        wanted: Sequence[bool], to: gradients.Destination,
    ) -> list[Tensor | None]:  # fmt: skip
        """Of x, the weight and the bias."""
        if not keeps_gradients:
            return self._multiplied(inputs, kept, self._row_grads(grad, inputs), wanted, to)
        of_x, *sums, unit = kept
        grad, places = grad * unit, places_of(inputs.counts)
        found = [
            wanted[0]
            and picked_rows(of_x, places, grad.expand(places.shape).contiguous(), inputs.x.dtype),
            *(
                wants and ops._scaled.default(own, grad, to.dtype)
                for own, wants in zip(sums, wanted[1:], strict=True)
            ),
        ]
        return _delivered(found, wanted, to)

    def backward_with_entropy(
        self, inputs: Inputs, values: Tensor, grads: Sequence[Tensor], wanted: Sequence[bool],
        to: gradients.Destination,
    ) -> list[Tensor | None]:  # fmt: skip
        """`grads` are those of the tokens' losses and entropies."""
        others = inputs.others[0], values, torch.where(inputs.counts, torch.stack(grads), 0)  # type: ignore[arg-type]
        own = self._replace(kind="entropy")
        return own._multiplied(inputs._replace(others=others), (), None, wanted, to)

    def _multiplied(
        self, inputs: Inputs, kept: Sequence[Tensor], row_grads: Tensor | None,
        wanted: Sequence[bool], to: gradients.Destination,
    ) -> list[Tensor | None]:  # fmt: skip
        terms, factors = kept or (None, None)
        most = self._most_rows(inputs, bool(kept) or not any(wanted[1:]))
        arguments = self._arguments(inputs, most)
        given: Any = *arguments, row_grads, list(wanted), to.dtype, terms, factors
        if to.grad is None or not wanted[1] or not head.keeps_all(inputs.x, terms):
            return _delivered(ops._chunked_loss.default(*given)[1:], wanted, to)
        _, of_x, _, of_bias = head.chunked_loss(*given, to.grad)  # type: ignore[call-arg]
        return _delivered([of_x, None, of_bias], wanted, to)

    def _arguments(self, inputs: Inputs, most: int) -> tuple[Any, ...]:
        others = self.kind, list(inputs.others), self.objective, self.kernel, self.by_torch
        return *inputs[:4], *others, most

    def _total(self, inputs: Inputs) -> Tensor:
        return inputs.counts.sum() if inputs.total is None else inputs.total

    def _row_grads(self, grad: Tensor, inputs: Inputs) -> Tensor:
        grad = grad / self._total(inputs) if self.reduction == "mean" else grad
        return torch.where(
            inputs.counts, grad if inputs.weights is None else grad * inputs.weights, 0
        )

    def _headroom(self) -> float:
        """The most that float16 terms can be of their gradient. Some objectives' can pass 1."""
        if self.kind == "divergence":
            divergence = Divergence(*self.objective)
            scale, is_unbounded = divergence.scale, divergence.beta != 0
        else:
            loss = Objective(*self.objective)
            scale, is_unbounded = loss.scale, loss.z_loss != 0
        return (2.0**6 if is_unbounded else 2.0**14) / max(1, abs(scale))

    def _most_rows(self, inputs: Inputs, is_small: bool) -> int:
        """Of a chunk."""
        room, size = _SMALL_CHUNK_BYTES if is_small else _CHUNK_BYTES, inputs.x.element_size()
        if self.kind == "divergence":
            room, size = _DIVERGENCE_BYTES, size + _WIDE_LOGITS_BYTES
        return self.chunk_size or _rows_in(room // size, inputs.weight)

    def _kept_rows(self, inputs: Inputs, most: int, weight_trains: bool) -> int:
        """Float16 terms are copied once more in the backward pass."""
        x, weight = inputs[:2]
        if self.kind == "logprobs":
            room = (_KEPT_BYTES - 4 * weight.numel()) // (1 + (x.dtype == torch.float16))
            return _rows_in(torch.sym_max(room, _CHUNK_BYTES) // x.element_size(), weight)
        if self.kind == "loss" and weight_trains and x.dtype == torch.bfloat16:
            # One chunk needs no float32 sums of the weight's gradient, and may take their memory.
            return _rows_in((_CHUNK_BYTES + 2 * weight.numel()) // x.element_size(), weight)
        return most


def _rows_in(logits: Any, weight: Tensor) -> int:
    """Either may be a symbol."""
    return torch.sym_max(1, logits // (weight.size(0) * head.TILE_ROWS)) * head.TILE_ROWS  # type: ignore[no-any-return]


def _delivered(
    found: Sequence[Any], wanted: Sequence[bool], to: gradients.Destination
) -> list[Tensor | None]:
    of_x, of_weight, of_bias = (
        own if wants else None for own, wants in zip(found, wanted, strict=True)
    )
    return [of_x, to.deliver(of_weight), of_bias if of_bias is None else of_bias.view(-1)]


Unfused = Callable[[Settings, Inputs], Tensor]
"""Gives each token's values, in steps that autograd can follow."""


def in_steps(unfused: Unfused, settings: Settings, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The loss, and the values."""
    x = torch.where(inputs.counts[:, None], inputs.x, 0)
    values = torch.where(inputs.counts, unfused(settings, inputs._replace(x=x)), 0)
    return settings.reduced(values[0], inputs), values


def run(
    settings: Settings, inputs: Inputs, uncast: Sequence[Any], unfused: Unfused
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, any entropy, and all values, which have no derivative. The gradients of the weight
    and the bias go to the `uncast` ones."""
    if prologue.is_transformed_or_wrapped(*inputs[:3], *inputs.others):
        loss, values = in_steps(unfused, settings, inputs)
        return loss, _entropy_in(values), values.detach()
    if prologue.needs_graph(*inputs[:3]):
        return _Head.apply(inputs.x, *uncast, inputs, settings, unfused)  # type: ignore[no-any-return]
    loss, values, *_ = settings.forward(inputs, (False,) * 3)
    return loss, _entropy_in(values), values


def _entropy_in(values: Tensor) -> Tensor:
    return values[min(ENTROPY, len(values) - 1)].clone()


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, _, inputs, ctx.settings, ctx.unfused = arguments
        ctx.dtype = gradients.dtype_for(weight, x.dtype)
        loss, values, ctx.keeps_gradients, kept = ctx.settings.forward(
            inputs, ctx.needs_input_grad[:3]
        )
        ctx.count = len(inputs.flat())
        ctx.save_for_backward(*inputs.flat(), values, *kept)
        ctx.set_materialize_grads(False)
        entropy = _entropy_in(values)
        ctx.mark_non_differentiable(values, *[entropy] * (ctx.settings.kind != "logprobs"))
        return loss, entropy, values

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        saved, settings, wanted = ctx.saved_tensors, ctx.settings, gradients.asked_for(ctx)[:3]
        inputs, (values, *kept) = Inputs.of(saved[: ctx.count]), saved[ctx.count :]
        of_loss, of_entropy, _ = grads
        if of_loss is None and of_entropy is None:
            return (None,) * 6
        of_loss = torch.zeros_like(of_entropy) if of_loss is None else of_loss
        to = gradients.Destination.of_input(1, ctx.dtype)
        if torch.is_grad_enabled():

            def again(*operands: Tensor) -> Any:
                loss, found = in_steps(ctx.unfused, settings, Inputs(*operands, *inputs[3:]))  # type: ignore[arg-type, call-arg]
                return loss if of_entropy is None else torch.stack([loss, found[ENTROPY]])

            grad = of_loss if of_entropy is None else torch.stack([of_loss, of_entropy])
            found = gradients.differentiated(again, inputs[:3], wanted, grad)
        elif of_entropy is None:
            found = settings.backward(inputs, ctx.keeps_gradients, kept, of_loss, wanted, to)
        else:
            found = settings.backward_with_entropy(
                inputs, values, (of_loss, of_entropy), wanted, to
            )
        return *found, None, None, None
