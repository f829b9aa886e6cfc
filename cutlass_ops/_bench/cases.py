"""The problems that the benchmark times."""

import math
import random
from importlib import resources

from .._measure.case import DTYPES, Case
from .._measure.shapes import read_table


def suite() -> list[Case]:
    table = resources.files(__package__).joinpath("shapes.csv")
    return read_table(table.read_bytes(), table.name, {})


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


_SWEPT_WIDTHS = ((2048, 2048), (4096, 4096), (13824, 5120))


def sweep_cases() -> list[Case]:
    """A layer's forward product, with M at and around the edges of tiles."""
    edges = [*range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 64), *range(1024, 2305, 256)]
    rows = sorted({edge + past for edge in edges for past in (-1, 0, 1, 9)})
    return [
        Case(f"{k}-{n}", str(m), "bf16", "bf16", 1, m, n, k, "row", "col", "none")
        for n, k in _SWEPT_WIDTHS
        for m in rows
    ]


_TOKENS = (1024, 2048, 4096, 8192, 16384, 197 * 32, 197 * 64, 1500 * 8)


def layer_cases(count: int, seed: int) -> list[Case]:
    """The three bfloat16 products of linear layers, with widths such as transformers have."""
    rng = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        tokens = rng.choice(_TOKENS)
        width = _rounded(round(384 * 16 ** rng.random()), rng.choice((64, 128, 256)))
        other = _rounded(round(width * rng.choice((1 / 4, 1, 8 / 3, 3, 3.5, 4))), 128)
        inputs, outputs = rng.sample((width, other), 2)
        group, m, n, k, a, b = [
            ("forward", tokens, outputs, inputs, "row", "col"),
            ("dgrad", tokens, inputs, outputs, "row", "row"),
            ("wgrad", outputs, inputs, tokens, "col", "row"),
        ][len(cases) % 3]
        if m * n * k <= _MOST_PRODUCTS["bf16"]:
            cases.append(Case(group, str(len(cases)), "bf16", "bf16", 1, m, n, k, a, b, "none"))
    return cases
