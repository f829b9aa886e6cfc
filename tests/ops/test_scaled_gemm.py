"""`scaled_gemm`. Small integers and scales that are powers of two make each result exact."""

import itertools
import math
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import configure, explain, kernels, quantize, scaled_gemm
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
    placement,
    relative_error,
    restored,
    surrounded,
)

ALL, BLOCK = 1 << 40, 128
# How many values share a scale, along M or N and along K, in a and in b.
RECIPES = {
    "tensor": ((ALL, ALL), (ALL, ALL)),
    "row": ((1, ALL), (1, ALL)),
    "row by tensor": ((1, ALL), (ALL, ALL)),
    "bands": ((BLOCK, ALL), (BLOCK, ALL)),
    "strips by squares": ((1, BLOCK), (BLOCK, BLOCK)),
    "squares by strips": ((BLOCK, BLOCK), (1, BLOCK)),
    "strips": ((1, BLOCK), (1, BLOCK)),
    "row by squares": ((1, ALL), (BLOCK, BLOCK)),
}
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
each_format = pytest.mark.parametrize("narrow", [E4M3, torch.int8], ids=str)
each_row = each_of(*(row for row in kernels() if row.dtype.itemsize == 1))


def values(rows, cols, dtype, device, **place):
    fill = math.nan if dtype.is_floating_point else 100
    numbers = torch.randint(-3, 4, (rows, cols), device=device).to(dtype)
    return surrounded((rows, cols), dtype, device, fill, **place).copy_(numbers)


def powers(rows, cols, device, **place):
    return integers(rows, cols, device=device, **place).remainder_(3).sub_(1).exp2_()


