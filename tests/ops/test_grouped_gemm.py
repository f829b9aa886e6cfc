"""`grouped_gemm` against a loop of `mm`."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import cutlass_ops
from cutlass_ops import explain, grouped_gemm
from cutlass_ops._ops.call import call_of
from support import (
    SENTINEL,
    assert_as_accurate,
    assert_exact,
    check_plans,
    counters_used_up,
    each_of,
    integers,
    meta,
    needs_hopper,
    needs_memory,
    never_waiting,
    ops_run_by,
    result_and_gradients,
    surrounded,
)

each_form = pytest.mark.parametrize("form", ["m", "k"])


def in_a_loop(a, b, offsets, bias=None):
    ends = itertools.accumulate(offsets.tolist(), max, initial=0)
    parts = [slice(*own) for own in itertools.pairwise(ends)]
    biases = [0] * len(parts) if bias is None else bias
    if b.dim() == 2:
        return torch.stack([a[:, own] @ b[own] + biases[at] for at, own in enumerate(parts)])
    products = [a[own] @ b[at] + biases[at] for at, own in enumerate(parts)]
    return torch.cat([*products, a.new_zeros(len(a[parts[-1].stop :]), b.size(2))])


def exactly(a, b, offsets, bias=None, out_dtype=None):
    wide = [None if own is None else own.double() for own in (a, b, bias)]
    return in_a_loop(*wide[:2], offsets, wide[2]).to(out_dtype or a.dtype)


def operands(form, sizes, rest=0, n=40, other=24, device="cuda", orders=None, **more):
    """`rest` more rows are in no group, and hold NaN. `other` is K or M, whichever is whole."""
    more = {"dtype": torch.bfloat16, "device": device} | more
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    used = sum(sizes)
    first, second = orders or (("row", "col") if form == "m" else ("col", "row"))
    if form == "m":
        a = integers(used + rest, other, order=first, **more)
        a[used:] = math.nan
        return a, integers(len(sizes), other, n, order=second, **more), offsets
    a = integers(other, used + rest, order=first, **more)
    b = integers(used + rest, n, order=second, **more)
    a[:, used:], b[used:] = math.nan, math.nan
    return a, b, offsets


def check_with_gradients(a, b, offsets, bias=None):
    grad = torch.randint_like(exactly(a, b, offsets), -2, 3)
    ours = result_and_gradients(
        lambda a, b, bias: grouped_gemm(a, b, offsets, bias=bias), [a, b, bias], grad
    )
    exact = result_and_gradients(
        lambda a, b, bias: in_a_loop(a, b, offsets, bias), [a, b, bias], grad, torch.float64
    )
    assert ours[0].is_contiguous()
    assert_exact(ours, [own.to(a.dtype) for own in exact])


@each_form
@pytest.mark.parametrize(
    "sizes",
    [[3, 0, 5, 0], [0, 0], [5, 7, 9, 11], [1], [300, 1, 0, 128, 65], [1, 0, 2, 3] * 500],
    ids=lambda sizes: str(sizes[:5]),
)
def test_groups_of_any_size_and_number(device, dtype, form, sizes):
    for rest in (0, 70):
        a, b, offsets = operands(form, sizes, rest, device=device, dtype=dtype)
        bias = integers(len(sizes), 40, dtype=dtype, device=device)
        check_with_gradients(a, b, offsets, bias if rest else None)


@each_form
@pytest.mark.parametrize("count", [31, 32, 33, 64])
def test_counts_around_what_a_warp_holds(device, form, count):
    for dtype in (torch.float16, torch.float32):
        inputs = operands(form, [2] * count, 3, device=device, dtype=dtype)
        assert_exact(grouped_gemm(*inputs), exactly(*inputs))


@each_form
@pytest.mark.parametrize(
    "placement", [{}, {"offset": 1}, {"pad": 1}, {"pad": 8}, {"step": 2}, {"gap": 1}], ids=str
)
def test_odd_widths_and_any_strides(device, form, placement):
    for orders in itertools.product(("row", "col"), repeat=2):
        for n, other in ((40, 24), (33, 7), (1, 1), (200, 131)):
            a, b, offsets = operands(form, [70, 0, 9], 5, n, other, device, orders, **placement)
            bias = integers(3, n, dtype=a.dtype, device=device, order=orders[0], **placement)
            check_with_gradients(a, b, offsets.repeat_interleave(2)[::2], bias)


@each_form
def test_a_float32_result(device, form):
    a, b, offsets = operands(form, [70, 0, 9], 5, device=device)
    for bias in (
        None,
        *(integers(3, 40, dtype=t, device=device) for t in (a.dtype, torch.float32)),
    ):
        result = grouped_gemm(a, b, offsets, bias=bias, out_dtype=torch.float32)
        assert_exact(result, exactly(a, b, offsets, bias, torch.float32))
    wide = partial(grouped_gemm, offsets=offsets, out_dtype=torch.float32)
    _, *grads = result_and_gradients(lambda a, b, bias: wide(a, b, bias=bias), [a, b, bias])
    assert [own.dtype for own in grads] == [a.dtype, a.dtype, torch.float32]


@each_form
def test_empty_extents(device, form):
    for n, other in ((0, 8), (8, 0)):
        a, b, offsets = operands(form, [3, 2], 1, n, other, device)
        check_with_gradients(a, b, offsets, integers(2, n, dtype=a.dtype, device=device))
    a, b, offsets = operands(form, [3], 0, device=device)
    none = grouped_gemm(a, b[:0] if form == "m" else b, offsets[:0])
    assert none.shape == ((3, 40) if form == "m" else (0, 24, 40)) and not none.any()


@each_form
@pytest.mark.parametrize("offsets", [[8, 4], [-1, 8], [8, 999], [2**31 - 1, -(2**31)]], ids=str)
def test_bad_offsets_are_raised_and_cut(device, dtype, form, offsets):
    a, b, _ = operands(form, [8, 8], device=device, dtype=dtype)
    check_with_gradients(a, b, torch.tensor(offsets, dtype=torch.int32, device=device))


@each_form
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_stays_in_its_group(device, form, value):
    a, b, offsets = operands(form, [5, 7, 9], device=device)
    clean = grouped_gemm(a, b, offsets)
    (a if form == "m" else a.T)[5:12] = value
    b[1 if form == "m" else slice(5, 12)] = value
    result, others = grouped_gemm(a, b, offsets), [4, 12] if form == "m" else [0, 2]
    assert_exact(result[others], clean[others])
    assert not result[5 if form == "m" else 1].isfinite().any()


def forms_of(kernel):
    if kernel.kind == "plain":
        return ["m", "k"]
    if kernel.kind not in ("pingpong", "cooperative") or kernel.dtype.itemsize != 2:
        return []
    return ["m"] if kernel.layouts[0] == "row" else ["k"] * (kernel.layouts[1] == "row")


@pytest.mark.gpu
@each_of(*filter(forms_of, cutlass_ops.kernels()))
def test_every_plan_of_every_row(kernel):
    """Clusters and tiles reach over the groups' ends, and there are several waves."""
    m, n, k = kernel.tile
    orders = None if kernel.kind == "plain" else kernel.layouts
    for form, cols in itertools.product(forms_of(kernel), (2 * n + 40, n - 3)):
        side = m if form == "m" else k
        sizes = [3, 0, side, 2 * side + 17, side - 1, 0] + [1, side + 16, 5 * side] * 7
        other = 3 * k + 8 if form == "m" else 2 * m + 24
        a, b, offsets = operands(
            form, sizes, side + 5, cols, other, "cuda", orders, dtype=kernel.dtype
        )
        bias = integers(len(sizes), cols, dtype=kernel.dtype)
        wide = torch.promote_types(kernel.dtype, torch.float32)
        for added, dtype in ((None, kernel.dtype), (bias, kernel.dtype), (bias, wide)):
            out = surrounded(
                (expected := exactly(a, b, offsets, added, dtype)).shape, dtype, "cuda", SENTINEL
            )
            wanted = surrounded(expected.shape, dtype, "cuda", SENTINEL).copy_(expected)
            call = call_of(a, b, added, out_dtype=dtype, kernel=kernel.name, offsets=offsets)
            check_plans(call, out, lambda: (out._base != wanted._base).any())  # noqa: B023


