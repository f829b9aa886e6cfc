"""linear, mlp and their modules."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cutlass_ops
from cutlass_ops import linear, mlp, nn
from support import (
    FUNCTIONS,
    assert_exact,
    each_activation,
    fused,
    integers,
    needs_hopper,
    ops_run_by,
)

each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def torch_mlp(x, w1, b1, w2, b2, *, activation="gelu"):
    return F.linear(FUNCTIONS[activation](F.linear(x, w1, b1)), w2, b2)


def mlp_inputs(lead, width, hidden, dtype, device):
    shapes = [(*lead, width), (hidden, width), (hidden,), (width, hidden), (width,)]
    scales = [1, width**-0.5, 1, hidden**-0.5, 1]
    return [
        (torch.randn(s, device=device) * k).to(dtype).requires_grad_()
        for s, k in zip(shapes, scales, strict=True)
    ]


class Products(TorchDispatchMode):
    """Counts those that run, which leaves out what a checkpoint has saved."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.namespace == "cutlass_ops"
        return function(*arguments, **options or {})


def with_gradients(function, inputs, **options):
    result = function(*inputs, **options)
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
    return result, *torch.autograd.grad(result, inputs, grad.to(result.dtype))


@each_activation
@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (0, 2)], ids=str)
def test_first_and_second_derivatives(device, activation, lead):
    inputs = mlp_inputs(lead, 4, 5, torch.float64, device)
    torch.testing.assert_close(
        mlp(*inputs, activation=activation), torch_mlp(*inputs, activation=activation)
    )
    for function, count in [(linear, 3), (mlp, 5)]:
        layer = functools.partial(function, activation=activation)
        assert torch.autograd.gradcheck(layer, inputs[:count], fast_mode=True)
        assert torch.autograd.gradgradcheck(layer, inputs[:count], fast_mode=True)


@each_activation
@each_half
@pytest.mark.parametrize("sizes", [(37, 24, 105), (1000, 136, 1160), (4100, 264, 2056)], ids=str)
def test_error_is_within_twice_torchs(device, half, activation, sizes):
    tokens, width, hidden = sizes
    if device == "cpu" and tokens > 100:
        pytest.skip("these sizes are for the fused kernels")
    inputs = mlp_inputs((tokens,), width, hidden, half, device)
    wide = [t.detach().double().requires_grad_() for t in inputs]
    sides = [(mlp, inputs), (torch_mlp, inputs), (torch_mlp, wide)]
    for ours, theirs, exact in zip(
        *(with_gradients(*side, activation=activation) for side in sides), strict=True
    ):
        allowed = 2 * (theirs - exact).abs().max() + torch.finfo(half).eps * exact.abs().max()
        assert (ours - exact).abs().max() <= allowed


@pytest.mark.gpu
@each_activation
@each_half
@pytest.mark.parametrize("tokens", [1000, 4100])
def test_fused_activations_at_every_finite_value_and_nan(half, activation, tokens):
    """An identity weight hands each value to the epilogue unchanged."""
    needs_hopper()
    values = torch.arange(2**16, device="cuda").short().view(half)
    values = values[values.abs() < 1e6].repeat(tokens)[: tokens * 1032].view(tokens, 1032)
    eye = torch.eye(1032, device="cuda", dtype=half)
    exact_inputs = values.double().requires_grad_()
    exact = FUNCTIONS[activation](exact_inputs)
    (slope,) = torch.autograd.grad(exact.sum(), exact_inputs)
    close = functools.partial(torch.testing.assert_close, rtol=torch.finfo(half).eps, atol=1e-6)

    result, kept = fused(values, eye.T, "activate", activation=activation, saves=1)
    close(result.double(), exact.detach())
    assert_exact(kept, values)
    (found,) = fused(
        torch.ones_like(values), eye, "dactivate", inputs=[values], activation=activation
    )
    close(found.double(), slope)
    assert linear(values, eye, eye[0] * torch.nan, activation=activation).isnan().all()


@pytest.mark.gpu
@each_half
def test_large_layers_need_no_pointwise_kernel(half):
    needs_hopper()
    inputs = mlp_inputs((8192,), 768, 3072, half, "cuda")
    assert not {name for name in ops_run_by(lambda: with_gradients(mlp, inputs)) if "gelu" in name}
    odd = mlp_inputs((64,), 24, 105, half, "cuda")
    assert "aten::gelu_backward" in ops_run_by(lambda: with_gradients(mlp, odd))


@pytest.mark.parametrize("shape", [(40, 72, 88), (2056, 1160, 75), (8, 16, 32768)], ids=str)
def test_relu_is_exact_on_integers(device, dtype, shape):
    m, n, k = shape
    x, weight, bias = (integers(*s, dtype=dtype, device=device) for s in [(m, k), (n, k), (n + 1,)])
    for own in (None, bias[:n], bias[1:]):
        exact = F.linear(x.double(), weight.double(), None if own is None else own.double())
        assert_exact(linear(x, weight, own, activation="relu"), exact.relu().to(dtype))
        assert_exact(linear(x, weight, own), exact.to(dtype))


