"""Times torch's own products with `enable()` against the same calls without it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .._measure import timing
from .._measure.case import Case
from .._routing import enabled, routed
from .accuracy import Yardstick
from .cases import layer_cases, random_cases
from .report import compared


def cases(count: int, seed: int) -> list[Case]:
    return [*random_cases(count - count // 3, seed), *layer_cases(count // 3, seed)]


def measure(case: Case, conditions: Sequence[str], quick: bool) -> dict[str, Any]:
    """What stays with torch is a group of its own, whose ratios show the noise of the method."""
    inputs = case.rotation()
    yardstick = Yardstick(case, inputs[0])
    works = [timing.captured_for(timing.GRAPH_US, case.with_torch, inputs)]
    routed(clear=True)
    with enabled():
        result = case.with_torch(*inputs[0])
        works.append(timing.captured_for(timing.GRAPH_US, case.with_torch, inputs))
    route = routed(kept=True, clear=True)[0]
    times = {own: timing.CONDITIONS[own](works, quick) for own in conditions}
    return asdict(case) | {
        "group": "routed" if route.kernel else "kept",
        "name": case.label,
        "shape": case.shape,
        **compared(*times[conditions[0]]),
        **{own: without / with_ours for own, (without, with_ours) in times.items()},
        "plan": route.kernel or route.reason,
        "correct": not route.kernel or yardstick.accepts(result),
    }
