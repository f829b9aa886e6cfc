"""Products whose M or K ends at a bound on the device, on each row that takes one."""

import math

import pytest
import torch

import cutlass_ops
from cutlass_ops._ops.call import call_of
from menu.rows import MENU
from support import SENTINEL, assert_exact, each_of, integers, reference, surrounded

ops = torch.ops.cutlass_ops


def rows_for(grouped):
    """Only `gemm` takes a bound, so the 8-bit rows have none."""
    names = {row.name for row in MENU if row.grouped == grouped and not row.variant}
    rows = [row for row in cutlass_ops.kernels() if row.name in names]
    return each_of(*(row for row in rows if row.dtype.itemsize > 1))


def bound_of(end):
    return torch.tensor([end], dtype=torch.int32, device="cuda")


@pytest.mark.gpu
@rows_for("in_m")
@pytest.mark.parametrize("slices", [1, 5])
def test_each_plan_along_m(kernel, slices):
    rows, cols, _ = kernel.tile
    m, n = 40 * rows + 5, 5 * cols + 8
    a, b = (
        integers(m, 712, dtype=kernel.dtype),
        integers(712, n, dtype=kernel.dtype, order=kernel.layouts[1]),
    )
    c, bound = integers(n, dtype=kernel.dtype), bound_of(0)
    expected = reference(a, b, c, dtype=torch.float32)
    call = call_of(
        a, b, c, out_dtype=torch.float32, kernel=kernel.name, split_k=slices, bound=bound
    )
    for plan in call.candidates_on_gpu(0):
        for end in (-3, 1, 23 * rows + 1, m + 9):
            bound.fill_(end)
            out = surrounded((m, n), torch.float32, "cuda", SENTINEL)
            call.run(plan, out)
            assert torch.equal(out[: max(end, 0)], expected[: max(end, 0)]), (end, plan.fields())
            assert (out[max(end, 0) + 4 * rows :] == SENTINEL).all(), (end, plan.fields())


@pytest.mark.gpu
@rows_for("in_k")
def test_each_plan_along_k(kernel):
    rows, cols, _ = kernel.tile
    m, n = 30 * rows + 8, 5 * cols + 8
    for end in (1, 129, 900):
        a, b = (
            integers(m, 900, dtype=kernel.dtype, order="col"),
            integers(900, n, dtype=kernel.dtype),
        )
        b[end:] = 0
        expected = reference(a, b)
        a[:, math.ceil(end / 128) * 128 :] = math.nan
        call = call_of(a, b, kernel=kernel.name, bound=bound_of(end), bounds_k=True)
        for plan in call.candidates_on_gpu(0):
            out = surrounded((m, n), kernel.dtype, "cuda", SENTINEL)
            assert torch.equal(call.run(plan, out)[0], expected), (end, plan.fields())


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
@pytest.mark.parametrize("forced", [False, True])
def test_adding_and_a_kernel_that_takes_no_bound(out_dtype, forced):
    a, b = (
        integers(3000, 500, dtype=torch.bfloat16, order="col"),
        integers(500, 256, dtype=torch.bfloat16),
    )
    b[100:], a[:, 128:] = 0, math.nan
    first = integers(3000, 256, dtype=out_dtype or a.dtype).contiguous()
    kernel = "sm70_bf16_direct" if forced else None
    for end in (0, 100):
        ops._bounded_product(out := first.clone(), a, b, out, bound_of(end), True, kernel)
        assert_exact(out, reference(a[:, :end], b[:end], first, dtype=out_dtype))
    with pytest.raises(RuntimeError, match="a bound is one int32"):
        ops._bounded_product(out, a, b, None, bound_of(1).long(), True)
