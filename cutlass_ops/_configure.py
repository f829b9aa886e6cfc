"""Settings for the whole process."""

import operator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ._native import native

_MOST_RESERVED = 2**15


def configure(*, reserved_sms: int | None = None) -> AbstractContextManager[Any]:
    """Changes the given settings at once, on every thread.

    As a `with` block, it restores the earlier values when the block ends.

    Args:
        reserved_sms: How many SMs products leave free, as for a collective on another stream.
    """
    undo = ExitStack()
    if reserved_sms is not None:
        count = operator.index(reserved_sms)
        if not 0 <= count <= _MOST_RESERVED:
            raise ValueError(f"reserved_sms must be from 0 to {_MOST_RESERVED}, not {count}")
        undo.callback(native.set_reserved_sms, native.set_reserved_sms(count))
    return undo