def problem(m, n, k, recipe, dtypes=(E4M3, E4M3), device="cuda", places=None):
    """a, b and their scales. Without `places`, as the kernels read them in place."""
    places = places or [{"pad": -k % 16}] * 2 + [{}] * 2
    sides = list(zip((m, n), dtypes, RECIPES[recipe], places[:2], places[2:], strict=True))
    a, b = (values(outer, k, dtype, device, **place) for outer, dtype, _, place, _ in sides)
    a_scale, b_scale = (
        powers(
            *(
                1 if own == ALL else -(-size // own)
                for size, own in zip((outer, k), spans, strict=True)
            ),
            device,
            **place,
        )
        for outer, _, spans, _, place in sides
    )
    return a, b.T, a_scale, b_scale.T


def exactly(a, b, a_scale, b_scale, c=None):
    product = restored(a, a_scale) @ restored(b, b_scale)
    return product if c is None else product + c


def check_each_plan(inputs, c=None, out_dtype=torch.bfloat16, fast_sums=False, **forced):
    """A forced kernel also runs each of its plans, whose fields are returned."""
    a, b, *scales = inputs
    expected = exactly(*inputs, c).to(out_dtype)
    result = scaled_gemm(*inputs, c, out_dtype=out_dtype, fast_sums=fast_sums, **forced)
    assert result.is_contiguous()
    assert_exact(result, expected, (a.shape, b.shape, forced))
    if not forced:
        return []
    call = call_of(a, b, c, out_dtype=out_dtype, scaled=native.Scaled(*scales, fast_sums), **forced)
    out, wanted = (surrounded(expected.shape, out_dtype, "cuda", SENTINEL) for _ in "12")
    wanted.copy_(expected)
    check_plans(call, out, lambda: (out._base != wanted._base).any())
    return [plan.fields() for plan in call.candidates_on_gpu(0)]


def recipes_of(kernel):
    """The widest tile has no room for a scale of each column in each block of K."""
    if kernel.dtype == torch.int8:
        return list(RECIPES)[:4]
    return [name for name in RECIPES if name != "strips" or kernel.tile[1] <= BLOCK]


@each_format
@each_recipe
def test_any_extents_and_layouts(device, narrow, recipe):
    rng = random.Random(recipe)
    for m in (0, 1, 3, 17, 257):
        for n, k in ((1, 1), (131, 259), (300, 640), (5, 0), (0, 7)):
            places = [placement(rng) for _ in range(4)]
            inputs = problem(m, n, k, recipe, (narrow, narrow), device, places)
            dtype = rng.choice(FLOATS)
            shape = rng.choice([None, (n,), (m, n), (m, 1)])
            check_each_plan(inputs, shape and integers(*shape, dtype=dtype, device=device), dtype)


@each_row
@pytest.mark.gpu
def test_below_at_and_past_its_tile(kernel):
    m, n, k = kernel.tile
    shapes = [(1, 1, 1), (m - 1, n - 3, k - 5), (m, n, k), (m + 1, n + 3, k + 5)]
    for shape in [*shapes, (2 * m + 24, 2 * n + 40, 11 * k + 56)]:
        for recipe, dtype in zip(recipes_of(kernel), itertools.cycle(FLOATS)):
            inputs = problem(*shape, recipe, [kernel.dtype] * 2)
            plans = check_each_plan(inputs, None, dtype, kernel=kernel.name)
            assert {plan["kernel"] for plan in plans} == {kernel.name}


@each_row
@pytest.mark.gpu
def test_every_width_format_and_kind_of_sums(kernel):
    is_fp8, run = kernel.dtype == E4M3, set()
    formats = list(itertools.product((E4M3, E5M2), repeat=2)) if is_fp8 else [[torch.int8] * 2]
    for n, dtypes, recipe in itertools.product(kernel.widths, formats, recipes_of(kernel)):
        inputs = problem(kernel.tile[0] + 24, n, 392, recipe, dtypes)
        for fast_sums in (False, True):
            options = {"fast_sums": fast_sums, "kernel": kernel.name, "split_k": 1}
            run |= {plan["tile"][1] for plan in check_each_plan(inputs, **options)}
    assert run == set(kernel.widths)


@each_row
@pytest.mark.gpu
def test_each_kind_of_c_with_slices(kernel):
    m, n = kernel.tile[0] + 24, kernel.tile[1] + 40
    for recipe, dtype in itertools.product(recipes_of(kernel)[1::3], FLOATS):
        inputs = problem(m, n, 1016, recipe, [kernel.dtype] * 2)
        for shape, split_k in zip([(n,), (m, n), (m, 1), (m, n)], (1, 1, 2, 4), strict=True):
            c = integers(*shape, dtype=dtype)
            check_each_plan(inputs, c, dtype, kernel=kernel.name, split_k=split_k)


@each_row
@pytest.mark.gpu
def test_more_tiles_than_the_gpu_has_room_for(kernel):
    for recipe in recipes_of(kernel):
        inputs = problem(3000, 3336, 656, recipe, [kernel.dtype] * 2)
        assert any(plan["drawn"] for plan in check_each_plan(inputs, kernel=kernel.name))
    # Waves then sum K in both directions.
    with configure(reserved_sms=100):
        inputs = problem(4096, 4096, 8200, recipes_of(kernel)[-1], [kernel.dtype] * 2)
        check_each_plan(inputs, None, torch.float32, kernel=kernel.name, split_k=1)


@each_row
@pytest.mark.gpu
@pytest.mark.parametrize("k", [112, 256])
def test_a_store_that_ends_during_a_short_next_tile(kernel, k):
    with configure(reserved_sms=torch.cuda.get_device_properties().multi_processor_count - 4):
        for recipe, dtype in itertools.product(recipes_of(kernel)[1::3], FLOATS[:2]):
            inputs = problem(700, 1224, k, recipe, [kernel.dtype] * 2)
            for fast_sums in (False, True):
                check_each_plan(inputs, None, dtype, fast_sums, kernel=kernel.name)


@each_row
@pytest.mark.gpu
def test_a_row_of_zeros_has_one_sign_in_every_tile(kernel):
    """Or else its bits would change with the batch."""
    for recipe, k in itertools.product(recipes_of(kernel)[1::3], (128, 384)):
        _, b, *scales = problem(8, 256, k, recipe, [kernel.dtype] * 2)
        a, b = (torch.full(*own, device="cuda").to(b.dtype) for own in (((8, k), 0), (b.shape, -1)))
        assert not scaled_gemm(a, b, *scales, kernel=kernel.name).signbit().any()


@pytest.mark.parametrize("shape", [(3, 5, 7), (200, 264, 1040), (16, 40, 140000)], ids=str)
def test_int8_sums_are_exact_past_float32s_integers(device, shape):
    m, n, k = shape
    a, b = (torch.randint(90, 128, size, device=device).char() for size in ((m, k), (n, k)))
    a[0], b[0] = -128, -128
    exact, c = a.double() @ b.T.double(), torch.randint(1 << 25, (n,), device=device).int()
    assert_exact(scaled_gemm(a, b.T, None, None, out_dtype=torch.int32), exact.long().int())
    assert_exact(scaled_gemm(a, b.T, None, None, c, out_dtype=torch.int32), exact.long().int() + c)
    as_floats = scaled_gemm(a, b.T, None, None, out_dtype=torch.float32)
    torch.testing.assert_close(as_floats, exact.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("scalings", [("tensor",) * 2, ("row",) * 2, ("1x128", "128x128")], ids=str)
def test_long_sums_of_positive_values_keep_their_width(device, scalings):
    for m, n in [(16, 128), (2048, 2048)][: 1 + (device == "cuda")]:
        (a, a_scale), (b, b_scale) = (
            quantize(torch.rand(rows, 16384, device=device), scaling=scaling)
            for rows, scaling in zip((m, n), scalings, strict=True)
        )
        inputs = a, b.T, a_scale, b_scale.T
        result = scaled_gemm(*inputs, out_dtype=torch.float32)
        assert (result / exactly(*inputs) - 1).abs().max() < 0.001


@each_recipe
def test_nan_stays_in_its_row(device, recipe):
    a, b, a_scale, b_scale = inputs = problem(300, 200, 400, recipe, device=device)
    expected = scaled_gemm(*inputs)
    a.view(torch.uint8)[7, 399], expected[7] = 0x7F, math.nan
    assert_exact(scaled_gemm(a, b, a_scale, b_scale), expected)


def test_a_c_of_another_dtype_is_added_before_rounding(device):
    inputs = problem(20, 30, 200, "row", device=device)
    c = 0.125 - exactly(*inputs).float()
    assert_exact(scaled_gemm(*inputs, c), torch.full_like(c, 0.125).bfloat16())


@pytest.mark.gpu
@each_recipe
def test_it_runs_one_8_bit_kernel_in_a_graph(recipe):
    needs_hopper()
    a, b, a_scale, b_scale = inputs = problem(512, 768, 1024, recipe)
    assert "_fp8_" in explain(a, b, a_scale=a_scale, b_scale=b_scale).kernel
    with never_waiting():
        assert "aten::to" not in ops_run_by(
            lambda: torch.ops.cutlass_ops._scaled_gemm(*inputs, None, torch.bfloat16)
        )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = scaled_gemm(*inputs)
    a_scale.mul_(2)
    graph.replay()
    assert_exact(result, exactly(*inputs).bfloat16())


@each_format
def test_explain_says_when_wider_copies_run(narrow):
    a, b = meta(512, 1024, dtype=narrow), meta(768, 1024, dtype=narrow).T
    scales = {"a_scale": meta(512, 1, dtype=torch.float32), "b_scale": meta(1, dtype=torch.float32)}
    older, hopper = (explain(a, b, arch=arch, **scales) for arch in (80, 90))
    assert older.kernel.startswith("sm80_f16") and "wider copies" in str(older)
    assert "8_" in hopper.kernel and "wider copies" not in str(hopper)


def test_compile_and_the_count_of_flops(device):
    bias = torch.zeros(96, device=device, dtype=torch.bfloat16, requires_grad=True)

    def product(x, weight):
        (a, a_scale), (b, b_scale) = quantize(x), quantize(weight)
        return scaled_gemm(a, b.T, a_scale, b_scale.T, bias)

    torch.compiler.reset()
    compiled = torch.compile(product, fullgraph=True, dynamic=True)
    for rows in (40, 200):
        x, weight = torch.randn(rows, 272, device=device), torch.randn(96, 272, device=device)
        with FlopCounterMode(display=False) as counter:
            result = product(x, weight)
        assert counter.get_total_flops() == 2 * rows * 96 * 272
        assert_exact(compiled(x, weight), result)
        assert relative_error(result, x.double() @ weight.double().T) < 0.045


@pytest.mark.parametrize("way", ["eager", "compiled", "func"])
@pytest.mark.parametrize("place", range(3), ids=["a", "scale", "bias"])
def test_a_gradient_is_refused_and_not_lost(device, place, way):
    values, scale = quantize(torch.randn(16, 32, device=device), scaling="tensor")
    given = [values.clone(), scale, torch.ones(16, device=device)]

    def total(a, scale, bias):
        return scaled_gemm(a, values.T, scale, scale, bias).mul_(2).sum()

    expected = total(*given)
    torch.compiler.reset()
    run = torch.compile(total, fullgraph=True, backend="aot_eager") if way == "compiled" else total
    given[place].requires_grad_()
    assert_exact(result := run(*given), expected)
    with pytest.raises(RuntimeError, match=r"scaled_gemm has no derivative.*detach"):
        torch.func.grad(total, place)(*given) if way == "func" else result.backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"a": torch.ones(4, 256)}, r"a must be float8_e4m3fn.*quantize\(\)"),
        ({"b": torch.ones(256, 8).char()}, "but b is torch.int8"),
        ({"b": torch.ones(255, 8).to(E4M3)}, "255"),
        ({"a": torch.ones(2, 4, 256).to(E4M3)}, "a must be a matrix"),
        ({"a_scale": None}, "a_scale is None"),
        ({"a_scale": torch.ones(4)}, r"a_scale of shape \[4\] does not suit"),
        ({"b_scale": torch.ones(3, 8)}, r"b_scale of shape \[3, 8\] does not suit"),
        ({"b_scale": torch.ones(1).half()}, "b_scale must be torch.float32"),
        ({"out_dtype": torch.int32}, "int32 with no scales"),
        ({"c": torch.ones(5).bfloat16()}, r"\[5\]"),
    ],
)
def test_errors_name_their_cause(change, words):
    names = "a", "b", "a_scale", "b_scale"
    given = dict(zip(names, problem(4, 8, 256, "row", device="cpu"), strict=True))
    with pytest.raises(RuntimeError, match=words):
        scaled_gemm(**given | change)