@each_form
def test_random_data_is_as_accurate_as_torchs_and_repeats(device, dtype, form):
    a, b, offsets = operands(form, [900, 0, 33, 2100], 0, 264, 520, device, dtype=dtype)
    inputs = [a.normal_(), b.normal_(), offsets]
    ours = result_and_gradients(grouped_gemm, inputs)
    assert_exact(ours, result_and_gradients(grouped_gemm, inputs))
    exact = result_and_gradients(in_a_loop, inputs, None, torch.float64)
    if dtype == torch.float64:
        return torch.testing.assert_close(ours, exact, rtol=0, atol=1e-11)
    assert_as_accurate(ours, result_and_gradients(in_a_loop, inputs), exact)


@pytest.mark.gpu
@each_form
def test_waves_that_sum_a_long_k_backward(form):
    inputs = operands(form, [1500, 700, 0, 2900], 9, 4104, 8200 if form == "m" else 1032)
    assert_exact(grouped_gemm(*inputs), exactly(*inputs))


@pytest.mark.gpu
def test_over_2_to_the_31_elements():
    needs_memory(12)
    rows, offsets = 2**21 + 77, torch.tensor([5, 2**21, 2**21 + 70], device="cuda").int()
    a, b = torch.ones(rows, 8, device="cuda").half(), integers(3, 8, 1032, dtype=torch.float16)
    result = grouped_gemm(a, b, offsets)
    assert_exact(result[[4, 2**21 - 1, -8]], b.sum(1))
    assert not result[-7:].any()
    sums = grouped_gemm(a.T, result, offsets, out_dtype=torch.float32)
    assert_exact(sums[2, 0], 70 * b[2].sum(0).float())


