"""Selection on simulated devices, which needs no GPU."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_ops import configure, explain, kernels
from cutlass_ops._ops.call import call_of
from menu.rows import MENU
from support import meta

SHARED_KB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
BY_NAME = {kernel.name: kernel for kernel in kernels()}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

extents = st.one_of(
    st.integers(1, 300), st.integers(1, 1024).map(lambda x: 64 * x), st.integers(1, 2**24)
)


@st.composite
def matrices(draw, batch, rows, cols, dtype):
    step, pad, offset = (
        draw(st.sampled_from(values)) for values in [(1, 1, 1, 2, 0), (0, 0, 1, 8), (0, 0, 1, 4)]
    )
    by_column = draw(st.booleans())
    count, length = (cols, rows) if by_column else (rows, cols)
    pitch = length * step + pad
    buffer = meta(batch * count * pitch + offset + 1, dtype=dtype)
    stored = buffer.as_strided((batch, count, length), (count * pitch, pitch, step), offset)
    return stored.mT if by_column else stored


@pytest.mark.parametrize("arch", SHARED_KB)
@settings(max_examples=300)
@given(
    st.data(), st.sampled_from(DTYPES), st.sampled_from([1, 1, 3, 300]), extents, extents, extents
)
def test_every_problem_gets_a_kernel_that_fits(arch, data, dtype, batch, m, n, k):
    a, b = data.draw(matrices(batch, m, k, dtype)), data.draw(matrices(batch, k, n, dtype))
    precision = (
        data.draw(st.sampled_from(["ieee", "tf32", "tf32x3"])) if dtype == torch.float32 else None
    )
    plan = explain(a, b, arch=arch, precision=precision)
    kernel = BY_NAME[plan.kernel]

    assert kernel.dtype == dtype
    assert kernel.precision in ("ieee", precision)
    assert arch == 90 if kernel.arch == 90 else arch >= kernel.arch
    assert kernel.shared_bytes <= 1024 * SHARED_KB[arch]
    assert 1 <= plan.split_k <= k
    assert 0 < plan.tile_share <= 1 and 0 < plan.sm_share <= 1
    assert plan.cluster == (1, 1) or arch == 90
    seen = {"b": b.mT, "a": a.mT} if plan.swap else {"a": a, "b": b}
    for (name, operand), layout in zip(seen.items(), kernel.layouts, strict=True):
        if name not in plan.repack and layout in ("row", "col"):
            stored = operand if layout == "row" else operand.mT
            assert stored.size(2) == 1 or stored.stride(2) == 1
            assert stored.size(1) == 1 or stored.stride(1) % kernel.alignment == 0
            assert stored.storage_offset() % kernel.alignment == 0


@pytest.mark.parametrize(
    ("arch", "dtype", "family"),
    [
        (70, torch.float16, "sm70_f16_mma"),
        (75, torch.float16, "sm75_f16_mma"),
        (75, torch.float64, "sm70_f64_simt3x"),
        (80, torch.bfloat16, "sm80_bf16_mma_128x128"),
        (80, torch.float64, "sm80_f64_mma"),
        (86, torch.float16, "sm80_f16_mma"),
        (89, torch.float16, "sm80_f16_mma"),
        (89, torch.float64, "sm70_f64_simt3x"),
        (90, torch.bfloat16, "sm90_bf16"),
        (90, torch.float64, "sm90_f64_dmma"),
        (120, torch.bfloat16, "sm80_bf16_mma"),
    ],
)
def test_a_large_problem_gets_the_gpus_best_instructions(arch, dtype, family):
    a = meta(4096, 4096, dtype=dtype)
    assert explain(a, a.T, arch=arch).kernel.startswith(family)


@pytest.mark.parametrize("arch", [80, 90])
def test_views_that_a_kernel_can_read_are_not_copied(arch):
    view = meta(5000, 5000)[8:4104, 16:4112]
    for a in (view, view.T):
        for b in (view, view.T):
            assert explain(a, b, arch=arch).repack == ()


def test_only_the_unaligned_operand_is_repacked_and_only_once():
    a = meta(8192, 50257)
    plan = explain(a, meta(50257, 768), arch=90, split_k=1)
    assert plan.repack == ("a",)
    partial_sums = plan.stream_k * plan.tile[0] * plan.tile[1] * 4
    assert a.nbytes <= plan.workspace_bytes - partial_sums <= 1.01 * a.nbytes


def test_ten_times_the_rows_take_ten_times_the_memory():
    small, large = (explain(meta(m, 4097), meta(4097, 4096), arch=90) for m in (8192, 81920))
    assert large.workspace_bytes <= 10 * small.workspace_bytes


def test_a_deep_k_is_split():
    assert explain(meta(64, 2**20), meta(2**20, 64), arch=90).split_k > 32


def test_a_short_k_with_a_whole_c_takes_small_blocks():
    plan = explain(meta(20000, 32), meta(32, 3072), meta(20000, 3072), arch=90)
    assert BY_NAME[plan.kernel].kind == "shallow"
    deeper = explain(meta(20000, 264), meta(264, 3072), arch=90)
    assert "K up to 256" in deeper.cannot_run[plan.kernel]


def test_only_an_aligned_bias_is_priced_as_fused():
    a, b, bias = meta(8192, 64), meta(64, 512), meta(513)
    options = {"arch": 90, "kernel": "sm90_bf16_pingpong_64x128x64_rr"}
    aligned, *others = (explain(a, b, c, **options) for c in (bias[:-1], bias[1:], bias[0]))
    assert all(plan.estimated_us > aligned.estimated_us for plan in others)


def test_a_packed_kernel_may_take_whole_unaligned_rows():
    call = call_of(meta(6000, 10), meta(10, 571), kernel="sm70_bf16_packed_4x4x1")
    plans = [plan.fields() for plan in call.candidates_on_arch(90)]
    assert any(plan["tile"][1] == 571 and not plan["swap"] for plan in plans)


def test_no_product_needs_no_kernel():
    assert explain(meta(4, 0), meta(0, 4), arch=90).kernel is None
    assert explain(meta(4, 4), meta(4, 4), arch=90, alpha=0).kernel is None
    assert "ATen" in str(explain(torch.ones(4, 4), torch.ones(4, 4)))


def test_the_explanation_names_the_plan_and_its_runners_up():
    plan = explain(meta(1001, 1005), meta(1005, 1003), arch=90, split_k=2)
    for words in (plan.kernel, "a and b repacked", "K in 2 slices", "typical sm90", "runner-up"):
        assert words in str(plan)
    assert all(other.estimated_us >= plan.estimated_us for other in plan.runners_up)
    assert all(other.lost_because and other.lost_because in str(plan) for other in plan.runners_up)


def test_the_explanation_says_how_much_is_used_and_what_cannot_run():
    name = "sm80_bf16_mma_128x128x32_w64x64x32_rr"
    plan = explain(meta(192, 512), meta(512, 128), arch=80, kernel=name, split_k=1)
    assert (plan.tile_share, plan.sm_share) == (0.75, 2 / 108)
    assert "75% of each tile, 2% of the SMs" in str(plan)
    assert "needs sm90" in plan.cannot_run["sm90_bf16_pingpong_128x128x64_rr"]
    assert "K up to 256" in plan.cannot_run["sm80_bf16_packed_16x16x16"]
    assert name not in plan.cannot_run


def test_a_kernel_for_another_gpu_says_so():
    name = next(k.name for k in kernels() if k.arch == 90 and k.dtype == torch.bfloat16)
    with pytest.raises(RuntimeError, match="it needs sm90, and the GPU is sm80"):
        explain(meta(8, 8), meta(8, 8), arch=80, kernel=name)


def test_an_unknown_arch_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"one of \[70, 75, .*not 61"):
        explain(meta(8, 8), meta(8, 8), arch=61)


@pytest.mark.parametrize("arch", SHARED_KB)
@settings(max_examples=60)
@given(st.tuples(*[st.integers(1, 2000)] * 3), st.booleans(), st.booleans())
def test_no_aligned_view_is_copied(arch, eighths, a_by_column, b_by_column):
    m, n, k = (8 * extent for extent in eighths)
    a = meta(k, m, dtype=torch.half).T if a_by_column else meta(m, k, dtype=torch.half)
    b = meta(n, k, dtype=torch.half).T if b_by_column else meta(k, n, dtype=torch.half)
    plan = explain(a, b, arch=arch)
    assert plan.repack == ()
    partial_sums = plan.split_k * (m + 32) * (n + 32) * (plan.split_k > 1)
    shared_tiles = plan.stream_k * (plan.tile[0] * plan.tile[1] + 64)
    assert plan.workspace_bytes <= 4 * (partial_sums + shared_tiles)


def plan_on_card(a, b, name, sm_count=132, largest_cluster=8, **options):
    candidates = call_of(a, b, **options).candidates_on_card(90, name, sm_count, largest_cluster)
    return [candidate.fields() for candidate in candidates]


@pytest.mark.parametrize("name", ["NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA GH200 480GB"])
def test_float32_takes_the_float64_tensor_cores_of_a_card_known_for_them(name):
    a = meta(4096, 4096, dtype=torch.float32)
    assert "_f32_dmma_" in plan_on_card(a, a.T, name)[0]["kernel"]


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA H20-3e", "NVIDIA H800", "Unheard of"])
@settings(max_examples=60)
@given(st.sampled_from([1, 1, 300]), extents, extents, extents)
def test_float32_keeps_off_them_on_any_other_card(name, batch, m, n, k):
    a, b = meta(batch, m, k, dtype=torch.float32), meta(batch, k, n, dtype=torch.float32)
    assert "dmma" not in plan_on_card(a, b, name)[0]["kernel"]


@pytest.mark.parametrize(("sm_count", "largest"), [(1, 1), (2, 2), (12, 2), (12, 4), (24, 8)])
def test_no_plan_asks_for_more_than_a_share_of_the_gpu_has(sm_count, largest):
    plans = plan_on_card(meta(1288, 4104), meta(4104, 2056), "H100", sm_count, largest)
    assert max(m * n for m, n in (plan["cluster"] for plan in plans)) == largest
    assert max(plan["stream_k"] for plan in plans) <= sm_count


@pytest.mark.parametrize("split_k", [2**31, 2**63 - 1, 10**20])
def test_any_large_split_is_lowered_to_the_tiles_of_k(split_k):
    a = meta(64, 256)
    for kernel in (k for k in kernels() if k.dtype == a.dtype):
        plan = explain(a, a.T, arch=90, kernel=kernel.name, split_k=split_k)
        assert plan.split_k == -(-256 // plan.tile[2])


def test_a_workspace_too_large_to_count_is_still_too_large():
    a, b = meta(1, 1).expand(2**27, 2**31 - 1), meta(1, 1).expand(2**31 - 1, 2**27)
    assert explain(a, b, arch=90, split_k=2**31).workspace_bytes >= 2**56


def test_a_float32_result_takes_shorter_sums_where_they_cost_little():
    a, b = meta(300, 4096, dtype=torch.half), meta(4096, 300, dtype=torch.half)
    chosen, unsplit = (
        explain(a, b, arch=90, out_dtype=torch.float32, split_k=s) for s in (None, 1)
    )
    assert chosen.split_k >= 8
    assert chosen.estimated_us <= unsplit.estimated_us + 3
    assert "longer sums" in str(chosen)
    large = meta(4095, 4095)
    assert explain(large, large, arch=90, out_dtype=torch.float32).split_k == 1


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("sm90_bf16_pingpong_128x192x64_c2x1_rc", "sm90_bf16_pingpong_128x192x64_rc"),
        ("sm90_tf32_streamk_128x256x32_c2x1_cc", "sm90_tf32_streamk_128x256x32_cc"),
        ("sm70_f64_drect", "sm70_f64_direct"),
    ],
)
def test_an_unknown_kernel_is_an_error_that_suggests_the_nearest(name, nearest):
    a = meta(512, 512, dtype=BY_NAME[nearest].dtype)
    with pytest.raises(RuntimeError, match=f"no kernel is named '{name}'.*nearest is '{nearest}'"):
        explain(a, a, arch=90, kernel=name)


def layer_plan(m=8192, n=3072, k=768, *, backward=False, dtype=torch.bfloat16, **options):
    a = meta(m, k, dtype=dtype)
    b, c = (
        (a.new_empty(k, n), a.new_empty(m, n))
        if backward
        else (a.new_empty(n, k).T, a.new_empty(n))
    )
    return explain(a, b, c, backward=backward, **{"arch": 90, "activation": "gelu", **options})


@pytest.mark.parametrize("backward", [False, True])
def test_a_large_layer_fuses_on_hopper_alone(backward):
    plan = layer_plan(backward=backward)
    assert plan.fused and BY_NAME[plan.kernel].fuses
    assert ", fused" in str(plan) and "pointwise" not in plan.reason
    for other in (layer_plan(backward=backward, arch=80), layer_plan(n=3076, backward=backward)):
        assert not other.fused and not other.kept_because
        assert "pointwise step" in str(other) and ", fused" not in str(other)
    assert not layer_plan(activation=None).fused


def test_a_runner_up_that_does_not_fuse_says_so():
    plan = layer_plan()
    unfused = [other for other in plan.runners_up if not other.fused]
    assert unfused and all("is not fused" in other.lost_because for other in unfused)


@pytest.mark.parametrize("backward", [False, True])
def test_a_forced_row_fuses_if_it_can_unless_k_is_split(backward):
    layouts = ("row", "row" if backward else "col")
    for row in (row for row in kernels() if row.arch == 90 and row.dtype.itemsize == 2):
        if row.layouts == layouts:
            forced = {"k": 256, "backward": backward, "dtype": row.dtype, "kernel": row.name}
            # With few rows, another plan of the kernel may well be faster.
            plans = [layer_plan(**forced), layer_plan(8, **forced), layer_plan(split_k=2, **forced)]
            assert {plan.kernel for plan in plans} == {row.name}
            assert [plan.fused for plan in plans] == [row.fuses, row.fuses, False]


def test_only_several_waves_of_a_wgmma_kernel_draw_their_tiles():
    name, large, small = "sm90_bf16_pingpong_128x128x64_rr", meta(4096, 4096), meta(256, 256)
    assert "drawn from a counter" in str(explain(large, large, arch=90, kernel=name))
    assert not explain(small, small, arch=90, kernel=name).drawn
    assert explain(large, large, arch=90).drawn
    assert not explain(meta(512, 512), meta(512, 512), arch=90).drawn
    assert not explain(large, large, arch=80).drawn


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation.*'tanh'"),
        ({"backward": True}, "activation"),
        ({"activation": "gelu", "backward": True, "c": None}, "inputs"),
        ({"activation": "gelu", "alpha": 2}, "alpha"),
        ({"activation": "gelu", "beta": 2}, "beta"),
        ({"activation": "gelu", "out_dtype": torch.float32}, "dtype"),
    ],
)
def test_a_call_that_no_layer_makes_is_refused(device, options, message):
    a = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    with pytest.raises((ValueError, RuntimeError), match=message):
        explain(a, a, **{"c": a} | options)


@pytest.mark.parametrize("invariant", [False, True])
def test_hopper_never_chooses_a_row_that_its_build_leaves_out(invariant):
    spare, rng = {row.name for row in MENU if row.spare}, random.Random(0)

    def operand(batch, rows, cols, dtype):
        by_rows = rng.random() < 0.5
        return (
            meta(batch, rows, cols, dtype=dtype)
            if by_rows
            else meta(batch, cols, rows, dtype=dtype).mT
        )

    for _ in range(1500):
        m, n, k = (int(2 ** rng.uniform(0, 11)) * rng.choice([1, 8]) for _ in range(3))
        batch, dtype = rng.choice([1, 1, 7, 300]), rng.choice(DTYPES)
        with configure(batch_invariant=invariant):
            plan = explain(operand(batch, m, k, dtype), operand(batch, k, n, dtype), arch=90)
        assert plan.kernel not in spare, (batch, m, n, k, dtype)
