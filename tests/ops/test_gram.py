"""gram, and the triangles that it and gemm compute."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import configure, enabled, explain, gemm, gram, routed
from cutlass_ops._ops.call import call_of
from support import (
    PRECISIONS,
    SENTINEL,
    assert_as_accurate,
    assert_exact,
    check_each_plan,
    check_plans,
    each_of,
    gemm_rows,
    integers,
    meta,
    needs_hopper,
    never_waiting,
    one_of_each_kind,
    reference,
    result_and_gradients,
    surrounded,
)

each_order = pytest.mark.parametrize("order", ["row", "col"])


@each_order
@pytest.mark.parametrize("shape", [(1, 9), (5, 3), (2, 2, 33, 130), (328, 200), (531, 75)], ids=str)
def test_each_plan_is_exact(device, dtype, order, shape):
    x = integers(*shape, dtype=dtype, device=device, order=order)
    c = integers(*shape[:-1], shape[-2], dtype=dtype, device=device)
    assert_exact(gram(x), reference(x, x.mT))
    assert_exact(gram(x, c, 2, 3), reference(x, x.mT, c, 2, 3))
    check_each_plan(x, x.mT)
    check_each_plan(x, x.mT, c, 2, 3)


@pytest.mark.gpu
@each_of(*gemm_rows())
def test_each_row_is_exact_over_several_waves(kernel):
    order = "col" if kernel.layouts[0] == "col" else "row"
    x, c = integers(2, 904, 136, dtype=kernel.dtype, order=order), integers(904, 904)
    wide = {"out_dtype": torch.float32} if kernel.dtype.itemsize == 2 else {}
    with configure(reserved_sms=torch.cuda.get_device_properties().multi_processor_count - 16):
        for added, options in [(None, {}), (None, wide), (c.to(kernel.dtype), wide)][not wide :]:
            check_each_plan(x, x.mT, added, kernel=kernel.name, **options)


@pytest.mark.gpu
@each_order
@pytest.mark.parametrize("shape", [(70, 3000), (200, 100), (1096, 4104)], ids=str)
def test_each_plan_is_exactly_symmetric_on_real_data(dtype, order, shape):
    x = integers(*shape, dtype=dtype, order=order).normal_()
    wide = torch.promote_types(dtype, torch.float32)
    out = torch.empty(shape[0], shape[0], dtype=wide, device="cuda")
    for precision in PRECISIONS if dtype == torch.float32 else [None]:
        call = call_of(x, x.T, alpha=1.1, out_dtype=wide, precision=precision)
        check_plans(call, out, lambda: (out != out.T).any() | (out == SENTINEL).any())


@pytest.mark.gpu
@one_of_each_kind()
@pytest.mark.parametrize("split_k", [1, 3])
def test_any_c_and_out(kernel, split_k):
    x = integers(300, 250, dtype=kernel.dtype, offset=1)
    options = {"kernel": kernel.name, "split_k": split_k}
    for shape in [(), (300,), (300, 1)]:
        check_each_plan(x, x.T, integers(*shape, dtype=kernel.dtype), **options)
    for placement in [{}, {"order": "col"}, {"step": 2}, {"offset": 1, "pad": 1}]:
        out = surrounded((300, 300), kernel.dtype, "cuda", SENTINEL, **placement)
        assert_exact(gemm(x, x.T, out=out, **options), reference(x, x.T))
        out.copy_(c := integers(300, 300, dtype=kernel.dtype))
        assert_exact(gemm(x, x.T, out, 2, 3, out=out, **options), reference(x, x.T, c, 2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(4096, 4096), (2056, 8192), (5, 1104, 1024), (5, 1100, 8192)], ids=str
)
def test_a_large_one_takes_a_triangle_in_gram_and_under_enable(shape):
    x = torch.randn(shape, device="cuda").bfloat16()
    plan = explain(x, x.mT)
    assert plan.triangular
    with never_waiting():
        result = gram(x)
    assert torch.equal(result, result.mT)
    assert_as_accurate([result], [x @ x.mT], [x.double() @ x.double().mT])
    routed(clear=True)
    with enabled(), torch.profiler.profile() as profile:
        assert torch.equal(x @ x.mT, result)
    assert [route.kernel for route in routed(clear=True)] == [plan.kernel]
    mirrored_apart = any("mirror_squares" in event.name for event in profile.events())
    assert mirrored_apart == (x.size(-2) % 8 != 0 or not plan.kernel.startswith("sm90"))


@pytest.mark.gpu
@pytest.mark.parametrize("has_c", [False, True])
def test_a_copy_in_passes(has_c):
    needs_hopper()
    x = integers(16384, 1024).T
    c = integers(1024, 1024) if has_c else None
    options = {"precision": "tf32", "kernel": "sm90_tf32_cooperative_128x256x32_rc"}
    assert explain(x, x.T, c, **options).passes > 1
    check_each_plan(x, x.T, c, **options)


@pytest.mark.gpu
def test_a_graph_replays_with_new_values():
    x, graph = integers(1500, 1024, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gram(x)
    x.copy_(integers(1500, 1024))
    graph.replay()
    assert_exact(result, reference(x, x.T))


@pytest.mark.parametrize("arch", [80, 90])
@settings(max_examples=20)
@given(st.integers(3000, 20000), st.integers(2048, 20000))
def test_a_triangle_is_planned_only_for_a_transpose(arch, m, k):
    # Unaligned rows are mirrored one element at a time, which only a longer K pays for.
    k += 8192 * (m % 8 != 0)
    x = meta(m + 1, k)
    assert explain(x[1:], x[1:].T, arch=arch).triangular
    assert not explain(x[1:], x[1:].T, arch=arch).kept_because
    assert not explain(x[1:], x[:-1].T, arch=arch).triangular
    assert not explain(x, meta(m + 1, k).T, arch=arch).triangular


@pytest.mark.parametrize(("m", "k"), [(10001, 16), (10001, 1024), (2049, 2048)])
def test_unaligned_rows_with_a_short_k_take_no_triangle(m, k):
    x = meta(m, k)
    assert not explain(x, x.T, arch=90).triangular


def test_a_partly_expanded_batch_takes_a_triangle_and_a_huge_c_does_not():
    x = meta(2, 1, 4096, 4096).expand(2, 3, 4096, 4096)
    assert explain(x, x.mT, arch=90).triangular
    x = meta(65536, 4096)
    assert explain(x, x.T, meta(65536), arch=90).workspace_bytes < 2**30


def test_views_of_one_tensor_that_are_no_transposes(device):
    x = integers(2, 300, 300, device=device)
    for a, b in [(x[0], x[0]), (x, x[:1].mT), (x[0, :150], x[0, ::2].T), (x[:1], x.mT)]:
        assert_exact(gemm(a, b), reference(a, b))


def test_edge_cases(device):
    x, c = integers(40, 9, device=device), integers(40, 40, device=device)
    assert gram(x[:0]).shape == (0, 0) and gram(x.expand(0, 40, 9)).shape == (0, 40, 40)
    assert_exact(gram(x[:, :0], c, beta=2), 2 * c)
    assert_exact(gram(x * torch.nan, c, alpha=0), c)
    assert_exact(gram(x, c * torch.nan, beta=0), reference(x, x.T))
    assert_exact(gram(torch._neg_view(x)), reference(x, x.T))
    assert_exact(gram(x.expand(3, 40, 9)), reference(x, x.T).expand(3, 40, 40))
    x[7, 2] = torch.nan
    assert_exact(gram(x), reference(x, x.T))


@each_order
def test_derivatives(device, order):
    x = integers(2, 5, 3, dtype=torch.float64, device=device, order=order).requires_grad_()
    c = torch.randn(5, dtype=torch.float64, device=device, requires_grad=True)
    function, modes = lambda x, c: gram(x, c, 1.5, -2), {"check_batched_grad": True}
    assert torch.autograd.gradcheck(function, (x, c), check_forward_ad=True, **modes)
    assert torch.autograd.gradgradcheck(function, (x, c), check_fwd_over_rev=True)


def test_the_gradient_is_one_product_and_as_accurate_as_torchs(device):
    x, grad = torch.randn(200, 300, device=device).bfloat16(), torch.randn(200, 200, device=device)
    with FlopCounterMode(display=False) as counter:
        ours = result_and_gradients(gram, [x], grad.bfloat16())
    assert counter.get_total_flops() == 2 * 2 * 200 * 200 * 300
    others = (
        result_and_gradients(lambda x: x @ x.T, [x], grad.bfloat16(), dtype)
        for dtype in (None, torch.float64)
    )
    assert_as_accurate(ours, *others)


def test_autocast(device):
    x = integers(20, 8, device=device).requires_grad_()
    c = torch.full((20,), 1 + 2**-12, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert gram(x, c, precision="ieee").dtype == torch.bfloat16
        assert gram(x.double()).dtype == torch.float64
        wide = gram(x, c, out_dtype=torch.float32)
    assert_exact(wide, reference(x, x.T, c))
    assert torch.autograd.grad(wide.sum(), x)[0].dtype == torch.float32


def test_vmap_and_tracing(device):
    x, c = integers(6, 3, 4, device=device), integers(3, 6, 6, device=device)
    each = x.transpose(0, 1)
    assert_exact(torch.vmap(gram, (1, 0))(x, c), reference(each, each.mT, c))
    assert_exact(torch.vmap(gram, (None, 0))(x[:, 0], c), reference(each[0], each[0].T, c))
    assert_exact(torch.fx.symbolic_trace(lambda x: gram(x, alpha=2))(each), 2 * gram(each))


def test_compile(device):
    x, c = (integers(30, n, device=device).clone().requires_grad_() for n in (7, 30))
    torch.library.opcheck(torch.ops.cutlass_ops._gram, (x, c, 2, 3, None, None, None))

    def function(x, c):
        return gram(x + 1, c, 2, 3)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    assert_exact(*(result_and_gradients(own, [x, c]) for own in (compiled, function)))


def test_bad_input():
    x = torch.ones(3, 4)
    for arguments, words in [
        ((x[0],), "at least 2 dimensions"),
        ((x, x), "does not broadcast"),
        ((x.int(),), "must be float16"),
        ((x, x.to("meta")), "c is on meta"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            gram(*arguments)
