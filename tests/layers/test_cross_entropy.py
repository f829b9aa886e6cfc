import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import configure, explain, kernels, linear_cross_entropy
from cutlass_ops._layers import head_passes
from heads import inputs_of, logits_of
from support import (
    assert_as_accurate,
    assert_exact,
    each_of,
    integers,
    needs_hopper,
    needs_memory,
    never_waiting,
    ops_run_by,
    relative_error,
    result_and_gradients,
    run_python,
)

OPTIONS = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "smoothing": {"label_smoothing": 0.1},
    "scale": {"logit_scale": -0.7},
    "cap": {"softcap": 2.0},
    "far cap": {"softcap": 1e6},
    "z_loss": {"z_loss": 0.1},
    "no cap": {"label_smoothing": 0.2, "logit_scale": 3, "z_loss": 0.01, "reduction": "none"},
    "no smoothing": {"softcap": 30, "logit_scale": 8, "z_loss": 0.01, "ignore_index": 3},
    "all": {"label_smoothing": 0.2, "softcap": 3, "logit_scale": 2, "z_loss": 0.01},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
each_chunking = pytest.mark.parametrize("chunk_size", [None, 128])
each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def unfused(x, weight, target, bias=None, *, logit_scale=1, softcap=None, z_loss=0, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(x.dtype, torch.float32)) * logit_scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    counted = target != options.get("ignore_index", -100)
    losses = F.cross_entropy(logits, target, **options | {"reduction": "none"})
    losses = losses + z_loss * logits.logsumexp(1).square() * counted if z_loss else losses
    return reduced(losses, target, options)


def reduced(losses, target, options):
    count = (target != options.get("ignore_index", -100)).sum()
    ways = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}
    return ways[options.get("reduction", "mean")]


def check_accuracy(inputs, options=None, grad=None, **ours_alone):
    options = options or {}
    if grad is None:
        shape = inputs[2].shape if options.get("reduction") == "none" else ()
        grad = torch.randn(shape, device=inputs[0].device) + 3
    theirs = partial(unfused, **options)
    ours = partial(linear_cross_entropy, **options, **ours_alone)
    results = result_and_gradients(ours, inputs, grad)
    exact = result_and_gradients(theirs, inputs, grad, torch.float64)
    eager = result_and_gradients(theirs, inputs, grad)
    # Rounding errors of the logits can cancel in one number, so the loss is held to its rows'.
    by_row = {**options, "reduction": "none"}
    losses = linear_cross_entropy(*inputs, **by_row, **ours_alone)
    assert_as_accurate(
        [losses, *results[1:]],
        [unfused(*inputs, **by_row), *eager[1:]],
        [
            result_and_gradients(partial(unfused, **by_row), inputs, None, torch.float64)[0],
            *exact[1:],
        ],
    )
    torch.testing.assert_close(results[0], reduced(losses, inputs[2], options))
    return results


@each_option
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_first_and_second_derivatives(device, options, chunk_size):
    ignored = options.get("ignore_index", -100)
    x, weight, target, bias = inputs_of(5, 3, 7, device, torch.float64, ignored=ignored)
    leaves = [own.requires_grad_() for own in (x, weight, bias)]

    def loss(x, weight, bias):
        return linear_cross_entropy(x, weight, target, bias, chunk_size=chunk_size, **options)

    torch.testing.assert_close(loss(*leaves), unfused(x, weight, target, bias, **options))
    assert gradcheck(loss, leaves, check_forward_ad=True)
    assert gradgradcheck(loss, leaves)


@each_option
@each_chunking
@each_half
def test_error_is_within_twice_torchs(device, half, options, chunk_size):
    inputs = inputs_of(300, 72, 1001, device, half, ignored=options.get("ignore_index", -100))
    check_accuracy(inputs, options, chunk_size=chunk_size)


@each_half
@pytest.mark.parametrize("sizes", [(1, 8, 2), (9, 35, 7), (130, 64, 192), (64, 40, 50257)])
def test_any_sizes_with_no_bias(device, half, sizes):
    check_accuracy(inputs_of(*sizes, device, half)[:3])


