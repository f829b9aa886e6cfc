"""Sends torch's own CUDA matrix products through the menu."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ._native import BUILD, native

_lock = threading.Lock()
_switched_on = False
_open_contexts = 0


@dataclass(frozen=True, kw_only=True)
class Route:
    """The calls of one torch op, on one shape, that went to one kernel."""

    op: str
    dtype: torch.dtype
    batch: int
    m: int
    n: int
    k: int
    kernel: str
    calls: int


def enable() -> None:
    """From now on, CUDA `mm`, `addmm`, `bmm` and `baddbmm` use the menu, on every thread.

    So do `nn.Linear`, `@` and `einsum`, forward and backward. Calls that the menu does not serve go
    on to torch's kernel. Do not switch while another thread is multiplying.
    """
    _switch(on=True)


def disable() -> None:
    """Restores torch's own kernels. Inside `enabled()`, that lasts until the block ends."""
    _switch(on=False)


@contextmanager
def enabled() -> Iterator[None]:
    """As `enable()` for the length of a block, after which the earlier state returns."""
    global _open_contexts
    with _lock:
        _open_contexts += 1
        _apply(True)
    try:
        yield
    finally:
        with _lock:
            _open_contexts -= 1
            _apply(_switched_on or _open_contexts > 0)


def routed(*, clear: bool = False) -> list[Route]:
    """What has been routed so far, the most frequent first. A graph's replays are not counted.

    Args:
        clear: Starts the count afresh.
    """
    routes = [
        Route(
            op=op,
            dtype=getattr(torch, dtype),
            batch=batch,
            m=m,
            n=n,
            k=k,
            kernel=kernel,
            calls=calls,
        )
        for op, dtype, batch, m, n, k, kernel, calls in native.routed_calls(clear)
    ]
    return sorted(routes, key=lambda route: -route.calls)


def _switch(on: bool) -> None:
    global _switched_on
    with _lock:
        if not _open_contexts:
            _switched_on = on
        _apply(on)


def _apply(on: bool) -> None:
    # A build with no kernels serves nothing, so all stays with torch.
    native.set_routing(on and BUILD["cuda"] is not None)
