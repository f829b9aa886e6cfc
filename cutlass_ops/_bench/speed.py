"""Races `gemm` against torch, and against other peers."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from .. import _timing as timing
from .._case import Case
from .._explain import Plan, explain
from .._gemm import gemm
from .accuracy import Yardstick
from .peers import PEERS


def measure(case: Case, peers: Sequence[str], graph_us: float) -> dict[str, Any]:
    """A ratio is the other side's time over ours, both from one race."""
    inputs = case.rotation()
    ours: timing.Contender = partial(gemm, **case.options)
    plan = explain(*inputs[0], **case.options)
    yardstick = Yardstick(case, inputs[0])
    correct = yardstick.accepts(ours(*inputs[0]))
    torch_us, ours_us = timing.race(case.with_torch, ours, inputs, graph_us)
    record = asdict(case) | {
        "shape": case.shape,
        "torch_us": torch_us,
        "ours_us": ours_us,
        "ratio": torch_us / ours_us,
        "floor_share": plan.floor_us / ours_us,
        "plan": Plan.__str__(plan),
        "correct": correct,
    }
    for name in peers:
        peer = PEERS[name](case)
        # A peer with a wrong result has no time worth comparing.
        if yardstick.accepts(peer(*inputs[0])):
            peer_us, again_us = timing.race(peer, ours, inputs, graph_us)
            record[name] = peer_us / again_us
        else:
            record[name] = None
    return record