@pytest.mark.gpu
@each_of(*(row for row in kernels() if row.variant == "exp"))
@pytest.mark.parametrize("name", ["mean", "no cap", "no smoothing"])
def test_each_row_does_the_softmax_itself(kernel, name):
    ignored = OPTIONS[name].get("ignore_index", -100)
    for rows, vocabulary in ((149, kernel.tile[1] + 37), (40 * 128 + 5, 2500)):
        inputs = inputs_of(rows, 72, vocabulary, "cuda", kernel.dtype, ignored=ignored)
        # With NaN all around them.
        inputs[:2] = [integers(*t.shape, dtype=t.dtype, pad=8).copy_(t) for t in inputs[:2]]
        check_accuracy(inputs, OPTIONS[name], kernel=kernel.name)
        loss = partial(linear_cross_entropy, **OPTIONS[name], kernel=kernel.name)
        assert "aten::softmax" not in ops_run_by(partial(result_and_gradients, loss, inputs))


@pytest.mark.gpu
@each_half
@each_chunking
def test_hopper_chooses_a_fused_row(half, chunk_size):
    needs_hopper()
    inputs = inputs_of(300, 64, 50257, "cuda", half)
    loss = partial(linear_cross_entropy, chunk_size=chunk_size)
    ran = ops_run_by(partial(result_and_gradients, loss, inputs))
    assert not [name for name in ran if re.match(r"aten::.*(softmax|mm)", name)]


@pytest.mark.gpu
@pytest.mark.few_logits
@each_half
@each_option
def test_few_logits_take_torchs_passes_after_our_product(half, options):
    inputs = inputs_of(64, 72, 1001, "cuda", half, ignored=options.get("ignore_index", -100))
    check_accuracy(inputs, options)
    with never_waiting():
        ran = ops_run_by(
            partial(result_and_gradients, partial(linear_cross_entropy, **options), inputs)
        )
    assert ran["aten::_log_softmax"] == 1 and not [
        name for name in ran if re.match("aten::.*mm", name)
    ]


@pytest.mark.gpu
@pytest.mark.few_logits
@pytest.mark.parametrize("is_leaf", [True, False])
def test_the_gradient_of_few_logits_passes_through_x_itself(is_leaf):
    leaf, weight = (torch.randn(rows, 8, device="cuda").double() for rows in (6, 11))
    target = torch.tensor([3, -100, 0, 10, 3, 7], device="cuda")

    def gradients(loss_of):
        own, seen = leaf.clone().requires_grad_(), []
        x = own if is_leaf else torch.stack([own, 2 * own]).unbind()[1]
        x.register_hook(lambda grad: seen.append(grad.detach()) or 3 * grad)
        (first,) = torch.autograd.grad(loss_of(x), x, create_graph=True)
        first.square().sum().backward()
        return first, own.grad, seen

    torch.testing.assert_close(
        gradients(lambda x: linear_cross_entropy(x, weight, target)),
        gradients(lambda x: torch.nn.functional.cross_entropy(x @ weight.T, target)),
    )


@pytest.mark.gpu
@pytest.mark.few_logits
def test_many_logits_are_fused_and_under_invariance_few_are_too():
    few, many = (inputs_of(rows, 8, 32768, "cuda") for rows in (1024, 1025))

    def count(inputs):
        return ops_run_by(lambda: linear_cross_entropy(*inputs))["cutlass_ops::_logit_terms"]

    assert (count(few), count(many)) == (0, 1)
    with configure(batch_invariant=True):
        assert count(few) == 1


def test_explain_plans_the_logits_of_any_vocabulary():
    x, weight, target, bias = inputs_of(4096, 64, 50257, "meta")
    for options in ({}, {"softcap": 30}):
        plan = explain(x, weight.T, bias, target=target, arch=90, **options)
        assert plan.fused and plan.kernel.endswith("_exp")
    assert "so few logits" in explain(x[:64], weight.T, target=target[:64], arch=90).reason
    assert "so few logits" not in plan.reason
    assert "step follows for the softmax" in explain(x, weight.T, target=target, arch=80).reason


@each_half
@each_chunking
@pytest.mark.parametrize("spread", [0.01, 12, 100, 1000])
def test_logits_of_any_size(device, half, chunk_size, spread):
    inputs = inputs_of(300, 64, 1001, device, half, spread)
    assert all(own.isfinite().all() for own in check_accuracy(inputs, chunk_size=chunk_size))


