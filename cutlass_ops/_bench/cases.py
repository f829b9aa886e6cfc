"""The problems that the benchmark times, and their operands."""

import csv
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "tf32x3": torch.float32,
    "fp64": torch.float64,
}
ALPHA, BETA = 1.1, 1.2


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor | None


@dataclass(frozen=True)
class Case:
    """A line of shapes.csv: `a` and `b` are memory orders, and `c` is "full" or "none"."""

    group: str
    name: str
    dtype: str
    out: str
    batch: int
    m: int
    n: int
    k: int
    a: str
    b: str
    c: str

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def shape(self) -> str:
        return "x".join(map(str, (*self._batch, self.m, self.n, self.k)))

    @property
    def input_bytes(self) -> int:
        added = self.m * self.n * DTYPES[self.out].itemsize * (self.c == "full")
        return self.batch * ((self.m + self.n) * self.k * DTYPES[self.dtype].itemsize + added)

    @property
    def scalars(self) -> dict[str, Any]:
        """Keywords that `gemm` and `torch.addmm` share."""
        wide = DTYPES[self.out] != DTYPES[self.dtype]
        scalars: dict[str, Any] = {"alpha": ALPHA, "beta": BETA} if self.c == "full" else {}
        return scalars | ({"out_dtype": DTYPES[self.out]} if wide else {})

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `gemm`. With tf32x3, torch computes in IEEE float32."""
        return self.scalars | ({"precision": "tf32x3"} if self.dtype == "tf32x3" else {})

    def operands(self, device: str = "cuda") -> Operands:
        def matrix(rows: int, cols: int, order: str, dtype: str) -> Tensor:
            sizes = (rows, cols) if order == "row" else (cols, rows)
            stored = torch.randn(*self._batch, *sizes, dtype=DTYPES[dtype], device=device)
            return stored if order == "row" else stored.mT

        return Operands(
            matrix(self.m, self.k, self.a, self.dtype),
            matrix(self.k, self.n, self.b, self.dtype),
            matrix(self.m, self.n, "row", self.out) if self.c == "full" else None,
        )

    def with_torch(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        if c is None:
            return (torch.bmm if self._batch else torch.mm)(a, b, **self.scalars)
        return (torch.baddbmm if self._batch else torch.addmm)(c, a, b, **self.scalars)

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Allows TF32, to both sides, if the case does."""
        setting = torch.backends.cuda.matmul
        before = setting.fp32_precision
        setting.fp32_precision = "tf32" if self.dtype == "tf32" else "ieee"
        try:
            yield
        finally:
            setting.fp32_precision = before

    @property
    def _batch(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()


def suite() -> list[Case]:
    lines = resources.files(__package__).joinpath("shapes.csv").read_text().splitlines()
    rows: list[list[Any]] = [
        [int(cell) if cell.isdigit() else cell for cell in row] for row in csv.reader(lines[1:])
    ]
    return [Case(*row) for row in rows]


# The ranges of batch, M, N and K, each drawn evenly in its logarithm.
_REGIMES = {
    "training": ((1, 1), (512, 32768), (512, 16384), (256, 16384)),
    "medium": ((1, 1), (32, 2048), (32, 2048), (32, 4096)),
    "skinny": ((1, 1), (1, 128), (1024, 32768), (256, 16384)),
    "deep-k": ((1, 1), (2, 512), (2, 512), (8192, 1 << 22)),
    "shallow": ((1, 1), (4096, 1 << 21), (2, 2048), (2, 128)),
    "batched": ((8, 1 << 16), (2, 512), (2, 512), (2, 256)),
    "tiny": ((1, 1), (1, 128), (1, 128), (1, 128)),
}
_MOST_BYTES = 1 << 29
_MOST_PRODUCTS = {"fp16": 2e11, "bf16": 2e11, "tf32": 1e11, "fp32": 1.5e10, "fp64": 1.5e10}


def random_cases(count: int, seed: int) -> list[Case]:
    """Problems of every regime that take up to about half a millisecond on an H100."""
    rng = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        regime = ["training", *_REGIMES][len(cases) % (len(_REGIMES) + 1)]
        batch, *extents = (
            round(math.exp(rng.uniform(math.log(low), math.log(high))))
            for low, high in _REGIMES[regime]
        )
        step = rng.choice((1, 8, 64, 64))
        m, n, k = (_rounded(size, step) for size in extents)
        if rng.random() < 0.3:
            m, n = n, m
        dtype = rng.choices(list(_MOST_PRODUCTS), weights=(3, 4, 1, 1, 1))[0]
        a, b = rng.choice((("row", "col"), ("row", "row"), ("col", "row")) * 3 + (("col", "col"),))
        out = "fp32" if dtype == "tf32" else dtype
        c = "full" if rng.random() < 0.2 else "none"
        case = Case(regime, str(len(cases)), dtype, out, batch, m, n, k, a, b, c)
        moved = case.input_bytes + batch * m * n * DTYPES[out].itemsize
        if moved <= _MOST_BYTES and batch * m * n * k <= _MOST_PRODUCTS[dtype]:
            cases.append(case)
    return cases


def _rounded(size: int, step: int) -> int:
    """Up to a multiple of `step`, or of a finer one if the size is smaller."""
    while step > size:
        step //= 8
    return -(-size // step) * step
