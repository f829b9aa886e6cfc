"""`experts` against a loop over the experts."""

import itertools
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import cutlass_ops
from cutlass_ops import experts
from support import (
    FUNCTIONS,
    assert_as_accurate,
    assert_exact,
    each_activation,
    meta,
    needs_hopper,
    needs_memory,
    never_waiting,
    ops_run_by,
    result_and_gradients,
)

ops = torch.ops.cutlass_ops
UNFUSED = ("aten::silu", "aten::silu_backward", "aten::gelu", "aten::relu", "aten::sum")
# Narrow hidden values take the routing weights in the backward pass, and wide ones do not.
each_width = pytest.mark.parametrize("h", [32, 88])


def in_a_loop(x, gate_up, down, ids, weights, activation="silu"):
    result = x.new_zeros(*ids.shape, down.size(1))
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens], gate_up[expert]).tensor_split(2, 1)
        outputs = F.linear(FUNCTIONS[activation](gate) * up, down[expert])
        result[tokens, slots] = (outputs * weights[tokens, slots, None]).to(x.dtype)
    return result.sum(1)


def inputs_of(device, dtype=torch.bfloat16, tokens=150, count=5, d=72, h=88, top=3):
    """Some tokens choose an expert twice, and none chooses the second."""
    x, gate_up, down, weights = (
        torch.randn(shape, device=device).mul(scale).to(dtype)
        for shape, scale in [
            ((tokens, d), 1),
            ((count, 2 * h, d), max(d, 1) ** -0.5),
            ((count, d, h), max(h, 1) ** -0.5),
            ((tokens, top), 0.3),
        ]
    )
    ids = torch.randint(count, (tokens, top), device=device)
    return [x, gate_up, down, ids.masked_fill(ids == 1, 0), weights]


def check(inputs, activation="silu", **options):
    grad = torch.randn(len(inputs[0]), inputs[2].size(1)).to(inputs[0])
    loop = partial(in_a_loop, activation=activation)
    ours = result_and_gradients(partial(experts, activation=activation, **options), inputs, grad)
    exact = result_and_gradients(loop, inputs, grad, torch.float64)
    if inputs[0].dtype == torch.float64:
        torch.testing.assert_close(ours, exact)
    else:
        assert_as_accurate(ours, result_and_gradients(loop, inputs, grad), exact)
    return ours


@each_activation
def test_result_and_gradients(device, dtype, activation):
    _, _, of_gate_up, of_down, _ = check(inputs_of(device, dtype), activation)
    assert not of_gate_up[1].any() and not of_down[1].any()


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "top": 1},
        {"tokens": 3000, "d": 264, "h": 200},
        {"d": 33, "h": 7},
        {"d": 36, "h": 16},
        {"tokens": 600, "d": 1296, "h": 648},
        {"count": 1},
        {"count": 256, "top": 9, "d": 8, "h": 8},
        {"count": 255, "tokens": 700, "d": 8, "h": 8},
    ],
    ids=str,
)
def test_any_sizes(device, sizes):
    check(inputs_of(device, **sizes))


@pytest.mark.parametrize("empty", ["tokens", "top", "h", "d"])
def test_empty_extents(device, empty):
    inputs = inputs_of(device, **{empty: 0})
    result, *grads = result_and_gradients(experts, inputs)
    assert result.shape == inputs[0].shape and not any(own.any() for own in (result, *grads))


def test_any_strides_leading_dimensions_and_dtypes_of_routing(device):
    x, gate_up, down, ids, weights = inputs = inputs_of(device)
    strided = [own.mT.contiguous().mT for own in inputs]
    check(strided)
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    check([shifted, gate_up, down[:, :40], ids.to(torch.uint8), weights.float()])
    batched = experts(x.view(3, 50, -1), gate_up, down, ids.view(3, 50, 3), weights.view(3, 50, 3))
    assert_exact(batched, experts(*inputs).view(3, 50, -1))


@each_width
@pytest.mark.parametrize("outside", [5, 256, 2**40, -1, -256])
def test_a_slot_with_no_expert_is_skipped(device, dtype, outside, h):
    x, gate_up, down, ids, weights = inputs_of(device, dtype, h=h)
    ids[::2, 1], ids[7] = outside, outside
    weights[ids == outside], x[7] = math.nan, math.nan
    result, of_x, _, _, of_weights = check([x, gate_up, down, ids, weights])
    assert not (result[7].any() or of_x[7].any() or of_weights[ids == outside].any())
    nobody = result_and_gradients(experts, [x, gate_up, down, ids.fill_(outside), weights])
    assert not any(own.any() for own in nobody)


