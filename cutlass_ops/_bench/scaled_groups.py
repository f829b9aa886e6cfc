"""The three products of experts in FP8, on the groups of the 16-bit benchmark."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._measure.case import Operands
from .._ops.quantize import Scaling, quantize
from .._ops.scaled_gemm import scaled_gemm
from . import groups
from .scaled import restored


@dataclass(frozen=True)
class ScaledGroupsCase(groups.GroupedCase):
    """torch has groups only with row scales. So beside block scales it multiplies in bfloat16."""

    divides_k: bool
    in_blocks: bool

    @property
    def in_k(self) -> bool:
        return self.divides_k

    @property
    def input_bytes(self) -> int:
        return (self.m + self.n * (1 if self.in_k else self.batch)) * self.k

    @property
    def scalars(self) -> dict[str, Any]:
        return {}

    @property
    def options(self) -> dict[str, Any]:
        _, a_scale, _, b_scale = _quantized(self)
        return {"offsets": self.offsets, "a_scale": a_scale, "b_scale": b_scale}

    def operands(self, device: str = "cuda") -> Operands:
        a, _, b, _ = _quantized(self)
        return Operands(a.clone(), b.clone(), None)

    def with_torch(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        if self.in_blocks:
            return super().with_torch(*_in_bfloat16(self))
        _, a_scale, _, b_scale = _quantized(self)
        return torch._scaled_grouped_mm(
            a, b, a_scale[:, 0], b_scale[:, 0], self.offsets, out_dtype=torch.bfloat16
        )

    def with_ours(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return scaled_gemm(a, b, **self.options)

    def exactly(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return super().exactly(*_restored(self, torch.float32), None)


def _restored(case: ScaledGroupsCase, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    a, a_scale, b, b_scale = _quantized(case)
    return restored(a, a_scale, dtype), restored(b, b_scale, dtype)


# Only the last case's are kept, since they take gigabytes.
@lru_cache(1)
def _in_bfloat16(case: ScaledGroupsCase) -> Operands:
    a, b = _restored(case, torch.bfloat16)
    if case.in_k:
        return Operands(a.T.contiguous().T, b.contiguous(), None)
    return Operands(a, b.mT.contiguous().mT, None)


@lru_cache(1)
def _quantized(case: ScaledGroupsCase) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def random(rows: int, scaling: Scaling) -> tuple[Tensor, Tensor]:
        values = torch.randn(rows, case.k, device="cuda", dtype=torch.bfloat16)
        return quantize(values, scaling=scaling if case.in_blocks else "row")

    count = 1 if case.in_k else case.batch
    b, b_scale = (own.unflatten(0, (count, -1)).mT for own in random(count * case.n, "128x128"))
    return *random(case.m, "1x128"), b.squeeze(0), b_scale.squeeze(0)


def cases() -> list[ScaledGroupsCase]:
    found = []
    for own in groups.cases():
        form = own.name, "e4m3", "bf16", own.batch, own.m, own.n, own.k, "row", "col", "none"
        if own.group != "decode":
            found.append(ScaledGroupsCase(f"block-{own.group}", *form, own.in_k, True))
        if own.group in ("fwd", "decode"):
            found.append(ScaledGroupsCase(f"row-{own.group}", *form, False, False))
    return found
