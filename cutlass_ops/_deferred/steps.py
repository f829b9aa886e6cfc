"""The steps between a head and its loss that the fused loss can take over."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tensor import ALIASES, COPIES, RESHAPES, aten

_FACTORS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_PERMUTATIONS = aten.t.default, aten.transpose.int, aten.permute.default
_SELECTIONS = {aten.slice.Tensor: "slice", aten.select.int: "select"}
_DERIVATIVES = {
    aten.tanh_backward.default: "tanh",
    aten._log_softmax_backward_data.default: "log_softmax",
    aten.slice_backward.default: "slice",
    aten.select_backward.default: "select",
}


class Step(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How some logits follow from the head's result u: as `outer * tanh(scale * (u + shift))`."""

    axis: int
    """That of the classes."""
    columns: range
    steps: tuple[Step, ...] = ()
    derivatives: tuple[tuple[Any, ...], ...] = ()
    """What the gradient must pass through, the last first. Casts and reshapes leave no entry."""
    rows: Tensor | None = None
    """Each token's place in the head's input, in the logits' shape with one class. None for all,
    in their order."""
    shift: Tensor | None = None
    scale: float = 1
    outer: float | None = None
    """None for no tanh."""
    is_normalized: bool = False
    """By a log_softmax at the end."""

    def replayed(self, result: Tensor) -> Tensor:
        for op, arguments, options in self.steps:
            result = op(result, *arguments, **options)
        return result

    def after(self, step: Step, logits: Tensor, least: torch.dtype) -> "Recipe | None":
        """None for a step that needs the values. A cast must keep the bits of `least`."""
        op, _, options = step
        if op in ALIASES or op in COPIES:
            changes: Any = {} if is_exact_copy(options, logits, least) else None
        elif op in RESHAPES:
            changes = self._reshaped(step, logits)
        elif op in _PERMUTATIONS or op in _SELECTIONS:
            changes = self._rearranged(step, logits)
        else:
            changes = None if self.is_normalized else self._computed(step, logits, least)
        if changes is None:
            return None
        if "derivative" in changes:
            changes["derivatives"] = (*self.derivatives, changes.pop("derivative"))
        if "shift" in changes:
            step = Step(op, (changes["shift"],), options)
        return replace(self, steps=(*self.steps, step), **changes)

    def _computed(self, step: Step, logits: Tensor, least: torch.dtype) -> dict[str, Any] | None:
        op, arguments, options = step
        if op in _FACTORS and type(arguments[0]) in (int, float) and 1e-9 < abs(arguments[0]) < 1e9:
            name = "scale" if self.outer is None else "outer"
            factor = getattr(self, name) * arguments[0] ** _FACTORS[op]
            return {name: factor, "derivative": (_FACTORS[op], arguments[0])}
        if op is aten.tanh.default and self.outer is None:
            return {"outer": 1, "derivative": ("tanh",)}
        if op is aten._log_softmax.default and arguments[0] % logits.dim() == self.axis:
            return {"is_normalized": True, "derivative": ("log_softmax",)}
        if op is aten.add.Tensor and not options and not self.derivatives and self.shift is None:
            (shift,), classes = arguments, len(self.columns)
            is_constant = type(shift) is Tensor and not shift.requires_grad
            # It joins the bias, so a wider one would be rounded.
            if is_constant and (shift.dtype, shift.device) == (least, logits.device):
                fits = shift.numel() == classes and 0 < shift.dim() <= logits.dim()
                if fits and shift.size(-1) == classes:
                    return {"shift": shift.flatten().clone()}
        return None

    def _reshaped(self, step: Step, logits: Tensor) -> dict[str, Any] | None:
        form = torch.empty_strided(logits.shape, logits.stride(), device="meta")
        shape = step.op(form, *step.arguments).shape
        if self.axis != logits.dim() - 1 or shape[-1:] != logits.shape[-1:]:
            return None
        rows = self.rows if self.rows is None else self.rows.reshape(*shape[:-1], 1)
        return {"axis": len(shape) - 1, "rows": rows}

    def _rearranged(self, step: Step, logits: Tensor) -> dict[str, Any] | None:
        op, arguments, _ = step
        rank = logits.dim()
        if op in _PERMUTATIONS:
            order = _order_of(op, arguments, rank)
            inverse = tuple(map(order.index, range(rank)))
            rows = self._places(logits).permute(order)
            return {"axis": inverse[self.axis], "rows": rows, "derivative": ("permute", inverse)}
        derivative = _selection(_SELECTIONS[op], logits.shape, *arguments)
        _, _, axis, chosen = derivative
        if axis == self.axis:
            if not isinstance(chosen, range) or chosen.step != 1 or not chosen:
                return None
            if self.is_normalized and len(chosen) != len(self.columns):
                return None
            return {"columns": self.columns[chosen.start : chosen.stop], "derivative": derivative}
        if chosen == range(logits.size(axis)):
            return {"derivative": derivative}
        drops = isinstance(chosen, int) and axis < self.axis
        rows = op(self._places(logits), *arguments)
        return {"axis": self.axis - drops, "rows": rows, "derivative": derivative}

    def _places(self, logits: Tensor) -> Tensor:
        if self.rows is not None:
            return self.rows
        shape = *logits.shape[:-1], 1
        return torch.arange(math.prod(shape), device=logits.device).view(shape)


def is_exact_copy(options: dict[str, Any], tensor: Tensor, least: torch.dtype) -> bool:
    dtype = options.get("dtype") or tensor.dtype
    return (
        dtype in (least, torch.float32, torch.float64)
        and dtype.itemsize >= least.itemsize
        and options.get("device") in (None, tensor.device)
        and options.get("layout") in (None, torch.strided)
        and not options.get("pin_memory")
    )


def derivative_of(op: Any, arguments: tuple[Any, ...], rank: int) -> tuple[Any, ...] | None:
    """What an op on a gradient is, in the terms of `Recipe.derivatives`."""
    if op in _FACTORS and type(arguments[0]) in (int, float):
        return _FACTORS[op], arguments[0]
    if op in _PERMUTATIONS:
        return "permute", _order_of(op, arguments, rank)
    name = _DERIVATIVES.get(op)
    if name in _SELECTIONS.values():
        return _selection(name, *arguments)
    return (name,) if name else None


def _selection(name: Any, shape: Any, axis: int = 0, *index: Any) -> tuple[Any, ...]:
    if name == "slice":
        index = (slice(*index, *[None] * (3 - len(index))),)
    return name, tuple(shape), axis % len(shape), range(shape[axis])[index[0]]


def _order_of(op: Any, arguments: tuple[Any, ...], rank: int) -> tuple[int, ...]:
    if op is aten.permute.default:
        return tuple(axis % rank for axis in arguments[0])
    order, (first, second) = list(range(rank)), arguments or (0, -1)
    order[first], order[second] = order[second], order[first]
    return tuple(order)
