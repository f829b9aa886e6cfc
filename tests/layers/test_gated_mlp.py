import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import explain, gated_mlp, kernels, nn
from support import (
    FUNCTIONS,
    assert_as_accurate,
    assert_exact,
    each_activation,
    each_of,
    fused,
    integers,
    needs_hopper,
    needs_memory,
    ops_run_by,
    result_and_gradients,
)

each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def unfused(x, gate, up, down, activation="silu"):
    return F.linear(FUNCTIONS[activation](F.linear(x, gate)) * F.linear(x, up), down)


def inputs_of(rows, width, hidden, device, dtype=torch.float64):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    weights = [torch.randn(shape, device=device) / shape[1] ** 0.5 for shape in shapes]
    return [own.to(dtype) for own in (torch.randn(rows, width, device=device), *weights)]


def variants(name):
    return each_of(*(row for row in kernels() if row.variant == name))


def check_accuracy(inputs, activation="silu", **forced):
    grad = torch.randn(*inputs[0].shape[:-1], len(inputs[3])).to(inputs[0])
    ours = partial(gated_mlp, activation=activation, **forced)
    theirs = partial(unfused, activation=activation)
    assert_as_accurate(
        result_and_gradients(ours, inputs, grad),
        result_and_gradients(theirs, inputs, grad),
        result_and_gradients(theirs, inputs, grad, torch.float64),
    )


@each_activation
def test_first_and_second_derivatives(device, activation):
    inputs = [own.requires_grad_() for own in inputs_of(3, 4, 5, device)]
    function = partial(gated_mlp, activation=activation)
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


@each_activation
@each_half
@pytest.mark.parametrize("sizes", [(1, 64, 72), (300, 136, 200), (77, 35, 51), (77, 35, 48)])
def test_error_is_within_twice_torchs(device, half, activation, sizes):
    check_accuracy(inputs_of(*sizes, device, half), activation)


def test_weights_as_they_lie(device):
    x, gate, up, down = inputs_of(200, 64, 136, device, torch.bfloat16)
    shifted = torch.cat([up.new_zeros(1), up.flatten()])[1:].view_as(up)
    by_columns = [own.T.contiguous().T for own in (gate, up, down)]
    padded = F.pad(up, (0, 8))[:, :64]
    for weights in (
        (*torch.cat([gate, up]).chunk(2), down),
        (*torch.stack([gate, up], 1).unbind(1), down),
        (gate, shifted, down),
        (gate, padded, down),
        (gate, by_columns[1], down),
        by_columns,
    ):
        check_accuracy([x.view(2, 100, 64), *weights])


@pytest.mark.gpu
@variants("gate")
def test_each_forward_row_is_exact(kernel):
    for m, n in ((1, 8), (kernel.tile[0] + 21, 168), (70 * kernel.tile[0] + 5, 6 * 64 + 40)):
        x = integers(m, 72, dtype=kernel.dtype).clamp_(-1, 1)
        gate, up = (integers(n, 72, dtype=kernel.dtype).clamp_(-1, 1).T for _ in range(2))
        assert explain(x, gate, activation="relu", up=up, kernel=kernel.name).fused
        run = partial(fused, x, [gate, up], "gate", activation="relu", kernel_name=kernel.name)
        inner = [x.double() @ own.double() for own in (gate, up)]
        exact = [own.to(kernel.dtype) for own in (inner[0].relu() * inner[1], *inner)]
        assert_exact(run(saves=1), exact)
        assert_exact(run(), exact[:1])


@pytest.mark.gpu
@variants("dgate")
def test_each_backward_row_is_exact(kernel):
    for m, n in ((1, 8), (149, kernel.tile[1] + 40), (70 * 128 + 5, 6 * kernel.tile[1] + 40)):
        shapes = (m, 72), (72, n), (m, n), (m, n)
        grad, down, gate, up = (integers(*s, dtype=kernel.dtype).clamp_(-2, 2) for s in shapes)
        plan = explain(
            grad, down, gate, activation="relu", backward=True, up=up, kernel=kernel.name
        )
        assert plan.fused
        of_hidden = grad.double() @ down.double()
        exact = [
            own.to(kernel.dtype) for own in (of_hidden * up * (gate > 0), of_hidden * gate.relu())
        ]
        assert_exact(
            fused(
                grad, down, "dgate", inputs=[gate, up], activation="relu", kernel_name=kernel.name
            ),
            exact,
        )


