"""Compares the plan that the cost model chooses with the fastest that can be forced."""

from dataclasses import asdict
from typing import Any

from .._measure.case import Case
from .._measure.timing import GRAPH_US
from .._planning.explain import Plan
from .._planning.search import MOST_INPUTS, Search
from .accuracy import Yardstick

_FINALISTS = 3


def measure(case: Case, quick: bool) -> dict[str, Any]:
    """The ratio is the chosen plan's time over the best one's, as `tune` would find them."""
    inputs = case.rotation(MOST_INPUTS)
    search, yardstick = (
        Search([own._asdict() | case.options for own in inputs]),
        Yardstick(case, inputs[0]),
    )
    search.screen(search.shortlist(search.by_single_runs()))
    chosen = search.entrants[0]
    best, best_us, chosen_us = search.final(_FINALISTS, GRAPH_US, quick)
    return asdict(case) | {
        "shape": case.shape,
        "ours_us": chosen_us,
        "ratio": chosen_us / best_us,
        "plan": str(Plan(**chosen.fields)),
        "best": str(Plan(**best.fields)),
        "correct": all(yardstick.accepts(search.result_of(entrant)) for entrant in (chosen, best)),
        "condition": search.condition,
        "plans": [e.fields | {"us": e.us, "final_us": e.final_us} for e in search.ranking()],
    }
