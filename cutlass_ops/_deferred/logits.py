"""The result of an optimized head."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._layers import gradients
from .._ops import prologue
from .call import Call, Operands
from .gradient import Gradient
from .loss import fused_loss
from .seal import Seal
from .steps import Recipe, Step
from .tensor import Deferred, Values, aten, hide_from_dynamo, is_view

_MOST_COPIES = 2
"""Of one head's weight at a time, while each is larger than the logits that it stands for."""


class Origin(NamedTuple):
    call: Call
    now: Operands
    """Copies, since logits may be read after the weight has changed. A fused optimizer or a write
    to `.data` leaves no trace by which to tell. They last only as long as the logits."""
    for_backward: Operands
    """The layer's own, as torch's backward pass takes them."""
    seal: Seal | None = None
    """In place of a copy of a frozen weight."""


def defer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token: Tensor,
    is_training: bool,
    lends_weight: bool,
    by_torch: bool,
) -> Tensor:
    """`F.linear(x, weight, bias)`, which is not multiplied until it is read."""
    hide_from_dynamo()
    given = x, weight, bias
    cast = prologue.autocast(*given)
    call = Call(token, is_training, by_torch, cast[0].dtype, tuple(map(prologue.needs_graph, cast)))
    copies = vars(token).setdefault("copies", weakref.WeakValueDictionary())
    # Both passes of a checkpoint must take the same way.
    is_hoarded = len(copies) >= _MOST_COPIES and not _has_saved_tensor_hooks()
    if prologue.is_transformed(*cast) or not (x.numel() and weight.numel()):
        call.count("it has no tokens, or runs under torch.func")
    elif x.numel() < x.size(-1) ** 2 and (is_hoarded or not any(call.wanted)):
        call.count("its logits are smaller than its weight")
    if call.outcome:
        return Operands(*cast).product()
    live: Any = [own if own is None else own.detach() for own in cast]
    # Autocast's result is a copy already.
    is_copy = [own is None or own is not first for own, first in zip(cast, given, strict=True)]
    # With adapters, nothing is expected to write to the head, and its copy would be much of a peak.
    is_sealed = (
        call.wanted[:2] == (True, False)
        and not (is_copy[1] or lends_weight)
        and Seal.suits(live[1])
    )
    is_copy[1] |= is_sealed
    now = Operands(
        *(own if keeps else own.clone() for own, keeps in zip(live, is_copy, strict=True))
    )
    if not is_copy[1]:
        copies[id(now.weight)] = now.weight
    origin = Origin(
        call, now, now if lends_weight else Operands(*live), Seal(live[1]) if is_sealed else None
    )
    logits: Tensor = _Head.apply(cast[0], weight, bias, (cast[1], origin))
    return logits


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class Logits(Deferred):
    def __init__(
        self, form: Tensor, device: torch.device, values: Values, origin: Origin, recipe: Recipe
    ) -> None:
        self._origin, self._recipe = origin, recipe

    def read(self, reader: str) -> Tensor:
        value = super().read(reader)
        # The copy of the weight has served.
        vars(self).pop("_origin", None)
        return value

    def _noted(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        origin = self._origin
        recipe = self._recipe.after(Step(op, arguments, options), self, origin.call.dtype)
        if recipe is None:
            return None
        form = self._form_after(op, arguments, options)
        if op is aten._log_softmax.default:
            form = form.new_empty(form.shape, dtype=torch.float32 if arguments[1] else None)
        if is_view(op):
            values = self._lazy.viewed_by(op, arguments, options)
        else:
            values = _values_of(origin, recipe, form)
        return Logits(form, self.device, values, origin, recipe)

    def _for_backward(self) -> "Logits":
        """A clone that does not keep the copies alive."""
        twin: Any = self.clone()
        twin._origin = self._origin._replace(now=self._origin.for_backward, seal=None)
        twin._lazy = _values_of(twin._origin, twin._recipe, twin._form)
        return twin  # type: ignore[no-any-return]

    @classmethod
    def _intercepted(cls, function: Any, arguments: Any, options: dict[str, Any]) -> Tensor | None:
        return fused_loss(function, arguments, options)


def _values_of(origin: Origin, recipe: Recipe, form: Tensor) -> Values:
    """From the operands, so that a write to earlier logits does not reach them."""

    def compute(reader: str) -> Tensor:
        if origin.call.outcome is None:
            origin.call.count(f"its logits were read, by {reader}")
        if origin.seal:
            origin.seal.check(may_wait=True)
        return recipe.replayed(origin.now.product())

    return Values(compute, form)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, others: tuple[Tensor, Origin]
    ) -> Tensor:
        """The weight's gradient goes past its cast, which is among the `others`."""
        cast, origin = others
        ctx.dtype = gradients.dtype_for(weight, x.dtype)
        ctx.save_for_backward(*gradients.factors_needed(ctx, x, cast))
        ctx.set_materialize_grads(False)
        ctx.call = origin.call
        form = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
        recipe = Recipe(x.dim() - 1, range(len(weight)))
        return Logits(form, x.device, _values_of(origin, recipe, form), origin, recipe)

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        call, wanted = ctx.call, gradients.asked_for(ctx)[:3]
        x, weight = ctx.saved_tensors
        with torch._C._DisableAutocast():
            if isinstance(grad, Gradient) and (shortcut := grad.shortcut_to(call)):
                return *shortcut.gradients(
                    wanted, gradients.Destination.of_input(1, ctx.dtype)
                ), None
            call.count("its logits have a gradient that is not the loss's alone")
            rows = prologue.rows_of(grad)
            return (
                grad @ weight if wanted[0] else None,
                rows.T @ prologue.rows_of(x) if wanted[1] else None,
                rows.sum(0) if wanted[2] else None,
                None,
            )
