"""`torch._scaled_mm`, its second version and `torch._int_mm` under `enable()`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops import enabled, routed, tune
from support import E4M3, E5M2, assert_exact, integers, needs_hopper

pytestmark = pytest.mark.gpu
M, N, K = 256, 384, 1024


@pytest.fixture(autouse=True)
def _clean_slate():
    needs_hopper()
    routed(clear=True)


def operands(dtype=E4M3):
    return integers(M, K).to(dtype), integers(N, K).to(dtype).T


def powers(*shape):
    return torch.randint(-1, 2, shape, device="cuda").exp2()


def assert_routed(product, op, everything=True):
    expected = product()
    routed(clear=True)
    with enabled(everything):
        result = product()
    assert_exact(result, expected)
    assert result.stride() == expected.stride()
    (route,) = routed()
    assert (route.op, route.m, route.n, route.k) == (op, M, N, K) and "8_" in route.kernel


SCALES = {
    "tensor": lambda: (powers(), powers()),
    "row": lambda: (powers(M, 1), powers(1, N)),
    "strips by squares": lambda: (powers(K // 128, M).T, powers(N // 128, K // 128).T),
    "squares by strips": lambda: (powers(M // 128, K // 128), powers(K // 128, N)),
    "strips": lambda: (powers(K // 128, M).T, powers(K // 128, N)),
}


@pytest.mark.parametrize("recipe", SCALES)
def test_the_first_version(recipe):
    a, b = operands()
    product = partial(torch._scaled_mm, a, b, *SCALES[recipe](), out_dtype=torch.bfloat16)
    assert_routed(product, "_scaled_mm", everything=recipe != "row")
    assert_routed(lambda: product(out=torch.empty(M, N).cuda().bfloat16()), "_scaled_mm.out")
    if recipe in ("tensor", "row"):
        bias = integers(N, dtype=torch.bfloat16)
        assert_routed(partial(product, bias=bias, use_fast_accum=True), "_scaled_mm")
        assert_routed(
            partial(product.func, a.float().to(E5M2), *product.args[1:], **product.keywords),
            "_scaled_mm",
        )


@pytest.mark.parametrize(
    "kinds",
    [
        ("TensorWise", "TensorWise"),
        ("RowWise", "RowWise"),
        ("BlockWise1x128", "BlockWise128x128"),
        ("BlockWise128x128", "BlockWise1x128"),
        ("BlockWise1x128", "BlockWise1x128"),
    ],
    ids=str,
)
def test_the_second_version(kinds):
    scales = []
    for kind, outer, of_rows in zip(kinds, (M, N), ((M, 1), (1, N)), strict=True):
        scale = {
            "TensorWise": powers(1),
            "RowWise": powers(*of_rows),
            "BlockWise1x128": powers(K // 128, outer).T,
            "BlockWise128x128": powers(outer // 128, K // 128).T,
        }[kind]
        scales += [scale, getattr(F.ScalingType, kind)]
    assert_routed(partial(F.scaled_mm, *operands(), *scales), "_scaled_mm_v2")


def test_int_mm_is_exact():
    a, b = (torch.randint(100, 128, shape).char().cuda() for shape in ((M, K), (N, K)))
    assert_routed(partial(torch._int_mm, a, b.T), "_int_mm", everything=False)
    assert_routed(lambda: torch._int_mm(a, b.T, out=a.new_empty(M, N).int()), "_int_mm.out")


def test_an_fp8_result_stays_with_torch():
    product = partial(torch._scaled_mm, *operands(), powers() / 64, powers())
    expected = product()
    with enabled(True):
        assert_exact(product().float(), expected.float())
    (route,) = routed(kept=True)
    assert not route.kernel and "FP8 results" in route.reason


def test_strips_on_both_sides_stay_with_torch():
    with enabled():
        torch._scaled_mm(*operands(), *SCALES["strips"](), out_dtype=torch.bfloat16)
    (route,) = routed(kept=True)
    assert not route.kernel and "both sides" in route.reason


@pytest.mark.parametrize(
    ("recipe", "fast", "m", "k", "reason"),
    [
        ("block", False, 64, K, None),
        ("block", False, 256, K, None),
        ("block", False, 384, K, "waves"),
        ("block", False, 384, 4096, None),
        ("block", False, 768, 4096, "waves"),
        ("block", False, 2048, K, "waves"),
        ("block", False, 2048, 4096, None),
        ("block", False, 3072, 4096, "waves"),
        ("block", False, 4096, K, None),
        ("tensor", False, 64, K, "tensor scales"),
        ("tensor", False, 1024, K, "tensor scales"),
        ("tensor", False, 3584, K, "waves"),
        ("tensor", False, 4096, K, None),
        ("tensor", True, 64, K, "fast sums"),
        ("tensor", True, 4096, K, "fast sums"),
        ("row", False, 384, K, None),
        ("row", False, 768, K, "waves"),
        ("row", False, 3072, K, "waves"),
        ("row", False, 3584, K, None),
        ("row", True, 256, K, None),
        ("row", True, 768, K, "fast sums"),
    ],
)
def test_a_product_stays_with_torch_where_that_is_as_fast(recipe, fast, m, k, reason):
    n = 2048
    a, b = integers(m, k).to(E4M3), integers(n, k).to(E4M3).T
    scales = {
        "tensor": (powers(), powers()),
        "row": (powers(m, 1), powers(1, n)),
        "block": (powers(k // 128, m).T, powers(n // 128, k // 128).T),
    }[recipe]
    product = partial(
        torch._scaled_mm, a, b, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
    with enabled():
        result = product()
    (route,) = routed(kept=True)
    assert not route.kernel and reason in route.reason if reason else "8_" in route.kernel
    assert_exact(result, product())


@pytest.mark.parametrize(("recipe", "is_routed"), [("row", True), ("block", False)])
def test_decoding_with_a_wide_weight_is_routed_only_with_row_scales(recipe, is_routed):
    m, n = 64, 84 * 128
    a, b = integers(m, K).to(E4M3), integers(n, K).to(E4M3).T
    blocks = powers(K // 128, m).T, powers(n // 128, K // 128).T
    scales = (powers(m, 1), powers(1, n)) if recipe == "row" else blocks
    with enabled():
        torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16)
    (route,) = routed(kept=True)
    assert bool(route.kernel) == is_routed


def test_an_error_stays_torchs():
    a, b = operands()
    for arguments in [
        (a, b[16:], powers(), powers()),
        (a, b, powers(M + 1, 1), powers(1, N)),
        (a, b, powers().half(), powers()),
        (a.bfloat16(), b.bfloat16(), powers(), powers()),
    ]:
        with pytest.raises((RuntimeError, ValueError)) as theirs:
            torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)
        with enabled(), pytest.raises(theirs.type) as ours:
            torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)
        assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]
    assert not routed(kept=True)


def test_routed_8_bit_products_are_tuned(tmp_path):
    with enabled(True):
        torch._int_mm(*operands(torch.int8))
        torch._scaled_mm(*operands(), powers(), powers(), out_dtype=torch.bfloat16)
        torch.mm(*operands(torch.bfloat16))
    assert len(routed()) == 3 and len(tune(routed(), tmp_path / "tuning.json", budget_s=600)) == 3


@pytest.mark.parametrize("version", [1, 2])
def test_groups_of_rows(version):
    a, b = integers(M, K).to(E4M3), integers(3, N, K).to(E4M3).mT
    scales, offsets = (powers(M), powers(3, N)), torch.tensor([48, 48, M], device="cuda").int()
    if version == 1:
        product = partial(
            torch._scaled_grouped_mm, a, b, *scales, offsets, out_dtype=torch.bfloat16
        )
    else:
        rows = F.ScalingType.RowWise
        product = partial(F.scaled_grouped_mm, a, b, scales[0], rows, scales[1], rows, offs=offsets)
    assert_routed(product, "_scaled_grouped_mm" + "_v2" * (version == 2), everything=False)


def test_groups_in_k_stay_with_torch():
    offsets = torch.tensor([256, K], device="cuda").int()
    given = *operands(), powers(2 * M), powers(2 * N), offsets
    expected = torch._scaled_grouped_mm(*given, out_dtype=torch.bfloat16)
    with enabled(everything=True):
        assert_exact(torch._scaled_grouped_mm(*given, out_dtype=torch.bfloat16), expected)
    (route,) = routed(kept=True)
    assert route.kernel is None and "only groups of rows" in route.reason
