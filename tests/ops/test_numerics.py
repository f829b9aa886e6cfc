"""Scalars, special values, precision and rounding."""

import functools
import math

import pytest
import torch

from cutlass_ops import explain, gemm, kernels
from support import (
    PRECISIONS,
    assert_exact,
    check,
    check_each_plan,
    each_plan,
    integers,
    needs_hopper,
    reference,
    runs_here,
)


@pytest.fixture
def make(dtype, device):
    return functools.partial(integers, dtype=dtype, device=device)


def test_a_factor_that_rounds_to_zero_hides_nan(make, dtype):
    a, b, c = make(40, 88), make(88, 72), make(40, 72)
    without_c, without_a = gemm(a, b, c * math.nan, 1, 1e-50), gemm(a * math.nan, b, c, -1e-50)
    if dtype == torch.float64:
        assert without_c.isnan().all() and without_a.isnan().all()
    else:
        assert_exact([without_c, without_a], [reference(a, b), c])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_beta_zero_does_not_read_c(make, poison):
    a, b = make(40, 88), make(88, 72)
    check_each_plan(a, b, make(40, 72).fill_(poison), 1, 0, expected=reference(a, b))


def test_alpha_zero_does_not_read_a(make):
    a, b, c = make(40, 88).fill_(math.nan), make(88, 72), make(40, 72)
    assert_exact(gemm(a, b, c, 0, 2), 2 * c)
    assert_exact(gemm(a, b, None, 0, math.inf), torch.zeros_like(c))


def test_alpha_scales_sums_before_they_are_rounded(device):
    a = torch.full((24, 1000), 100.0, dtype=torch.float16, device=device)
    check_each_plan(a, a.T[:, :16], None, 0.001, expected=a.new_full((24, 16), 10000))


def test_alpha_and_beta_keep_float64(device):
    ones = torch.ones(8, 8, dtype=torch.float64, device=device)
    check_each_plan(ones, ones, ones, 1 + 2**-40, 1 + 2**-41)


@pytest.mark.parametrize("order", ["row", "col"])
def test_an_infinity_reaches_its_own_row_only(make, order):
    a, b = make(40, 75, order=order), make(75, 72).abs_().add_(1)
    expected = reference(a, b)
    a[7, 0] = a[9, 74] = expected[7] = expected[9] = math.inf
    for precision in ["ieee", "tf32"] if a.dtype == torch.float32 else [None]:
        check_each_plan(a, b, expected=expected, precision=precision)


@pytest.mark.parametrize("split_k", [None, 2])
def test_partial_sums_are_wide(device, split_k):
    a = torch.full((8, 32768), 256.0, dtype=torch.float16, device=device)
    b = torch.ones(32768, 16, dtype=torch.float16, device=device)
    b[16384:] = -1
    check_each_plan(a, b, split_k=split_k, expected=a.new_zeros(8, 16))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_float32_result_keeps_every_bit(device, half):
    a, b = (integers(*shape, dtype=half, device=device) * 63 for shape in [(40, 88), (88, 72)])
    check(a, b, integers(40, 72, device=device) + 0.25, out_dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(200, 264, 520), (7, 9, 40000), (1, 1000, 1001)], ids=str)
def test_error_is_within_twice_torchs(dtype, shape):
    if dtype == torch.float64:
        pytest.skip("there is no wider reference")
    m, n, k = shape
    a, b = (
        torch.randn(m, k, dtype=dtype, device="cuda"),
        torch.randn(k, n, dtype=dtype, device="cuda"),
    )
    exact = a.double() @ b.double()
    allowed = 2 * (a @ b - exact).abs().max() + torch.finfo(dtype).eps * exact.abs().max()
    assert (gemm(a, b) - exact).abs().max() <= allowed


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("signs", [torch.positive, torch.abs])
@pytest.mark.parametrize("k", [64, 4096, 65536])
def test_the_error_of_a_float32_result_grows_with_the_length_of_a_slice(half, signs, k):
    a, b = (signs(torch.randn(s, device="cuda")).to(half) for s in [(300, k), (k, 300)])
    exact = a.double() @ b.double()
    rows = {row.kind: row.name for row in kernels() if row.dtype == half and runs_here(row)}
    for kind, kernel in [(None, None), *rows.items()]:
        if k > 256 and kind in ("packed", "shallow"):
            continue
        for split_k in (None, 1, 16):
            options = {"out_dtype": torch.float32, "kernel": kernel, "split_k": split_k}
            length = k / explain(a, b, **options).split_k
            error = (gemm(a, b, **options) - exact).abs().max()
            assert error <= (length + 32) * 2**-26 * exact.abs().max(), options


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize(
    "shape", [(300, 300, 4096), (403, 130, 16384), (1024, 1024, 4096)], ids=str
)
def test_a_float32_result_is_within_twice_torchs_error_where_slices_are_free(shape, order):
    needs_hopper()
    m, n, k = shape
    a, b = torch.randn(m, k, device="cuda").half(), torch.randn(n, k, device="cuda").half().T
    b, wide = b.contiguous() if order == "row" else b, {"out_dtype": torch.float32}
    exact = a.double() @ b.double()
    allowed = 2 * (torch.mm(a, b, **wide) - exact).abs().max() + 2**-23 * exact.abs().max()
    assert (gemm(a, b, **wide) - exact).abs().max() <= allowed


