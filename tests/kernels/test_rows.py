"""Every built row of `gemm`, forced by name."""

import functools

import pytest
import torch

import cutlass_ops
from cutlass_ops._bench.accuracy import Yardstick
from cutlass_ops._measure.case import DTYPES, Case
from cutlass_ops._ops.call import call_of
from support import (
    SENTINEL,
    assert_only_out_written,
    check,
    check_each_plan,
    each_of,
    gemm_rows,
    integers,
    reference,
    surrounded,
)

pytestmark = pytest.mark.gpu


def for_rows(kind=None):
    return each_of(*(row for row in gemm_rows() if kind in (None, row.kind)))


def operands(kernel, m, n, k, batch=(), **placement):
    """In the kernel's own layouts, with aligned lines unless `placement` says otherwise."""

    def operand(rows, cols, order):
        aligned = {"pad": -(rows if order == "col" else cols) % 8}
        return integers(
            *batch, rows, cols, dtype=kernel.dtype, order=order, **(placement or aligned)
        )

    return operand(m, k, kernel.layouts[0]), operand(k, n, kernel.layouts[1])


def result_dtypes(kernel):
    return [kernel.dtype, torch.float32] if kernel.dtype.itemsize == 2 else [kernel.dtype]


def past_the_tile(kernel):
    m, n, k = kernel.tile
    return 2 * m + 24, 2 * n + 40, (3 if kernel.kind == "shallow" else 7) * k + 56


@for_rows()
def test_below_at_and_past_its_tile(kernel):
    m, n, k = kernel.tile
    below = (max(m - 1, 1), max(n - 3, 2), max(k - 5, 3))
    shapes = [(1, 1, 1), below, (m, n, k), (m + 1, n + 3, k + 5), past_the_tile(kernel)]
    for shape in shapes:
        a, b = operands(kernel, *shape)
        assert cutlass_ops.explain(a, b, kernel=kernel.name).kernel == kernel.name
        check_each_plan(a, b, kernel=kernel.name)


@each_of(*(row for row in gemm_rows() if row.kind in ("pingpong", "cooperative")))
def test_every_width_of_its_tile(kernel):
    """Each has a main loop of its own, and its own number of stages, all of which are filled. The
    result is stored by rows and by columns."""
    m, widest, k = kernel.tile
    run = set()
    for n in range(8, widest + 1, 8):
        a, b = operands(kernel, m + 24, n, 17 * k + 8)
        call = call_of(a, b, kernel=kernel.name, split_k=1)
        run |= {plan.fields()["tile"][1] for plan in call.candidates_on_gpu(0)}
        for dtype in result_dtypes(kernel):
            options = {"out_dtype": dtype, "kernel": kernel.name, "split_k": 1}
            check_each_plan(a, b, **options)
            check_each_plan(b.T, a.T, integers(m + 24, dtype=dtype), 1, -3, **options)
    assert run == set(kernel.widths)


@each_of(*(row for row in gemm_rows() if row.kind in ("pingpong", "cooperative")))
def test_slices_that_a_cluster_joins(kernel):
    m, n, k = kernel.tile
    for cols in (kernel.widths[0] - 3, 2 * n):
        a, b = operands(kernel, m + 24, cols, 8 * k - 8, batch=(2,))
        c = integers(2, m + 24, cols, dtype=kernel.dtype)
        plans = call_of(a, b, kernel=kernel.name, split_k=2).candidates_on_gpu(0)
        assert any(plan.fields()["joined"] for plan in plans) == (not kernel.variant)
        for split_k in (2, 4):
            check_each_plan(a, b, kernel=kernel.name, split_k=split_k)
            check_each_plan(a, b, c, 2, -3, kernel=kernel.name, split_k=split_k)
            check_each_plan(b.mT, a.mT, c[0, :, 0], kernel=kernel.name, split_k=split_k)


