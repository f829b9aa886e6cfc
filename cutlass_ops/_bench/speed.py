"""Times a product against torch, and against other peers."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .._measure import timing
from .._measure.case import Case
from .._planning.explain import Plan, explain
from .accuracy import Yardstick
from .peers import PEERS
from .report import compared


def measure(
    case: Case, peers: Sequence[str], conditions: Sequence[str], quick: bool
) -> dict[str, Any]:
    """A ratio is the other side's time over ours. Fields that name no condition are the first's."""
    inputs = case.rotation()
    yardstick = Yardstick(case, inputs[0])
    sides: dict[str, timing.Contender] = {"torch": case.with_torch, "ours": case.with_ours}
    correct = yardstick.accepts(sides["ours"](*inputs[0]))
    for name in peers:
        peer = PEERS[name](case)
        # A peer with a wrong result has no time worth comparing.
        if peer and yardstick.accepts(peer(*inputs[0])):
            sides[name] = peer
    del yardstick

    works = [timing.captured_for(timing.GRAPH_US, side, inputs) for side in sides.values()]
    times = {
        condition: dict(zip(sides, timing.CONDITIONS[condition](works, quick), strict=True))
        for condition in conditions
    }
    first, plan = times[conditions[0]], explain(*inputs[0], **case.options)
    return asdict(case) | {
        "shape": case.shape,
        **compared(first["torch"], first["ours"]),
        **{condition: us["torch"] / us["ours"] for condition, us in times.items()},
        **{name: first[name] / first["ours"] if name in first else None for name in peers},
        "times_us": times,
        "floor_share": plan.floor_us / first["ours"],
        "plan": Plan.__str__(plan),
        "correct": correct,
    }