@each_half
@pytest.mark.parametrize("offset", [-300, 0, 300])
@pytest.mark.parametrize("lead", [-200, 8, 200])
def test_a_target_far_from_the_other_logits(device, half, offset, lead):
    x, weight, target, bias = inputs_of(200, 64, 1001, device, half)
    bias += offset
    bias[500] += lead
    inputs = [x, weight, torch.full_like(target, 500), bias]
    ours = result_and_gradients(linear_cross_entropy, inputs)
    exact = result_and_gradients(unfused, inputs, None, torch.float64)
    assert all(own.isfinite().all() for own in ours)
    if lead < 200:
        check_accuracy(inputs, grad=torch.tensor(64.0, device=device))
    else:
        torch.testing.assert_close([own.double() for own in ours], exact, rtol=0, atol=1e-20)


@each_half
def test_a_bias_can_rule_words_out(device, half):
    x, weight, target, bias = inputs_of(200, 64, 1001, device, half)
    bias[:400] = -math.inf
    check_accuracy([x, weight, torch.where(target < 0, target, target.clamp_min(400)), bias])


def test_a_z_loss_that_cancels_the_probabilities(device):
    x, weight, target, _ = inputs_of(200, 64, 1001, device, spread=1e-3)
    bias = torch.full((1001,), -12, device=device, dtype=x.dtype)
    check_accuracy([x, weight, target, bias], {"z_loss": -0.5 / (math.log(1001) - 12)})


@each_chunking
def test_small_float16_gradients_survive_a_loss_scale(device, chunk_size):
    inputs = inputs_of(2048, 32, 4000, device, torch.float16)
    check_accuracy(inputs, grad=torch.tensor(65536.0, device=device) / 8, chunk_size=chunk_size)
    scaled = partial(linear_cross_entropy, chunk_size=chunk_size)
    ours, theirs = (
        result_and_gradients(lambda *own, f=f: f(*own) * 65536, inputs) for f in (scaled, unfused)
    )
    assert all(relative_error(x, y.double()) < 2e-3 for x, y in zip(ours, theirs, strict=True))


@each_chunking
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 200])
def test_no_token_counts(device, dtype, chunk_size, reduction, rows):
    inputs = inputs_of(rows, 16, 33, device, dtype)
    inputs[2].fill_(-100)
    ours = partial(linear_cross_entropy, reduction=reduction, chunk_size=chunk_size)
    loss, *grads = result_and_gradients(ours, inputs)
    assert_exact(loss, unfused(*inputs, reduction=reduction))
    assert not any(grad.any() for grad in grads)


@each_chunking
def test_an_ignored_label_has_no_loss_and_no_gradient(device, chunk_size):
    inputs = inputs_of(200, 16, 33, device)
    loss = partial(linear_cross_entropy, reduction="none", chunk_size=chunk_size)
    losses, of_x, *_ = result_and_gradients(loss, inputs)
    assert not losses[inputs[2] == -100].any() and not of_x[inputs[2] == -100].any()


@pytest.mark.parametrize("label", [33, -1, -100, 1 << 40])
@pytest.mark.parametrize("way", ["eager", "chunks", "no_grad", "compiled", "func"])
def test_a_label_outside_the_vocabulary_is_torchs_error(label, way):
    x, weight, target, _ = inputs_of(20, 16, 33, "cpu", ignored=5)
    target[11] = label
    loss = partial(linear_cross_entropy, ignore_index=5, chunk_size=4 if way == "chunks" else None)
    ways = {"compiled": torch.compile(loss, backend="aot_eager"), "func": torch.func.grad(loss)}
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        ways.get(way, loss)(x.requires_grad_(way != "no_grad"), weight, target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("label", "dtype", "chunk_size"),
    [(33, "bfloat16", 64), (-1, "float16", 64), (33, "float32", 64), (33, "bfloat16", None)],
)
def test_on_a_gpu_it_is_an_assertion_that_nothing_waits_for(label, dtype, chunk_size):
    done = run_python(f"""
        import os, torch, cutlass_ops
        x, weight = (torch.ones(n, 16, device="cuda", dtype=torch.{dtype}) for n in (20, 33))
        good, bad = (torch.full((20,), label, device="cuda") for label in (0, {label}))
        cutlass_ops.linear_cross_entropy(x, weight, good, chunk_size={chunk_size}).item()
        torch.cuda._sleep(1 << 30)
        torch.cuda.set_sync_debug_mode("error")
        loss = cutlass_ops.linear_cross_entropy(x, weight, bad, chunk_size={chunk_size})
        torch.cuda.set_sync_debug_mode("default")
        try:
            print(loss.item())
        except RuntimeError as error:
            print(error, flush=True)
            os._exit(0)
    """)
    assert "device-side assert" in done.stdout


