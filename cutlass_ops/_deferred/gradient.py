"""The gradient of deferred logits, on its way from the loss to the head."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.gradients import Destination
from .steps import derivative_of, is_exact_copy
from .tensor import ALIASES, COPIES, RESHAPES, Deferred, Values, is_view


class Shortcut(NamedTuple):
    head: object
    """The identity of the call that made the logits."""
    dtype: torch.dtype
    gradients: Callable[[Sequence[bool], Destination], Sequence[Tensor | None]]
    """The wanted ones of x, the weight and the bias, from the fused products."""


class Gradient(Deferred):
    def __init__(
        self,
        form: Tensor,
        device: torch.device,
        values: Values,
        shortcut: Shortcut,
        pending: tuple[Any, ...],
    ) -> None:
        """`pending` are the derivatives that it has yet to pass through, the last first."""
        self._shortcut, self._pending = shortcut, pending
        if torch._C._current_graph_task_id() != -1:
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(_settle, weakref.ref(self)))

    def shortcut_to(self, head: object) -> Shortcut | None:
        is_whole = not self.was_read() and not self._pending and self._shortcut.head is head
        return self._shortcut if is_whole else None

    def _noted(self, op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        pending = self._pending
        if op in COPIES:
            if not is_exact_copy(options, self, self._shortcut.dtype):
                return None
        elif op not in RESHAPES and op not in ALIASES:
            if not pending or derivative_of(op, arguments, self.dim()) != pending[-1]:
                return None
            pending = pending[:-1]
        name, *details = self._pending[-1] if pending is not self._pending else ("",)
        if name in ("slice", "select"):
            form = self._form.new_empty(details[0])
        elif name == "log_softmax":
            form = self._form.new_empty(self.shape, dtype=arguments[-1])
        else:
            form = self._form_after(op, arguments, options)
        before = self._lazy
        if is_view(op):
            values = before.viewed_by(op, arguments, options)
        else:
            values = Values(lambda reader: op(before.read(reader), *arguments, **options), form)
        return Gradient(form, self.device, values, self._shortcut, pending)


def _settle(reference: "weakref.ref[Gradient]") -> None:
    """One that a hook or `autograd.grad` keeps must not depend on the weight any longer."""
    if (gradient := reference()) is not None:
        gradient.read("a hook")
        del gradient._shortcut