@each_width
def test_a_routing_weight_of_zero_has_a_gradient(device, h):
    inputs = inputs_of(device, h=h)
    inputs[4][:, 0] = 0
    assert check(inputs)[4][:, 0].all()


def test_nan_in_one_expert_reaches_only_its_tokens(device):
    inputs = inputs_of(device)
    clean, inputs[1][3] = experts(*inputs), math.nan
    chose, result = (inputs[3] == 3).any(1), experts(*inputs)
    assert_exact(result[~chose], clean[~chose])
    assert result[chose].isnan().all()


def test_the_same_bits_each_time_and_backward_twice(device):
    inputs = inputs_of(device, tokens=2000)
    expected = result_and_gradients(experts, inputs)
    leaves = [own.requires_grad_() for own in inputs if own.is_floating_point()]
    result = experts(*inputs)
    assert_exact(result, expected[0])
    total = result.mul_(1).sum()
    for _ in range(2):
        assert_exact(torch.autograd.grad(total, leaves, retain_graph=True), expected[1:])
    with torch.no_grad():
        assert_exact(experts(*inputs), expected[0])


@each_width
@pytest.mark.parametrize(("place", "products"), [(0, 3), (1, 3), (2, 1), (4, 1)])
def test_only_a_gradient_that_is_wanted_is_computed(device, place, products, h):
    inputs = inputs_of(device, h=h)
    expected = result_and_gradients(experts, inputs)[min(place + 1, 4)]
    inputs[place].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        experts(*inputs).sum().backward()
    assert_exact(inputs[place].grad, expected)
    assert counter.get_total_flops() == 2 * 450 * h * (3 + products) * 72


@pytest.mark.gpu
@each_activation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_on_hopper_nothing_is_left_to_pointwise_kernels(dtype, activation):
    needs_hopper()
    for tokens in (1, 5000):
        inputs = inputs_of("cuda", dtype, tokens)
        run = partial(result_and_gradients, partial(experts, activation=activation), inputs)
        with never_waiting():
            ran = ops_run_by(run)
        assert ran["cutlass_ops::grouped_gate"] == 1
        assert not [name for name in ran if name in UNFUSED or re.fullmatch("aten::.*mm", name)]


@pytest.mark.gpu
def test_few_tokens_are_gathered_and_many_copied_with_the_same_bits():
    needs_hopper()
    x, gate_up, down, ids, weights = inputs_of("cuda", tokens=600, h=384)
    few, many = (partial(experts, x[:n], gate_up, down, ids[:n], weights[:n]) for n in (4, 600))
    assert ops_run_by(many)["aten::unsqueeze"] > ops_run_by(few)["aten::unsqueeze"]
    with cutlass_ops.configure(batch_invariant=True):
        assert_exact(few(), many()[:4])


def test_forcing_kernels(device):
    with pytest.raises(RuntimeError, match="no kernel is named 'none'"):
        experts(*inputs_of(device), kernel="none")
    with pytest.raises(RuntimeError, match="no kernel is named 'none'"):
        result_and_gradients(partial(experts, backward_kernel="none"), inputs_of(device))
    if device == "cuda":
        plain = "sm70_bf16_plain_64x64x16"
        check(inputs_of(device), kernel=plain, backward_kernel=plain)


@pytest.mark.gpu
def test_over_2_to_the_31_hidden_values():
    needs_memory(30)
    x, gate_up, down, ids, weights = inputs_of("cuda", tokens=2**18 + 9, d=8, h=4104, top=2)
    result, of_x, *_ = result_and_gradients(experts, [x, gate_up, down, ids, weights])
    last = [x[-300:], gate_up, down, ids[-300:], weights[-300:]]
    assert_as_accurate(
        [result[-300:], of_x[-300:]],
        result_and_gradients(in_a_loop, last)[:2],
        result_and_gradients(in_a_loop, last, None, torch.float64)[:2],
    )


