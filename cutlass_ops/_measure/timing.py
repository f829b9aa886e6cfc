"""Times GPU work, each contender alone. docs/performance.md gives the method and its reasons."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from .._native import native

Contender = Callable[..., Any]
Inputs = Sequence[tuple[Any, ...]]
"""The arguments of each call, in rotation."""

GRAPH_US = 2000
_MOST_CALLS = 2000
_SAMPLES, _QUICK_SAMPLES = 7, 3
_REST_US, _REST_RATIO = 20_000, 10
_SETTLE_US, _SUSTAINED_US = 400_000, 150_000
SETTLED_SECONDS = (_SETTLE_US + _SUSTAINED_US) / 1e6


class Work:
    """`run` queues `calls` calls of a contender, and has run before."""

    def __init__(self, run: Callable[[], object], calls: int = 1) -> None:
        self.run, self.calls = run, calls
        self.rough_us = start(run)()
        """Of one `run`."""


def captured(contender: Contender, inputs: Inputs, calls: int, pool: Any = None) -> Work:
    """In a CUDA graph, which leaves the host out."""
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    # Not torch.cuda.graph, whose garbage collection takes longer than the timing.
    with torch.cuda.stream(stream):
        contender(*inputs[-1])
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for call in range(calls):
                contender(*inputs[call % len(inputs)])
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    graph.replay()
    return Work(graph.replay, calls)


def captured_for(graph_us: float, contender: Contender, inputs: Inputs) -> Work:
    """A graph that runs for about so long."""
    work = captured(contender, inputs, 1)
    # The launch of a graph hides how short one small call is.
    if work.rough_us * 32 < graph_us:
        work = captured(contender, inputs, 32)
    calls = calls_in(graph_us, work.rough_us / work.calls)
    return work if calls == work.calls else captured(contender, inputs, calls)


def calls_in(microseconds: float, each: float) -> int:
    return max(1, min(round(microseconds / each), _MOST_CALLS))


def start(work: Callable[[], object]) -> Callable[[], float]:
    """Queues GPU work. The result waits for it and gives its microseconds."""
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    work()
    end.record()

    def microseconds() -> float:
        end.synchronize()
        return float(1000 * begin.elapsed_time(end))

    return microseconds


def one_burst(work: Work, held_sms: int = 0) -> float:
    """The microseconds of a call after a rest, which keeps the card under its power limit."""
    with _holding(held_sms, work) if held_sms else nullcontext():
        time.sleep(min(_REST_US, _REST_RATIO * work.rough_us) / 1e6)
        work.run()
        return start(work.run)() / work.calls


def burst(works: Sequence[Work], quick: bool = False, held_sms: int = 0) -> list[float]:
    """The median of several bursts of each."""
    samples = _QUICK_SAMPLES if quick else _SAMPLES
    rounds = [[one_burst(work, held_sms) for work in works] for _ in range(samples)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def sustained(works: Sequence[Work], quick: bool = False) -> list[float]:
    """The microseconds of a call of each, once the clock has settled to its own draw of power."""
    forth = [_once_settled(work) for work in works]
    if quick:
        return forth
    # The card warms up meanwhile, which the reverse order cancels.
    back = [_once_settled(work) for work in reversed(works)]
    return [statistics.fmean(pair) for pair in zip(forth, reversed(back), strict=True)]


CONDITIONS: dict[str, Callable[[Sequence[Work], bool], list[float]]] = {
    "burst": burst,
    "sustained": sustained,
    "beside_1": partial(burst, held_sms=1),
    "beside_16": partial(burst, held_sms=16),
}


def _once_settled(work: Work) -> float:
    def repeat(runs: int) -> None:
        for _ in range(runs):
            work.run()

    repeat(math.ceil(_SETTLE_US / work.rough_us))
    runs = math.ceil(_SUSTAINED_US / work.rough_us)
    return start(partial(repeat, runs))() / (runs * work.calls)


@contextmanager
def _holding(count: int, work: Work) -> Iterator[None]:
    """A kernel on another stream keeps so many SMs for the length of the block."""
    # Filled as it is later, since loading that kernel would wait for the one that holds the SMs.
    signals = torch.empty(2, dtype=torch.int32, device="cuda")
    signals[:1].fill_(1)
    signals.zero_()
    stream = _side_stream(torch.cuda.current_device())
    torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(stream):
        native.hold_sms(count, signals, 2 + 20 * work.rough_us / 1e6)
    try:
        yield
    finally:
        signals[:1].fill_(1)
        stream.synchronize()
    if int(signals[1]) != count:
        raise RuntimeError(f"the work did not run beside a kernel that held {count} SMs")


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
