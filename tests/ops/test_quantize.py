"""`quantize`, and the pass that makes both layouts for the FP8 layers."""

import itertools
import math

import pytest
import torch

from cutlass_ops import quantize
from support import (
    E4M3,
    E5M2,
    FUNCTIONS,
    assert_exact,
    each_activation,
    never_waiting,
    relative_error,
    restored,
    result_and_gradients,
    surrounded,
)

LARGEST = {E4M3: 448, E5M2: 57344, torch.int8: 127}
SHAPES = [(1, 1), (3, 5), (17, 128), (128, 256), (257, 300), (130, 1040), (2, 40000)]
# Row scales have kernels of their own for these.
SHORT_AND_LONG_ROWS = [(2100, 16), (700, 48), (300, 64), (70, 112), (33, 1024)]
SHORT_AND_LONG_ROWS += [(3, 1 << 19), (2, 600000)]
each_format = pytest.mark.parametrize("narrow", LARGEST, ids=str)
each_scaling = pytest.mark.parametrize("scaling", ["tensor", "row", "1x128", "128x128"])
in_blocks = torch.ops.cutlass_ops._in_blocks


def uneven(*shape, dtype=torch.bfloat16, device="cpu"):
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(device, dtype)


def assert_same_bits(results, expected):
    for own, other in zip(results, expected, strict=True):
        if own.element_size() == 1:
            own, other = own.view(torch.uint8), other.view(torch.uint8)
        assert_exact(own.cpu(), other.cpu())


@each_format
@each_scaling
def test_each_block_fills_the_range_and_rounds_to_nearest(device, narrow, scaling):
    x = uneven(257, 300, device=device)
    values, scale = quantize(x, narrow, scaling=scaling)
    down, across = {"tensor": x.shape, "row": (1, 300), "1x128": (1, 128)}.get(scaling, (128, 128))
    assert (values.dtype, scale.dtype) == (narrow, torch.float32) and values.is_contiguous()
    assert scale.shape == (math.ceil(257 / down), math.ceil(300 / across))
    for band, own in zip(values.float().split(down), scale, strict=True):
        largest = [float(block.abs().max()) for block in band.split(across, 1)]
        assert largest == [LARGEST[narrow]] * len(own)
    unit = restored(torch.ones_like(x), scale)
    if narrow.is_floating_point:
        step = torch.finfo(narrow).eps * torch.maximum(x.abs(), unit * torch.finfo(narrow).tiny)
    else:
        step = unit
    assert ((restored(values, scale) - x).abs() <= 0.5001 * step).all()


@pytest.mark.gpu
@each_format
@each_scaling
def test_the_gpu_gives_the_cpus_bits(dtype, narrow, scaling):
    shapes = SHAPES + SHORT_AND_LONG_ROWS * (scaling in ("row", "tensor"))
    for shape, odd in itertools.product(shapes, (None, 0, math.inf, -math.nan, 1e-39)):
        x = uneven(*shape, dtype=dtype)
        if odd is not None:
            x[-1, -128:] = odd
        for place in ({}, {"order": "col"}, {"offset": 1, "pad": 3}):
            placed = surrounded(shape, dtype, "cuda", math.nan, **place).copy_(x)
            with never_waiting():
                results = quantize(placed, narrow, scaling=scaling)
            assert_same_bits(results, quantize(x, narrow, scaling=scaling))


@each_format
def test_a_given_scale_saturates(device, narrow):
    most = LARGEST[narrow]
    x = torch.tensor([most * 465 / 448, 1e6, -1e6, math.inf, math.nan, 3], device=device)
    values, scale = quantize(x, narrow, scaling="tensor", scale=x.new_ones(()))
    expected = [most, most, -most, most, math.nan if narrow.is_floating_point else 0, 3]
    assert_exact([values.float(), scale], [x.new_tensor(expected), x.new_ones(1)])


@each_scaling
def test_zeros_and_empty_tensors(device, scaling):
    for shape in [(130, 200), (0, 200), (5, 0)]:
        values, scale = quantize(torch.zeros(shape, device=device), scaling=scaling)
        assert values.shape == shape and not values.float().any()
        assert scale.isfinite().all() and (scale > 0).all()


