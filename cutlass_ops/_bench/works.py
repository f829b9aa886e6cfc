"""Times eager steps of several ops against torch's, with the host's time included."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._measure import timing
from .accuracy import TOLERANCE, is_near
from .report import compared

Step = Callable[[], Sequence[Tensor]]
"""Returns results that depend on all of its products."""
Sides = dict[str, Step]
""""torch", "ours" and peers."""

_RUN_US, _LEAST_STEPS, _ROUNDS = 20_000, 2, 3


@dataclass(frozen=True)
class Work:
    group: str
    name: str
    sides: Callable[[Sequence[str]], Sides]
    """With those of the given peers that it has."""
    counts_inputs: bool = False
    """Whether its peak of memory includes what was there before the step."""
    tolerance: float = TOLERANCE
    """Against torch's results."""

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"


def measure(work: Work, peers: Sequence[str], quick: bool) -> dict[str, Any]:
    sides = work.sides(peers)
    correct = verdicts(sides, work.tolerance)
    megabytes = {name: peak_megabytes(step, work.counts_inputs) for name, step in sides.items()}
    us = _times({name: _eager(step) for name, step in sides.items()}, 1 if quick else _ROUNDS)

    return {
        "group": work.group,
        "name": work.name,
        **compared(us["torch"], us["ours"]),
        "torch_mb": megabytes["torch"],
        "ours_mb": megabytes["ours"],
        **{peer: us[peer] / us["ours"] if correct.get(peer) else None for peer in peers},
        "times_us": us,
        "peaks_mb": megabytes,
        "correct": correct["ours"],
    }


def verdicts(sides: Sides, tolerance: float = TOLERANCE) -> dict[str, bool]:
    expected, accepts = sides["torch"](), partial(is_near, tolerance=tolerance)
    return {name: all(map(accepts, expected, step())) for name, step in sides.items()}


def peak_megabytes(step: Callable[[], object], counts_inputs: bool = False) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    before = 0 if counts_inputs else torch.cuda.memory_allocated()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _times(works: dict[str, timing.Work], rounds: int) -> dict[str, float]:
    """Medians, since a card's power control can slow one run in several by over a tenth."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(rounds):
        for name in reversed(works) if turn % 2 else works:
            times[name] += timing.sustained([works[name]], quick=True)
    return {name: statistics.median(own) for name, own in times.items()}


def _eager(step: Step) -> timing.Work:
    """Enough steps that a wait for the host before the first does not count."""

    def run(steps: int) -> None:
        for _ in range(steps):
            step()

    steps = max(_LEAST_STEPS, timing.calls_in(_RUN_US, timing.start(step)()))
    return timing.Work(partial(run, steps), steps)
