import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import configure, linear_divergence
from heads import inputs_of, logits_of
from support import (
    assert_as_accurate,
    assert_exact,
    needs_memory,
    ops_run_by,
    relative_error,
    result_and_gradients,
)

each_beta = pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
SHAPED = {
    "temperature": 2.0,
    "logit_scale": 3.0,
    "softcap": 4.0,
    "teacher_logit_scale": 0.5,
    "teacher_softcap": 9.0,
}


def unfused(x, weight, teacher_x, teacher_weight, *, beta, mask, reduction="mean", **options):
    of_teacher = {key[8:]: own for key, own in options.items() if key.startswith("teacher_")}
    of_student = {key: own for key, own in options.items() if not key.startswith("teacher_")}
    of_teacher["temperature"] = options.get("temperature", 1)
    s = logits_of(x, weight, **of_student).log_softmax(1).clamp_min(-1e30)
    t = logits_of(teacher_x, teacher_weight, **of_teacher).log_softmax(1).clamp_min(-1e30)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(1)

    if beta in (0, 1):
        losses = kl(s, t) if beta else kl(t, s)
    else:
        m = torch.logaddexp(s + math.log(1 - beta), t + math.log(beta))
        losses = beta * kl(t, m) + (1 - beta) * kl(s, m)
    losses = torch.where(mask, losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mask.sum()}[reduction]


def heads(rows, vocabulary, device, dtype, widths=(72, 40), spread=1):
    (x, weight, target, bias), teacher = (
        inputs_of(rows, own, vocabulary, device, dtype, spread) for own in widths
    )
    return [x, weight, bias], [teacher[0], teacher[1], teacher[3]], target >= 0


def of_student(function, teacher, **options):
    def run(x, weight, bias):
        teacher_x, teacher_weight, teacher_bias = (own.to(x.dtype) for own in teacher)
        return function(
            x, weight, teacher_x, teacher_weight, bias=bias, teacher_bias=teacher_bias, **options
        )

    return run


def compared(student, teacher, grad, chunk_size=None, **options):
    """Ours, torch's and float64's."""
    theirs = of_student(unfused, teacher, **options)
    ours = of_student(linear_divergence, teacher, chunk_size=chunk_size, **options)
    ways = (ours, None), (theirs, None), (theirs, torch.float64)
    return [result_and_gradients(run, student, grad, dtype) for run, dtype in ways]


@each_beta
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_first_and_second_derivatives(device, beta, reduction, chunk_size):
    student, teacher, mask = heads(5, 7, device, torch.float64, (3, 2))
    options = {"beta": beta, "mask": mask, "reduction": reduction, **SHAPED}
    loss = of_student(linear_divergence, teacher, chunk_size=chunk_size, **options)
    leaves = [own.requires_grad_() for own in student]
    torch.testing.assert_close(loss(*leaves), of_student(unfused, teacher, **options)(*leaves))
    assert gradcheck(loss, leaves, check_forward_ad=True) and gradgradcheck(loss, leaves)
    assert gradcheck(lambda x: loss(x, *(own.detach() for own in leaves[1:])), leaves[0])


@each_beta
@each_half
@pytest.mark.parametrize(("options", "spread"), [({}, 1), (SHAPED, 1), ({}, 30)], ids=str)
@pytest.mark.parametrize(("reduction", "chunk_size"), [("none", None), ("none", 128), ("sum", 128)])
def test_error_is_within_twice_torchs(device, half, beta, options, spread, reduction, chunk_size):
    student, teacher, mask = heads(300, 1001, device, half, spread=spread)
    grad = torch.randn(mask.shape if reduction == "none" else (), device=device) + 3
    found = compared(
        student, teacher, grad, chunk_size, beta=beta, mask=mask, reduction=reduction, **options
    )
    assert_as_accurate(*(own[reduction != "none" :] for own in found))
    assert relative_error(found[0][0], found[2][0]) < 1e-4


@each_beta
@each_half
def test_heads_that_nearly_agree(device, half, beta):
    x, weight, _, bias = inputs_of(200, 64, 20001, device, half, spread=3)
    bias[:50], bias[50:100] = -math.inf, -3000
    # One more feature makes the whole difference, so rounding the weights hides none of it.
    more = torch.nn.functional.pad(torch.randn(20001, 1, device=device) * 0.014, (0, 7)).to(half)
    teacher = [torch.cat([x, torch.ones_like(x[:, :8])], 1), torch.cat([weight, more], 1), bias]
    mask, grad = x.new_ones(200).bool(), torch.full((200,), 1000.0, device=device)
    ours, _, exact = compared(
        [x, weight, bias], teacher, grad, beta=beta, mask=mask, reduction="none"
    )
    assert 1e-6 < exact[0].mean() < 2e-4
    torch.testing.assert_close(ours[0].double(), exact[0], rtol=0.02, atol=0)
    assert all(relative_error(own, truth) < 0.02 for own, truth in zip(ours, exact, strict=True))
    same = linear_divergence(x, weight, x, weight, beta=beta, reduction="none")
    assert ((same >= 0) & (same < 1e-7)).all()


