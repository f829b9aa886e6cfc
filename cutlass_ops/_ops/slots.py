"""The steps of `experts`. A slot is one of a token's choices, and sorting gives it a place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import registry
from . import rows as _defines_summed  # noqa: F401
from .activations import ACTIVATIONS, backpropagate
from .call import call_of, ops

_LEAST_COLUMNS_FOR_A_COPY = 2048
"""Each tile of columns gathers its rows anew, with no multicast, so wide products take a copy."""


def _sorted_slots(ids: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each expert's places end, the slot in each place, and the place of each slot.

    A slot with no expert comes after all others, and its place is given as -1.
    """
    skipped = (ids < 0) | (ids >= count)
    # A radix sort takes a pass for each byte.
    narrow = torch.uint8 if count < 1 << 8 else torch.int16 if count < 1 << 15 else torch.int32
    keys, slots = ids.to(narrow).masked_fill(skipped, count).flatten().sort(stable=True)
    experts = torch.arange(count, dtype=narrow, device=ids.device)
    offsets = torch.searchsorted(keys, experts, right=True, out_int32=True)
    numbers = torch.arange(len(slots), dtype=torch.int32, device=ids.device)
    places = torch.empty_like(numbers).scatter_(0, slots, numbers).view(ids.shape)
    return offsets, slots.int(), places.masked_fill_(skipped, -1)


@registry.fake_of("_sorted_slots", _sorted_slots)
def _fake_slots(ids: Tensor, count: int) -> tuple[Tensor, ...]:
    shapes = (count,), (ids.numel(),), ids.shape
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def gathered(x: Tensor, tokens: Tensor) -> Tensor:
    if not x.is_cuda or x.element_size() != 2 or x.size(1) % 8:
        return x.index_select(0, tokens)
    # Faster than index_select, which reads a token from DRAM for each of its slots.
    ones = x.new_ones(tokens.size(0), 1, dtype=torch.float32)
    rows: Tensor = ops._summed.default(x, tokens[:, None], ones)
    return rows


def _rows_unless_fused(
    call: Callable[..., Any], x: Tensor, tokens: Tensor | None, columns: int, *results: Any
) -> Tensor | None:
    """Runs a fused product of the rows of `x` that `tokens` names, or else returns those rows.

    With no `tokens`, they are `x` itself.
    """
    can_fuse = x.is_cuda and x.element_size() == 2
    if tokens is not None:
        gathers = can_fuse and columns < _LEAST_COLUMNS_FOR_A_COPY
        if gathers and call(x, rows=tokens).run_if_fused(*results):
            return None
        x = gathered(x, tokens)
    return None if can_fuse and call(x).run_if_fused(*results) else x


def _grouped_gate(
    x: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    offsets: Tensor,
    activation: str,
    keep_inputs: bool,
    kernel_name: str | None,
) -> tuple[Tensor, Tensor]:
    """The hidden values of each place's token and, if they are kept, the gate's two inputs."""
    hidden, inner = _fake_gate(x, tokens, gate_up, offsets, activation, keep_inputs, kernel_name)
    gate, up = gate_up.unflatten(1, (2, hidden.size(1))).mT.unbind(1)
    call = partial(
        call_of, b=gate, kernel=kernel_name, activation=activation, up=up, offsets=offsets
    )
    rows = _rows_unless_fused(call, x, tokens, gate_up.size(1), hidden, inner.unbind())
    if rows is not None:
        both = ops._grouped.default(rows, gate_up.mT, offsets, None, None, kernel_name)
        del rows
        halves = both.unflatten(1, (2, hidden.size(1))).transpose(0, 1)
        torch.mul(ACTIVATIONS[activation](halves[0]), halves[1], out=hidden)
        inner.copy_(halves[: len(inner)])
    return hidden, inner


@registry.fake_of("_grouped_gate", _grouped_gate)
def _fake_gate(
    x: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    offsets: Tensor,
    activation: str,
    keep_inputs: bool,
    kernel_name: str | None,
) -> tuple[Tensor, Tensor]:
    shape = tokens.size(0), gate_up.size(1) // 2
    return x.new_empty(shape), x.new_empty(2 * keep_inputs, *shape)


def _grouped_backpropagated_gate(
    grad: Tensor,
    tokens: Tensor | None,
    down: Tensor,
    offsets: Tensor,
    inner: Tensor,
    activation: str,
    kernel_name: str | None,
) -> Tensor:
    """The gradients of the gate's inputs, side by side. Without `tokens`, `grad` is by place."""
    both: Tensor = _fake_gradients(grad, tokens, down)
    (gate, up), (of_gate, of_up) = inner, both.unflatten(1, (2, down.size(2))).unbind(1)
    call = partial(
        call_of, b=down, c=gate, kernel=kernel_name, activation=activation, backward=True, up=up,
        offsets=offsets,
    )  # fmt: skip
    rows = _rows_unless_fused(call, grad, tokens, down.size(2), of_gate, [of_up])
    if rows is not None:
        of_hidden = ops._grouped.default(rows, down, offsets, None, None, kernel_name)
        del rows
        with torch.no_grad():
            of_gate.copy_(backpropagate(of_hidden * up, gate, activation))
            torch.mul(of_hidden, ACTIVATIONS[activation](gate), out=of_up)
    return both


@registry.fake_of("_grouped_backpropagated_gate", _grouped_backpropagated_gate)
def _fake_gradients(grad: Tensor, tokens: Tensor | None, down: Tensor, *others: object) -> Tensor:
    return grad.new_empty((grad if tokens is None else tokens).size(0), 2 * down.size(2))