@pytest.mark.parametrize("scaling", ["row", "1x128"])
def test_nan_stays_in_its_row(device, scaling):
    x = uneven(4, 7, 256, device=device)
    clean = quantize(x, scaling=scaling)
    x[0, 0, 5] = math.nan
    values, scale = quantize(x, scaling=scaling)
    assert values[0, 0, 5].float().isnan() and scale.shape[:2] == (4, 7)
    assert_same_bits([own.flatten(0, 1)[1:] for own in (values, scale)],
                     [own.flatten(0, 1)[1:] for own in clean])  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_one_read_gives_what_two_calls_do(device, dtype):
    kinds = None, "1x128", "128x128"
    for shape, plain, transposed in itertools.product(SHAPES[:-1], kinds, kinds):
        x = uneven(*shape, dtype=dtype)
        wanted = [(own, kind) for own, kind in ((x, plain), (x.T, transposed)) if kind]
        expected = [part for own, kind in wanted for part in quantize(own, scaling=kind)]
        assert_same_bits(in_blocks([x.to(device)], None, plain, transposed), expected)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_gate_and_its_gradients_are_quantized_as_they_are_made(device, dtype, activation):
    gate, up, grad = torch.randn(3, 150, 203, device=device, dtype=dtype)
    exact = result_and_gradients(
        lambda gate, up: FUNCTIONS[activation](gate) * up, [gate, up], grad, torch.float64
    )
    parts = [
        *in_blocks([gate, up], activation, "1x128", "128x128"),
        *in_blocks([gate, up, grad], activation, "1x128", "1x128"),
    ]
    # The gradient of up starts a new block.
    exact[1:] = [torch.cat([torch.nn.functional.pad(exact[1], (0, 53)), exact[2]], 1)]
    truths = [own for matrix in exact for own in (matrix, matrix.T)]
    for values, scale, truth in zip(parts[::2], parts[1::2], truths, strict=True):
        assert relative_error(restored(values, scale), truth) < 0.03


def test_several_matrices_each_start_a_block(device):
    parts = [uneven(rows, 400)[:, 96:299] for rows in (128, 70, 33)]
    whole = torch.cat([*parts[:2], parts[0].new_zeros(58, 203), parts[2]])
    found = in_blocks([own.to(device) for own in parts], None, "128x128", "128x128")
    assert_same_bits(found, in_blocks([whole], None, "128x128", "128x128"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_rows_are_picked_and_weighted_on_the_way(device, dtype):
    x, gain = (torch.randn(*shape, 200).to(dtype) for shape in ([40], []))
    picks, factors = torch.randint(-1, 40, (300,), dtype=torch.int32), torch.randn(300)
    rows = (x[picks] * factors[:, None] * (gain.float() + 1)).masked_fill(picks[:, None] < 0, 0)
    x, *weighting = (
        own.to(device) for own in (x, picks, factors.masked_fill(picks < 0, math.nan), gain)
    )
    found = in_blocks([x], None, "1x128", "marked", *weighting, 1)
    expected = in_blocks([rows.to(dtype)], None, "1x128", "marked")
    assert_exact([own.cpu().float() for own in found], [own.float() for own in expected])


@pytest.mark.parametrize("outlier", [1e5, math.inf, math.nan])
def test_only_a_square_with_an_outlier_is_marked(device, outlier):
    x = torch.randn(300, 400).bfloat16()
    x[:, 300] = 0
    x[130, 200] = outlier
    values, scales = found = in_blocks([x.to(device)], None, None, "marked")
    assert_same_bits(found, in_blocks([x], None, None, "marked"))
    assert scales.signbit().nonzero().tolist() == [[128, 1]]
    shared = quantize(x.T, scaling="128x128")[1].repeat_interleave(128, 0)[:400]
    assert (scales.cpu() != shared).any(0).tolist() == [False, True, False]
    others = torch.arange(400) != 200
    assert relative_error(restored(values, scales).cpu()[others], x.T[others].double()) < 0.03


@each_scaling
def test_compile(device, scaling):
    torch.compiler.reset()
    compiled = torch.compile(quantize, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (200, 129):
        x = uneven(rows, 300, device=device)
        assert_same_bits(compiled(x, scaling=scaling), quantize(x, scaling=scaling))
    torch.library.opcheck(
        torch.ops.cutlass_ops._quantized,
        (x, torch.int8, scaling, None),
        test_utils="test_faketensor",
    )


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (torch.ones(4).int(), {}, "x must be float16"),
        (torch.ones(4), {"dtype": torch.float16}, "dtype must be one of"),
        (torch.ones(4), {"scaling": "rows"}, "scaling must be one of"),
        (torch.ones(2, 2, 2), {"scaling": "128x128"}, r"do not suit x of shape \[2, 2, 2\]"),
        (torch.ones(4), {"scale": torch.ones(1)}, "scaling='tensor'"),
        ([1.0], {}, "x must be a"),
    ],
)
def test_errors_name_their_cause(x, options, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        quantize(x, **options)
