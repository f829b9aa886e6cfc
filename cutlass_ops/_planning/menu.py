"""The menu of kernels, as records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import torch

from .._native import native

_NAME = re.compile(
    r"sm(\d+)(_[a-z\d]+_)([a-z\d]+)(?:_([1-9]\d*)x([1-9]\d*)x([1-9]\d*)\w*?)?(?:_([rc]{2})(?:_(\w+))?)?"
)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One row of the menu."""

    name: str
    arch: int
    """The oldest GPU that runs it, as in 80 for sm80. Rows for 90 run on Hopper alone."""
    kind: str
    dtype: torch.dtype
    precision: str
    layouts: tuple[str, str]
    """How it reads a and b without a copy: "row", "col", "either" of those, or "any" strides."""
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    """The most blocks along M and N that a plan may put in one cluster."""
    stages: int
    alignment: int
    """In elements, of the pointers and strides that it reads without a copy."""
    shared_bytes: int
    fuses: bool
    """Whether `linear` and `mlp` can run their activation in its epilogue."""
    built: bool
    widths: tuple[int, ...] = ()
    """Along N, of the tiles that it serves. The last is that of `tile`."""
    variant: str = ""
    """The epilogue that it is there for, such as "gate" or "dgate" of `gated_mlp`."""


def kernels() -> list[Kernel]:
    """Every row of the menu, whether or not this build holds it."""
    return [Kernel(**row | {"dtype": getattr(torch, row["dtype"])}) for row in native.kernels()]


def nearest(name: str, menu: Sequence[Kernel]) -> Kernel | None:
    """Among the rows for its math and variant.

    It keeps the layouts if it can. Other GPUs, or another kind, each count as twice the tile.
    """
    if not (match := _NAME.fullmatch(name)):
        return None
    arch, math, kind, *sides, layouts, variant = match.groups()

    def distance(row: Kernel) -> tuple[bool, bool, float]:
        own = "".join(layout[0] for layout in row.layouts if layout in ("row", "col"))
        pairs = zip(row.tile, sides, strict=True)
        apart = sum(abs(log2(side) - log2(int(other or 1))) for side, other in pairs)
        apart += (row.arch != int(arch)) + (row.kind != kind)
        return row.name != name, own != (layouts or ""), apart

    alike = (
        row
        for row in menu
        if row.name.startswith(f"sm{row.arch}{math}") and row.variant == (variant or "")
    )
    # The stock row runs only when it is forced.
    return min(
        (row for row in alike if row.kind != "stock" or row.name == name),
        key=distance,
        default=None,
    )
