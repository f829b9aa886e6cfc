"""Sends torch's own CUDA matrix products through the menu."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch

from ._native import BUILD, native
from ._setting import Changes, Setting


class _Routing(NamedTuple):
    on: bool
    everything: bool = False


def _apply(routing: _Routing) -> None:
    # A build with no kernels serves nothing, so all stays with torch.
    native.set_routing(routing.on and BUILD["cuda"] is not None, routing.everything)


ROUTING = Setting(_Routing(on=False), _apply, safest=max)


@dataclass(frozen=True, kw_only=True)
class Route:
    """The calls of one torch op, on one shape, that went to one kernel or stayed with torch."""

    op: str
    dtype: torch.dtype
    batch: int
    m: int
    n: int
    k: int
    kernel: str | None
    """None if torch kept the calls."""
    calls: int
    reason: str | None = None
    """Why torch kept them."""
    _problems: tuple[tuple[Any, int], ...] = field(default=(), repr=False, compare=False)
    """For `tune`: the calls of each problem, as a tuning file knows it."""


def enable(everything: bool = False) -> None:
    """On every thread, CUDA `mm`, `addmm`, `bmm`, `baddbmm` and `_grouped_mm` now use the menu.

    So do the 8-bit products; and `nn.Linear`, `@` and `einsum`, forward and backward. Calls
    that the menu does not serve, or that torch is expected to run faster, go on to torch's kernel.
    Do not switch while another thread is multiplying.

    Args:
        everything: Also routes the calls that torch is expected to run faster.
    """
    ROUTING.change(_Routing(True, bool(everything)))


def disable() -> None:
    """Restores torch's own kernels. Inside `enabled()`, that lasts until the block ends."""
    ROUTING.change(_Routing(on=False))


@contextmanager
def enabled(everything: bool = False) -> Iterator[None]:
    """As `enable()` for the length of a block, after which the earlier state returns."""
    with Changes((ROUTING, _Routing(True, bool(everything)))):
        yield


def routed(kept: bool = False, *, clear: bool = False) -> list[Route]:
    """What has been routed so far, the most frequent first. A graph's replays are not counted.

    Args:
        kept: Adds the calls that torch kept, each with the reason.
        clear: Starts the count afresh, of both kinds.
    """
    names = [own.name for own in fields(Route)]
    routes = [Route(**dict(zip(names, row, strict=True))) for row in native.routed_calls(clear)]
    return sorted((r for r in routes if kept or r.kernel), key=lambda route: -route.calls)


@contextmanager
def timed_by(timer: str) -> Iterator[None]:
    """This thread's products stay with torch, for "inductor" or the "tuner" to time."""
    before = native.set_timer(getattr(native.Timer, timer))
    try:
        yield
    finally:
        native.set_timer(before)
