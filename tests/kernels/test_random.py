"""Random problems, each by every plan, against float64."""

import os
import random

import pytest
import torch

from cutlass_ops import gemm, kernels
from support import (
    SENTINEL,
    assert_only_out_written,
    check_each_plan,
    integers,
    placement,
    reference,
    runs_here,
    surrounded,
)

pytestmark = pytest.mark.gpu

SEEDS = int(os.environ.get("CUTLASS_OPS_TEST_SEEDS", "40"))
PROBLEMS_PER_SEED = 10
EDGES = [1, 2, 4, 8, 16, 32, 48, 64, 128, 192, 256]


def extent(rng):
    return max(1, rng.choice(EDGES) + rng.choice([-1, 0, 0, 0, 1, 3]))


def check_a_problem(rng):
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    out_dtype = rng.choice([dtype, dtype, torch.float32]) if dtype.itemsize == 2 else dtype
    m, n, k = extent(rng), extent(rng), extent(rng) * rng.choice([1, 1, 1, 37])
    many = min(20000, 1 + 2**21 // (m * n + m * k + k * n))
    batch = rng.choice([(), (), (3,), (rng.randint(1, many),)])
    a = integers(*rng.choice([batch, batch, ()]), m, k, dtype=dtype, **placement(rng))
    b = integers(*batch, k, n, dtype=dtype, **placement(rng))
    c_shape = rng.choice([None, None, (n,), (m, 1), (m, n), (*batch, m, n)])
    c = c_shape and integers(*c_shape, dtype=rng.choice([dtype, out_dtype]), **placement(rng))
    scalars = rng.choice([(1, 1), (2, -3), (-0.5, 0.25)])
    options = {"out_dtype": out_dtype, "split_k": rng.choice([None, None, 2, 5])}
    if dtype == torch.float32:
        options["precision"] = rng.choice(["ieee", "tf32", "tf32x3"])
    check_each_plan(a, b, c, *scalars, **options)

    expected = reference(a, b, c, *scalars, out_dtype)
    strided = [
        row.name
        for row in kernels()
        if runs_here(row) and row.dtype == dtype and row.kind in ("packed", "streaming")
    ]
    for kernel in [None, *(name for name in strided if k <= 256 or "packed" not in name)]:
        out = surrounded(expected.shape, out_dtype, "cuda", SENTINEL, **placement(rng))
        gemm(a, b, c, *scalars, kernel=kernel, out=out, **options)
        assert_only_out_written(out, expected, kernel)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_problems(seed):
    rng = random.Random(seed)
    for _ in range(PROBLEMS_PER_SEED):
        check_a_problem(rng)