@pytest.mark.gpu
@each_form
def test_it_never_waits_and_never_reaches_torchs_products(dtype, form):
    inputs = operands(form, [70, 0, 9], dtype=dtype)
    with never_waiting():
        ran = ops_run_by(lambda: result_and_gradients(grouped_gemm, inputs))
    assert ran["cutlass_ops::_grouped"] >= 3 and not [name for name in ran if name.endswith("mm")]


@pytest.mark.gpu
@each_form
def test_a_graph_reads_the_offsets_that_the_kernel_before_it_wrote(dtype, form):
    a, b, offsets = operands(form, [900, 100, 2000], n=520, dtype=dtype)
    ends = torch.ones(3, 1, device="cuda")

    def run():
        # A product of ours, which lets the next kernel start early.
        bits = cutlass_ops.gemm(ends, ends.new_ones(1, 1), kernel="sm70_f32_direct")
        return grouped_gemm(a, b, bits.view(torch.int32)[:, 0])

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [run(), run()]
    for values in ([900, 1000, 3000], [0, 0, 0], [2999, 3000, 3000], [1, 2, 3]):
        ends.copy_(offsets.copy_(torch.tensor(values)).view(torch.float32)[:, None])
        graph.replay()
        assert_exact(results, [exactly(a, b, offsets)] * 2)


@pytest.mark.gpu
@each_form
def test_on_a_few_sms_and_with_no_counter_to_draw_from(form):
    needs_hopper()
    inputs = operands(form, [900, 0, 100, 2000], 300, 520, 264)
    expected = exactly(*inputs)
    with cutlass_ops.configure(
        reserved_sms=torch.cuda.get_device_properties().multi_processor_count - 4
    ):
        assert_exact(grouped_gemm(*inputs), expected)
        product = partial(grouped_gemm, *inputs)
        with counters_used_up(product), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = grouped_gemm(*inputs)
    graph.replay()
    assert_exact(result, expected)