@each_half
@each_chunking
@pytest.mark.parametrize("smoothing", [0.5, 0.9, 0.999, 1])
def test_smoothing_on_nearly_uniform_logits(device, half, chunk_size, smoothing):
    inputs = inputs_of(256, 64, 1000, device, half, spread=0.01)
    grad = torch.tensor(4096.0, device=device)
    check_accuracy(inputs, {"label_smoothing": smoothing}, grad, chunk_size=chunk_size)


@each_chunking
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("spread", [1, 8])
@pytest.mark.parametrize("size", [1e-26, 1e-33, 1e30])
def test_an_incoming_gradient_of_any_size(device, chunk_size, reduction, spread, size):
    inputs = inputs_of(256, 64, 1000, device, spread=spread)
    grad = torch.full((256,) if reduction == "none" else (), size, device=device)
    check_accuracy(inputs, {"reduction": reduction}, grad, chunk_size=chunk_size)


def test_a_tiny_gradient_spoils_no_other_row_and_no_later_pass(device):
    x, weight, target, _ = inputs_of(256, 64, 1000, device, spread=8)
    losses = linear_cross_entropy(x.requires_grad_(), weight, target, reduction="none")
    sizes = torch.ones_like(losses).index_fill(0, torch.arange(0, 256, 2, device=device), 2.0**-90)
    first, scaled, again = (
        torch.autograd.grad(losses, x, grad, retain_graph=True)[0]
        for grad in (torch.ones_like(losses), sizes, torch.ones_like(losses))
    )
    assert_exact(again, first)
    assert relative_error(scaled.double() / sizes[:, None], first.double()) < 1e-3


def test_many_chunks_sum_the_weights_gradient_in_float32(device):
    x, weight, target, bias = inputs_of(4, 16, 33, device)
    check_accuracy([x.repeat(300, 1), weight, target.repeat(300), bias], chunk_size=4)


@each_chunking
@pytest.mark.parametrize("wanted", [[], [0], [1], [0, 1]], ids=str)
def test_each_gradient_costs_one_product(device, chunk_size, wanted):
    inputs = inputs_of(200, 16, 33, device)
    expected = result_and_gradients(partial(linear_cross_entropy, chunk_size=chunk_size), inputs)
    for place in wanted:
        inputs[place].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        loss = linear_cross_entropy(*inputs, chunk_size=chunk_size)
        if wanted:
            loss.backward()
    assert counter.get_total_flops() == 2 * 200 * 16 * 33 * (1 + len(wanted))
    assert_exact([inputs[place].grad for place in wanted], [expected[1 + i] for i in wanted])


@each_chunking
def test_backward_twice_and_a_loss_changed_in_place(device, chunk_size):
    x, weight, target, _ = inputs_of(200, 16, 33, device)
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    loss = linear_cross_entropy(x, weight, target, chunk_size=chunk_size)
    expected = [2 * own for own in torch.autograd.grad(loss, leaves, retain_graph=True)]
    loss *= 2
    assert_exact(list(torch.autograd.grad(loss, leaves)), expected)


def test_leading_dimensions_strides_and_integer_types(device):
    x, weight, target, bias = inputs_of(12, 16, 33, device)
    expected = linear_cross_entropy(x, weight, target, bias, reduction="none").view(3, 4).T
    given = x.view(3, 4, 16).transpose(0, 1), weight.T.contiguous().T, target.view(3, 4).T.int()
    result = linear_cross_entropy(*given, bias.repeat_interleave(2)[::2], reduction="none")
    torch.testing.assert_close(result, expected)


@pytest.mark.gpu
@each_chunking
def test_the_same_bits_each_run(chunk_size):
    inputs = inputs_of(3000, 256, 20001, "cuda", spread=10)
    loss = partial(linear_cross_entropy, chunk_size=chunk_size)
    first = result_and_gradients(loss, inputs)
    for _ in range(5):
        assert_exact(result_and_gradients(loss, inputs), first)


@pytest.mark.gpu
def test_ten_times_the_tokens_hold_no_more_logits():
    needs_hopper()
    needs_memory(8)
    peaks = []
    for rows in (8192, 81920):
        inputs = inputs_of(rows, 32, 128256, "cuda")
        torch.cuda.reset_peak_memory_stats()
        result_and_gradients(linear_cross_entropy, inputs)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    assert peaks[1] < 1.05 * peaks[0] < 2.6e9


