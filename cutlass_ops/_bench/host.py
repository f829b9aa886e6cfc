"""Times what a call or a layer costs the host, which a GPU with short kernels waits for."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import cycle, islice
from typing import Any

import torch

from .._measure.case import ALPHA, BETA, Case
from .._measure.timing import Inputs
from .._planning.explain import Plan, explain
from . import layers
from .accuracy import Yardstick
from .report import compared
from .works import Work, verdicts

CASES: list[Case | Work] = [
    Case("host", "tiny", "fp16", "fp16", 1, 64, 123, 6, "row", "row", "full"),
    Case("host", "tma", "fp16", "fp16", 1, 512, 512, 512, "row", "col", "full"),
    Case("host", "20000-shapes", "fp16", "fp16", 1, 256, 800, 64, "row", "col", "full"),
    *layers.FEW_TOKENS,
]
_ROTATED = {"20000-shapes": (200, 100)}
"""How many values of M, and of N in steps of 8, a case takes in turn."""
# Few enough that the launch queue never fills, which would make the host wait for the GPU.
_CALLS = 200
_LEAST_CALLS = 10_000
_LAYER_CALLS, _LAYER_ROUNDS = 10, 25


def is_addmm(case: Case) -> bool:
    return case.c == "full" and case.batch == 1 and "out_dtype" not in case.scalars


def measure(case: Case | Work) -> dict[str, Any]:
    return _measure_layer(case) if isinstance(case, Work) else _measure_gemm(case)


def _measure_layer(work: Work) -> dict[str, Any]:
    sides = work.sides([])
    correct = verdicts(sides, work.tolerance)["ours"]
    medians = _in_turns([sides["torch"], sides["ours"]], [()], _LAYER_CALLS, _LAYER_ROUNDS)
    return {
        "group": work.group,
        "name": work.name,
        "dtype": "bf16",
        "shape": "",
        **compared(*medians),
        "correct": correct,
    }


def _measure_gemm(case: Case) -> dict[str, Any]:
    a, b, c = operands = case.operands()
    assert c is not None
    rows, cols = _ROTATED.get(case.name, (1, 1))
    shapes = [(case.m - i, case.n - 8 * j) for i in range(rows) for j in range(cols)]
    inputs = [(a[:m], b[:, :n], c[:m, :n]) for m, n in shapes]
    op = torch.ops.cutlass_ops.gemm
    sides: list[Callable[..., torch.Tensor]] = [
        lambda a, b, c: torch.addmm(c, a, b, alpha=ALPHA, beta=BETA),
        lambda a, b, c: op(a, b, c, ALPHA, BETA),
    ]
    for side in sides:
        _microseconds(side, inputs)
    rounds = max(_LEAST_CALLS, len(inputs)) // _CALLS // 2
    return asdict(case) | {
        "shape": case.shape,
        **compared(*_in_turns(sides, inputs, _CALLS, rounds)),
        "plan": Plan.__str__(explain(*operands, **case.options)),
        "correct": Yardstick(case, operands).accepts(sides[1](*operands)),
    }


def _in_turns(
    sides: Sequence[Callable[..., object]], inputs: Inputs, calls: int, rounds: int
) -> list[float]:
    """The median of each of two sides, which run in the order A B B A."""
    turns = [cycle(inputs), cycle(inputs)]
    order = (0, 1, 1, 0) * rounds
    times = [(s, _microseconds(sides[s], list(islice(turns[s], calls)))) for s in order]
    return [statistics.median(us for who, us in times if who == s) for s in (0, 1)]


def _microseconds(call: Callable[..., object], inputs: Inputs) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for operands in inputs:
        call(*operands)
    return (time.perf_counter() - start) * 1e6 / len(inputs)
