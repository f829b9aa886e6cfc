"""The settings of torch and NVIDIA that cuBLAS obeys."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_ops import enabled, explain, gemm, kernels, linear, mlp, routed
from support import assert_exact, each_plan, meta, no_split_k, run_python

each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
BY_NAME = {kernel.name: kernel for kernel in kernels()}
ROWS = [1, 2, 16, 17, 64, 65, 200, 1000, 2048]


@each_half
@pytest.mark.parametrize("arch", [70, 75, 80, 89, 90, 120])
@settings(max_examples=40)
@given(st.sampled_from([1, 1, 500]), *[st.integers(1, 300) | st.integers(1, 2**16)] * 3)
def test_no_plan_divides_k_when_torch_forbids_it(half, arch, batch, m, n, k):
    with no_split_k(half):
        plan = explain(meta(batch, m, k, dtype=half), meta(batch, k, n, dtype=half), arch=arch)
    assert (plan.split_k, plan.stream_k) == (1, 0)
    kernel = BY_NAME[plan.kernel]
    assert kernel.kind != "streaming" and "128x64x64_w64x64x32" not in kernel.name
    assert kernel.kind != "direct" or plan.tile[2] == 1


def test_the_setting_is_for_its_own_dtype_and_yields_to_a_forced_split():
    a, b = meta(17, 16384), meta(256, 16384).T
    with no_split_k(torch.float16):
        assert explain(a, b, arch=90).split_k > 1
    with no_split_k(torch.bfloat16):
        assert explain(a, b, arch=90, split_k=4).split_k == 4
        assert explain(a, b, arch=90).split_k == 1
    assert explain(a, b, arch=90).split_k > 1


@pytest.mark.gpu
@each_half
@pytest.mark.parametrize(
    "shape", [(17, 256, 16384), (70, 91, 133), (40, 24, 168), (300, 264, 256), (3, 5, 7)], ids=str
)
def test_every_plan_that_keeps_k_whole_gives_the_same_bits(half, shape):
    m, n, k = shape
    a, b, c = (torch.randn(s, device="cuda").to(half) for s in [(m, k), (n, k), (n,)])
    # A float32 result shows every bit of the sums.
    wide, scaled = {"out_dtype": torch.float32}, {"c": c, "alpha": 1.1, "beta": 1.2}
    for options in (wide, wide | scaled, scaled):
        with no_split_k(half):
            expected = gemm(a, b.T, **options)
            results = each_plan(a, b.T, **options)
            others = [str(plan) for plan, result in results if not torch.equal(result, expected)]
        assert not others, (list(options), len(others))


@pytest.mark.gpu
@each_half
@pytest.mark.parametrize(("n", "k"), [(256, 16384), (4096, 4096), (1001, 77), (8, 24)])
def test_a_row_keeps_its_bits_across_batch_sizes(half, n, k):
    x, w, bias = (torch.randn(s, device="cuda").to(half) for s in [(ROWS[-1], k), (n, k), (n,)])
    w /= k**0.5
    layers = [
        lambda x: F.linear(x, w),
        lambda x: F.linear(x, w, bias),
        lambda x: linear(x, w, bias, activation="gelu"),
        lambda x: mlp(x, w, bias, w.T, None),
    ]
    for layer in layers:
        layer(x[:17])
    routed(clear=True)
    with no_split_k(half), enabled(everything=True):
        for layer in layers:
            whole = layer(x)
            for rows in ROWS:
                assert_exact(layer(x[:rows]), whole[:rows], rows)
    assert sum(route.calls for route in routed(clear=True)) == 2 * (1 + len(ROWS))


def test_nvidias_override_outranks_each_way_to_allow_tf32():
    source = """
        import torch, cutlass_ops
        torch.set_float32_matmul_precision("high")
        a = torch.empty(2048, 2048, device="meta")
        for precision in [None, "tf32", "tf32x3"]:
            print(cutlass_ops.explain(a, a, arch=90, precision=precision).kernel)
    """
    for value, maths in [("0", ["f32"] * 3), ("1", ["tf32", "tf32", "tf32x3"])]:
        names = run_python(source, NVIDIA_TF32_OVERRIDE=value).stdout.split()
        assert [name.split("_")[1] for name in names] == maths


@pytest.mark.gpu
def test_nvidias_override_keeps_every_bit():
    source = """
        import torch, cutlass_ops
        torch.set_float32_matmul_precision("high")
        a, eye = torch.full((2048, 2048), 1 + 2**-15, device="cuda"), torch.eye(2048, device="cuda")
        with cutlass_ops.enabled(everything=True):
            assert torch.equal(a @ eye, a) and cutlass_ops.routed()
        assert torch.equal(cutlass_ops.gemm(a, eye), a)
    """
    run_python(source, NVIDIA_TF32_OVERRIDE="0")
