"""Times the plans of one problem on its GPU."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from . import _timing as timing
from ._case import Operands
from ._fake import call_of
from ._gemm import gemm

MOST_INPUTS = 40
_SCREEN_US = 300
_AT_A_TIME = 32
_HEAD_START_US = 1500
"""Keeps the GPU busy while the host queues single runs, so that their times leave it out."""
_UNLIKELY = 10
"""A slow plan whose estimate is over this many times the lowest runs only once."""


@dataclass(eq=False)
class Entrant:
    candidate: Any
    fields: dict[str, Any]
    us: float | None = None


class Search:
    """`inputs` are sets of operands that differ only in their addresses."""

    def __init__(self, inputs: Sequence[Operands], options: dict[str, Any]) -> None:
        self._out = gemm(*inputs[0], **options)
        self._calls = [(call_of(*operands, **options),) for operands in inputs]
        candidates = self._calls[0][0].candidates_on_gpu(self._out.device.index)
        self.entrants = [Entrant(candidate, candidate.fields()) for candidate in candidates]
        """The plan that `gemm` runs, and then the others by their estimates."""
        self._lowest_estimate = min(entrant.fields["estimated_us"] for entrant in self.entrants)

    def screen(
        self, entrants: Sequence[Entrant], report: Callable[[int], None] | None = None
    ) -> None:
        """Gives each a quick time, good enough to find the finalists."""
        for first in range(0, len(entrants), _AT_A_TIME):
            pool, group = torch.cuda.graph_pool_handle(), entrants[first : first + _AT_A_TIME]
            timers = []
            for entrant in group:
                try:
                    timers.append((entrant, self._start(entrant, pool)))
                except torch.OutOfMemoryError:
                    # Another plan whose workspace does not fit is just no candidate.
                    if entrant is self.entrants[0]:
                        raise
                    # A pool dies with its last graph, which the failed one may have been.
                    pool = torch.cuda.graph_pool_handle()
            for entrant, microseconds in timers:
                entrant.us = microseconds()
            if report:
                report(first + len(group))

    def by_single_runs(self) -> list[Entrant]:
        """All that fit in memory, the fastest first. It is rough, but far quicker than `screen`."""
        chosen = self.entrants[0]
        calls = timing.calls_in(_HEAD_START_US, chosen.fields["estimated_us"])
        head_start = timing.Replay(self._runner(chosen), self._calls, calls)
        # A first run may also wait for its code to load, or for memory.
        runs = self.entrants + [e for e in self.entrants if not self._is_unlikely(e)]
        times: dict[Entrant, float] = {}
        for first in range(0, len(runs), _AT_A_TIME):
            head_start.start()
            timers = []
            for entrant, call in zip(runs[first : first + _AT_A_TIME], cycle(self._calls)):
                with suppress(torch.OutOfMemoryError):
                    timers.append((entrant, timing.start(partial(self._runner(entrant), *call))))
            for entrant, microseconds in timers:
                times[entrant] = min(microseconds(), times.get(entrant, math.inf))
        return sorted(times, key=times.__getitem__)

    def ranking(self) -> list[Entrant]:
        return sorted((e for e in self.entrants if e.us is not None), key=lambda e: e.us or 0)

    def final(self, finalists: int, graph_us: float) -> tuple[Entrant, float, float]:
        """Races the fastest few against the plan of `gemm`. Gives the winner, and both times."""
        chosen = self.entrants[0]
        results = [(chosen, chosen.us or 0.0, chosen.us or 0.0)]
        for entrant in self.ranking()[:finalists]:
            if entrant is not chosen:
                sides = self._runner(entrant), self._runner(chosen)
                with suppress(torch.OutOfMemoryError):
                    results.append((entrant, *timing.race(*sides, self._calls, graph_us, 2)))
        return min(results, key=lambda result: result[1] / result[2])

    def result_of(self, entrant: Entrant) -> Tensor:
        """For the first set of operands. The next run overwrites it."""
        self._runner(entrant)(*self._calls[0])
        return self._out

    def _start(self, entrant: Entrant, pool: Any) -> Callable[[], float]:
        run, estimate = self._runner(entrant), entrant.fields["estimated_us"]
        if self._is_unlikely(entrant):
            return timing.start(lambda: run(*self._calls[0]))
        calls = min(max(timing.calls_in(_SCREEN_US, estimate), len(self._calls)), MOST_INPUTS)
        return timing.Replay(run, self._calls, calls, pool).start()

    def _is_unlikely(self, entrant: Entrant) -> bool:
        return bool(
            entrant.fields["estimated_us"] > max(_UNLIKELY * self._lowest_estimate, _SCREEN_US)
        )

    def _runner(self, entrant: Entrant) -> Callable[..., object]:
        return lambda call: call.run(entrant.candidate, self._out)
