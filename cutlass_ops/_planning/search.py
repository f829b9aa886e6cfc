"""Times the plans of one problem on its GPU."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, cycle, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._layers.chunk import empty_terms
from .._measure import timing
from .arguments import Arguments, planned_call, segments_of

MOST_INPUTS = 40
_FASTEST, _LIKELIEST = 64, 32
_SCREEN_US = 300
_AT_A_TIME = 32
_HEAD_START_US = 1500
"""Keeps the GPU busy while the host queues single runs, so that their times leave it out."""
_LAUNCH_US = 60
"""What a single run costs the host."""
_FEWEST = 8
COOLING_SECONDS = 0.2
"""After a long spell of work, the card's clock stays low for a while."""
_UNLIKELY = 10
"""A slow plan whose estimate is over this many times the lowest runs only once."""
_LARGE_US = 15
"""With this much math, and less time for bytes, a product takes the card to its power limit."""


@dataclass(eq=False)
class Entrant:
    candidate: Any
    us: float | None = None
    """From one burst."""
    final_us: float | None = None
    """Of a finalist, under the search's `condition`."""

    @cached_property
    def fields(self) -> dict[str, Any]:
        return dict(self.candidate.fields())


class Search:
    """`inputs` differ only in their addresses."""

    def __init__(self, inputs: Sequence[Arguments]) -> None:
        self.inputs = inputs
        self._calls = [(planned_call(**own),) for own in inputs]
        (call,) = self._calls[0]
        a, shape = segments_of(inputs[0]["a"])[0], call.result_shape()
        candidates = call.candidates_on_gpu(a.device.index)
        if inputs[0].get("target") is None:
            self._out = a.new_empty(shape, dtype=call.result_dtype())
        else:
            # What else the loss does with a bare product is no part of a plan.
            candidates = [own for own in candidates if own.fields()["fused"]]
            self._out = empty_terms(a, shape[1])[:, : shape[1]]
        if not candidates or (a.element_size() == 1 and not candidates[0].is_scaled):
            raise ValueError("tune: no kernel of this build runs this product on this GPU as it is")
        self.entrants = [Entrant(candidate) for candidate in candidates]
        """The plan that `gemm` runs, and then the others by their estimates."""
        self._lowest_estimate = min(entrant.fields["estimated_us"] for entrant in self.entrants[:2])
        memory_us, math_us = candidates[0].floors()
        self.condition = "sustained" if math_us >= max(memory_us, _LARGE_US) else "burst"
        self.rival_us: float | None = None
        self._screen_until = self._deadline = math.inf

    def allow(self, seconds: float) -> None:
        """Keeps the rest of the search to about so long. The least likely plans drop out first."""
        self._deadline = time.monotonic() + seconds
        self._screen_until = self._deadline - 0.7 * seconds if seconds < math.inf else math.inf
        # The single runs get a tenth.
        spent = accumulate(2e-6 * (e.fields["estimated_us"] + _LAUNCH_US) for e in self.entrants)
        del self.entrants[max(_FEWEST, sum(total <= 0.1 * seconds for total in spent)) :]

    def shortlist(self, fastest_first: Sequence[Entrant]) -> list[Entrant]:
        """Single runs are too rough to rank short kernels, so the likeliest plans join in."""
        in_turn = chain(*zip_longest(self.entrants[:_LIKELIEST], fastest_first[:_FASTEST]))
        return list(dict.fromkeys(filter(None, in_turn)))

    def screen(
        self, entrants: Sequence[Entrant], report: Callable[[int], None] | None = None
    ) -> None:
        """Gives each the time of one short burst, good enough to find the finalists."""
        pool = None
        for done, entrant in enumerate(entrants, 1):
            try:
                # Each graph takes over the pool of the one before, which is still alive.
                work = self._captured(entrant, pool := pool or torch.cuda.graph_pool_handle())
                entrant.us = timing.one_burst(work)
            except torch.OutOfMemoryError:
                # Another plan whose workspace does not fit is just no candidate.
                if entrant is self.entrants[0]:
                    raise
                # A pool dies with its last graph, which the failed one may have been.
                pool = None
            if report:
                report(done)
            if done >= _FEWEST and time.monotonic() > self._screen_until:
                break

    def by_single_runs(self) -> list[Entrant]:
        """All that fit in memory, the fastest first. It is rough, but far quicker than `screen`."""
        chosen, start = self.entrants[0], time.monotonic()
        calls = timing.calls_in(_HEAD_START_US, chosen.fields["estimated_us"])
        head_start = timing.captured(self._runner(chosen), self._calls, calls)
        # A first run may also wait for its code to load, or for memory.
        runs = self.entrants + [e for e in self.entrants if not self._is_unlikely(e)]
        times: dict[Entrant, float] = {}
        for first in range(0, len(runs), _AT_A_TIME):
            head_start.run()
            timers = []
            for entrant, call in zip(runs[first : first + _AT_A_TIME], cycle(self._calls)):
                with suppress(torch.OutOfMemoryError):
                    timers.append((entrant, timing.start(partial(self._runner(entrant), *call))))
            for entrant, microseconds in timers:
                times[entrant] = min(microseconds(), times.get(entrant, math.inf))
        time.sleep(min(time.monotonic() - start, COOLING_SECONDS))
        return sorted(times, key=times.__getitem__)

    def ranking(self) -> list[Entrant]:
        return sorted((e for e in self.entrants if e.us is not None), key=lambda e: e.us or 0)

    def final(
        self, finalists: int, graph_us: float, quick: bool = False, rival: timing.Work | None = None
    ) -> tuple[Entrant, float, float]:
        """Times the best few and the plan of `gemm` with care. Gives the winner, and both times."""
        chosen, ranking = self.entrants[0], self.ranking()
        turns = (self._deadline - time.monotonic()) / timing.SETTLED_SECONDS
        if turns < 2:
            self.condition = "burst"
        if self.condition == "sustained":
            quick = quick or turns < 2 * (finalists + 2)
            finalists = int(min(finalists, max(1, turns - 2)))
            # Bursts do not show which kernel draws less power, so each gets its best plan in.
            best_plans: dict[str, Entrant] = {}
            for entrant in ranking:
                best_plans.setdefault(entrant.fields["kernel"], entrant)
            ranking = list(best_plans.values())
        works = {chosen: timing.captured_for(graph_us, self._runner(chosen), self._calls)}
        for entrant in ranking[:finalists]:
            if entrant is not chosen:
                with suppress(torch.OutOfMemoryError):
                    runner = self._runner(entrant)
                    works[entrant] = timing.captured_for(graph_us, runner, self._calls)
        times = timing.CONDITIONS[self.condition]([*works.values(), *filter(None, [rival])], quick)
        self.rival_us = times.pop() if rival else None
        for entrant, us in zip(works, times, strict=True):
            entrant.final_us = us
        return list(works)[times.index(min(times))], min(times), times[0]

    def result_of(self, entrant: Entrant) -> Tensor:
        """For the first set of operands. The next run overwrites it."""
        return self._runner(entrant)(*self._calls[0])

    def _captured(self, entrant: Entrant, pool: Any) -> timing.Work:
        calls = timing.calls_in(_SCREEN_US, entrant.fields["estimated_us"])
        if not self._is_unlikely(entrant):
            calls = min(max(calls, len(self._calls)), MOST_INPUTS)
        return timing.captured(self._runner(entrant), self._calls, calls, pool)

    def _is_unlikely(self, entrant: Entrant) -> bool:
        return bool(
            entrant.fields["estimated_us"] > max(_UNLIKELY * self._lowest_estimate, _SCREEN_US)
        )

    def _runner(self, entrant: Entrant) -> Callable[..., Tensor]:
        return lambda call: call.run(entrant.candidate, self._out)[0]
