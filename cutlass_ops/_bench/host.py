"""Times what a call costs the host, which the GPU must wait for when kernels are short."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from .._case import ALPHA, BETA, Case
from .._planning.explain import Plan, explain
from .accuracy import Yardstick

CASES = [
    Case("host", "tiny", "fp16", "fp16", 1, 64, 123, 6, "row", "row", "full"),
    Case("host", "tma", "fp16", "fp16", 1, 512, 512, 512, "row", "col", "full"),
]
# Few enough that the launch queue never fills, which would make the host wait for the GPU.
_CALLS = 200
_ROUNDS = 25


def is_addmm(case: Case) -> bool:
    return case.c == "full" and case.batch == 1 and "out_dtype" not in case.scalars


def measure(case: Case) -> dict[str, Any]:
    a, b, c = operands = case.operands()
    assert c is not None
    op = torch.ops.cutlass_ops.gemm
    sides: list[Callable[[], torch.Tensor]] = [
        lambda: torch.addmm(c, a, b, alpha=ALPHA, beta=BETA),
        lambda: op(a, b, c, ALPHA, BETA),
    ]
    times = [(side, _microseconds(sides[side])) for side in (0, 1, 1, 0) * _ROUNDS]
    torch_us, ours_us = (statistics.median(us for who, us in times if who == s) for s in (0, 1))
    return asdict(case) | {
        "shape": case.shape,
        "torch_us": torch_us,
        "ours_us": ours_us,
        "ratio": torch_us / ours_us,
        "plan": Plan.__str__(explain(*operands, **case.options)),
        "correct": Yardstick(case, operands).accepts(sides[1]()),
    }


def _microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / _CALLS
