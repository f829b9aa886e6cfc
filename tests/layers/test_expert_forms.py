"""`experts` with biases, other gates and layouts, in FP8, and on a few tokens under autocast."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cutlass_ops import configure, experts
from cutlass_ops._bench.accuracy import fp8_tolerance
from cutlass_ops._ops.gate import Gate
from support import (
    FUNCTIONS,
    assert_as_accurate,
    assert_exact,
    needs_hopper,
    never_waiting,
    ops_run_by,
    relative_error,
    result_and_gradients,
)

ops = torch.ops.cutlass_ops
CLAMPED = {"gate_limit": 0.75, "up_limit": 1.25}
FORMS = {
    "usual": {},
    "biases": {"biases": (True, True)},
    "last bias": {"biases": (False, True)},
    "transposed": {"transposed": (True, True)},
    "down transposed": {"transposed": (False, True)},
    "interleaved": {"interleaved": True, "activation": "gelu_tanh"},
    "clamped": CLAMPED,
    "relu2": {"gated": False, "activation": "relu2"},
    "plain gelu": {"gated": False, "activation": "gelu", "biases": (True, False)},
    "gpt-oss": CLAMPED
    | {"biases": (True, True), "transposed": (True, True), "interleaved": True}
    | {"alpha": 1.702, "up_offset": 1},
}
each_form = pytest.mark.parametrize("form", FORMS)
SIZES = [0, 5, 128, 130, 37]


def in_a_loop(
    x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, activation="silu", **form
):
    function = FUNCTIONS.get(activation, lambda values: F.relu(values).square())
    alpha, limit = form.get("alpha", 1), form.get("up_limit", math.inf)
    result = 0
    for expert in range(len(down)):
        first, last = (own if own is None else own[expert] for own in (gate_up_bias, down_bias))
        gate, up = F.linear(x, gate_up[expert], first), 1
        if form.get("gated", True):
            gate, up = (
                (gate[:, ::2], gate[:, 1::2]) if form.get("interleaved") else gate.chunk(2, 1)
            )
            up = up.clamp(-limit, limit) + form.get("up_offset", 0)
        hidden = function(alpha * gate.clamp_max(form.get("gate_limit", math.inf))) / alpha * up
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        result = result + F.linear(hidden, down[expert], last) * share
    return result


def case(form, device, dtype=torch.bfloat16, d=72, h=88, sizes=SIZES, top=2, **more):
    """Our layer, the loop, and their inputs."""
    options, count = dict(FORMS[form]), len(sizes)
    biases, transposed = (options.pop(name, (False, False)) for name in ("biases", "transposed"))
    shapes = ((1 + options.get("gated", True)) * h, d), (d, h)
    matrices = [torch.randn(count, *own) / own[1] ** 0.5 for own in shapes]
    matrices = [
        own.mT.contiguous().mT if it else own for own, it in zip(matrices, transposed, strict=True)
    ]
    added = [
        torch.randn(count, own[0]) / 3 if it else None
        for own, it in zip(shapes, biases, strict=True)
    ]
    ids = torch.arange(count).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    ids = ids.view(-1, top).clone()
    floats = torch.randn(len(ids), d), *matrices, torch.rand(ids.shape), *added
    inputs = [own if own is None else own.to(device, dtype) for own in floats]
    inputs.insert(3, ids.to(device))

    def ours(*given):
        return experts(*given[:5], gate_up_bias=given[5], down_bias=given[6], **options, **more)

    return ours, partial(in_a_loop, **options), inputs


def assert_near(results, exact):
    for place, (own, truth) in enumerate(zip(results, exact, strict=True)):
        assert relative_error(own, truth) < fp8_tolerance(3), place


@each_form
@pytest.mark.parametrize("widths", [(72, 88), (33, 7)], ids=str)
def test_result_and_gradients(device, dtype, form, widths):
    ours, loop, inputs = case(form, device, dtype, *widths)
    grad = torch.randn_like(inputs[0])
    results = result_and_gradients(ours, inputs, grad)
    exact = result_and_gradients(loop, inputs, grad, torch.float64)
    if dtype == torch.float64:
        torch.testing.assert_close(results, exact)
    else:
        assert_as_accurate(results, result_and_gradients(loop, inputs, grad), exact)
    assert not any(own[0].any() for own in (*results[2:4], *results[5:]))
    assert [own.stride() for own in results[2:4]] == [own.stride() for own in inputs[1:3]]


@pytest.mark.parametrize("cuts", [None, False, True])
def test_the_gradient_on_a_limit_is_torchs(device, monkeypatch, cuts):
    """With `cuts`, that of either kind of release."""
    values = torch.tensor([[0.5] * 8 + [2, -2] * 4], device=device).bfloat16()
    if cuts is None:
        (slope,) = torch.autograd.grad(values.requires_grad_().clamp(-2, 2)[0, -1], values)
        cuts = not slope.any()
    else:
        monkeypatch.setattr("cutlass_ops._ops.gate._CUTS_AT_A_LIMIT", cuts)
    form = Gate("silu", gate_limit=0.5, up_limit=2)
    found = form.apply(values.detach(), values.new_ones(1, 8))
    assert ((found == 0) == cuts).all()


@pytest.mark.parametrize("fp8", [False, True])
def test_past_its_limits_a_gate_has_no_gradient(device, fp8):
    ours, _, inputs = case("gpt-oss", device, fp8=fp8)
    inputs[5][:, :20] = 50
    inputs[5][:, 1:20:4] = -50
    _, _, of_gate_up, of_down, _, of_bias, _ = result_and_gradients(ours, inputs)
    assert not of_gate_up[:, :20].any() and not of_bias[:, :20].any()
    assert of_gate_up[2:, 20:].any(2).all() and of_down[2:, :, :10].any(1).all()


@pytest.mark.parametrize("form", ["gpt-oss", "relu2"])
def test_second_derivatives_and_forward_mode(form):
    ours, _, inputs = case(form, "cpu", torch.float64, 3, 2, [2, 0, 4])
    inputs = [own if own is None else own.requires_grad_(own.is_floating_point()) for own in inputs]
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, inputs)


@pytest.mark.parametrize(("form", "fp8"), [("gpt-oss", False), ("gpt-oss", True), ("usual", True)])
def test_compiled_checkpointed_and_with_one_gradient(device, form, fp8):
    torch.compiler.reset()
    ours, _, inputs = case(form, device, d=128, h=128, fp8=fp8)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    result, *grads = expected = result_and_gradients(ours, inputs)
    for layer in (ours, compiled, partial(checkpoint, ours, use_reentrant=False)):
        assert_exact(result_and_gradients(layer, inputs), expected)
    with torch.no_grad():
        assert_exact(ours(*inputs), result)
    leaves = [own for own in inputs if own is not None and own.is_floating_point()]
    for leaf, grad in zip(leaves, grads, strict=True):
        (found,) = torch.autograd.grad((leaf.requires_grad_(), ours(*inputs).sum())[1], leaf)
        leaf.requires_grad_(False)
        torch.testing.assert_close(found, grad, rtol=0.1 * fp8, atol=0.1 * fp8 * grad.std().item())


@each_form
@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_step_runs_our_kernels_and_replays_in_a_graph(form, fp8):
    needs_hopper()
    ours, _, inputs = case(form, "cuda", d=256, h=128, fp8=fp8)
    step = partial(result_and_gradients, ours, inputs)
    with never_waiting():
        ran = ops_run_by(step)
    steps = "sort", "silu", "gelu", "relu", "clamp", "index", "mul_", "sigmoid"
    assert not [name for name in steps if f"aten::{name}" in ran]
    assert ran["cutlass_ops::_scaled_gemm"] == 6 * fp8
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    inputs[3].random_(-1, len(SIZES))
    graph.replay()
    assert_exact(results, step())


@each_form
@pytest.mark.parametrize("widths", [(256, 128), (200, 192)], ids=str)
def test_fp8_is_near_and_an_empty_expert_gets_zeros(device, form, widths):
    ours, loop, inputs = case(form, device, torch.bfloat16, *widths, fp8=True)
    grad = torch.randn_like(inputs[0])
    results = result_and_gradients(ours, inputs, grad)
    exact = result_and_gradients(loop, inputs, grad, torch.float64)
    # A value that rounding takes across a limit changes its whole gradient.
    places = (0, 3, 4) if "gate_limit" in FORMS[form] else range(len(exact))
    assert_near([results[own] for own in places], [exact[own] for own in places])
    assert not any(own[0].any() for own in (*results[2:4], *results[5:]))
    assert {own.dtype for own in results} == {torch.bfloat16}


@pytest.mark.parametrize("form", ["usual", "transposed"])
def test_no_scale_spans_two_experts(device, form):
    ours, loop, inputs = case(form, device, d=192, h=64, top=1, fp8=True)
    x, gate_up, down, ids = inputs[:4]
    x[ids[:, 0] == 3] *= 1e5
    gate_up[3] /= 1e5
    down[1] *= 1e5
    results = result_and_gradients(ours, inputs)
    exact = result_and_gradients(loop, inputs, None, torch.float64)
    for expert in range(1, len(SIZES)):
        parts = [ids[:, 0] == expert] * 2 + [expert] * 2
        assert_near(
            *([own[at] for own, at in zip(it, parts, strict=False)] for it in (results, exact))
        )


@pytest.mark.parametrize("form", ["usual", "interleaved"])
def test_no_scale_spans_gate_and_up(device, form):
    ours, loop, inputs = case(form, device, d=128, h=192, fp8=True)
    gate, up = (
        (slice(192), slice(192, None))
        if form == "usual"
        else (slice(0, None, 2), slice(1, None, 2))
    )
    inputs[1][:, up] *= 1e5
    results, exact = (
        [*own, own[2][:, gate], own[2][:, up]]
        for own in (
            result_and_gradients(ours, inputs),
            result_and_gradients(loop, inputs, None, torch.float64),
        )
    )
    assert_near(results, exact)


def test_fp8_under_autocast_with_skipped_slots_and_with_no_tokens(device):
    ours, loop, inputs = case("biases", device, torch.float32, 128, 128, fp8=True)
    inputs[3][::3, 0] = -1
    exact = result_and_gradients(loop, inputs, None, torch.float64)
    inputs[4][::3, 0] = math.nan
    result, *grads = results = result_and_gradients(
        torch.autocast(device, torch.bfloat16)(ours), inputs
    )
    assert result.dtype == torch.bfloat16 and {own.dtype for own in grads} == {torch.float32}
    assert_near(results, exact)
    inputs[0], inputs[3], inputs[4] = (inputs[own][:0] for own in (0, 3, 4))
    assert not any(own.any() for own in result_and_gradients(ours, inputs))
    with pytest.raises(RuntimeError, match="no second derivative"):
        ours, _, inputs = case("usual", device, fp8=True)
        torch.autograd.grad(
            ours(inputs[0].requires_grad_(), *inputs[1:]).sum(), inputs[0], create_graph=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "fp8"), [("gpt-oss", False), ("usual", True)])
def test_a_token_has_the_same_bits_in_any_batch(form, fp8):
    needs_hopper()
    ours, _, inputs = case(form, "cuda", d=256, h=384, sizes=[900, 0, 2000, 100], fp8=fp8)
    with configure(batch_invariant=True):
        whole = ours(*inputs)
        for count in (1, 70):
            part = [own[:count] if at in (0, 3, 4) else own for at, own in enumerate(inputs)]
            assert_exact(ours(*part), whole[:count])


@pytest.mark.parametrize("form", ["usual", "gpt-oss"])
def test_a_few_tokens_cast_only_their_experts(device, form):
    ours, _, inputs = case(form, device, torch.float32, sizes=[1, 0, 0, 2] * 2 + [0] * 8)
    inputs[3][0, 0] = 99
    inputs[1:3] = (own.bfloat16().float() for own in inputs[1:3])
    layer = torch.autocast(device, torch.bfloat16)(ours)
    with torch.profiler.profile(record_shapes=True) as profile:
        results = result_and_gradients(layer, inputs)
    casts = [own.input_shapes[0] for own in profile.events() if own.name == "aten::_to_copy"]
    assert casts and not [own for own in casts if len(own) == 3 and own[0] == 16]
    # More tokens that choose no expert make it cast them all.
    more = list(inputs)
    more[0], more[3], more[4] = (F.pad(inputs[at], (0, 0, 0, 20), value=-1) for at in (0, 3, 4))
    expected = result_and_gradients(layer, more)
    assert_exact(results, [own[: len(like)] for own, like in zip(expected, results, strict=True)])


def test_one_compiled_graph_serves_few_tokens_and_many_under_autocast():
    torch.compiler.reset()
    ours, _, inputs = case("usual", "cpu", torch.float32, sizes=[3] * 64)
    layer = torch.autocast("cpu", torch.bfloat16)(ours)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs)
    few = [own[:5].clone() if at in (0, 3, 4) else own for at, own in enumerate(inputs)]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(compiled(*few), layer(*few))


@pytest.mark.parametrize("step", [1, 128])
@pytest.mark.parametrize(
    ("tokens", "count"), [(1, 1), (300, 7), (400, 256), (30000, 33), (900, 5000)]
)
def test_slots_are_sorted_stably(device, tokens, count, step):
    ids = torch.randint(-1, count + 1, (tokens, 3))
    offsets, slots, places, picks = (
        own.cpu() for own in ops._sorted_slots(ids.to(device), count, step)
    )
    is_chosen = (ids >= 0) & (ids < count)
    sizes = ids[is_chosen].bincount(minlength=count)
    assert_exact(offsets.long(), ((sizes + step - 1) // step * step).cumsum(0))
    starts, expected = F.pad(offsets, (1, 0)).tolist(), []
    for expert in ids.flatten().tolist():
        expected.append(starts[expert] if 0 <= expert < count else -1)
        starts[expert if 0 <= expert < count else count] += 1
    assert places.flatten().tolist() == expected
    assert_exact(slots[places[is_chosen]].long(), is_chosen.flatten().nonzero()[:, 0])
    assert_exact(picks[picks >= 0], slots[picks >= 0] // 3)
    assert (picks >= 0).sum() == (ids.numel() if step == 1 else is_chosen.sum())


def test_opcheck(device):
    values, grad = (torch.randn(9, own, device=device).bfloat16() for own in (32, 16))
    places = torch.randint(-1, 9, (9, 2), device=device, dtype=torch.int32)
    for given in itertools.product(
        [values], (None, grad), ["relu2"], ["interleaved"], [[1, 2, 3, 4]]
    ):
        torch.library.opcheck(ops._gate.default, given)
    torch.library.opcheck(ops._slot_dots.default, (values, values, places, True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gated": False}, RuntimeError, r"\(E, h, d\)"),
        ({"gated": False, "up_offset": 1}, ValueError, "gated=False takes no"),
        ({"activation": "relu2", "alpha": 2}, ValueError, "relu2 takes no alpha"),
        ({"alpha": 0}, ValueError, "alpha over 0"),
        ({"up_limit": -1}, ValueError, "up_limit at least 0"),
        ({"gate_limit": math.nan}, ValueError, "must be finite"),
        ({"gate_limit": torch.tensor(7.0)}, TypeError, "numbers, not tensors"),
        ({"activation": "relu3"}, ValueError, "'relu2', not 'relu3'"),
        ({"down_bias": torch.zeros(72)}, RuntimeError, r"down_bias has shape \[72\]"),
        ({"down_bias": torch.zeros(5, 72)}, RuntimeError, "down_bias is torch.float32"),
        ({"gate_up_bias": 1}, TypeError, "gate_up_bias must be a tensor"),
    ],
)
def test_errors_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        experts(*case("usual", "cpu")[2][:5], **options)