def test_relu_comes_after_the_slices_of_k_are_summed(device):
    x, weight = torch.zeros(2, 8, 65536, dtype=torch.float16, device=device)
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = -3, 5, 1, 1
    assert_exact(linear(x, weight, activation="relu"), x.new_full((8, 8), 2))


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(device, wanted):
    inputs = [t.detach() for t in mlp_inputs((6,), 4, 5, torch.float64, device)]
    leaf = inputs[wanted].requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*inputs).sum(), leaf) for f in (mlp, torch_mlp))
    )


def test_a_frozen_second_layer_keeps_no_hidden_values():
    x, w1, w2 = torch.randn(5, 4, requires_grad=True), torch.randn(7, 4), torch.randn(3, 7)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        mlp(x, w1, None, w2, None)
    assert saved.count((5, 7)) == 1


@pytest.mark.parametrize(
    ("function", "wanted", "kept"),
    [
        (linear, "x", {"w1", "inner"}),
        (linear, "w1", {"x", "inner"}),
        (linear, "b1", {"inner"}),
        (mlp, "x", {"w1", "w2", "inner"}),
        (mlp, "b1", {"w2", "inner"}),
        (mlp, "w2", {"inner"}),
        (mlp, "b2", set()),
    ],
)
def test_only_what_a_wanted_gradient_needs_is_kept(function, wanted, kept):
    shapes = {"x": (6, 4), "w1": (7, 4), "b1": (7,), "w2": (3, 7), "b2": (3,)}
    inputs = [torch.randn(shape, requires_grad=name == wanted) for name, shape in shapes.items()]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        function(*inputs[: 3 if function is linear else 5], activation="gelu")
    assert sorted(saved) == sorted((shapes | {"inner": (6, 7)})[name] for name in kept)


@each_activation
def test_second_derivatives_through_frozen_weights(activation):
    x, *weights = mlp_inputs((3,), 4, 5, torch.float64, "cpu")
    w1, b1, w2, b2 = (t.detach() for t in weights)
    assert torch.autograd.gradgradcheck(lambda x: linear(x, w1, b1, activation=activation), x)
    assert torch.autograd.gradgradcheck(lambda x: mlp(x, w1, b1, w2, b2, activation=activation), x)


@each_activation
def test_a_loss_that_holds_a_gradient_too(activation):
    inputs = mlp_inputs((3,), 4, 5, torch.float64, "cpu")

    def gradients(function):
        loss = function(*inputs, activation=activation).square().sum()
        (slope,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), inputs)

    torch.testing.assert_close(gradients(mlp), gradients(torch_mlp))


SHARED = {
    "weights": lambda f, x, w, b: f(x, w, None, w, None, activation="relu"),
    "biases": lambda f, x, w, b: f(x, w, b, w.T, b, activation="gelu"),
    "everything": lambda f, x, w, b: f(w, w, b, w, b, activation="silu") + x,
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("shared", SHARED)
def test_one_tensor_in_two_slots_gets_both_gradients(device, shared, backend):
    if (backend, device) == ("inductor", "cpu"):
        pytest.skip("Inductor is slow to build its CPU kernels")
    torch.compiler.reset()
    inputs = mlp_inputs((4,), 4, 4, torch.float64, device)[:3]

    def gradients(function):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs, allow_unused=True)

    def ours(x, w, b):
        return SHARED[shared](mlp, x, w, b) + linear(w, w, b, activation="gelu")

    def theirs(x, w, b):
        return SHARED[shared](torch_mlp, x, w, b) + F.gelu(F.linear(w, w, b))

    ours = torch.compile(ours, fullgraph=True, backend=backend) if backend else ours
    torch.testing.assert_close(gradients(ours), gradients(theirs))