@pytest.mark.gpu
def test_a_graph_of_both_passes_follows_new_routing(dtype):
    inputs = inputs_of("cuda", dtype, tokens=2000)
    result_and_gradients(experts, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = result_and_gradients(experts, inputs)
    for low, high in ((-1, 7), (4, 5)):
        inputs[3].random_(low, high)
        graph.replay()
        assert_exact(results, result_and_gradients(experts, inputs))


@each_width
def test_one_compiled_graph_serves_every_number_of_tokens(device, h):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (150, 2, 3000):
        inputs = inputs_of(device, tokens=tokens, h=h)
        assert_exact(result_and_gradients(compiled, inputs), result_and_gradients(experts, inputs))
    assert counter.frame_count == 1


def test_derivatives_of_every_order_and_mode(device):
    x, gate_up, down, ids, weights = inputs_of(device, torch.float64, 4, 3, 2, 3, 2)
    ids[0, 0] = -1
    leaves = [own.requires_grad_() for own in (x, gate_up, down, weights)]

    def run(x, gate_up, down, weights):
        return experts(x, gate_up, down, ids, weights)

    assert torch.autograd.gradcheck(run, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, leaves)

    def total(layer, x):
        return layer(x, gate_up, down, ids, weights).sum()

    expected = torch.autograd.functional.hessian(partial(total, in_a_loop), x)
    for outer, inner in itertools.product((torch.func.jacfwd, torch.func.jacrev), repeat=2):
        torch.testing.assert_close(outer(inner(partial(total, experts)))(x), expected)


def test_autocast_during_backward_changes_nothing(device):
    inputs = inputs_of(device, torch.float32)
    expected = result_and_gradients(experts, inputs)[4]
    result = experts(*inputs[:4], inputs[4].requires_grad_())
    with torch.autocast(device, torch.bfloat16):
        result.sum().backward()
    assert_exact(inputs[4].grad, expected)


def test_opcheck(device):
    x, gate_up, down, ids, weights = inputs_of(device)
    offsets, _, places, tokens = ops._sorted_slots(ids, 5, 1)
    gate = [x], gate_up.mT.chunk(2, 2), None, "gate", [], "silu", 1, None, None, offsets, tokens
    hidden, *inner = ops._product(*gate)
    for op, arguments in [
        (ops._sorted_slots, (ids, 5, 128)),
        (ops._product, gate),
        (ops._product, ([x], [down], None, "dgate", inner, "silu", 0, *gate[-4:], True)),
        (ops._summed, (hidden, places[:, :1].clamp_min(0), None)),
        (ops._summed, (hidden, places, weights.float())),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[:, 1:], r"must be \(\.\.\., d\), \(E, 2h, d\)"),
        (1, lambda gate_up: gate_up[:, 1:], r"not \[150, 72\], \[5, 175, 72\]"),
        (2, lambda down: down[0], r"and \[72, 88\]"),
        (2, lambda down: down.float(), "down is torch.float32"),
        (3, lambda ids: ids[1:], "needs a row of expert_ids"),
        (3, lambda ids: ids.float(), "must hold integers"),
        (3, lambda ids: ids.to("meta"), "expert_ids is on meta"),
        (4, lambda weights: weights[:, 1:], r"\[150, 3\] and \[150, 2\]"),
        (4, lambda weights: None, "expert_weights must be a tensor"),
    ],
)
def test_bad_input(device, place, change, message):
    inputs = inputs_of(device)
    inputs[place] = change(inputs[place])
    with pytest.raises((RuntimeError, TypeError), match=message):
        experts(*inputs)


@pytest.mark.parametrize("weight", [1 / 64, 1e-4, 0])
def test_float16_is_finite_under_a_loss_scale_wherever_torch_is(device, weight):
    x, gate_up, down, ids, weights = inputs_of(device, torch.float16)
    inputs = [x, gate_up, 4 * down, ids, torch.full_like(weights, weight, dtype=torch.float32)]
    # Without the routing weights, its product with `down` is past float16's range.
    grad = torch.randn_like(x).clamp(-2, 2) * 8192
    inputs[0][4:] = 0

    def in_torch(x, gate_up, down, ids, weights):
        gate, up = torch.einsum("td,tshd->tsh", x, gate_up[ids]).chunk(2, -1)
        outputs = torch.einsum("tsh,tsdh->tsd", F.silu(gate) * up, down[ids])
        return (outputs * weights[..., None]).sum(1).to(x.dtype)

    ours, theirs = (result_and_gradients(own, inputs, grad) for own in (experts, in_torch))
    assert all(own.isfinite().all() for own in (*ours, *theirs))
    exact = result_and_gradients(in_torch, inputs, grad, torch.float64)
    first = 0 if weight else -1
    assert_as_accurate(ours[first:], theirs[first:], exact[first:])


@pytest.mark.parametrize("tokens", [1, 64])
def test_meta_tensors_give_a_shape(tokens):
    ids = meta(tokens, 2, dtype=torch.int64)
    given = meta(tokens, 32), meta(16, 48, 32), meta(16, 40, 24), ids, meta(tokens, 2)
    assert experts(*given).shape == (tokens, 40)
