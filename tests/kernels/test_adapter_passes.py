"""The adapters' passes, on small integers, against float64 with the masks that the CPU draws."""

import math

import pytest
import torch

from cutlass_ops import configure
from support import assert_exact, integers, needs_memory, ops_run_by

ops = torch.ops.cutlass_ops
HALVES = [torch.bfloat16, torch.float16]


def kept(shape, seed, probability, mask):
    ones = torch.ones(shape)
    found = ops._dropped(ones, seed.cpu(), probability, mask) if probability else ones
    return found.to(seed.device, torch.float64)


class Case:
    """A scale of 1 - dropout, times a power of two, keeps every value exact."""

    def __init__(self, device, dtype, m, k, parts, is_wide=True, is_transposed=False, **placement):
        def make(*shape, dtype=dtype, **placement):
            return integers(*shape, dtype=dtype, device=device, **placement).clamp_(-1, 1)

        widths, self.ranks, self.dropouts = zip(*parts, strict=True)
        of_factors = torch.float32 if is_wide else dtype
        self.a = [make(rank, k, dtype=of_factors, pad=i) for i, rank in enumerate(self.ranks)]
        self.b = [make(n, rank, dtype=of_factors) for n, rank, _ in parts]
        self.x, self.dy = make(m, k, **placement), [make(m, n, **placement) for n in widths]
        self.seed = torch.tensor([2**40 + 12345], device=device)
        self.scales = [4.0, 4.0, 0.5][: len(parts)]
        settings = [
            own for i, p in enumerate(self.dropouts) for own in (self.scales[i] * (1 - p), p, i + 1)
        ]
        self.adapters = self.a, self.b, settings, self.seed, is_transposed
        # With a weight between them that has no adapter.
        self.starts = [sum(widths[:i]) + 8 * (i > 0) for i in range(len(parts))]
        self.width = sum(widths) + 8

    def forward(self, x=None):
        x = self.x if x is None else x
        return ops._adapters_forward(x, *self.adapters, self.starts, self.width)

    def check(self):
        x, dtype, (t, u) = self.x.double(), self.x.dtype, self.forward()
        *grads, last = ops._adapters_backward(self.dy, self.x, t, *self.adapters, True, False)
        term = last if any(self.dropouts) else grads.pop().double() @ last.double()
        y, dx, expected = (
            x.new_zeros(len(x), self.width),
            torch.zeros_like(last if any(self.dropouts) else x),
            ([], []),
        )
        for i, (a, b, dy) in enumerate(zip(self.a, self.b, self.dy, strict=True)):
            mask = kept(x.shape, self.seed, self.dropouts[i], i + 1)
            own = (self.scales[i] * (x * mask) @ a.double().T).to(dtype).double()
            dt = (self.scales[i] * dy.double() @ b.double()).to(dtype).double()
            y[:, self.starts[i] :][:, : len(b)] = own @ b.double().T
            dx += (mask * (dt @ a.double())).to(dx.dtype)
            expected[0].append((dt.T @ (x * mask)).to(a.dtype))
            expected[1].append((dy.double().T @ own).to(b.dtype))
        assert_exact(t.double() @ u.double(), y)
        assert_exact(grads, [*expected[0], *expected[1]])
        assert_exact(term, dx)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(
    ("m", "k", "parts"),
    [
        (1, 8, [(8, 1)]),
        (37, 520, [(1032, 16), (72, 5), (512, 32)]),
        (1100, 1096, [(264, 16), (8, 16)]),
        (300, 264, [(520, 64), (136, 33)]),
        (300, 136, [(136, 256), (72, 100), (8, 3)]),
        (20_000, 64, [(64, 8)]),
    ],
)
def test_exact(device, dtype, dropout, m, k, parts):
    parts = [(n, rank, dropout * (i != 1)) for i, (n, rank) in enumerate(parts)]
    for options in ({}, {"is_wide": False, "pad": 8}, {"is_transposed": True, "offset": 1}):
        case = Case(device, dtype, m, k, parts, **options)
        case.check()
        assert bool(ops_run_by(case.forward)["aten::cat"]) == (device == "cpu")


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"),
    [(torch.float32, 9, 16, 8), (torch.bfloat16, 9, 13, 8), (torch.bfloat16, 9, 16, 5)],
)
def test_what_the_kernels_do_not_take(device, dtype, m, k, n, dropout):
    Case(device, dtype, m, k, [(n, 4, dropout)] * 2).check()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("rank", [4, 80])
