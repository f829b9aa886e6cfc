"""Settings for the whole process."""

import operator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ._native import native
from ._routing import refresh_routing

_MOST_RESERVED = 2**15


def configure(
    *, batch_invariant: bool | None = None, reserved_sms: int | None = None
) -> AbstractContextManager[Any]:
    """Changes the given settings at once, on every thread.

    As a `with` block, it restores the earlier values when the block ends.

    Args:
        batch_invariant: Whether a row of a CUDA product depends only on that row and the weights.
        reserved_sms: How many SMs products leave free, as for a collective on another stream.
    """
    if batch_invariant not in (None, False, True):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    undo = ExitStack()
    if reserved_sms is not None:
        count = operator.index(reserved_sms)
        if not 0 <= count <= _MOST_RESERVED:
            raise ValueError(f"reserved_sms must be from 0 to {_MOST_RESERVED}, not {count}")
        undo.callback(native.set_reserved_sms, native.set_reserved_sms(count))
    if batch_invariant is not None:
        undo.callback(_set_batch_invariant, _set_batch_invariant(bool(batch_invariant)))
    return undo


def _set_batch_invariant(on: bool) -> bool:
    before: bool = native.set_batch_invariant(on)
    refresh_routing()
    return before
