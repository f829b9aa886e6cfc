"""Calls whose strides or broadcasts can make a product far slower, or larger, than it need be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._measure import timing
from .._measure.case import DTYPES, matmul_precision, rotation_length
from .._ops.gemm import gemm
from .accuracy import is_near
from .report import compared
from .works import peak_megabytes

Operands = tuple[Tensor, ...]


@dataclass(frozen=True)
class Cliff:
    name: str
    operands: Callable[[Callable[..., Tensor]], Operands]
    """Makes a, b and perhaps c, with a function that gives random tensors."""
    dtype: str = "bf16"
    backward: bool = False
    """Whether the gradients of a and b are timed too."""
    group: str = "cliffs"

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"


CASES = [
    Cliff("sliced-x", lambda r: (r(64, 5, 4096)[:, 1:], r(4096, 4096)), backward=True),
    Cliff("transposed-x", lambda r: (r(64, 5, 4096).transpose(0, 1), r(4096, 4096)), backward=True),
    Cliff("weight-first", lambda r: (r(4096, 4096), r(64, 4096, 4)), backward=True),
    Cliff("weight-of-rank-3", lambda r: (r(64, 128, 1024), r(1, 1024, 1024)), backward=True),
    Cliff("vectors", lambda r: (r(512, 256, 1, 100), r(256, 100, 100))),
    Cliff("scalar-c", lambda r: (r(8192, 64), r(64, 512), r())),
    Cliff("column-c", lambda r: (r(8192, 64), r(64, 512), r(8192, 1))),
    Cliff("unaligned-bias", lambda r: (r(8192, 64), r(64, 512), r(513)[1:])),
    Cliff("scalar-c-fp32", lambda r: (r(8192, 64), r(64, 512), r()), "fp32"),
    Cliff("unaligned-bias-fp32", lambda r: (r(8192, 64), r(64, 512), r(513)[1:]), "fp32"),
    Cliff("strided-b", lambda r: (r(16, 4096), r(4096, 8192)[:, ::2])),
    Cliff("strided-weight", lambda r: (r(16, 4096), r(4096, 8192)[:, ::2].T)),
    Cliff("long-wgrad-tf32", lambda r: (r(65536, 4096).T, r(65536, 4096)), "tf32"),
]


def measure(cliff: Cliff, quick: bool) -> dict[str, Any]:
    """Peaks are over the memory of the operands."""

    def operands() -> Operands:
        made = cliff.operands(lambda *s: torch.randn(s, dtype=DTYPES[cliff.dtype], device="cuda"))
        return tuple(operand.requires_grad_(cliff.backward) for operand in made)

    inputs = [operands()]
    stored = sum(operand.untyped_storage().nbytes() for operand in inputs[0])
    inputs += [operands() for _ in range(rotation_length(stored, most=40) - 1)]
    sides = [partial(_step, product) for product in (_with_torch, gemm)]
    with matmul_precision(cliff.dtype):
        correct = all(map(is_near, *(side(*inputs[0]) for side in sides)))
        torch_mb, ours_mb = (peak_megabytes(partial(side, *inputs[0])) for side in sides)
        works = [timing.captured_for(timing.GRAPH_US, side, inputs) for side in sides]
    torch_us, ours_us = timing.burst(works, quick)
    return {
        "group": cliff.group,
        "name": cliff.name,
        "dtype": cliff.dtype,
        **compared(torch_us, ours_us),
        "torch_mb": torch_mb,
        "ours_mb": ours_mb,
        "correct": correct,
    }


def _with_torch(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    return a @ b if c is None else torch.addmm(c, a, b)


def _step(product: Callable[..., Tensor], *operands: Tensor) -> Operands:
    result = product(*operands)
    if not result.requires_grad:
        return (result,)
    return result.detach(), *torch.autograd.grad(result, operands, result.detach())
