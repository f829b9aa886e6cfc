"""One product by three generations of tensor core code: naive WMMA, `mma` and `wgmma`."""

from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from typing import Any

from torch import Tensor

from .._measure import timing
from .._measure.case import Case, Operands
from .._ops.call import call_of
from .._ops.gemm import gemm
from .._planning.menu import kernels
from .accuracy import Yardstick
from .report import compared

CASES = [
    Case("wmma", name, "fp16", out, 1, 4096, 4096, 4096, "col", "col", "full")
    for name, out in [
        ("wmma-fp16-sums", "fp16"),
        ("wmma-fp32-sums", "fp32"),
        ("mma", "fp32"),
        ("wgmma", "fp32"),
    ]
]


def measure(case: Case, quick: bool) -> dict[str, Any]:
    def naive(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        result: Tensor = call_of(a, b, c, **case.options).wmma_baseline()
        return result

    inputs = case.rotation()
    kernel = _kernel_for(case)
    ours: timing.Contender = partial(gemm, kernel=kernel, **case.options) if kernel else naive
    # On signs, even float16 sums are exact, so every element of every contender can be checked.
    signs = Operands(inputs[0].a.sign(), inputs[0].b.sign(), inputs[0].c)
    works = [timing.captured_for(timing.GRAPH_US, side, inputs) for side in (case.with_torch, ours)]
    torch_us, ours_us = timing.burst(works, quick)
    return asdict(case) | {
        "shape": case.shape,
        **compared(torch_us, ours_us),
        "plan": kernel or "one warp for each 16x16 tile",
        "correct": Yardstick(case, signs).accepts(ours(*signs)),
    }


def _kernel_for(case: Case) -> str | None:
    """The first of its family in this build. A whole build has the one for large problems."""
    pattern = {"mma": "sm80_f16_mma*_rr", "wgmma": "sm90_f16_cooperative*_cc"}.get(case.name)
    if pattern is None:
        return None
    names = [k.name for k in kernels() if k.built and fnmatch(k.name, pattern)]
    if not names:
        raise RuntimeError(f"this build has no {case.name} kernel to time")
    return names[0]