@pytest.mark.gpu
def test_a_chunk_of_over_two_billion_logits():
    needs_memory(12)
    inputs = inputs_of(17000, 32, 128256, "cuda")
    whole = result_and_gradients(partial(linear_cross_entropy, chunk_size=17000), inputs)
    for own, expected in zip(
        whole, result_and_gradients(linear_cross_entropy, inputs), strict=True
    ):
        assert relative_error(own, expected.double()) < 0.01


@each_chunking
@each_half
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weights(device, half, chunk_size, smoothing, reduction):
    inputs = inputs_of(300, 72, 1001, device, half)
    weights = torch.rand(1001, device=device).mul(3).index_fill(0, inputs[2][:2], 0)
    options = {"label_smoothing": smoothing, "reduction": reduction}
    ours = partial(linear_cross_entropy, class_weight=weights, chunk_size=chunk_size, **options)

    def theirs(x, weight, target, bias):
        logits = logits_of(x, weight, bias)
        return F.cross_entropy(logits, target, weights.to(logits.dtype), **options)

    ways = (ours, None), (theirs, None), (theirs, torch.float64)
    found = [result_and_gradients(run, inputs, None, dtype) for run, dtype in ways]
    assert_as_accurate(*(own[1:] for own in found))
    assert relative_error(found[0][0], found[2][0]) < 1e-3


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_class_weights_with_every_other_option(smoothing):
    x, weight, target, bias = inputs_of(5, 3, 7, "cpu", torch.float64)
    options = OPTIONS["all"] | {"label_smoothing": smoothing, "class_weight": torch.rand(7) * 1e3}

    def loss(x, weight, bias):
        return linear_cross_entropy(x, weight, target, bias, **options)

    leaves = [own.requires_grad_() for own in (x, weight, bias)]
    assert gradcheck(loss, leaves, check_forward_ad=True) and gradgradcheck(loss, leaves)
    with pytest.raises(RuntimeError, match=r"class_weight has shape \[3\]"):
        linear_cross_entropy(x, weight, target, class_weight=torch.ones(3))


@each_chunking
def test_float16_takes_three_products(device, chunk_size):
    with FlopCounterMode(display=False) as counter:
        loss = partial(linear_cross_entropy, chunk_size=chunk_size)
        result_and_gradients(loss, inputs_of(200, 16, 33, device, torch.float16))
    assert counter.get_total_flops() == 3 * 2 * 200 * 16 * 33


def test_bad_input():
    x, weight, target, bias = inputs_of(4, 3, 5, "cpu")
    for inputs, words in [
        ((x, weight.T, target), r"weight of shape \[3, 5\]"),
        ((x, weight, target[:3]), r"target has shape \[3\]"),
        ((x, weight, target.float()), "class indices, not torch.float32"),
        ((x, weight, target, bias[:2]), r"bias has shape \[2\]"),
        ((x, weight[:0], target), "vocabulary is empty"),
        ((x, weight, target.to("meta")), "target is on meta"),
        ((x, weight.float(), target), "torch.bfloat16 and weight is torch.float32"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            linear_cross_entropy(*inputs)
    with pytest.raises(TypeError, match="are numbers"):
        linear_cross_entropy(x, weight, target, logit_scale=torch.ones((), requires_grad=True))
    bad = {"reduction": "max", "label_smoothing": 2, "softcap": 0, "chunk_size": 0}
    for name, value in (bad | {"logit_scale": math.inf, "z_loss": math.nan}).items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            linear_cross_entropy(x, weight, target, **{name: value})


@pytest.mark.parametrize(("rows", "is_one_chunk"), [(384, True), (385, False)])
def test_one_chunk_may_take_the_memory_of_the_wide_gradient(
    device, rows, is_one_chunk, monkeypatch
):
    monkeypatch.setattr(head_passes, "_CHUNK_BYTES", 256 * 1001 * 2)
    inputs = inputs_of(rows, 128, 1001, device, torch.bfloat16)
    # Invariance keeps so few logits from torch's softmax.
    with configure(batch_invariant=True):
        check_accuracy(inputs)
        calls = ops_run_by(lambda: result_and_gradients(linear_cross_entropy, inputs))
    assert calls["cutlass_ops::_logit_terms"] == is_one_chunk
