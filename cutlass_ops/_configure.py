"""Settings for the whole process."""

import operator
from contextlib import AbstractContextManager
from typing import Any

from ._native import native
from ._routing import ROUTING
from ._setting import Changes, Setting

_MOST_RESERVED = 2**15


def _set_batch_invariant(on: bool) -> None:
    native.set_batch_invariant(on)
    # More ops are routed under it.
    ROUTING.refresh()


BATCH_INVARIANT = Setting(False, _set_batch_invariant, safest=any)
_RESERVED_SMS = Setting(0, native.set_reserved_sms, safest=max)
_DEPENDENT_LAUNCH = Setting(True, native.set_dependent_launch, safest=all)


def configure(
    *,
    batch_invariant: bool | None = None,
    reserved_sms: int | None = None,
    dependent_launch: bool | None = None,
) -> AbstractContextManager[Any]:
    """Changes the given settings at once, on every thread.

    As a `with` block, it takes the change back when the block ends. Blocks on several threads may
    overlap.

    Args:
        batch_invariant: Whether a row of a CUDA product depends only on that row and the weights.
        reserved_sms: How many SMs products leave free, as for a collective on another stream.
        dependent_launch: Whether a kernel may start while the one before it ends, as by default.
    """
    values: list[tuple[Setting[Any], Any]] = []
    for name, setting, flag in (
        ("batch_invariant", BATCH_INVARIANT, batch_invariant),
        ("dependent_launch", _DEPENDENT_LAUNCH, dependent_launch),
    ):
        if flag not in (None, False, True):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
        if flag is not None:
            values.append((setting, bool(flag)))
    if reserved_sms is not None:
        count = operator.index(reserved_sms)
        if not 0 <= count <= _MOST_RESERVED:
            raise ValueError(f"reserved_sms must be from 0 to {_MOST_RESERVED}, not {count}")
        values.append((_RESERVED_SMS, count))
    return Changes(*values)
