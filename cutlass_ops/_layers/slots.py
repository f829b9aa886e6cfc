"""A slot is one of a token's choices of `experts`, and sorting gives it a place."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._native import native
from .._ops import prologue, registry
from .._ops.call import ops


class Routing(NamedTuple):
    offsets: Tensor
    """Where each expert's places end."""
    slots: Tensor
    """The one in each place."""
    places: Tensor
    """Of each slot, or -1 if it has no expert."""
    tokens: Tensor
    """The one in each place, or -1 in padding."""

    @staticmethod
    def of(ids: Tensor, experts: int, step: int = 1) -> "Routing":
        """Each expert's places are padded to a multiple of `step`. Slots with no expert follow all
        others, or with padding have no place."""
        return Routing(*ops._sorted_slots.default(ids, experts, step))

    def summed(self, of_places: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = ops._summed.default(of_places, self.places, weights)
        return result

    def spread(self, of_tokens: Tensor, factors: Tensor | None = None) -> Tensor:
        """To the places, each times its factor."""
        factors = factors if factors is None else factors[:, None]
        result: Tensor = ops._summed.default(of_tokens, self.tokens[:, None], factors)
        return result

    def in_places(self, of_slots: Tensor) -> Tensor:
        return of_slots.flatten().index_select(0, self.slots)

    def dots(self, left: Tensor, right: Tensor, left_is_of_tokens: bool = False) -> Tensor:
        """For each slot, of its row in each matrix."""
        result: Tensor = ops._slot_dots.default(left, right, self.places, left_is_of_tokens)
        return result


def _sorted_slots(ids: Tensor, count: int, step: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    offsets, slots, places, tokens = found = _fake_slots(ids, count, step)
    if ids.is_cuda and native.sort_slots(ids.contiguous(), step, found):
        return offsets, slots, places, tokens
    skipped = (ids < 0) | (ids >= count)
    keys, order = ids.masked_fill(skipped, count).flatten().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(count + 1, device=ids.device))
    offsets.copy_(((starts.diff() + step - 1) // step * step).cumsum(0))
    shifts = torch.nn.functional.pad(offsets, (1, 0)) - starts
    own = torch.arange(len(keys), device=ids.device) + shifts[keys]
    places.view(-1).scatter_(0, order, own.int()).masked_fill_(skipped.flatten(), -1)
    # With padding, the slots that have no place go to a spare one.
    own = own.masked_fill(keys == count, len(slots)) if step > 1 else own
    placed = order.new_full([len(slots) + 1], -1).scatter_(0, own, order)[:-1]
    tokens.copy_(placed // max(1, ids.size(1)))
    return offsets, slots.copy_(placed.clamp_min(0)), places, tokens


@registry.fake_of("_sorted_slots", _sorted_slots)
def _fake_slots(ids: Tensor, count: int, step: int) -> tuple[Tensor, ...]:
    places = (ids.numel() + count * (step - 1)) // step * step
    shapes = (count,), (places,), ids.shape, (places,)
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _slot_dots(left: Tensor, right: Tensor, places: Tensor, left_is_of_tokens: bool) -> Tensor:
    if left.is_cuda and left.element_size() == 2 and left.size(1) % 8 == 0 and right.numel():
        return native.slot_dots(left, right, places.contiguous(), left_is_of_tokens)  # type: ignore[no-any-return]
    dots: Tensor = _fake_dots(left, right, places, left_is_of_tokens).zero_()
    if len(right):
        left = left[:, None] if left_is_of_tokens else left[places]
        pairs = left[..., None, :], right[places][..., None]
        dots = ops._gemm.default(*pairs, out_dtype=dots.dtype).view(places.shape)
    return dots.masked_fill_(places < 0, 0)


@registry.fake_of("_slot_dots", _slot_dots)
def _fake_dots(left: Tensor, right: Tensor, places: Tensor, left_is_of_tokens: bool) -> Tensor:
    return left.new_empty(places.shape, dtype=prologue.wide(left))
