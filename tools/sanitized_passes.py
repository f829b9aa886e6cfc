"""The calls by which sanitize.py runs the passes around a block's products."""

import itertools

import torch
from torch import Tensor

from cutlass_ops._native import native
from cutlass_ops._patterns.fused import Step

ops = torch.ops.cutlass_ops


def run_block_passes() -> None:
    def drawn(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape).to(dtype).cuda().requires_grad_()

    def differentiate(results: list[Tensor], inputs: list[Tensor]) -> None:
        torch.autograd.grad(results, inputs, [own.detach() for own in results])

    for dtype in (torch.bfloat16, torch.float32):
        for rows, width in ((1101, 136), (3, 2304), (135, 8192)):
            x, residual, gain = (
                drawn(*own, dtype=dtype) for own in [(rows, width)] * 2 + [(width,)]
            )
            for centers, after in ((False, False), (True, True)):
                results = ops._norm(
                    x,
                    gain,
                    residual,
                    1e-5,
                    1,
                    1 if after else 0.5,
                    centers,
                    after,
                    not after,
                    dtype,
                )
                differentiate(results, [x, gain, residual])
        for width, rotary, table, interleaved in (
            (72, 32, 16, False),
            (256, 256, 128, True),
            (16, 16, 16, False),
        ):
            x, gain = drawn(2, 19, 13, width, dtype=dtype), drawn(width, dtype=dtype)
            cos, sin = drawn(2, 1, 19, 1, table, dtype=dtype).detach()
            steps = [Step.NORMALIZES | Step.ROTATES, Step.ROTATES, 0]
            results = ops._heads(
                x,
                cos,
                sin,
                [gain, None, None],
                [11, 1, 1],
                steps,
                rotary,
                interleaved,
                1e-5,
                0,
                dtype,
            )
            differentiate(results, [x, gain])
    torch.cuda.synchronize()


def run_adapter_passes() -> None:
    """With ranks that only the sweeps take, since initcheck would not see a product's stores."""

    def drawn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape).to(dtype).cuda()

    seed = torch.tensor([7]).cuda()
    for rows, cols, ranks, dropout, dtype in (
        (1, 8, [1], 0.5, torch.float32),
        (149, 520, [16, 5, 32], 0.0, torch.float32),
        (701, 72, [17, 3], 0.5, torch.bfloat16),
        (37, 4616, [8, 8, 8], 0.5, torch.float32),
    ):
        x, widths = drawn(rows, cols), [520, 8, 72][: len(ranks)]
        a = [drawn(rank, cols, dtype=dtype) for rank in ranks]
        b = [drawn(*own, dtype=dtype) for own in zip(widths, ranks, strict=True)]
        settings = [own for mask in range(len(ranks)) for own in (2, dropout, mask)]
        for is_transposed in (False, True):
            adapters = a, b, settings, seed, is_transposed
            t, _ = ops._adapters_forward(x, *adapters, [0, 520, 528], sum(widths))
            ops._adapters_backward([drawn(rows, n) for n in widths], x, t, *adapters, True, False)
    for x in (drawn(5, 72), drawn(5, 13), drawn(5, 13, dtype=torch.float32)):
        ops._dropped(x, seed, 0.5, 0)
    codes, scales = (torch.randint(256, own).byte().cuda() for own in ((300, 32), (300,)))
    levels, *nested = (drawn(count, dtype=torch.float32) for count in (16, 256, 2, 1))
    for packing in ([levels, drawn(300, dtype=torch.float32)], [levels, scales, *nested]):
        ops._dequantize(codes, packing, torch.bfloat16, False)
    torch.cuda.synchronize()


def run_divergence() -> None:
    bound, grads = torch.tensor([3]).int().cuda(), torch.ones(5).cuda()
    for words, padded in ((61, 64), (20001, 20032)):
        sums = [torch.randn(5, padded).cuda()[:, :words] for _ in range(2)]
        terms = torch.empty(5, padded, dtype=torch.bfloat16, device="cuda")
        for beta, cap in ((0, 0), (0.5, 30), (1, 0)):
            native.diverge(*sums, [1, cap, 1, cap, beta], bound, grads, terms)
        native.sums_without_ignored(sums[0], sums[1], None, torch.arange(5).cuda(), 4)
    torch.cuda.synchronize()


def run_expert_passes() -> None:
    """The sort, the dot products, the gate of each layout, and what FP8 gathers or normalizes."""
    ops = torch.ops.cutlass_ops

    def random(*shape: int) -> Tensor:
        return torch.randn(shape).bfloat16().cuda()

    for tokens, step in itertools.product((37, 700), (1, 128)):
        ids = torch.randint(-1, 41, (tokens, 3)).cuda()
        _, slots, places, picks = ops._sorted_slots(ids, 40, step)
        x, factors = random(tokens, 144), torch.rand(len(slots)).cuda()
        ops._slot_dots(x, random(len(slots), 144), places, True)
        ops._in_blocks([x], None, "1x128", "marked", picks, factors)
    gain = random(144)
    *_, factors = ops._norm(x, gain, None, 1e-6, 0, 1, False, False, False, x.dtype, True)
    ops._in_blocks([x], None, "1x128", "marked", None, factors, gain, 1)
    ops._in_blocks([random(128, 144), x], None, "128x128", "128x128")
    for layout, hidden in (("halves", 72), ("interleaved", 72), ("no_gate", 144)):
        for grad in (None, random(len(x), hidden)):
            ops._gate(x, grad, "silu", layout, [1, 1, 1.702, 1])
    torch.cuda.synchronize()