@for_rows()
def test_random_real_data(kernel):
    """Small integers would not show an operand or a sum that has lost bits."""
    own = {dtype: name for name, dtype in reversed(DTYPES.items())}[kernel.dtype]
    math = own if kernel.precision == "ieee" else kernel.precision
    a, b = (order if order == "col" else "row" for order in kernel.layouts)
    for c in ("none", "full"):
        case = Case("rows", kernel.name, math, own, 1, 1032, 776, 200, a, b, c)
        inputs = case.operands()
        with case.precision():
            yardstick = Yardstick(case, inputs)
        for split_k in (1, 2):
            result = cutlass_ops.gemm(*inputs, kernel=kernel.name, split_k=split_k, **case.options)
            assert yardstick.error(result) <= yardstick.allowed, (c, split_k)


@for_rows()
def test_more_tiles_than_the_gpu_has_room_for(kernel):
    a, b = operands(kernel, 3000, 3336, 136)
    c = integers(3000, 3336, dtype=kernel.dtype)
    check_each_plan(a, b, kernel=kernel.name)
    check_each_plan(a, b, c, 2, -3, kernel=kernel.name)


@pytest.mark.parametrize(
    "shape", [(264, 520, 4104), (1288, 2056, 1000), (2568, 2568, 520)], ids=str
)
@for_rows("streamk")
def test_a_partial_last_wave(kernel, shape):
    a, b = operands(kernel, *shape)
    plans = call_of(a, b, kernel=kernel.name).candidates_on_gpu(0)
    assert any(plan.fields()["stream_k"] > 0 for plan in plans)
    for split_k in (1, 2):
        check_each_plan(
            a, b, integers(shape[1], dtype=kernel.dtype), kernel=kernel.name, split_k=split_k
        )


@for_rows()
def test_each_kind_of_c(kernel):
    m, n, k = past_the_tile(kernel)
    a, b = operands(kernel, m, n, k)
    for out_dtype in result_dtypes(kernel):
        make = functools.partial(integers, dtype=out_dtype)
        whole = [make(m, n), make(m, n, order="col"), make(m, n, offset=1, pad=3)]
        for c in [
            *whole,
            make(n),
            make(n + 1)[1:],
            make(m, 1),
            make(),
            integers(m, n, dtype=kernel.dtype),
        ]:
            check_each_plan(a, b, c, 2, -3, out_dtype=out_dtype, kernel=kernel.name, split_k=1)


@for_rows()
def test_each_kind_of_out(kernel):
    m, n, k = past_the_tile(kernel)
    placements = [{}, {"order": "col"}, {"offset": 1}, {"pad": 1}, {"pad": 3}, {"step": 2}]
    for cols in (n, n - 3):
        a, b = operands(kernel, m, cols, k)
        for dtype in result_dtypes(kernel):
            for placement in placements:
                c = integers(m, cols, dtype=dtype)
                out = surrounded((m, cols), dtype, "cuda", SENTINEL, **placement).copy_(c)
                cutlass_ops.gemm(a, b, out, 2, -3, out=out, kernel=kernel.name, split_k=1)
                assert_only_out_written(out, reference(a, b, c, 2, -3, dtype), placement)


@for_rows()
def test_operands_that_it_cannot_read_in_place(kernel):
    for placement in ({"offset": 1}, {"pad": 1}, {"step": 2}):
        a, b = operands(kernel, 75, 91, 133, **placement)
        check_each_plan(a, b, kernel=kernel.name)
        check_each_plan(b.T, a.T, kernel=kernel.name)


@for_rows()
def test_batches_and_slices(kernel):
    m, n, k = past_the_tile(kernel)
    a, b = operands(kernel, m, n, k, batch=(3,))
    c = integers(3, m, n, dtype=kernel.dtype)
    for split_k in (1, 2, 3, 1000):
        check_each_plan(a, b, c, 2, -3, kernel=kernel.name, split_k=split_k)
    check(a[0], b, kernel=kernel.name)
    check(a, b[0], c[0], kernel=kernel.name)
