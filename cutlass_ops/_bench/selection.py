"""Compares the plan that the cost model chooses with the fastest that can be forced."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from .._explain import Plan
from .._fake import call_of
from .._gemm import gemm
from . import timing
from .accuracy import Yardstick
from .cases import Case, Operands

_HOPELESS = 4
"""A plan whose estimate is over this many times the chosen one's is not timed."""
_SCREEN_US = 400
_FINAL_US = 2000
_MOST_CALLS = 200


def contender_for(case: Case, candidate: Any, out: Tensor) -> timing.Contender:
    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        call_of(a, b, c, **case.options).run(candidate, out)
        return out

    return contender


def screen(contender: timing.Contender, inputs: Sequence[Operands], estimate: float) -> float:
    """A quick time, good enough to find the finalist."""
    calls = min(max(timing.calls_in(_SCREEN_US, estimate), len(inputs)), 40)
    replay = timing.Replay(contender, inputs, calls)
    return min(time() for time in [replay.start() for _ in range(2)])


def measure(case: Case) -> dict[str, Any]:
    """The ratio is the chosen plan's time over the best one's, from a race of those two."""
    inputs = timing.rotation(case, _MOST_CALLS)
    out = gemm(*inputs[0], **case.options)
    yardstick = Yardstick(case, inputs[0])
    candidates = call_of(*inputs[0], **case.options).candidates_on_gpu(out.device.index)
    limit = _HOPELESS * candidates[0].fields()["estimated_us"]
    plans: list[dict[str, Any]] = []
    contenders = []
    for candidate in candidates:
        fields = candidate.fields()
        if fields["estimated_us"] <= limit:
            contenders.append(contender_for(case, candidate, out))
            us = screen(contenders[-1], inputs, fields["estimated_us"])
            plans.append({"plan": str(Plan(**fields)), "us": us})

    best = min(range(len(plans)), key=lambda index: plans[index]["us"])
    chosen_us = best_us = plans[0]["us"]
    if best != 0:
        chosen_us, best_us = timing.race(contenders[0], contenders[best], inputs, _FINAL_US, 2)
    return asdict(case) | {
        "shape": case.shape,
        "ours_us": chosen_us,
        "ratio": max(1.0, chosen_us / best_us),
        "plan": plans[0]["plan"],
        "best": plans[best if best_us < chosen_us else 0]["plan"],
        "correct": all(yardstick.accepts(contenders[i](*inputs[0])) for i in {0, best}),
        "plans": plans,
    }
