import math
import re
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import configure, token_logprobs
from cutlass_ops._layers import head_passes
from cutlass_ops._layers.logprobs import token_statistics
from heads import inputs_of, logits_of
from support import (
    assert_as_accurate,
    assert_exact,
    needs_hopper,
    needs_memory,
    ops_run_by,
    relative_error,
    result_and_gradients,
)

OPTIONS = {
    "plain": {},
    "scaled": {"logit_scale": -3.0, "temperature": 0.7},
    "capped": {"logit_scale": 4.0, "softcap": 5.0, "temperature": 1.3},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def unfused(x, weight, target, bias=None, **options):
    logs = logits_of(x, weight, bias, **options).log_softmax(1)
    entropy = -(logs.exp() * logs.clamp_min(-1e4)).sum(1)
    both = torch.stack([logs.gather(1, target.clamp_min(0)[:, None])[:, 0], entropy])
    return torch.where(target >= 0, both, 0)


def fused(*inputs, **options):
    return torch.stack(token_logprobs(*inputs, entropy=True, **options)[:2])


def only(place, function):
    """So that the other result gets no gradient, rather than zeros."""
    return lambda *inputs: function(*inputs)[place]


def check_accuracy(inputs, options=None, frozen=False, **ours_alone):
    options = options or {}
    grad = torch.randn(2, len(inputs[0]), device=inputs[0].device)
    theirs = partial(unfused, **options)
    ours = partial(token_logprobs, entropy=True, **options, **ours_alone)
    for picks, own_grad in (
        ((only(0, ours), only(0, theirs)), grad[0]),
        ((only(1, ours), only(1, theirs)), grad[1]),
        ((partial(fused, **options, **ours_alone), theirs), grad),
    ):
        found = []
        for function, dtype in ((picks[0], None), (picks[1], None), (picks[1], torch.float64)):
            rest = [it.to(dtype or it.dtype) if it.is_floating_point() else it for it in inputs[1:]]
            run = (lambda x, f=function, rest=rest: f(x, *rest)) if frozen else function
            found.append(result_and_gradients(run, inputs[: 1 if frozen else 4], own_grad, dtype))
        assert_as_accurate(*found)


@each_option
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_first_and_second_derivatives(device, options, chunk_size):
    x, weight, target, bias = inputs_of(5, 3, 7, device, torch.float64)
    leaves = [own.requires_grad_() for own in (x, weight, bias)]

    def both(x, weight, bias):
        found = token_logprobs(
            x, weight, target, bias, entropy=True, chunk_size=chunk_size, **options
        )
        return found[:2]

    torch.testing.assert_close(
        torch.stack(both(*leaves)), unfused(x, weight, target, bias, **options)
    )
    assert gradcheck(both, leaves, check_forward_ad=True) and gradgradcheck(both, leaves)
    assert gradcheck(lambda x: both(x, weight.detach(), bias.detach()), x)


@each_option
@each_half
@pytest.mark.parametrize(("frozen", "chunk_size"), [(False, None), (False, 128), (True, 128)])
def test_error_is_within_twice_torchs(device, half, options, frozen, chunk_size):
    check_accuracy(inputs_of(300, 72, 1001, device, half), options, frozen, chunk_size=chunk_size)


@each_half
@pytest.mark.parametrize("spread", [0.01, 12, 100, 1000])
def test_logits_of_any_size(device, half, spread):
    check_accuracy(inputs_of(300, 64, 1001, device, half, spread))


@each_half
@pytest.mark.parametrize("sizes", [(1, 8, 2), (9, 35, 7), (130, 64, 192), (64, 40, 50257)])
def test_any_sizes_with_no_bias(device, half, sizes):
    check_accuracy(inputs_of(*sizes, device, half)[:3])


@each_half
def test_a_head_that_trains_keeps_what_fits_and_computes_the_rest_again(device, half, monkeypatch):
    for name in ("_CHUNK_BYTES", "_SMALL_CHUNK_BYTES"):
        monkeypatch.setattr(head_passes, name, 256 * 1001 * 2)
    monkeypatch.setattr(head_passes, "_KEPT_BYTES", 0)
    check_accuracy(inputs := inputs_of(700, 64, 1001, device, half))
    with FlopCounterMode(display=False) as counter:
        result_and_gradients(only(0, token_logprobs), inputs)
    assert counter.get_total_flops() == 2 * 64 * 1001 * (3 * 700 + 700 - 256)


@pytest.mark.parametrize(("wanted", "products"), [([], 1), ([0], 2), ([1], 2), ([0, 1], 3)])
def test_an_unused_entropy_costs_nothing(device, wanted, products):
    inputs, saved = inputs_of(200, 16, 333, device), []
    for place in wanted:
        inputs[place].requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda own: saved.append(own) or own, lambda own: own
    )
    with FlopCounterMode(display=False) as counter, hooks:
        logprobs, entropy, _ = token_logprobs(*inputs, entropy=True)
        if wanted:
            (logprobs * entropy.detach()).sum().backward()
    assert counter.get_total_flops() == 2 * 200 * 16 * 333 * products
    assert any(own.numel() >= 200 * 333 for own in saved) == (1 in wanted)


