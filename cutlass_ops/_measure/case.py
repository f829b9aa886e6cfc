"""A problem given by its shape, and operands for it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.gemm import gemm

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "tf32x3": torch.float32,
    "fp64": torch.float64,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "int32": torch.int32,
}
ALPHA, BETA = 1.1, 1.2
_ROTATED_BYTES = 200_000_000


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor | None


@dataclass(frozen=True)
class Case:
    """A row of shapes.csv: `a` and `b` are memory orders, and `c` is "full" or "none"."""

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

    def __str__(self) -> str:
        words = [self.shape, self.dtype, f"a {self.a}-major", f"b {self.b}-major"]
        return ", ".join(words + ["with c"] * (self.c == "full"))

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def shape(self) -> str:
        return spell_shape(self.batch, self.m, self.n, self.k)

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
        return Operands(
            self.matrix(self.m, self.k, self.a, self.dtype, device),
            self.matrix(self.k, self.n, self.b, self.dtype, device),
            self._dense(self.m, self.n, self.out, device) if self.c == "full" else None,
        )

    def arguments(self, device: str = "cuda") -> dict[str, Any]:
        """Those of `explain`."""
        return self.operands(device)._asdict() | self.options

    def matrix(self, rows: int, cols: int, order: str, dtype: str, device: str) -> Tensor:
        if order == "row":
            return self._dense(rows, cols, dtype, device)
        return self._dense(cols, rows, dtype, device).mT

    def rotation(self, most: int = 2000) -> list[Operands]:
        return [self.operands() for _ in range(rotation_length(self.input_bytes, most))]

    def with_torch(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        if c is None:
            return (torch.bmm if self._batch else torch.mm)(a, b, **self.scalars)
        return (torch.baddbmm if self._batch else torch.addmm)(c, a, b, **self.scalars)

    def with_ours(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return gemm(a, b, c, **self.options)

    def exactly(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        product = a.double() @ b.double()
        return product if c is None else product.mul_(ALPHA).add_(c, alpha=BETA)

    def precision(self) -> AbstractContextManager[None]:
        return matmul_precision(self.dtype)

    def _dense(self, rows: int, cols: int, dtype: str, device: str) -> Tensor:
        return random_values((*self._batch, rows, cols), DTYPES[dtype], device)

    @property
    def _batch(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()


@contextmanager
def matmul_precision(dtype: str) -> Iterator[None]:
    """Allows TF32, to both sides, if that is the dtype."""
    setting = torch.backends.cuda.matmul
    before = setting.fp32_precision
    setting.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    try:
        yield
    finally:
        setting.fp32_precision = before


def random_values(shape: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    if dtype.is_floating_point and dtype.itemsize > 1:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=torch.float16, device=device).mul_(30).to(dtype)


def spell_shape(batch: int, m: int, n: int, k: int) -> str:
    return f"{batch}x{m}x{n}x{k}" if batch > 1 else f"{m}x{n}x{k}"


def spell_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rotation_length(input_bytes: int, most: int) -> int:
    """How many sets of operands it takes that none is still in the cache at its next turn."""
    return min(math.ceil(_ROTATED_BYTES / input_bytes), most)
