"""Operands in several tensors: side by side along N, or added up along K."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cutlass_ops
from cutlass_ops._ops.call import call_of
from menu.rows import MENU
from support import (
    SENTINEL,
    assert_exact,
    each_of,
    fused,
    integers,
    meta,
    needs_hopper,
    ops_run_by,
    reference,
    surrounded,
)

NAMES = {row.name for row in MENU if row.most_segments > 1}
each_row = each_of(*(row for row in cutlass_ops.kernels() if row.name in NAMES))


def along_k(m, n, depths, dtype, device="cuda", order="row"):
    """Each segment has strides of its own, and NaN all around it."""
    make = partial(integers, dtype=dtype, device=device)
    a = [make(m, k, pad=8 * i) for i, k in enumerate(depths)]
    return a, [make(k, n, order=order, pad=16 * i) for i, k in enumerate(depths)]


def along_n(m, widths, k, dtype, device="cuda", order="col"):
    make = partial(integers, dtype=dtype, device=device)
    return [make(m, k)], [make(k, n, order=order, pad=8 * i) for i, n in enumerate(widths)]


def whole(a, b, bias=None):
    return reference(torch.cat(a, 1), torch.cat(b, int(len(a) == 1)), bias)


def check_each_plan(a, b, bias, **forced):
    expected, call = whole(a, b, bias), call_of(a, b, bias, **forced)
    plans = call.candidates_on_gpu(0)
    for plan in plans:
        out = surrounded(expected.shape, expected.dtype, "cuda", SENTINEL)
        call.run(plan, out)
        assert plan.fields()["fused"] and torch.equal(out, expected), plan.fields()
        assert (out.fill_(SENTINEL)._base == SENTINEL).all()
    return [plan.fields() for plan in plans]


@pytest.mark.gpu
@each_row
def test_each_plan_along_k(kernel):
    rows, cols, _ = kernel.tile
    for m, n, depths in (
        (1, 8, (8, 8)),
        (rows + 21, cols + 40, (200, 16, 840)),
        (40 * rows + 5, 5 * cols + 72, (72, 128)),
    ):
        operands = along_k(m, n, depths, kernel.dtype, order=kernel.layouts[1])
        for bias in (None, integers(n, dtype=kernel.dtype)):
            check_each_plan(*operands, bias, kernel=kernel.name)
    operands = along_k(rows + 21, cols + 40, (200, 16, 840), kernel.dtype, order=kernel.layouts[1])
    assert {
        plan["split_k"] for plan in check_each_plan(*operands, None, kernel=kernel.name, split_k=3)
    } == {3}


@pytest.mark.gpu
@each_row
def test_each_plan_along_n(kernel):
    rows = kernel.tile[0]
    for m, cols in ((rows + 21, kernel.widths[0]), (30 * rows + 5, kernel.widths[-1])):
        for widths in ((3 * cols, cols, cols + 40), (cols, 8)):
            operands = along_n(m, widths, 200, kernel.dtype, order=kernel.layouts[1])
            check_each_plan(
                *operands, integers(sum(widths), dtype=kernel.dtype), kernel=kernel.name
            )


@pytest.mark.gpu
def test_waves_that_sum_k_backward():
    needs_hopper()
    a, b = along_k(4096, 2048, (8200, 16, 4096), torch.bfloat16)
    assert_exact(fused(a, b), [whole(a, b)])
    assert "cutlass_ops::gemm" not in ops_run_by(lambda: fused(a, b))


@pytest.mark.gpu
@each_of(
    *(
        row
        for row in cutlass_ops.kernels()
        if row.name in NAMES and row.fuses and row.layouts[1] == "col"
    )
)
def test_with_an_epilogue(kernel):
    cols = kernel.tile[1]
    for a, b in (
        along_k(300, 264, (136, 16), kernel.dtype, order="col"),
        along_n(300, (cols, 72), 136, kernel.dtype),
    ):
        run = partial(fused, a, b, "activate", activation="relu", saves=1, kernel_name=kernel.name)
        assert_exact(run(), [whole(a, b).relu(), whole(a, b)])
        assert "cutlass_ops::gemm" not in ops_run_by(run)


def test_segments_that_no_kernel_takes_at_once(device, dtype):
    a, b = along_k(37, 24, (16, 24), dtype, device)
    shifted = integers(24, 24, dtype=dtype, device=device, offset=1)
    for operands in (
        along_k(37, 21, (13, 8, 5), dtype, device),
        along_k(5, 8, (0, 0), dtype, device),
        along_n(37, (5, 16, 3), 13, dtype, device),
        (a, [b[0], shifted]),
        (a, [b[0], b[1].T.contiguous().T]),
        ([a[0], a[1][:1].expand(37, -1)], b),
    ):
        bias = integers(whole(*operands).size(1), dtype=dtype, device=device)
        assert_exact(fused(*operands, bias=bias), [whole(*operands, bias)])


@pytest.mark.gpu
def test_a_rows_bits_do_not_follow_the_number_of_rows():
    for depths in ((1024, 512), (1020, 512)):
        a, b = (
            [torch.randn(own.shape, device="cuda").bfloat16() for own in side]
            for side in along_k(3000, 512, depths, torch.bfloat16)
        )
        with cutlass_ops.configure(batch_invariant=True):
            first, *others = (
                fused([own[:rows] for own in a], b)[0][0] for rows in (1, 2, 130, 3000)
            )
        assert_exact(others, [first] * 3)


@pytest.mark.parametrize(
    "operands", [partial(along_k, 3, 4, (5, 2)), partial(along_n, 3, (4, 2), 5)]
)
def test_derivatives_flops_and_the_fake_kernel(device, operands):
    a, b = operands(torch.float64, device)
    with FlopCounterMode(display=False) as counter:
        fused(a, b)
    assert counter.get_total_flops() == 2 * 3 * sum(own.numel() for own in b)
    leaves = [own.clone().requires_grad_() for own in (*a, *b)]
    assert torch.autograd.gradcheck(lambda *own: fused(own[: len(a)], own[len(a) :])[0], leaves)
    torch.library.opcheck(
        torch.ops.cutlass_ops._product.default,
        (leaves[: len(a)], leaves[len(a) :], None, "linear", []),
    )


def test_selection_fits_tiles_to_the_segments_or_else_says_that_it_does_not_fuse():
    def plan_of(*widths, arch=90):
        return cutlass_ops.explain(meta(8192, 896), [meta(n, 896).T for n in widths], arch=arch)

    assert plan_of(896, 128, 128).fused and 128 % plan_of(896, 128, 128).tile[1] == 0
    for plan in (plan_of(900, 128), plan_of(896, 128, arch=80)):
        assert not plan.fused and "each segment is a product of its own" in plan.reason


@pytest.mark.parametrize(("invariant", "rank"), [(True, 0), (False, 24)])
def test_segments_that_no_tile_fits_run_apart_where_fusing_comes_first(invariant, rank):
    low_rank = [meta(60, rank), meta(64, rank).T] if rank else ()
    call = call_of([meta(60, 64)], [meta(n, 64).T for n in (32, 16, 16)], low_rank=low_rank)
    with cutlass_ops.configure(batch_invariant=invariant):
        assert not call.candidates_on_arch(90)[0].fields()["fused"]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([(4, 8)], [(8, 8)] * 4, "up to 3 segments"),
        ([(4, 8)] * 2, [(8, 8)] * 3, "a one or as many"),
        ([(4, 8), (5, 8)], [(8, 8)] * 2, r"segments of shapes \[5, 8\] and \[8, 8\] do not go"),
        ([(4, 8)], [(8, 8), (7, 8)], "do not go with the first"),
        ([(4, 8)], [(8, 0), (8, 8)], "a segment is empty"),
    ],
)
def test_bad_segments(a, b, message):
    with pytest.raises(RuntimeError, match=message):
        cutlass_ops.explain([meta(*own) for own in a], [meta(*own) for own in b], arch=90)
