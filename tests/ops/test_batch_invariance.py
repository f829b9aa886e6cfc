"""configure(batch_invariant=True): a row's bits depend only on that row and the weights."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_ops
from cutlass_ops import configure, enabled, explain, gemm, kernels, routed
from cutlass_ops._native import BUILD, native
from cutlass_ops._ops.call import call_of
from support import (
    PRECISIONS,
    assert_as_accurate,
    assert_exact,
    check_plans,
    integers,
    matmul_setting,
    meta,
    needs_hopper,
    reference,
    result_and_gradients,
    surrounded,
)

BY_NAME = {kernel.name: kernel for kernel in kernels()}
MOST_ROWS = 8192


@pytest.fixture(autouse=True)
def _invariant():
    routed(clear=True)
    with configure(batch_invariant=True):
        yield


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def assert_same_bits(result, expected, note=""):
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(*(own.flatten().view(torch.uint8) for own in (result, expected))), note


def is_on():
    return explain(meta(16, 1 << 16), meta(1 << 16, 16), arch=90).split_k == 1


def test_the_setting_nests_and_reaches_other_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_on()))
    thread.start(), thread.join()
    with pytest.raises(KeyError), configure(batch_invariant=False):
        seen.append(is_on())
        raise KeyError
    with configure(reserved_sms=2):
        assert [*seen, is_on()] == [True, False, True]


def test_a_bad_setting_changes_nothing():
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        configure(batch_invariant="no")
    with pytest.raises(ValueError, match="reserved_sms"):
        configure(batch_invariant=False, reserved_sms=-1)
    assert is_on()


@pytest.mark.skipif(BUILD["cuda"] is None, reason="needs a build with kernels")
def test_more_ops_are_overridden_only_while_both_switches_are_on():
    def dump():
        return [torch._C._dispatch_dump(f"aten::{op}") for op in ("mv", "dot", "linear")]

    before = dump()
    with enabled():
        assert all(now != then for now, then in zip(dump(), before, strict=True))
        with configure(batch_invariant=False):
            assert dump() == before
        assert dump() != before
    assert dump() == before


def way_of_summing(plan):
    kernel = BY_NAME[plan.kernel]
    assert (plan.split_k, plan.stream_k, plan.passes) == (1, 0, 1)
    if kernel.dtype.itemsize == 2 and kernel.arch >= 80:
        assert kernel.kind != "streaming"
        return "16 at a time", plan.fused
    wgmma = kernel.kind in ("pingpong", "cooperative")
    return wgmma or kernel.kind, kernel.precision, kernel.precision == "tf32x3" and plan.swap


@pytest.mark.parametrize("arch", [70, 75, 80, 89, 90, 120])
@settings(max_examples=15)
@given(st.data())
def test_the_way_of_summing_does_not_depend_on_m_on_any_gpu(arch, data):
    dtype = data.draw(st.sampled_from([torch.half, torch.bfloat16, torch.float32, torch.float64]))
    n, k = (data.draw(st.integers(1, 300) | st.sampled_from([4096, 14336])) for _ in range(2))
    options = {"activation": data.draw(st.sampled_from([None, "gelu"])), "arch": arch}
    if dtype == torch.float32:
        options["precision"] = data.draw(st.sampled_from(PRECISIONS))
    b = meta(n, k, dtype=dtype).T
    plans = [explain(meta(m, k, dtype=dtype), b, **options) for m in (1, 3, 64, 700, MOST_ROWS)]
    assert len(set(map(way_of_summing, plans))) == 1
    assert not any(plan.kept_because for plan in plans)


def test_slow_float64_cores_are_not_used_for_float32():
    call = call_of(*(meta(512, 512, dtype=torch.float32) for _ in range(2)))
    plans = call.candidates_on_card(90, "NVIDIA H20", 78, 8)
    assert {BY_NAME[plan.fields()["kernel"]].kind for plan in plans} == {"simt"}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(17, 256, 4100), (70, 91, 133), (300, 264, 256)], ids=str)
def test_every_plan_and_layout_gives_the_same_bits(dtype, shape):
    m, n, k = shape
    a, b, c = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype), randn(n, dtype=dtype)
    wide = torch.promote_types(dtype, torch.float32)
    out = torch.empty(m, n, dtype=wide, device="cuda")
    for precision in PRECISIONS if dtype == torch.float32 else [None]:
        options = {"alpha": 1.1, "beta": 1.2, "out_dtype": wide, "precision": precision}
        expected = gemm(a, b, c, **options)
        for left in (a, a.T.contiguous().T):
            for right in (b, b.T.contiguous().T):
                call = call_of(left, right, c, **options)
                check_plans(call, out, lambda expected=expected: (out != expected).any())


@pytest.mark.gpu
@pytest.mark.parametrize("math", ["f32_simt", "f64_simt3x", "f64_mma", "tf32_mma", "tf32x3_mma"])
def test_the_kernels_of_other_gpus_agree_among_themselves(math):
    rows = [row for row in kernels() if f"_{math}_" in row.name and row.built and row.arch < 90]
    a, b = randn(300, 1003, dtype=rows[0].dtype), randn(1003, 72, dtype=rows[0].dtype)
    expected, out = gemm(a, b, kernel=rows[0].name)[-5:], a.new_empty(5, 72)
    for row in rows:
        check_plans(call_of(a[-5:], b, kernel=row.name), out, lambda: (out != expected).any())


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["row", "1x128"])
@pytest.mark.parametrize("fast_sums", [False, True])
def test_every_fp8_plan_gives_the_same_bits(scaling, fast_sums):
    needs_hopper()
    a, a_scale = cutlass_ops.quantize(randn(200, 1100), scaling=scaling)
    b, b_scale = cutlass_ops.quantize(randn(520, 1100), scaling=scaling.replace("1x", "128x"))
    c, out = randn(520, dtype=torch.float32), torch.empty(200, 520, device="cuda")
    expected = cutlass_ops.scaled_gemm(a, b.T, a_scale, b_scale.T, c, out_dtype=out.dtype)
    scaled = native.Scaled(a_scale, b_scale.T, fast_sums)
    call = call_of(a, b.T, c, out_dtype=out.dtype, scaled=scaled)
    check_plans(call, out, lambda: (out != expected).any())


def test_long_sums_of_int8_keep_their_slices():
    a, b = meta(4, 1 << 18, dtype=torch.int8), meta(8, 1 << 18, dtype=torch.int8).T
    assert explain(a, b, arch=90).split_k > 1


@functools.cache
def layers_and_rows(width, hidden, dtype):
    """Each layer takes rows of `x`, and the numbers that those rows have in it."""
    x, bias = randn(MOST_ROWS, width, dtype=dtype), randn(hidden, dtype=dtype)
    gate_up = randn(4, 2 * hidden, width, dtype=dtype) / width**0.5
    downs = randn(4, width, hidden, dtype=dtype) / hidden**0.5
    (gate, up), down = gate_up[0].chunk(2), downs[0]
    weights, ids = randn(MOST_ROWS, 4).softmax(1).topk(4)

    def grouped(x, numbers):
        groups, order = ids[numbers, 0].sort()
        offsets = torch.searchsorted(groups, torch.arange(4, device="cuda"), right=True).int()
        return cutlass_ops.grouped_gemm(x[order], gate_up.mT, offsets)[order.argsort()]

    def gradient(x, numbers):
        layer = functools.partial(cutlass_ops.gated_mlp, gate=gate, up=up, down=down)
        return result_and_gradients(layer, [x], x)[1]

    layers = {
        "gemm": lambda x, _: gemm(x, gate.T, bias, 1.1, 1.2),
        "routed": lambda x, _: F.linear(F.linear(x, gate, bias), down),
        "linear": lambda x, _: cutlass_ops.linear(x, gate, bias, activation="gelu"),
        "mlp": lambda x, _: cutlass_ops.mlp(x, gate, bias, down, None),
        "gated_mlp": lambda x, _: cutlass_ops.gated_mlp(x, gate, up, down),
        "gradient": gradient,
        "grouped_gemm": grouped,
        "experts": lambda x, own: cutlass_ops.experts(x, gate_up, downs, ids[own], weights[own]),
    }
    if dtype == torch.bfloat16:
        layers["fp8"] = lambda x, _: cutlass_ops.gated_mlp(x, gate, up, down, fp8=True)
    return layers, x


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (4096, 14336, torch.bfloat16),
        (768, 512, torch.bfloat16),
        (1001, 77, torch.float16),
        (520, 264, torch.float32),
        (100, 37, torch.float64),
    ],
    ids=str,
)
@settings(max_examples=12)
@given(st.data())
def test_a_row_keeps_its_bits_wherever_it_is(sizes, data):
    layers, x = layers_and_rows(*sizes)
    count = data.draw(st.integers(2, 300) | st.integers(2, MOST_ROWS) | st.just(MOST_ROWS))
    places = [0, data.draw(st.integers(0, count - 1)), count - 1]
    numbers = torch.randperm(MOST_ROWS, device="cuda")[:count]
    placement = {"offset": data.draw(st.sampled_from([0, 0, 1, 4]))}
    rows = surrounded((count, x.size(1)), x.dtype, "cuda", torch.nan, **placement).copy_(x[numbers])
    # The batch runs as in training, and the lone rows as in sampling.
    with enabled():
        for name, layer in layers.items():
            batch = layer(rows.detach().requires_grad_(), numbers)
            for place in places:
                own = numbers[place : place + 1]
                assert_same_bits(layer(x[own], own), batch[place].detach(), (name, count, place))
    assert all(route.kernel for route in routed(kept=True))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("n", "k"), [(512, 8192), (77, 1001)])
def test_each_way_to_write_the_product(dtype, mode, n, k):
    x, w, bias = randn(3, 40, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n, dtype=dtype)
    row, plain = x[1, 7], gemm(x.flatten(0, 1), w.T)[47]
    biased = gemm(x.flatten(0, 1), w.T, bias)[47]
    with enabled(), mode(), matmul_setting("allow_fp16_accumulation", True):
        without_bias = [
            row @ w.T,
            w @ row,
            torch.mv(w, row, out=w.new_empty(n)),
            torch.mm(row[None], w.T, out=w.new_empty(0)),
            F.linear(row, w),
            F.linear(x, w)[1, 7],
            torch.bmm(x, w.T.expand(3, k, n))[1, 7],
            torch.einsum("btk,nk->btn", x, w)[1, 7],
            torch.cat([row[:1], row])[1:] @ w.T,
            torch.stack([row @ own for own in w[:8]]),
        ]
        with_bias = [
            F.linear(row, w, bias),
            F.linear(x, w, bias)[1, 7],
            F.linear(x[:, 7:8], w, bias)[1],
            F.linear(x.transpose(0, 1), w, bias)[7, 1],
            torch.addmv(bias, w, row),
            torch.addmv(bias, w, row, out=w.new_empty(0)),
            bias.clone().addmv_(w, row),
            torch.baddbmm(bias, x, w.T.expand(3, k, n))[1, 7],
        ]
    for results, expected in ((without_bias, plain), (with_bias, biased)):
        for place, result in enumerate(results):
            assert_same_bits(result, expected[: result.numel()], place)
    routes = routed(kept=True)
    assert all(route.kernel for route in routes) and {"mv", "dot"} <= {own.op for own in routes}


@pytest.mark.gpu
def test_routed_vectors_keep_torchs_shapes_derivatives_and_errors():
    w, x, bias = integers(5, 7), integers(7), integers(5)
    calls = [
        (torch.mv, [w, x]),
        (torch.dot, [x, x]),
        (functools.partial(torch.addmv, alpha=2, beta=3), [bias[0], w, x]),
        (torch.mv, [w[:1], x]),
        (torch.mv, [w[:, :0], x[:0]]),
        (F.linear, [integers(4, 3, 7).transpose(0, 1), w, bias]),
        (F.linear, [integers(0, 3, 7), w, bias]),
        (F.linear, [integers(4, 3, 7).bfloat16().transpose(0, 1), w.bfloat16(), bias]),
    ]
    expected = [result_and_gradients(*call) for call in calls]
    with enabled():
        assert_exact([result_and_gradients(*call) for call in calls], expected)
        assert_exact(torch.mv(w.cfloat(), x.cfloat()).real, expected[0][0])
        assert_exact(torch.addmv(bias, w, x, out=w.new_empty(0)), expected[0][0] + bias)
        for function, arguments in [(torch.mv, (w, bias)), (torch.dot, (x, bias))]:
            with pytest.raises(RuntimeError, match="size"):
                function(*arguments)


@pytest.mark.gpu
def test_a_very_long_dot_product_stays_with_torch():
    x = randn(1 << 24)
    with enabled():
        assert x.dot(x).item() == pytest.approx(x.double().square().sum().item(), rel=2**-8)
    assert [route.kernel for route in routed(kept=True)] == [None]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 4096, 14336), (64, 64, 1 << 16), (700, 300, 1000)], ids=str)
def test_float32_is_as_exact_as_without_the_mode(shape):
    needs_hopper()
    m, n, k = shape
    a, b, c = (randn(*own, dtype=torch.float32) for own in [(m, k), (k, n), (m, n)])
    ours = gemm(a, b, c, 1.1, 1.2)
    with configure(batch_invariant=False):
        usual = gemm(a, b, c, 1.1, 1.2)
    assert_as_accurate([ours], [usual], [reference(a, b, c, 1.1, 1.2, torch.float64)])
