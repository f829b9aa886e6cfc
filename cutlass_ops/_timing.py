"""Times GPU work by replaying CUDA graphs, which leaves the host out."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

Contender = Callable[..., Any]
Inputs = Sequence[tuple[Any, ...]]
"""The arguments of each call, in rotation."""

GRAPH_US = 20_000
ROUNDS = 8
_MOST_CALLS = 2000


class Replay:
    """`calls` calls of a contender, captured in a graph."""

    def __init__(self, contender: Contender, inputs: Inputs, calls: int, pool: Any = None) -> None:
        self._calls = calls
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        # Not torch.cuda.graph, whose garbage collection takes longer than the timing.
        with torch.cuda.stream(stream):
            contender(*inputs[-1])
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for call in range(calls):
                    contender(*inputs[call % len(inputs)])
            finally:
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._graph.replay()

    def start(self) -> Callable[[], float]:
        """Queues one replay. The result waits for it and gives the microseconds of one call."""
        whole = start(self._graph.replay)
        # Holding `self` keeps the graph alive until it has run.
        return lambda: whole() / self._calls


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


def calls_in(microseconds: float, each: float) -> int:
    return max(2, min(round(microseconds / each), _MOST_CALLS))


def race(
    first: Contender,
    second: Contender,
    inputs: Inputs,
    graph_us: float = GRAPH_US,
    rounds: int = ROUNDS,
) -> tuple[float, float]:
    """The median microseconds of a call of each, replayed in the order A B B A.

    Only two race at a time: the card throttles on power, so a slow contender cools it for the next.
    """
    replays = []
    for contender in (first, second):
        rough = Replay(contender, inputs, 4).start()()
        if rough * 100 < graph_us:
            rough = Replay(contender, inputs, 32).start()()
        replays.append(Replay(contender, inputs, calls_in(graph_us, rough)))
    timers = [(side, replays[side].start()) for side in (0, 1, 1, 0) * rounds]
    medians = [statistics.median(time() for who, time in timers if who == side) for side in (0, 1)]
    return medians[0], medians[1]


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
