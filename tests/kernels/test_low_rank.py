"""A low-rank term joins a product's sums, with segments and with epilogues."""

import pytest
import torch

import cutlass_ops
from cutlass_ops._ops.call import call_of
from menu.rows import MENU
from support import SENTINEL, assert_exact, each_of, fused, integers, ops_run_by, surrounded

ROWS = {row.name: row for row in MENU if row.takes_low_rank}


def operands(m, widths, depths, rank, dtype, order="col", device="cuda"):
    def make(*shape, **placement):
        return integers(*shape, dtype=dtype, device=device, **placement).clamp_(-1, 1)

    a = [make(m, k, pad=8 * i) for i, k in enumerate(depths)]
    b = [make(k, n, order=order, pad=8) for k in depths for n in widths]
    return a, b, [make(m, rank, pad=8), make(rank, sum(widths), order=order)]


def sums_of(a, b, low_rank):
    product = torch.cat(a, 1).double() @ torch.cat(b, int(len(a) == 1)).double()
    return product + low_rank[0].double() @ low_rank[1].double()


def check_each_plan(kernel, given, expected, **options):
    a, b, low_rank = given
    call = call_of(a, b, low_rank=low_rank, kernel=kernel.name, **options)
    for plan in call.candidates_on_gpu(0):
        out = surrounded(expected[0].shape, expected[0].dtype, "cuda", SENTINEL)
        assert plan.fields()["fused"]
        assert_exact(call.run(plan, out), expected, plan.fields())
        assert (out.fill_(SENTINEL)._base == SENTINEL).all()


@pytest.mark.gpu
@each_of(*(row for row in cutlass_ops.kernels() if row.name in ROWS and not row.variant))
def test_each_plan_of_a_plain_product(kernel):
    rows, cols, _ = kernel.tile
    for m, widths, depths, rank, options in (
        (1, [8], [8], 8, {}),
        (rows + 21, [cols + 40], [200, 16, 840], 136, {}),
        (rows + 21, [cols + 40], [840], 64, {"split_k": 3}),
        (20 * rows + 5, [3 * cols, cols, cols + 40], [200], 64, {}),
        (20 * rows + 5, [2 * cols + 72], [72], 24, {"out_dtype": torch.float32}),
    ):
        given = operands(m, widths, depths, rank, kernel.dtype, kernel.layouts[1])
        dtype = options.get("out_dtype", kernel.dtype)
        c = integers(m, sum(widths), dtype=dtype)
        check_each_plan(kernel, given, [(sums_of(*given) + c).to(dtype)], c=c, **options)


@pytest.mark.gpu
@each_of(*(row for row in cutlass_ops.kernels() if row.name in ROWS and row.fuses))
def test_each_plan_with_an_epilogue(kernel):
    entry, (rows, cols, _) = ROWS[kernel.name].epilogue, kernel.tile
    for m, n, rank in ((1, 8, 8), (rows + 21, cols + 40, 136), (30 * rows + 5, 5 * cols + 72, 64)):
        given = operands(m, [n] * entry.accumulators, [72], rank, kernel.dtype, kernel.layouts[1])
        inputs = [integers(m, n, dtype=kernel.dtype) for _ in entry.inputs]
        accumulators = sums_of(*given).chunk(entry.accumulators, 1)
        exact = torch.ops.cutlass_ops._epilogue(
            entry.name, accumulators, [own.double() for own in inputs], "relu"
        )
        options = {"epilogue": entry.name, "activation": "relu", "inputs": inputs}
        check_each_plan(kernel, given, [own.to(kernel.dtype) for own in exact], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 100, 4096])
def test_it_fuses_unasked_and_in_waves_that_sum_k_backward(m):
    if not any(row.built and row.name in ROWS for row in cutlass_ops.kernels()):
        pytest.skip("needs a build for Hopper")
    a, b, (low_a, low_b) = given = operands(m, [2048], [8200, 4096], 64, torch.bfloat16)
    assert_exact(fused(a, b, low_a=low_a, low_b=low_b), [sums_of(*given).bfloat16()])
    assert not ops_run_by(lambda: fused(a, b, low_a=low_a, low_b=low_b))["cutlass_ops::gemm"]


@pytest.mark.parametrize(("widths", "depths"), [([21], [13]), ([5, 16], [13]), ([24], [16, 5])])
def test_what_no_kernel_takes_at_once(device, dtype, widths, depths):
    a, b, (low_a, low_b) = given = operands(37, widths, depths, 3, dtype, device=device)
    bias = integers(sum(widths), dtype=dtype, device=device)
    found = fused(a, b, bias=bias, low_a=low_a, low_b=low_b)
    assert_exact(found, [(sums_of(*given) + bias).to(dtype)])


def test_derivatives_and_bad_shapes():
    a, b, low_rank = operands(3, [4, 4], [5], 2, torch.float64, device="cpu")

    def run(low_a, low_b):
        return fused(a, b, "gate", activation="silu", low_a=low_a, low_b=low_b)[0]

    assert torch.autograd.gradcheck(run, [own.clone().requires_grad_() for own in low_rank])
    with pytest.raises(RuntimeError, match=r"low-rank term of shapes \[3, 2\] and \[2, 4\]"):
        run(low_rank[0], low_rank[1][:, :4])
    with pytest.raises(RuntimeError, match="low_a with low_b"):
        run(low_rank[0], None)
