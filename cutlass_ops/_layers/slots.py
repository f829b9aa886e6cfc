"""A slot is one of a token's choices of `experts`, and sorting gives it a place."""

import torch
from torch import Tensor

from .._ops import registry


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
