"""The three products of experts' layers, on groups of uneven sizes."""

import csv
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._measure.case import Case, Operands
from .._measure.timing import Contender
from .._ops.grouped_gemm import grouped_gemm
from .extras import needed

_SPREAD, _EMPTY_EVERY = 0.5, 16


def popularity(experts: int) -> Tensor:
    """Log-normal, with some experts that no token takes."""
    weights = torch.randn(experts, generator=torch.Generator().manual_seed(0)).mul(_SPREAD).exp()
    weights[_EMPTY_EVERY - 1 :: _EMPTY_EVERY] = 0
    return weights


@dataclass(frozen=True)
class GroupedCase(Case):
    """`batch` counts the groups. They divide K if `a` is column-major, and otherwise M."""

    @property
    def in_k(self) -> bool:
        return self.a == "col"

    @cached_property
    def sizes(self) -> Tensor:
        rows, generator = self.k if self.in_k else self.m, torch.Generator().manual_seed(0)
        chosen = torch.multinomial(popularity(self.batch), rows, True, generator=generator)
        return chosen.bincount(minlength=self.batch)

    @cached_property
    def offsets(self) -> Tensor:
        return self.sizes.cumsum(0, dtype=torch.int32).cuda()

    @property
    def options(self) -> dict[str, Any]:
        return {"offsets": self.offsets}

    def operands(self, device: str = "cuda") -> Operands:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        if self.in_k:
            return Operands(random(self.k, self.m).T, random(self.k, self.n), None)
        return Operands(
            random(self.m, self.k), self.matrix(self.k, self.n, self.b, self.dtype, device), None
        )

    def with_torch(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return torch._grouped_mm(a, b, self.offsets)

    def with_ours(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return grouped_gemm(a, b, self.offsets)

    def exactly(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        parts = [slice(*ends) for ends in pairwise([0, *self.offsets.tolist()])]
        if self.in_k:
            return torch.stack([a[:, own].double() @ b[own].double() for own in parts])
        return torch.cat([a[own].double() @ b[at].double() for at, own in enumerate(parts)])


def cases() -> list[GroupedCase]:
    """In the table, an expert's weight is (n, k) whatever the role."""
    found = []
    table = resources.files(__package__).joinpath("grouped.csv").read_text()
    for row in csv.DictReader(table.splitlines()):
        experts, rows, n, k = (int(row[name]) for name in ("experts", "rows", "n", "k"))
        form: Any = {
            "fwd": (rows, n, k, "row", "col", "none"),
            "dgrad": (rows, k, n, "row", "row", "none"),
            "wgrad": (n, k, rows, "col", "row", "none"),
        }[row["role"]]
        group = "decode" if row["name"].startswith("decode") else row["role"]
        found.append(GroupedCase(group, row["name"], "bf16", "bf16", experts, *form))
    return found


def deepgemm(case: Case) -> Contender | None:
    """It wants each group padded, which is not timed. Its weight gradients are only float32."""
    if not isinstance(case, GroupedCase) or case.in_k:
        return None
    library = needed("deep_gemm", "sgl-deep-gemm")
    sizes = case.sizes.cuda()
    padding = -sizes % library.get_mk_alignment_for_contiguous_layout()
    places = torch.arange(case.m).cuda() + (padding.cumsum(0) - padding).repeat_interleave(sizes)
    owners = torch.arange(case.batch).int().cuda().repeat_interleave(sizes + padding)
    padded, out = (
        owners.new_zeros(len(owners), cols, dtype=torch.bfloat16) for cols in (case.k, case.n)
    )

    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        is_timed = torch.cuda.is_current_stream_capturing()
        if not is_timed:
            padded[places] = a
        library.m_grouped_bf16_gemm_nt_contiguous(padded, b.mT, out, owners)
        return out if is_timed else out[places]

    return contender