def test_only_what_is_wanted_and_the_fake_kernels(device, dropout, rank):
    case = Case(device, torch.bfloat16, 40, 16, [(8, rank, dropout), (24, 3, 0)])
    t = case.forward()[0]
    whole = ops._adapters_backward(case.dy, case.x, t, *case.adapters, True, False)
    for x, own, wants_x, part in (
        (case.x, None, False, whole[:2]),
        (None, t, False, whole[2:4]),
        (None, None, True, whole[4:]),
    ):
        arguments = case.dy, x, own, *case.adapters, wants_x, False
        assert_exact(ops._adapters_backward(*arguments), part)
        torch.library.opcheck(
            ops._adapters_backward.default, arguments, test_utils="test_faketensor"
        )
    arguments = case.x, *case.adapters, case.starts, case.width
    torch.library.opcheck(ops._adapters_forward.default, arguments, test_utils="test_faketensor")


def test_masks_are_even_independent_and_the_same_on_each_device(device, dtype):
    ones, p = torch.ones(512, 1027, dtype=dtype, device=device), 0.3
    seeds = [torch.tensor([own], device=device) for own in (7, 8, 7 + 2**32)]
    masks = [ops._dropped(ones, seed, p, mask) for seed in seeds for mask in (0, 1)]
    assert_exact(masks[1].double(), kept(ones.shape, seeds[0], p, 1))
    assert_exact(ops._dropped(ones[:, :1024].contiguous(), seeds[0], p, 1), masks[1][:, :1024])
    first = masks[0].double()
    shifted = [first.roll(step, axis) for step in (1, 2, 8) for axis in (0, 1)]
    values = torch.stack([*(own.double() for own in masks), *shifted]).flatten(1)
    noise = 5 / math.sqrt(ones.numel())
    assert (values.mean(1) - (1 - p)).abs().max() < noise / 2
    assert (torch.corrcoef(values).cpu() - torch.eye(len(values))).abs().max() < noise
    for axis in (0, 1):
        assert (first.mean(axis) - (1 - p)).abs().max() < 2.5 / math.sqrt(ones.size(axis))
    assert not ops._dropped(ones, seeds[0], 1.0, 0).any()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 128])
def test_bits_follow_neither_the_run_nor_the_number_of_rows(rank):
    case = Case("cuda", torch.bfloat16, 3000, 5000, [(2048, rank, 0), (512, rank, 0)])
    for own in (case.x, *case.dy, *case.a, *case.b):
        own.normal_()
    with configure(batch_invariant=True):
        first, *others = (case.forward(case.x[:rows])[0][0] for rows in (1, 2, 130, 3000))
    assert_exact(others, [first] * 3)
    arguments = case.dy, case.x, case.forward()[0], *case.adapters, True, False
    assert_exact(ops._adapters_backward(*arguments), ops._adapters_backward(*arguments))


@pytest.mark.gpu
def test_over_2_to_the_31_values():
    needs_memory(16)
    case = Case("cuda", torch.bfloat16, 64, 8192, [(8, 16, 0.5)])
    x = torch.zeros(2**18 + 64, 8192, dtype=torch.bfloat16, device="cuda")
    dy = x.new_zeros(len(x), 8)
    x[-64:], dy[-64:] = case.x, case.dy[0]
    t = case.forward(x)[0]
    da, _, term = ops._adapters_backward([dy], x, t, *case.adapters, True, False)
    mask = ops._dropped(x[:1, :1].new_ones(()).expand(x.shape), case.seed, 0.5, 1)[-64:].double()
    dropped, dt = case.x.double() * mask, case.scales[0] * case.dy[0].double() @ case.b[0].double()
    assert_exact(t[-64:, :16], (dropped @ case.a[0].double().T).bfloat16())
    assert_exact(da, (dt.T @ dropped).float())
    assert_exact(term[-64:], (mask * (dt @ case.a[0].double())).bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: case.b.__setitem__(0, case.b[0][:, :2]), "do not go together"),
        (lambda case: setattr(case, "x", case.x[:, :8]), r"x has shape \[4, 8\]"),
        (lambda case: setattr(case, "width", 4), "wider than its result"),
        (lambda case: case.seed.resize_(2), "one int64 as its seed"),
    ],
)
def test_bad_arguments(change, message):
    change(case := Case("cpu", torch.bfloat16, 4, 16, [(8, 3, 0.5)]))
    with pytest.raises(RuntimeError, match=message):
        case.forward()
