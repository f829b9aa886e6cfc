"""Pointers, strides, broadcasts and empty problems, by every plan."""

import functools
import itertools
import math

import pytest
import torch

from cutlass_ops import gemm, kernels
from cutlass_ops._ops.call import call_of
from support import (
    PRECISIONS,
    SENTINEL,
    assert_exact,
    assert_only_out_written,
    check,
    check_each_plan,
    check_plans,
    integers,
    needs_memory,
    reference,
    runs_here,
    surrounded,
)

M, N, K = 40, 72, 88
PLACEMENTS = [{"offset": 1}, {"offset": 2}, {"offset": 4}, {"pad": 1}, {"pad": 8}, {"step": 2}]


@pytest.fixture
def make(dtype, device):
    return functools.partial(integers, dtype=dtype, device=device)


@pytest.mark.parametrize("orders", list(itertools.product(["row", "col"], repeat=2)), ids=str)
def test_memory_orders(make, orders):
    for m, n, k in [(M, N, K), (3, 5, 7), (37, 131, 67)]:
        check_each_plan(make(m, k, order=orders[0]), make(k, n, order=orders[1]), make(m, n), 2, 3)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_each_operand_misplaced(make, dtype, device, placement):
    a, b, c = make(M, K), make(K, N), make(M, N)
    check_each_plan(make(M, K, **placement), b, c)
    check_each_plan(a, make(K, N, order="col", **placement), c)
    check_each_plan(a, b, make(M, N, **placement))
    out = surrounded((M, N), dtype, device, SENTINEL, **placement)
    assert gemm(a, b, c, out=out) is out
    assert_only_out_written(out, reference(a, b, c))


def test_odd_batch_stride(make):
    check_each_plan(make(3, M, K, gap=1), make(3, K, N, gap=3), make(3, M, N, gap=5))


@pytest.mark.parametrize("shape", [(1, 1, N, K), (1, M, 1, K), (1, M, N, 1), (2, 1, 1, 1)], ids=str)
def test_the_stride_of_a_size_of_one_means_nothing(make, shape):
    def with_odd_strides(*sizes):
        tensor = make(*sizes)
        strides = [
            3 if size == 1 else step for size, step in zip(sizes, tensor.stride(), strict=True)
        ]
        return tensor.as_strided(sizes, strides)

    batch, m, n, k = shape
    check_each_plan(*(with_odd_strides(batch, *sizes) for sizes in [(m, k), (k, n), (m, n)]))


def test_expanded_and_overlapping_operands(make):
    check_each_plan(make(1, K).expand(M, K), make(K, 1).expand(K, N))
    check_each_plan(make(M, 1).expand(M, K), make().expand(K, N))
    check_each_plan(make(M + K - 1).unfold(0, K, 1), make(K, N))


@pytest.mark.parametrize("shape", [(), (1,), (N,), (M, 1), (1, N), (3, 1, 1), (3, 1, N)], ids=str)
def test_c_broadcasts(make, shape):
    check_each_plan(make(3, M, K), make(K, N), make(*shape), 1, 2)


@pytest.mark.parametrize(
    "batches", [((3,), ()), ((), (3,)), ((1,), (3,)), ((2, 1), (1, 3)), ((2, 3), (3,))], ids=str
)
def test_batches_broadcast(make, batches):
    check_each_plan(make(*batches[0], M, 21), make(*batches[1], 21, N), make(N))


def test_batches_with_no_single_stride(make, dtype, device):
    a, b, c = (make(3, 2, *sizes).transpose(0, 1) for sizes in [(M, K), (K, N), (M, N)])
    check_each_plan(a, b)
    check(a, b, c)
    out = torch.empty(3, 2, M, N, dtype=dtype, device=device).transpose(0, 1)
    assert_exact(gemm(a, b, c, out=out), reference(a, b, c))


@pytest.mark.parametrize("shape", [(0, M, N, K), (2, 0, N, K), (2, M, 0, K), (2, M, N, 0)], ids=str)
def test_empty(make, shape):
    batch, m, n, k = shape
    a, b = make(batch, m, k), make(batch, k, n)
    check(a, b)
    check(a, b, make(m, n), 2, 3)


def test_negative_views(make, dtype, device):
    operands = [make(M, K), make(K, N), make(M, N), torch.empty(M, N, dtype=dtype, device=device)]
    for index in range(4):
        a, b, c, out = (torch._neg_view(t) if i == index else t for i, t in enumerate(operands))
        check(a, b, c)
        assert_exact(gemm(a, b, c, out=out).resolve_neg(), reference(a, b, c))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(65537, 3, 5, 8), (1, 2, 8388616, 8), (1, 8388616, 2, 8)], ids=str
)
def test_extents_past_a_grid_axis(dtype, shape):
    needs_memory(8)
    batch, m, n, k = shape
    check_each_plan(integers(batch, m, k, dtype=dtype), integers(batch, k, n, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("large", ["a", "result"])
def test_over_two_to_the_31_elements(large, odd):
    needs_memory(24)
    m, n, k = (2**19 + 8, 24, 4096 + odd) if large == "a" else (2**19 + 8, 4096 + odd, 24)
    assert max(m * n, m * k) > 2**31
    a = torch.randint(-3, 4, (m, k), device="cuda", dtype=torch.int8).half()
    b = integers(k, n, dtype=torch.float16)
    result = gemm(a, b)
    for first in range(0, m, math.ceil(m / 16)):
        rows = slice(first, first + math.ceil(m / 16))
        assert torch.equal(result[rows], reference(a[rows], b))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_by_every_plan():
    """Ten rows, columns or matrices far apart span a huge operand, with little to compute."""
    needs_memory(24)
    far = 2**28 + 64
    memory = torch.empty(9 * far + 4096, dtype=torch.float64, device="cuda")
    assert 9 * far > 2**31

    def spread(tensor, dim, offset):
        strides = list(tensor.movedim(dim, 0).contiguous().movedim(0, dim).stride())
        strides[dim] = far
        return memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset).copy_(tensor)

    for dtype, dim in itertools.product([torch.float16, torch.float32, torch.float64], range(3)):
        shape = [10 if axis == dim else 16 for axis in range(3)]
        a = spread(integers(*shape, dtype=dtype), dim, 0)
        b = integers(shape[0], shape[2], shape[2], dtype=dtype)
        c, out = (spread(integers(*shape, dtype=dtype), dim, offset) for offset in (1024, 2048))
        expected, compact = reference(a, b, c), torch.empty(shape, dtype=dtype, device="cuda")
        is_wrong = functools.partial(lambda x, y: (x != y).any(), compact, expected)
        for precision in PRECISIONS if dtype == torch.float32 else [None]:
            check_plans(call_of(a, b, c, precision=precision), compact, is_wrong)
        for row in kernels():
            if row.dtype == dtype and runs_here(row):
                gemm(a, b, c, out=out.fill_(SENTINEL), kernel=row.name)
                assert torch.equal(out, expected), row.name
