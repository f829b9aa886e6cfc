"""A weight's checksum, which also sees the writes that leave its version as it was."""

import torch
from torch import Tensor

_CHANGED = (
    "cutlass_ops: the frozen weight of a head changed between its call and the use of its logits. "
    "Read them first, or pass optimize() loss=False"
)
_WORD_BYTES, _ROWS_FOR_A_SAMPLE = 8, 256


class Seal:
    """The sums of each row's bits, and a few whole rows, which show if columns have moved."""

    def __init__(self, weight: Tensor) -> None:
        self._words = weight.view(torch.int64)
        self._digest = self._digest_now()

    @staticmethod
    def suits(weight: Tensor) -> bool:
        extents = weight.size(1), weight.storage_offset()
        is_whole = all(own * weight.element_size() % _WORD_BYTES == 0 for own in extents)
        return is_whole and weight.is_contiguous()

    def check(self, may_wait: bool) -> None:
        """One that may not wait for a GPU is an assertion there."""
        holds = (self._digest_now() == self._digest).all()
        if holds.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
            torch._assert_async(holds, _CHANGED)
        elif not holds:
            raise RuntimeError(_CHANGED)

    def _digest_now(self) -> Tensor:
        return torch.cat([self._words.sum(1), self._words[::_ROWS_FOR_A_SAMPLE].flatten()])