@pytest.mark.gpu
@each_of(*(row for row in kernels() if row.variant in ("gate", "dgate")))
@each_activation
def test_each_row_with_each_activation(kernel, activation):
    forced = {"kernel" if kernel.variant == "gate" else "backward_kernel": kernel.name}
    check_accuracy(inputs_of(700, 136, 424, "cuda", kernel.dtype), activation, **forced)


@pytest.mark.gpu
@each_half
def test_a_large_layer_needs_no_pointwise_kernel(half):
    needs_hopper()
    inputs = inputs_of(4096, 1024, 2816, "cuda", half)
    ran = ops_run_by(lambda: result_and_gradients(gated_mlp, inputs, inputs[0]))
    assert ran["cutlass_ops::gate"] == ran["cutlass_ops::dgate"] == 1
    assert not [name for name in ran if re.match(r"aten::.*(silu|mul|add|mm|copy)", name)]
    # The second layer, and a gradient for each weight. That of x is the product of two segments.
    assert (ran["cutlass_ops::gemm"], ran["cutlass_ops::linear"]) == (4, 1)
    check_accuracy(inputs)


@each_half
@pytest.mark.parametrize("rows", [1, 3000])
def test_the_inputs_gradient_is_rounded_once(device, half, rows):
    """Its two terms nearly cancel, and neither has few enough bits by itself."""
    x = torch.zeros(rows, 64, device=device, dtype=half).index_fill_(
        1, torch.tensor(0, device=device), 1
    )
    gate, up = x.new_zeros(2, 264, 64)
    gate[:, 0] = up[:, 0] = 1
    gate[:, 1], up[:, 1] = 64, -64
    gate[0, 1], up[0, 1] = 1, 0
    layer = partial(gated_mlp, activation="relu")
    _, of_x, *_ = result_and_gradients(layer, [x, gate, up, x.new_ones(1, 264)])
    assert of_x[:, 1].eq(1).all()


@each_activation
@each_half
def test_extreme_gates_stay_finite(device, half, activation):
    gates = torch.tensor([40, -100, 60000, -60000] * 2, device=device, dtype=half)
    x = torch.eye(8, device=device, dtype=half).repeat(32, 1)
    small = torch.full((8, 8), 2**-10, device=device, dtype=half)
    inputs = [x, gates.diag(), small, small]
    ours = result_and_gradients(partial(gated_mlp, activation=activation), inputs)
    exact = result_and_gradients(
        partial(unfused, activation=activation), inputs, None, torch.float64
    )
    torch.testing.assert_close([own.double() for own in ours], exact, rtol=0.02, atol=1e-6)


@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_costs_only_its_own_products(device, wanted):
    inputs = inputs_of(6, 4, 5, device)
    expected = result_and_gradients(unfused, inputs)[1 + wanted]
    inputs[wanted].requires_grad_()
    with FlopCounterMode(display=False) as counter:
        gated_mlp(*inputs).sum().backward()
    torch.testing.assert_close(inputs[wanted].grad, expected)
    assert counter.get_total_flops() == 2 * 6 * 4 * 5 * (3 + [3, 2, 2, 1][wanted])


def test_a_checkpoints_second_pass_stops_before_the_last_product(device):
    inputs = [own.requires_grad_() for own in inputs_of(6, 4, 5, device)]
    expected = result_and_gradients(unfused, inputs)[1:]
    with FlopCounterMode(display=False) as counter:
        checkpoint(gated_mlp, *inputs, use_reentrant=False).sum().backward()
    torch.testing.assert_close([own.grad for own in inputs], expected)
    assert counter.get_total_flops() == 2 * 6 * 4 * 5 * (3 + 2 + 6)


