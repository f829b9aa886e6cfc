"""Compares the plan that the cost model chooses with the fastest that can be forced."""

from dataclasses import asdict
from typing import Any

from .._case import Case
from .._explain import Plan
from .._search import MOST_INPUTS, Search
from .accuracy import Yardstick

_FASTEST, _LIKELIEST, _FINALISTS = 64, 32, 3
_FINAL_US = 2000


def measure(case: Case) -> dict[str, Any]:
    """The ratio is the chosen plan's time over the best one's, from a race of those two.

    Every plan runs. The fastest and the likeliest are then timed with care, and the best few race.
    """
    inputs = case.rotation(MOST_INPUTS)
    search, yardstick = Search(inputs, case.options), Yardstick(case, inputs[0])
    contenders = search.entrants[:_LIKELIEST] + search.by_single_runs()[:_FASTEST]
    search.screen(list(dict.fromkeys(contenders)))
    chosen = search.entrants[0]
    best, best_us, chosen_us = search.final(_FINALISTS, _FINAL_US)
    return asdict(case) | {
        "shape": case.shape,
        "ours_us": chosen_us,
        "ratio": chosen_us / best_us,
        "plan": str(Plan(**chosen.fields)),
        "best": str(Plan(**best.fields)),
        "correct": all(yardstick.accepts(search.result_of(entrant)) for entrant in (chosen, best)),
        "plans": [entrant.fields | {"us": entrant.us} for entrant in search.ranking()],
    }