@each_form
def test_derivatives_of_every_order_and_mode(device, form):
    a, b, offsets = operands(form, [2, 0, 3], 0, 3, 2, device, dtype=torch.float64)
    inputs = [
        own.clone().requires_grad_() for own in (a, b, torch.randn_like(a[:1, :1].expand(3, 3)))
    ]

    def run(a, b, bias):
        return grouped_gemm(a, b, offsets, bias=bias)

    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs)
    of_b = torch.func.grad(lambda b: run(a, b, None).sum())(b)
    assert_exact(of_b, result_and_gradients(run, [a, b, None])[2])


def test_a_weights_gradient_has_its_layout_and_a_frozen_one_has_none(device):
    a, b, offsets = operands("m", [70, 9], device=device)
    assert result_and_gradients(grouped_gemm, [a, b, offsets])[2].mT.is_contiguous()
    with FlopCounterMode(display=False) as counter:
        grouped_gemm(a.clone().requires_grad_(), b, offsets).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 79 * 24 * 40)


@each_form
def test_compile_opcheck_and_autocast(device, form):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(grouped_gemm, fullgraph=True, dynamic=True, backend=counter)
    for sizes in ([70, 0, 9], [2, 300, 1]):
        a, b, offsets = operands(form, sizes, n=105, device=device)
        inputs = [a.clone(), b.clone(), offsets]
        expected = result_and_gradients(grouped_gemm, inputs)
        assert_exact(result_and_gradients(compiled, inputs), expected)
    assert counter.frame_count == 1
    leaves = [own.requires_grad_() for own in inputs[:2]]
    torch.library.opcheck(torch.ops.cutlass_ops._grouped.default, (*leaves, offsets))
    cast = torch.autocast(device, torch.bfloat16)(grouped_gemm)
    result, *grads = result_and_gradients(cast, inputs, None, torch.float32)
    assert_exact([result, *grads], [expected[0], *(own.float() for own in expected[1:])])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, ends: (a, b, ends.long()), "offsets must be a dense vector of torch.int32"),
        (lambda a, b, ends: (a, b, ends[:1]), "b has 2 groups but offsets has 1"),
        (lambda a, b, ends: (a, b, ends.to("meta")), "offsets is on meta"),
        (lambda a, b, ends: (a[None], b, ends), r"must be \(T, K\) and \(G, K, N\)"),
        (lambda a, b, ends: (a[:, 1:], b, ends), "cannot be multiplied"),
        (lambda a, b, ends: (a.float(), b, ends), "a is torch.float32 but b is torch.bfloat16"),
        (lambda a, b, ends: (a, b, [3, 8]), "offsets must be a tensor, not list"),
    ],
)
def test_bad_input(device, change, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        grouped_gemm(*change(*operands("m", [3, 5], device=device)))


def test_a_bad_bias_or_kernel(device):
    inputs = operands("m", [3, 5], device=device)
    with pytest.raises(RuntimeError, match=r"bias has shape \[40\], but must have \[2, 40\]"):
        grouped_gemm(*inputs, bias=inputs[1][0, 0])
    with pytest.raises(RuntimeError, match=r"takes no groups in M|needs CUDA tensors"):
        grouped_gemm(*inputs, kernel="sm70_bf16_direct")


def test_explain():
    offsets = meta(64, dtype=torch.int32)
    for dtype, arch, kinds in [
        (torch.float16, 90, ("pingpong", "cooperative")),
        (torch.float32, 90, ("plain",)),
        (torch.bfloat16, 80, ("plain",)),
    ]:
        for rows in (1, 65536):
            x, weights = meta(rows, 2048, dtype=dtype), meta(64, 768, 2048, dtype=dtype)
            for a, b in ((x, weights.mT), (x[:, :768], weights), (x.T, x)):
                plan = explain(a, b, offsets=offsets, arch=arch)
                assert plan.kernel.split("_")[2] in kinds and 0 < plan.tile_share <= 1
                assert (plan.repack, plan.split_k, plan.workspace_bytes) == ((), 1, 0)
    work = explain(meta(65536, 2048), meta(64, 2048, 2048), offsets=offsets, arch=90)
    assert work.floor_us == explain(meta(65536, 2048), meta(2048, 2048), arch=90).floor_us
    assert "it takes no groups in M" in work.cannot_run.values() and not work.kept_because
