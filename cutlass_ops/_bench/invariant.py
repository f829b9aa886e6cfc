"""A layer's forward product, from decoding to training, with rows that keep their bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._configure import configure
from .._measure.case import Case

_WIDTHS = ((4096, 4096), (4096, 14336), (14336, 4096))
_ROWS = (1, 16, 64, 256, 1024, 8192)


@dataclass(frozen=True)
class InvariantCase(Case):
    @contextmanager
    def precision(self) -> Iterator[None]:
        with super().precision(), configure(batch_invariant=True):
            yield


def cases() -> list[Case]:
    return [
        InvariantCase(f"{k}-{n}", str(m), "bf16", "bf16", 1, m, n, k, "row", "col", "none")
        for k, n in _WIDTHS
        for m in _ROWS
    ]
