"""The 8-bit products of large layers, with each kind of scales."""

import csv
import math
import random
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from .._measure.case import Case, Operands
from .._measure.timing import Contender
from .._ops.quantize import BLOCK, Scaling, quantize
from .._ops.scaled_gemm import scaled_gemm
from .extras import needed

_RECIPES: dict[str, tuple[Scaling, Scaling]] = {
    "tensor": ("tensor", "tensor"),
    "row": ("row", "row"),
    "block": ("1x128", "128x128"),
    "fast": ("row", "row"),
    "int8": ("row", "row"),
}
_FEWEST_INT8_ROWS = 17
"""That `torch._int_mm` takes."""
_MOST_PRODUCTS = 3e11


@dataclass(frozen=True)
class ScaledCase(Case):
    """All sets of operands share one pair of scales. int8 has none, and gives int32."""

    recipe: str

    @property
    def input_bytes(self) -> int:
        return (self.m + self.n) * self.k

    @property
    def scalars(self) -> dict[str, Any]:
        return {}

    @cached_property
    def options(self) -> dict[str, Any]:
        if self.recipe == "int8":
            return {"a_scale": None, "b_scale": None, "out_dtype": torch.int32}
        (_, a_scale), (_, b_scale) = self._quantized("cuda")
        return {"a_scale": a_scale, "b_scale": b_scale.T, "out_dtype": torch.bfloat16}

    def operands(self, device: str = "cuda") -> Operands:
        (a, _), (b, _) = self._quantized(device)
        return Operands(a, b.T, None)

    def with_torch(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        if self.recipe == "int8":
            return torch._int_mm(a, b)
        a_scale, b_scale, dtype = self.options.values()
        fast = self.recipe == "fast"
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)

    def with_ours(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return scaled_gemm(a, b, **self.options, fast_sums=self.recipe == "fast")

    def exactly(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return restored(a, self.options["a_scale"]) @ restored(b, self.options["b_scale"])

    def _quantized(self, device: str) -> list[tuple[Tensor, Tensor]]:
        dtype = torch.int8 if self.recipe == "int8" else torch.float8_e4m3fn
        return [
            quantize(torch.randn(rows, self.k, device=device), dtype, scaling=scaling)
            for rows, scaling in zip((self.m, self.n), _RECIPES[self.recipe], strict=True)
        ]


def restored(values: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float64) -> Tensor:
    if scale is None:
        return values.to(dtype)
    for dim, extent in enumerate(values.shape):
        if scale.size(dim) not in (1, extent):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, extent)
    return values.to(dtype).mul_(scale)


def deepgemm(case: ScaledCase) -> Contender | None:
    if case.recipe != "block":
        return None
    library = needed("deep_gemm", "sgl-deep-gemm")
    a_scale, b_scale, dtype = case.options.values()

    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        out = a.new_empty(case.m, case.n, dtype=dtype)
        library.fp8_gemm_nt((a, a_scale), (b.T, b_scale.T), out)
        return out

    return contender


def cases() -> list[ScaledCase]:
    table = resources.files(__package__).joinpath("scaled.csv").read_text()
    found = []
    for recipe in _RECIPES:
        for row in csv.DictReader(table.splitlines()):
            name, (m, n, k) = row["name"], (int(row[size]) for size in "mnk")
            group = f"few-{recipe}" if name.startswith("decode") else recipe
            if recipe != "int8" or m >= _FEWEST_INT8_ROWS:
                found.append(_case(group, name, m, n, k, recipe))
    return found


def random_cases(count: int, seed: int) -> list[ScaledCase]:
    """Layers on 32 to 16,384 tokens, with extents that torch takes for every kind of scales."""
    rng = random.Random(seed)
    found: list[ScaledCase] = []
    while len(found) < count:
        step = rng.choice((32, 128, 512))
        m = step * math.ceil(32 * 512 ** rng.random() ** 0.6 / step)
        n, k = BLOCK * round(4 * 28 ** rng.random()), 4 * BLOCK * round(28 ** rng.random())
        recipe = list(_RECIPES)[len(found) % len(_RECIPES)]
        if m * n * k <= _MOST_PRODUCTS:
            found.append(_case(recipe, str(len(found)), m, n, k, recipe))
    return found


def _case(group: str, name: str, m: int, n: int, k: int, recipe: str) -> ScaledCase:
    dtypes = ("int8", "int32") if recipe == "int8" else ("e4m3", "bf16")
    return ScaledCase(group, name, *dtypes, 1, m, n, k, "row", "col", "none", recipe)