@pytest.mark.parametrize("chunk_size", [None, 128])
def test_its_products_the_entropy_and_a_teacher_with_no_gradient(device, chunk_size):
    (x, weight, _), (teacher_x, teacher_weight, _), mask = heads(300, 333, device, torch.bfloat16)
    leaves = [own.requires_grad_() for own in (x, weight, teacher_x, teacher_weight)]
    shaped = x.view(3, 100, -1), weight, teacher_x.view(3, 100, -1), teacher_weight
    with FlopCounterMode(display=False) as counter:
        loss, entropy = linear_divergence(
            *shaped, mask=mask.view(3, 100).int(), entropy=True, chunk_size=chunk_size
        )
        loss.backward()
    assert counter.get_total_flops() == 2 * 300 * 333 * (3 * 72 + 40)
    assert [own.grad is None for own in leaves] == [False, False, True, True]
    logs = logits_of(x.double(), weight.double()).log_softmax(1).detach()
    torch.testing.assert_close(entropy, (-(logs.exp() * logs).sum(1) * mask).float().view(3, 100))
    assert not entropy.requires_grad
    ran = ops_run_by(partial(linear_divergence, *shaped))
    assert bool(ran["aten::_log_softmax"]) == (device == "cpu")


@pytest.mark.gpu
@each_beta
def test_a_token_has_the_same_bits_in_any_batch(beta):
    (x, weight, _), (teacher_x, teacher_weight, _), _ = heads(1000, 40001, "cuda", torch.bfloat16)
    with configure(batch_invariant=True):
        first, *others = (
            linear_divergence(
                x[:rows], weight, teacher_x[:rows], teacher_weight, beta=beta, reduction="none"
            )[0]
            for rows in (1, 130, 1000)
        )
    assert_exact(others, [first] * 2)


@pytest.mark.gpu
def test_ten_times_the_tokens_hold_no_more_logits():
    needs_memory(8)
    peaks = []
    for rows in (4096, 40960):
        student, teacher, _ = heads(rows, 128256, "cuda", torch.bfloat16, (32, 32))
        torch.cuda.reset_peak_memory_stats()
        result_and_gradients(of_student(linear_divergence, teacher), student)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    assert peaks[1] < 1.05 * peaks[0] < 3e9


def test_bad_input():
    (x, weight, _), (teacher_x, teacher_weight, _), mask = heads(4, 5, "cpu", torch.float32, (3, 2))
    given = {"x": x, "weight": weight, "teacher_x": teacher_x, "teacher_weight": teacher_weight}
    for change, words in [
        ({"teacher_weight": teacher_weight[:4]}, "5 words, but teacher_weight has 4"),
        ({"teacher_weight": weight}, r"teacher_weight of shape \[5, 3\]"),
        ({"teacher_x": teacher_x[:3]}, r"teacher_x .* has shape \[3\]"),
        ({"mask": mask[:2]}, r"mask has shape \[2\]"),
        ({"beta": 1.5}, "beta must be from 0 to 1"),
        ({"teacher_softcap": 0}, "teacher_softcap must be None"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=words):
            linear_divergence(**given | change)


def test_a_teacher_may_run_in_inference_mode(device):
    x, weight, *teacher = (torch.randn(n, 8, device=device) for n in (5, 11, 5, 11))
    with torch.inference_mode():
        inferred = [own.clone() for own in teacher]
    found, expected = (
        torch.autograd.grad(linear_divergence(x.requires_grad_(), weight, *own), x)[0]
        for own in (inferred, teacher)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("beta", "name"), [(0, "bias"), (1, "teacher_bias")])
def test_a_word_that_only_one_side_rules_out_is_infinitely_far(device, beta, name):
    x, weight = (torch.randn(n, 8, device=device).bfloat16() for n in (5, 11))
    bias = x.new_tensor([-torch.inf] + [0] * 10)
    assert linear_divergence(x, weight, x, weight, beta=beta, **{name: bias}) == torch.inf


def test_wrong_dtypes_and_none_are_named():
    x, weight = torch.randn(5, 8), torch.randn(11, 8)
    with pytest.raises(RuntimeError, match=r"and teacher_weight is torch.float16"):
        linear_divergence(x, weight, x, weight.half())
    with pytest.raises(RuntimeError, match=r"mask is torch.float32"):
        linear_divergence(x, weight, x, weight, mask=torch.ones(5))
    with pytest.raises(ValueError, match="temperature must be finite and over 0, not None"):
        linear_divergence(x, weight, x, weight, temperature=None)
