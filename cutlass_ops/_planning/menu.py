"""The menu of kernels, as records."""

from dataclasses import dataclass

import torch

from .._native import native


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
    """The epilogue that it is there for: "gate" or "dgate" of `gated_mlp`, or the loss's "exp"."""


def kernels() -> list[Kernel]:
    """Every row of the menu, whether or not this build holds it."""
    return [Kernel(**row | {"dtype": getattr(torch, row["dtype"])}) for row in native.kernels()]