@each_half
def test_the_first_of_equal_logits_is_top1_and_the_mean_is_the_logits(device, half):
    x, weight = (torch.randint(-1, 2, own).to(device, half) for own in ((500, 8), (1001, 8)))
    logits = x.float() @ weight.float().T
    last = 1000 - logits.flip(1).argmax(1)
    target = torch.stack([logits.argmax(1), last, torch.randint_like(last, 1001)], 1)
    target[::9] = -100
    options = {"ignore_index": -100, "logit_scale": 1, "softcap": None, "temperature": 2}
    *_, is_top1, mean = token_statistics(
        x[:, None].expand(-1, 3, -1), weight, target, None, **options
    )
    assert_exact(is_top1, target == logits.argmax(1, keepdim=True))
    assert is_top1[:, 0].sum() > 400 > is_top1[:, 1].sum()
    torch.testing.assert_close(mean, logits.mean(1, keepdim=True) / 2 * (target >= 0))


@each_half
@pytest.mark.parametrize("words", [3, 500])
def test_words_that_are_ruled_out(device, half, words):
    x, weight = (torch.zeros(own, 8, device=device, dtype=half) for own in (4, words))
    bias = torch.full((words,), -math.inf, device=device, dtype=half)
    bias[:2] = 0
    found, *grads = result_and_gradients(fused, [x + 1, weight, x.new_zeros(4).long(), bias])
    expected = torch.tensor([[-1.0], [1.0]], device=device).expand(2, 4) * math.log(2)
    torch.testing.assert_close(found, expected)
    assert all(own.isfinite().all() for own in grads)


@each_half
@pytest.mark.parametrize("lead", [20, 40, 200])
def test_a_token_that_is_nearly_sure(device, half, lead):
    x, weight, target, bias = inputs_of(100, 64, 1001, device, half)
    bias[500] += lead
    logprobs, entropy, is_top1 = token_logprobs(
        x, weight, torch.full_like(target, 500), bias, entropy=True
    )
    logits = logits_of(x.double(), weight.double(), bias.double())
    others = (logits - logits[:, 500:501]).exp().index_fill(1, target.new_tensor(500), 0).sum(1)
    torch.testing.assert_close(logprobs.double(), -others.log1p(), rtol=0.2, atol=1e-37)
    assert (logprobs <= 0).all() and (entropy >= 0).all() and is_top1.all()


@pytest.mark.parametrize("size", [1e-26, 1e20])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_strided_gradient_of_any_size(device, size, frozen):
    x, weight, target, _ = inputs_of(256, 64, 1000, device, spread=8)
    logprobs = token_logprobs(
        x.requires_grad_(), weight.requires_grad_(not frozen), target
    ).logprobs
    grad = torch.randn(256, 2, device=device)[:, 1]
    first, scaled = (torch.autograd.grad(logprobs, x, own, True)[0] for own in (grad, grad * size))
    assert relative_error(scaled.double() / size, first.double()) < 0.01


def test_its_shapes_dtypes_and_autocast(device):
    x, weight, target, bias = inputs_of(12, 16, 33, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = token_logprobs(
            x.view(3, 4, 16), weight.requires_grad_(), target.view(3, 4).int(), bias
        )
    assert found.entropy is None and found.is_top1.dtype == torch.bool
    lower = token_logprobs(x.bfloat16(), weight.bfloat16(), target, bias.bfloat16())
    assert_exact(found.logprobs, lower.logprobs.view(3, 4))
    assert torch.autograd.grad(found.logprobs.sum(), weight)[0].dtype == torch.float32
    assert token_logprobs(x[:0], weight, target[:0]).logprobs.sum().backward() is None
    with pytest.raises(ValueError, match="temperature must be finite and over 0"):
        token_logprobs(x, weight, target, temperature=0)
    with pytest.raises(RuntimeError, match=r"token_logprobs: target has shape \[3\]"):
        token_logprobs(x, weight, target[:3])
    with pytest.raises(IndexError, match="Target 33 is out of bounds"):
        token_logprobs(x.cpu(), weight.cpu(), torch.full((12,), 33))


@pytest.mark.gpu
@each_half
@each_option
def test_hopper_leaves_torch_no_pass_over_the_logits(half, options):
    needs_hopper()
    inputs = inputs_of(300, 64, 50257, "cuda", half)
    ran = ops_run_by(partial(result_and_gradients, partial(fused, **options), inputs))
    assert not [name for name in ran if re.match(r"aten::(.*softmax|.*mm$|logsumexp)", name)]
    # One for each row's target, and none for the whole logits.
    assert ran["aten::exp"] == 1


@pytest.mark.gpu
@each_half
def test_a_token_has_the_same_bits_in_any_batch(half):
    needs_hopper()
    x, weight, target, bias = inputs_of(3000, 256, 20001, "cuda", half, spread=4)
    with configure(batch_invariant=True):
        whole = token_logprobs(x.requires_grad_(), weight, target, bias, entropy=True)
        for rows in (slice(2999, None), slice(1000, 1002), slice(77, 400)):
            with torch.no_grad():
                part = token_logprobs(x[rows], weight, target[rows], bias, entropy=True)
            assert_exact(list(part), [own[rows].detach() for own in whole])


@pytest.mark.gpu
def test_memory():
    needs_hopper()
    needs_memory(8)

    def peak_of(rows, wanted):
        inputs = inputs_of(rows, 32, 128256, "cuda")
        leaves = [inputs[place].requires_grad_() for place in wanted]
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        logprobs = token_logprobs(*inputs, entropy=True).logprobs
        if leaves:
            logprobs.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak_of(8192, []) < 0.2e9 and peak_of(8192, [0]) < 0.7e9
    assert peak_of(200_000, [0, 1]) < 1.05 * peak_of(20_000, [0, 1]) < 5e9
