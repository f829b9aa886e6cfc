"""The passes between a block's products, and the product of several weights."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops._patterns.fused import Step
from support import assert_as_accurate, integers, needs_memory, never_waiting, ops_run_by

ops = torch.ops.cutlass_ops
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
STEPS_OF_REFERENCES = {"aten::rsqrt", "aten::cat", "aten::rms_norm", "aten::layer_norm"}


def outputs_and_gradients(function, inputs, dtype=None):
    given = [
        own if own is None else own.detach().to(dtype or own.dtype).requires_grad_()
        for own in inputs
    ]
    results = function(*given)
    generator = torch.Generator().manual_seed(1)
    # Values that every dtype holds, so that all get the same.
    grads = [
        (torch.randn(own.shape, generator=generator) * 16).round().div(16).to(own)
        for own in results
    ]
    found = torch.autograd.grad(results, [own for own in given if own is not None], grads)
    return [*(own.detach() for own in results), *found]


def check(ours, stock, inputs, passes):
    found = []
    ran = ops_run_by(lambda: found.extend(outputs_and_gradients(ours, inputs)))
    assert [ran[f"cutlass_ops::_{passes}_{way}"] for way in ("forward", "backward")] == [1, 1]
    assert not (inputs[0].is_cuda and ran.keys() & STEPS_OF_REFERENCES)
    assert_as_accurate(
        found, outputs_and_gradients(stock, inputs), outputs_and_gradients(stock, inputs, F64)
    )


def stock_norm(x, gain, offset=0, centers=False):
    wide = x.to(torch.promote_types(x.dtype, F32))
    wide = wide - wide.mean(-1, keepdim=True) if centers else wide
    y = (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)
    return y if gain is None else y * (gain + offset)


def norm(x, gain, residual=None, offset=0.0, scale=1.0, centers=False, after=False, dtype=None):
    return ops._norm(
        x, gain, residual, 1e-5, offset, scale, centers, after, not after, dtype or x.dtype
    )


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(
    ("rows", "width"), [(1, 8), (37, 136), (700, 1024), (300, 2304), (3, 5120), (270, 8192)]
)
def test_norms(device, dtype, rows, width):
    rows = min(rows, 40) if device == "cpu" else rows
    x, residual = torch.randn(2, rows, width, device=device).add(0.5).to(dtype)
    gain = torch.randn(width, device=device).to(dtype)
    for own, offset, centers in [
        (gain, 0, False),
        (gain, 1, False),
        (gain, 0, True),
        (None, 0, True),
    ]:
        options = {"offset": offset, "centers": centers}
        check(
            lambda x, gain, options=options: norm(x, gain, **options),
            lambda x, gain, options=options: (stock_norm(x, gain, **options), x.clone()),
            [x, own], "norm",
        )  # fmt: skip
    check(
        lambda x, gain, residual: norm(x, gain, residual, scale=0.25),
        lambda x, gain, residual: (stock_norm(stream := residual + x * 0.25, gain), stream),
        [x, gain, residual], "norm",
    )  # fmt: skip
    check(
        lambda x, gain, residual: norm(x, gain, residual, after=True),
        lambda x, gain, residual: [residual + stock_norm(x, gain)],
        [x, gain, residual], "norm",
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_float32_stream_between_16_bit_products(device, dtype):
    x, residual = torch.randn(2, 3, 50, 520, device=device)

    def stock(x, gain, residual):
        return stock_norm(stream := residual + x, gain).to(x.dtype), stream

    check(norm, stock, [x.to(dtype), torch.randn(520, device=device), residual], "norm")


def test_a_gain_of_zero_and_a_huge_channel(device):
    x, gain = torch.randn(65, 256, device=device).half(), torch.randn(256, device=device).half()
    x[:, 3], gain[::2] = x[:, 3] * 10_000, 0
    check(lambda *own: norm(*own)[:1], lambda *own: [stock_norm(*own)], [x, gain], "norm")


def test_views_that_a_pass_cannot_read(device):
    memory = torch.randn(40, 300, device=device).bfloat16()
    for x, gain in [
        (memory[:, 1:65], memory[0, 3:67]),
        (memory[:, :128:2], memory[0, :1].expand(64)),
        (memory[:1, :64].expand(9, 64), memory[0, :64]),
    ]:
        found, dense = (
            outputs_and_gradients(norm, own) for own in ([x, gain], [x.clone(), gain.clone()])
        )
        assert all(map(torch.equal, found, dense))
    x = memory[:, :64].clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(own.sum(), x)[0]
        for own in (norm(x, None)[0], stock_norm(x.double(), None))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(0, 64), (5, 30), (2, 8200)])
def test_no_rows_and_widths_that_the_kernel_lacks(device, shape):
    inputs = [torch.randn(shape, device=device), torch.randn(shape[1], device=device)]
    expected = outputs_and_gradients(lambda x, gain: (stock_norm(x, gain), x.clone()), inputs)
    torch.testing.assert_close(outputs_and_gradients(norm, inputs), expected, atol=1e-4, rtol=1e-4)


def stock_rotation(x, cos, sin, width, interleaved):
    if cos.size(-1) < width:
        cos, sin = (
            own.repeat_interleave(2, -1) if interleaved else own.repeat(1, 1, 1, 2)
            for own in (cos, sin)
        )
    turned, rest = x[..., :width], x[..., width:]
    if interleaved:
        others = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        others = torch.cat([-turned[..., width // 2 :], turned[..., : width // 2]], -1)
    return torch.cat([turned * cos + others * sin, rest], -1)


def heads_pair(
    cos, sin, width, interleaved, normalizes, counts=(5, 1, 1), flags=Step.HEADS_FIRST, dtype=None
):
    steps = [flags | Step.ROTATES | Step.NORMALIZES * normalizes] * 2 + [flags]

    def ours(x, *gains):
        return ops._heads(
            x,
            cos,
            sin,
            [*gains, None],
            counts,
            steps,
            width,
            interleaved,
            1e-5,
            1.0,
            dtype or x.dtype,
        )

    def stock(x, *gains):
        *turned, v = x.split(list(counts), 2)
        if normalizes:
            turned = [stock_norm(own, gain, 1) for own, gain in zip(turned, gains, strict=True)]
        turned = [
            stock_rotation(own, cos, sin, width, interleaved).to(
                F64 if x.dtype == F64 else dtype or x.dtype
            )
            for own in turned
        ]
        return [
            own.transpose(1, 2) if flags & Step.HEADS_FIRST else own for own in (*turned, v.clone())
        ]

    return ours, stock


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize(
    ("head", "width"), [(16, 16), (64, 64), (96, 96), (128, 96), (80, 32), (256, 256), (72, 64)]
)
def test_rope_in_each_form(device, dtype, head, width):
    """The tables are any numbers, so the derivative must be the transpose and not the inverse."""
    x = torch.randn(3, 7 if device == "cpu" else 111, 7, head, device=device).to(dtype)
    for interleaved, of_pairs, normalizes in itertools.product((False, True), repeat=3):
        batch = 1 if interleaved == normalizes else 3
        cos, sin = torch.randn(2, batch, x.size(1), 1, width >> of_pairs, device=device).to(dtype)
        gains = list(torch.randn(2, head, device=device).to(dtype)) if normalizes else [None, None]
        check(*heads_pair(cos, sin, width, interleaved, normalizes), [x, *gains], "heads")


@pytest.mark.parametrize("result", [BF16, F32], ids=str)
@pytest.mark.parametrize("flags", [Step(0), Step.HEADS_FIRST | Step.HEADS_MAJOR, Step.MAY_SHARE])
def test_heads_under_autocast_and_in_each_layout(device, result, flags):
    x = torch.randn(2, 33, 7, 64, device=device).bfloat16()
    cos, sin = torch.randn(2, 1, 33, 1, 64, device=device)
    ours, stock = heads_pair(cos, sin, 64, False, True, flags=flags, dtype=result)
    gains = torch.randn(2, 64, device=device)
    check(ours, stock, [x, *gains], "heads")
    q, k, v = ours(x, *gains)
    shares = v.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    assert q.is_contiguous() and k.is_contiguous() and shares == (flags == Step.MAY_SHARE)


def test_second_derivatives_and_unused_results():
    cos, sin = torch.randn(2, 1, 3, 1, 4, dtype=F64)
    x, *gains = (torch.randn(own, dtype=F64, requires_grad=True) for own in [(2, 3, 4, 6), 6, 6])
    heads = heads_pair(cos, sin, 4, False, True, counts=(2, 1, 1))[0]
    residual = torch.randn_like(x, requires_grad=True)
    cases = [
        (heads, (x, *gains)),
        (norm, (x, gains[0])),
        (lambda *own: norm(*own, scale=0.5, centers=True, offset=1.0), (x, gains[0], residual)),
        (lambda *own: norm(*own, after=True), (x, gains[0], residual)),
    ]
    for function, inputs in cases:
        assert torch.autograd.gradcheck(
            function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_tables_that_train(device):
    x = torch.randn(2, 5, 7, 32, device=device)
    inputs = [x, *torch.randn(2, 1, 5, 1, 32, device=device)]
    ours, stock = (
        outputs_and_gradients(
            lambda x, *tables, side=side: heads_pair(*tables, 32, False, False)[side](
                x, None, None
            ),
            inputs,
        )
        for side in range(2)
    )
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


def test_bad_shapes_are_errors():
    x = torch.randn(2, 3, 7, 16)
    with pytest.raises(RuntimeError, match="does not suit x"):
        norm(x, torch.ones(15))
    with pytest.raises(RuntimeError, match="cos and sin do not suit"):
        heads_pair(*torch.ones(2, 1, 4, 1, 16), 16, False, False)[0](x, None, None)


@pytest.mark.gpu
def test_the_same_bits_again_and_for_a_token_alone():
    x = torch.randn(4, 900, 7, 128, device="cuda").bfloat16()
    gains = torch.randn(2, 128, device="cuda").bfloat16()
    cos, sin = torch.randn(2, 4, 900, 1, 128, device="cuda").bfloat16()
    rows, gain = x.flatten(2), torch.randn(896, device="cuda").bfloat16()
    heads = heads_pair(cos, sin, 128, False, True)[0]
    for function, inputs in [(heads, [x, *gains]), (norm, [rows, gain])]:
        first = outputs_and_gradients(function, inputs)
        assert all(
            all(map(torch.equal, first, outputs_and_gradients(function, inputs))) for _ in range(5)
        )
    token = slice(2, 3), slice(517, 518)
    with never_waiting():
        alone = heads_pair(cos[token], sin[token], 128, False, True)[0](x[token], *gains)
    assert all(
        torch.equal(own[2:3, :, 517:518], part)
        for own, part in zip(heads(x, *gains), alone, strict=True)
    )
    assert torch.equal(norm(rows, gain)[0][token], norm(rows[token], gain)[0])


@pytest.mark.gpu
def test_over_2_to_the_31_elements():
    needs_memory(24)
    x = (
        torch.randn(1, 1000, 8, 128, device="cuda")
        .bfloat16()
        .repeat(2100, 1, 1, 1)
        .requires_grad_()
    )
    cos, sin = torch.randn(2, 1, 1000, 1, 128, device="cuda").bfloat16()

    def rotated(x):
        return ops._heads(
            x, cos, sin, [None], [8], [Step.ROTATES | Step.NORMALIZES], 128, False, 1e-5, 0.0, BF16
        )[0]

    for function in (rotated, lambda x: norm(x.flatten(2), None)[0]):
        y = function(x)
        (grad,) = torch.autograd.grad(y, x, y.detach())
        assert torch.equal(y[-1], y[0]) and torch.equal(grad[-1], grad[0]) and y[-1].any()
        del y, grad


@pytest.mark.parametrize("biases", [(), (0, 1, 2), (1,)])
@pytest.mark.parametrize("frozen", [None, 1])
@pytest.mark.parametrize(("rows", "widths"), [(1500, (512, 256, 256)), (3, (40, 8, 24))])
def test_projections_are_exact(device, rows, widths, biases, frozen):
    dtype = BF16 if device == "cuda" else F32
    x = integers(2, rows, 64, dtype=dtype, device=device).requires_grad_()
    weights = [
        integers(own, 64, dtype=dtype, device=device).requires_grad_(i != frozen)
        for i, own in enumerate(widths)
    ]
    added = [
        integers(1, own, dtype=dtype, device=device)[0].requires_grad_() if i in biases else None
        for i, own in enumerate(widths)
    ]
    leaves = [own for own in (x, *weights, *added) if own is not None and own.requires_grad]
    result = ops._projections(x, weights, added)
    wide = x.double()
    exact = torch.cat(
        [
            F.linear(wide, own.double(), bias if bias is None else bias.double())
            for own, bias in zip(weights, added, strict=True)
        ],
        -1,
    )
    grad = integers(*result.shape, dtype=dtype, device=device)
    assert torch.equal(result, exact.to(dtype))
    assert all(
        map(
            torch.equal,
            torch.autograd.grad(result, leaves, grad),
            torch.autograd.grad(exact, leaves, grad.double()),
        )
    )
