"""Tells whether a weight is still as it was, by any kind of write, without a copy of it."""

import torch
from torch import Tensor

_CHANGED = (
    "cutlass_ops: the frozen weight of a head changed between its call and the use of its logits. "
    "Read them first, or pass optimize() loss=False"
)
_WORD_BYTES = 8


class Seal:
    """The sums of each row's bits."""

    def __init__(self, weight: Tensor) -> None:
        self._words = weight.view(torch.int64)
        self._sums = self._words.sum(1)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        extents = weight.size(1), weight.storage_offset()
        is_whole = all(own * weight.element_size() % _WORD_BYTES == 0 for own in extents)
        return is_whole and weight.is_contiguous()

    def check(self, may_wait: bool) -> None:
        """One that may not wait for a GPU is an assertion there."""
        holds = (self._words.sum(1) == self._sums).all()
        if holds.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
            torch._assert_async(holds, _CHANGED)
        elif not holds:
            raise RuntimeError(_CHANGED)
