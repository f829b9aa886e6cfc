"""The products of Muon's matrices with their own transposes."""

from dataclasses import dataclass

from torch import Tensor

from .._measure.case import Case, Operands
from .._ops.gram import gram

_FACTORS = ((4096, 4096), (4096, 14336), (8192, 8192), (2048, 8192))


@dataclass(frozen=True)
class GramCase(Case):
    @property
    def input_bytes(self) -> int:
        return super().input_bytes - 2 * self.n * self.k

    def operands(self, device: str = "cuda") -> Operands:
        a, _, c = super().operands(device)
        return Operands(a, a.mT, c)

    def with_ours(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return gram(a, c, **self.options)


def cases() -> list[Case]:
    return [
        GramCase(group, f"{m}x{k}", "bf16", "bf16", 1, m, m, k, "row", "col", c)
        for group, c in (("gram", "none"), ("gram-c", "full"))
        for m, k in _FACTORS
    ]
