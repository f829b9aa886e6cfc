"""`scaled_gemm` with offsets, and the marked scales of a weight's gradient. All is exact."""

import itertools
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import explain, kernels, scaled_gemm
from cutlass_ops._native import native
from cutlass_ops._ops.call import call_of
from support import (
    E4M3,
    E5M2,
    SENTINEL,
    assert_exact,
    check_plans,
    each_of,
    integers,
    meta,
    needs_hopper,
    never_waiting,
    ops_run_by,
    restored,
    surrounded,
)

ALL, BLOCK = 1 << 40, 128
# How many values share a scale, along M or N and along K, in a and in b.
RECIPES = {
    "tensor": ((ALL, ALL), (ALL, ALL)),
    "row": ((1, ALL), (1, ALL)),
    "strips by squares": ((1, BLOCK), (BLOCK, BLOCK)),
    "squares by squares": ((BLOCK, BLOCK), (BLOCK, BLOCK)),
    "strips": ((1, BLOCK), (1, BLOCK)),
}
SIZES = [0, 5, 128, 130, 0, 121, 256, 3, 4, 300]
each_form = pytest.mark.parametrize("form", ["m", "k"])
each_row = each_of(*(row for row in kernels() if row.dtype == E4M3))


def operand(batch, outer, k, spans, dtype, device):
    shape = [-(-size // span) for size, span in zip((outer, k), spans, strict=True)]
    values = torch.randint(-3, 4, (*batch, outer, k + -k % 16), device=device).to(dtype)[..., :k]
    return values, torch.randint(-1, 2, (*batch, *shape), device=device).exp2()


def problem(form, recipe, device, sizes=SIZES, spare=37, outer=200, n=264, dtypes=(E4M3, E4M3)):
    """a, b, their scales and the offsets."""
    m, k = (sum(sizes) + spare, outer)[:: 1 if form == "m" else -1]
    a, a_scale = operand((), m, k, RECIPES[recipe][0], dtypes[0], device)
    b, b_scale = operand([len(sizes)] * (form == "m"), n, k, RECIPES[recipe][1], dtypes[1], device)
    offsets = torch.tensor(sizes, dtype=torch.int32, device=device).cumsum(0, dtype=torch.int32)
    return a, b.mT, a_scale, b_scale.mT, offsets


def exactly(a, b, a_scale, b_scale, offsets, bias=None):
    extent, a = a.size(3 - b.dim()), restored(a, a_scale)
    ends = list(itertools.accumulate([0, *offsets.clamp_max(extent).tolist()], max))
    added = a.new_zeros(len(offsets), 1) if bias is None else bias
    parts = list(enumerate(itertools.starmap(slice, itertools.pairwise(ends))))
    if b.dim() == 2:
        return torch.stack([a[:, own] @ restored(b, b_scale)[own] + added[at] for at, own in parts])
    result = a.new_zeros(extent, b.size(2))
    for at, own in parts:
        result[own] = a[own] @ restored(b[at], b_scale[at]) + added[at]
    return result


def check_each_plan(call, expected):
    out, wanted = (surrounded(expected.shape, expected.dtype, "cuda", SENTINEL) for _ in "12")
    wanted.copy_(expected)
    check_plans(call, out, lambda: (out._base != wanted._base).any())


def check(inputs, bias=None, dtype=torch.bfloat16, **forced):
    a, b, *scales, offsets = inputs
    expected, options = exactly(*inputs, bias).to(dtype), {"out_dtype": dtype, "offsets": offsets}
    assert_exact(scaled_gemm(a, b, *scales, bias, **options, **forced), expected)
    if forced:
        check_each_plan(
            call_of(a, b, bias, scaled=native.Scaled(*scales), **options, **forced), expected
        )


@each_form
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("narrow", [E4M3, torch.int8], ids=str)
def test_groups_of_any_size(device, form, recipe, narrow):
    inputs = problem(form, recipe, device, dtypes=(narrow, narrow))
    check(inputs)
    check(inputs, integers(len(SIZES), 264, device=device), torch.float32)
    check([own.mT.contiguous().mT for own in inputs[:4]] + [inputs[4]], dtype=torch.float16)


@each_row
@each_form
@pytest.mark.gpu
def test_each_plan_of_each_row(kernel, form):
    for recipe in RECIPES:
        if recipe != "strips" or kernel.tile[1] <= BLOCK:
            check(problem(form, recipe, "cuda"), kernel=kernel.name)
    bias = integers(len(SIZES), 523, dtype=torch.bfloat16)
    inputs = problem(form, "strips by squares", "cuda", SIZES, 0, 515, 523, (E5M2, E4M3))
    check(inputs, bias, kernel=kernel.name)
    many = torch.randint(400, (70,)).tolist()
    check(problem(form, "strips by squares", "cuda", many, n=512), kernel=kernel.name)


@each_form
@pytest.mark.parametrize("recipe", ["row", "strips by squares"])
def test_nan_stays_in_its_group(device, form, recipe):
    a, b, a_scale, b_scale, offsets = inputs = problem(form, recipe, device, spare=200)
    expected = exactly(*inputs).bfloat16()
    along_t = [a] if form == "m" else [a.T, b]
    for own in along_t:
        own[5:133], own[sum(SIZES) :] = math.nan, math.nan
    expected[slice(5, 133) if form == "m" else 2] = math.nan
    if form == "m":
        a_scale[sum(SIZES) :], b_scale[0] = math.nan, math.nan
    assert_exact(scaled_gemm(*inputs[:4], offsets=offsets), expected)
    nothing = scaled_gemm(a, b, a_scale * math.nan, b_scale * math.nan, offsets=offsets * 0)
    assert not nothing.any()


@each_form
def test_offsets_out_of_order_and_empty_extents(device, form):
    *inputs, offsets = problem(form, "strips by squares", device)
    offsets[1], offsets[5], offsets[8] = -7, 100, 1 << 30
    check([*inputs, offsets])
    for changes in ({"sizes": [0, 0], "spare": 0}, {"outer": 0}, {"n": 0}):
        check(problem(form, "tensor", device, **changes))


def test_one_scale_for_all_groups_and_integers_with_none(device):
    a, b, a_scale, b_scale, offsets = problem("m", "row", device, dtypes=(torch.int8,) * 2)
    for shared in (b_scale[:1], b_scale[0, 0, 0]):
        expected = exactly(a, b, a_scale, shared.expand_as(b_scale), offsets).bfloat16()
        fp8 = a.to(E4M3), b.to(E4M3)
        assert_exact(scaled_gemm(*fp8, a_scale, shared, offsets=offsets), expected)
    expected = exactly(a, b, torch.ones_like(a_scale), torch.ones_like(b_scale), offsets).int()
    assert_exact(scaled_gemm(a, b, None, None, offsets=offsets, out_dtype=torch.int32), expected)


@each_form
@pytest.mark.gpu
def test_a_graph_replays_with_new_offsets_on_8_bit_kernels(form):
    needs_hopper()
    *inputs, offsets = problem(form, "strips by squares", "cuda")
    with never_waiting():
        ran = ops_run_by(lambda: scaled_gemm(*inputs, offsets=offsets))
    assert "aten::_to_copy" not in ran
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = scaled_gemm(*inputs, offsets=offsets)
    offsets.copy_(offsets // 2)
    graph.replay()
    assert_exact(result, exactly(*inputs, offsets).bfloat16())


@each_row
@pytest.mark.gpu
@pytest.mark.parametrize("grouped", [False, True])
def test_columns_have_their_own_scales_where_a_square_is_marked(kernel, grouped):
    a, b, a_scale, own, offsets = problem("k", "strips", "cuda", outer=300, n=600)
    is_marked = torch.rand(len(own), 5, device="cuda") < 0.4
    shared = own[:, ::BLOCK].repeat_interleave(BLOCK, 1)[:, :600]
    b_scale = torch.where(is_marked.repeat_interleave(BLOCK, 1)[:, :600], own, shared)
    b_scale[:, ::BLOCK] *= 1 - 2 * is_marked.float()
    whole = torch.tensor([a.size(1)], device="cuda")
    expected = exactly(a, b, a_scale, b_scale, offsets if grouped else whole).squeeze(0).bfloat16()
    options = {"offsets": offsets} if grouped else {}
    scaled = native.Scaled(a_scale, b_scale, marked=True)
    call = call_of(a, b, out_dtype=torch.bfloat16, kernel=kernel.name, scaled=scaled, **options)
    check_each_plan(call, expected)


@each_form
def test_compile_flops_and_explain(form):
    *inputs, offsets = problem(form, "strips by squares", "cpu")
    compiled = torch.compile(scaled_gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    with FlopCounterMode(display=False) as counter:
        expected = scaled_gemm(*inputs, offsets=offsets)
    assert_exact(compiled(*inputs, offsets=offsets), expected)
    assert counter.get_total_flops() == 2 * inputs[0].numel() * 264
    a, b, a_scale, b_scale, offsets = (own.to("meta") for own in (*inputs, offsets))
    plan = explain(a, b, a_scale=a_scale, b_scale=b_scale, offsets=offsets)
    assert "fp8" in plan.kernel


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(9, 256), (3, 256, 8), (9, 1), (1, 8)], "a matrix for each group"),
        ([(9, 256), (3, 256, 8), (9, 1), (2, 1, 8)], "a matrix for each group"),
        ([(9, 256), (3, 256, 8), (9, 1), (3, 3, 8)], "does not suit an operand"),
        ([(9, 256), (4, 256, 8), (9, 1), ()], "b has 4 groups but offsets has 3"),
        ([(3, 9, 256), (256, 8), (), ()], "a must be a matrix"),
    ],
)
def test_errors_name_their_cause(shapes, message):
    dtypes = E4M3, E4M3, torch.float32, torch.float32
    given = [meta(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    with pytest.raises(RuntimeError, match=message):
        scaled_gemm(*given, offsets=meta(3, dtype=torch.int32))