def test_autocast(device):
    inputs = mlp_inputs((2, 24), 16, 40, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = mlp(*inputs), torch_mlp(*inputs)
        assert linear(*inputs[:3], activation="silu").dtype == torch.bfloat16
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
    assert {grad.dtype for grad in torch.autograd.grad(ours.sum(), inputs)} == {torch.float32}


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_compile(device, activation):
    torch.compiler.reset()

    def layers(x, w1, b1, w2, b2):
        # Eager would add both gradients of w1 at its one cast, in 16 bits.
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            return linear(
                mlp(x, w1, b1, w2, None, activation=activation) + b2, w1, b1, activation=activation
            )

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for lead in [(2, 24), (3, 700)]:
        inputs = mlp_inputs(lead, 16, 1024, torch.float32, device)
        assert_exact(with_gradients(compiled, inputs), with_gradients(layers, inputs))


@pytest.mark.parametrize("function", [linear, mlp])
def test_one_graph_serves_every_number_of_rows(device, function):
    torch.compiler.reset()
    layer = functools.partial(function, activation="gelu")
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for turn, rows in enumerate([100, 2, 2047, 2048, 100_000]):
        inputs = mlp_inputs((rows,), 16, 40, torch.bfloat16, device)[
            : 3 if function is linear else 5
        ]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = with_gradients(compiled, inputs)
        for ours, eager in zip(results, with_gradients(layer, inputs), strict=True):
            # Inductor rounds the activation's derivative and the bias's sums in its own way.
            assert (ours - eager).norm() <= 2 * torch.finfo(ours.dtype).eps * eager.norm()


def test_compiled_training_keeps_the_fused_ops():
    torch.compiler.reset()
    inputs = mlp_inputs((24,), 16, 40, torch.float32, "cpu")
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    with_gradients(compiled, inputs)
    names = {"cutlass_ops::activate", "cutlass_ops::dactivate"}
    assert names <= ops_run_by(lambda: with_gradients(compiled, inputs)).keys()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    inputs = mlp_inputs((24,), 16, 40, torch.float32, device)
    checkpoint(mlp, *inputs, use_reentrant=reentrant).sum().backward()
    assert_exact([t.grad for t in inputs], torch.autograd.grad(mlp(*inputs).sum(), inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_selective_checkpointing_saves_the_published_ops(device, activation, compiled):
    inputs = mlp_inputs((24,), 16, 40, torch.float32, device)

    def layers(x, *weights):
        return linear(mlp(x, *weights, activation=activation), *weights[:2], activation=activation)

    def products_in_backward(saved):
        torch.compiler.reset()
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)

        def step(*inputs):
            return checkpoint(layers, *inputs, use_reentrant=False, context_fn=contexts)

        step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
        loss, grads = step(*inputs).sum(), []
        with Products() as products:
            grads += torch.autograd.grad(loss, inputs)
        assert_exact(tuple(grads), torch.autograd.grad(layers(*inputs).sum(), inputs))
        return products.count

    assert (products_in_backward(cutlass_ops.ops_to_save()), products_in_backward([])) == (6, 9)


@pytest.mark.gpu
def test_a_cuda_graph_of_forward_and_backward():
    inputs = mlp_inputs((4096,), 256, 1024, torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(mlp, inputs)
    inputs[0].detach().normal_()
    graph.replay()
    assert_exact(results, with_gradients(mlp, [t.detach().requires_grad_() for t in inputs]))


@pytest.mark.parametrize("bias", [False, True])
def test_linear_shares_torchs_state_dict(bias):
    theirs, ours, again = (
        torch.nn.Linear(4, 5, bias),
        nn.Linear(4, 5, bias, activation="relu"),
        torch.nn.Linear(4, 5, bias),
    )
    ours.load_state_dict(theirs.state_dict())
    again.load_state_dict(copy.deepcopy(ours).state_dict())
    x = torch.randn(3, 4)
    torch.testing.assert_close(ours(x), again(x).relu())
    assert_exact(again(x), theirs(x))


def test_the_mlp_module():
    module = nn.MLP(4, 8, 3, activation="silu")
    assert list(module.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    x = torch.randn(2, 5, 4)
    torch.testing.assert_close(module(x), torch_mlp(x, *module.parameters(), activation="silu"))


def test_bad_input():
    x, w1, b1, w2, b2 = mlp_inputs((3,), 4, 5, torch.float32, "cpu")
    with pytest.raises(ValueError, match=r"'gelu_tanh'.*not 'tanh'"):
        nn.Linear(4, 5, activation="tanh")
    with pytest.raises(
        RuntimeError, match=r"weight of shape \[4, 5\] does not suit inputs of shape \[3, 4\]"
    ):
        linear(x, w2)
    with pytest.raises(RuntimeError, match=r"b2 has shape \[5\]"):
        mlp(x, w1, b1, w2, b1)
    with pytest.raises(RuntimeError, match=r"a is torch\.float64 but b is torch\.float32"):
        mlp(x.double(), w1, b1, w2, b2)


@pytest.mark.gpu
def test_training_follows_torch_within_the_spread_of_two_seeds():
    def losses(seed, ours):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(nn.MLP(256, 1024), torch.nn.Linear(256, 10)).cuda()
        teacher, optimizer = (
            torch.randn(256, 10, device="cuda"),
            torch.optim.Adam(model.parameters(), 1e-3),
        )
        history = []
        for _ in range(200):
            x = torch.randn(4096, 256, device="cuda")
            labels = (x @ teacher).argmax(1)
            with torch.autocast("cuda", torch.bfloat16):
                hidden = model[0](x) if ours else torch_mlp(x, *model[0].parameters())
                loss = F.cross_entropy(model[1](hidden), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.detach())
        return torch.stack(history)

    theirs, other_seed = losses(0, ours=False), losses(1, ours=False)
    with cutlass_ops.enabled():
        ours = losses(0, ours=True)
    gap, spread = (ours - theirs).abs().mean(), (other_seed - theirs).abs().mean()
    print(f"mean gap {gap:.5f}, spread between seeds {spread:.5f}")
    assert ours[-1] < ours[0] / 4
    assert gap < spread