@pytest.mark.gpu
def test_every_plan_repeats_to_the_bit(dtype):
    a, b = (torch.randn(shape, dtype=dtype, device="cuda") for shape in [(72, 4104), (4104, 40)])
    for precision in PRECISIONS if dtype == torch.float32 else [None]:
        runs = (each_plan(a, b, precision=precision) for _ in range(2))
        for (plan, first), (_, second) in zip(*runs, strict=True):
            assert torch.equal(first, second), plan
    expected = gemm(a, b)
    torch.cuda.synchronize()
    results = [gemm(a, b, stream=torch.cuda.Stream()) for _ in range(100)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


SETTERS = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "matmul_precision": lambda: torch.set_float32_matmul_precision("high"),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "global_fp32_precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(params=SETTERS)
def allow_tf32(request):
    yield SETTERS[request.param]
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = "none"
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_the_plan_follows_torchs_tf32_setting(allow_tf32):
    a = torch.empty(2048, 2048, device="meta")
    assert "_f32_" in explain(a, a, arch=90).kernel
    allow_tf32()
    assert "_tf32_" in explain(a, a, arch=90).kernel
    assert "_f32_" in explain(a, a, arch=90, precision="ieee").kernel


@pytest.mark.gpu
def test_the_result_follows_torchs_tf32_setting(allow_tf32):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32 tensor cores")
    a, eye = torch.full((2048, 2048), 1 + 2**-15, device="cuda"), torch.eye(2048, device="cuda")
    assert_exact(gemm(a, eye), a)
    allow_tf32()
    assert_exact(gemm(a, eye), torch.ones_like(a))
    assert_exact(gemm(a, eye, precision="ieee"), a)
    assert_exact(gemm(a, eye, precision="tf32x3"), a)


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["row col", "row row", "col row", "col col"])
def test_batches_of_float32_in_each_precision(orders):
    first, second = orders.split()
    for m, n, k in [(136, 200, 264), (75, 91, 133)]:
        a, b = integers(2, m, k, order=first), integers(2, k, n, order=second)
        check_each_plan(a, b, integers(m, n), 2, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 4096, 65536])
@pytest.mark.parametrize("signs", [torch.positive, torch.abs])
def test_the_error_of_tf32x3_is_under_a_part_in_a_million(k, signs):
    a, b = (signs(torch.randn(256, k, device="cuda")) for _ in range(2))
    exact = a.double() @ b.double().T
    for row in kernels():
        if row.precision == "tf32x3" and runs_here(row):
            result = gemm(a, b.T, kernel=row.name, split_k=1)
            assert (result - exact).norm() < 1e-6 * exact.norm(), row.name


@pytest.mark.gpu
def test_tf32x3_keeps_an_infinity_or_nan_to_its_row_but_not_as_it_is():
    a, b = integers(40, 75), integers(75, 72).abs_().add_(1)
    expected = reference(a, b)
    a[7, 0], a[9, 74] = math.inf, math.nan
    others = [row for row in range(40) if row not in (7, 9)]
    for plan, result in each_plan(a, b, precision="tf32x3"):
        assert torch.equal(result[others], expected[others]), plan
        assert not result[7].isfinite().any() and result[9].isnan().all(), plan


def test_a_large_tf32x3_product_takes_its_own_kernel():
    a = torch.empty(4096, 4096, device="meta")
    for arch in (80, 90):
        assert "_tf32x3_" in explain(a, a.T, arch=arch, precision="tf32x3").kernel