def test_a_batch_of_incoming_gradients(device):
    x, *weights = inputs_of(3, 4, 5, device)
    ours, theirs = (
        jacobian(lambda x, f=f: f(x, *weights), x, vectorize=True) for f in (gated_mlp, unfused)
    )
    torch.testing.assert_close(ours, theirs)


def test_backward_twice_and_a_result_changed_in_place(device):
    inputs = [own.requires_grad_() for own in inputs_of(6, 8, 16, device, torch.bfloat16)]
    loss = gated_mlp(*inputs).mul_(2).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert_exact(torch.autograd.grad(loss, inputs), first)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_no_rows(device):
    inputs = inputs_of(0, 8, 16, device, torch.bfloat16)
    assert_exact(result_and_gradients(gated_mlp, inputs), result_and_gradients(unfused, inputs))


@pytest.mark.gpu
def test_hidden_tensors_of_over_two_billion_elements():
    needs_memory(30)
    x, *weights = inputs_of(1 << 10, 8, 8200, "cuda", torch.bfloat16)
    few = result_and_gradients(gated_mlp, [x, *weights])
    many = result_and_gradients(gated_mlp, [x.repeat(256, 1), *weights])
    torch.testing.assert_close([own[-len(x) :] for own in many[:2]], few[:2], rtol=0.02, atol=0.02)
    for own, expected in zip(many[2:], few[2:], strict=True):
        assert (own / 256 - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
def test_it_holds_four_hidden_tensors_at_most():
    needs_hopper()
    inputs = inputs_of(8192, 64, 4096, "cuda", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_and_gradients(gated_mlp, inputs)
    assert torch.cuda.max_memory_allocated() - before < 4.2 * 8192 * 4096 * 2


def test_the_module_is_fused_until_a_child_is_hooked(device):
    module, x = nn.GatedMLP(8, 16, 4, device, activation="gelu"), torch.randn(5, 8, device=device)
    weights = module.state_dict()
    assert list(weights) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    torch.testing.assert_close(module(x), unfused(x, *weights.values(), "gelu"))
    assert ops_run_by(lambda: module(x))["cutlass_ops::gate"] == 1
    hooked = copy.deepcopy(module)
    hooked.up_proj.register_forward_hook(lambda layer, inputs, result: 2 * result)
    torch.testing.assert_close(hooked(x), 2 * module(x))


def test_bad_input():
    x, gate, up, down = inputs_of(3, 4, 5, "cpu")
    for inputs, words in [
        ((x, gate.T, up, down), r"gate of shape \[4, 5\]"),
        ((x, gate, up[:3], down), r"up has shape \[3, 4\]"),
        ((x, gate, up, down.T), r"down of shape \[5, 4\]"),
        ((x, gate, up.float(), down), "up is torch.float32"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            gated_mlp(*inputs)
    with pytest.raises(ValueError, match="activation must be"):
        gated_mlp(x, gate, up, down, activation="tanh")


@pytest.mark.parametrize(
    "present", [(True, True, True), (False, True, False), (False, False, True)]
)
def test_biases(device, present):
    shapes = (5, 8), (16, 8), (16, 8), (8, 16), (16,), (16,), (8,)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    inputs = [torch.randn(shape, **options) for shape in shapes]

    def layer(x, gate, up, down, *biases, function=gated_mlp):
        biases = [own if is_there else None for own, is_there in zip(biases, present, strict=True)]
        return function(x, gate, up, down, biases=biases)

    def in_torch(x, gate, up, down, biases):
        hidden = F.silu(F.linear(x, gate, biases[0])) * F.linear(x, up, biases[1])
        return F.linear(hidden, down, biases[2])

    expected = layer(*inputs, function=in_torch)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        torch.testing.assert_close(layer(*inputs), expected)
    torch.testing.assert_close((layer(*inputs), compiled(*inputs)), (expected, expected))
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)
    with pytest.raises(RuntimeError, match=r"biases\[2\] has shape"):
        gated_mlp(*inputs[:4], biases=(None, None, inputs[4]))
    with pytest.raises(ValueError, match="takes no biases"):
        gated_mlp(*inputs[:4], biases=inputs[4:], fp8=True)
