"""`gated_mlp`, the functions of a head and `experts` under torch's transforms and tools."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cutlass_ops import (
    experts,
    gated_mlp,
    linear_cross_entropy,
    linear_divergence,
    ops_to_save,
    token_logprobs,
)
from support import assert_exact, ops_run_by, relative_error, result_and_gradients

ops = torch.ops.cutlass_ops
LAYERS = {
    "gated": lambda x, first, second, target: gated_mlp(x, first, second, first),
    "loss": lambda x, first, second, target: linear_cross_entropy(x, first, target, second[0]),
    "chunked": lambda x, first, second, target: linear_cross_entropy(
        x, first, target, second[0], chunk_size=128, softcap=30
    ),
    "by row": lambda x, first, second, target: linear_cross_entropy(
        x, first, target, second[0], chunk_size=128, reduction="none"
    ),
    "logprobs": lambda x, first, second, target: token_logprobs(x, first, target, second[0])[0],
    "entropy": lambda x, first, second, target: token_logprobs(
        x, first, target, second[0], entropy=True
    )[1],
    "divergence": lambda x, first, second, target: linear_divergence(
        x,
        first,
        x.detach()[:, :32],
        first.detach()[:, 32:],
        bias=second[0],
        beta=0.5,
        mask=target % 5,
    ),
    "experts": lambda x, first, second, target: experts(
        x, first.view(4, 16, 64), second.view(8, 64, 8)[:4], target[:, None] % 5, x[:, :1].sign()
    ),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.compiler.reset()
    return LAYERS[request.param]


def inputs_of(device, rows=200, dtype=torch.bfloat16):
    shapes = (rows, 64), (64, 64), (64, 64)
    tensors = [torch.randn(shape, device=device, dtype=dtype) / 2 for shape in shapes]
    return [*tensors, torch.randint(64, (rows,), device=device)]


def assert_near(results, expected, tolerance=0.01):
    for own, other in zip(results, expected, strict=True):
        assert own.dtype == other.dtype and relative_error(own, other.double()) <= tolerance


def test_compile(device, layer):
    inputs, compiled = inputs_of(device), torch.compile(layer, fullgraph=True)
    assert_near(result_and_gradients(compiled, inputs), result_and_gradients(layer, inputs))
    ran = ops_run_by(lambda: result_and_gradients(compiled, inputs))
    names = "dgate", "_logit_terms", "_chunked_loss", "grouped_gate"
    assert any(f"cutlass_ops::{name}" in ran for name in names)


def test_one_graph_serves_every_number_of_rows(device, layer):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for rows in (200, 2, 128, 129, 5000):
        inputs = inputs_of(device, rows)
        assert_near(result_and_gradients(compiled, inputs), result_and_gradients(layer, inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("way", ["eager", "compiled", "second derivative"])
def test_one_tensor_in_every_slot(device, layer, way):
    _, weight, _, target = inputs_of(device, 64, torch.float64)
    expected = sum(result_and_gradients(layer, [weight, weight, weight, target])[1:])
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
    loss = run(*[weight.requires_grad_()] * 3, target).sum()
    (grad,) = torch.autograd.grad(loss, weight, create_graph=way == "second derivative")
    torch.testing.assert_close(grad, expected)


def test_autocast(device, layer):
    inputs = inputs_of(device, dtype=torch.float32)
    result, *grads = result_and_gradients(torch.autocast(device, torch.bfloat16)(layer), inputs)
    expected, *lower = result_and_gradients(layer, inputs, None, torch.bfloat16)
    assert_exact(result, expected)
    assert_near(grads, [own.float() for own in lower])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(create_selective_checkpoint_contexts, ops_to_save()),
        },
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(device, layer, options):
    *tensors, target = inputs_of(device)
    expected = result_and_gradients(layer, [*tensors, target])[1:]
    checkpoint(
        layer, *(own.requires_grad_() for own in tensors), target, **options
    ).sum().backward()
    assert_exact([own.grad for own in tensors], expected)


@pytest.mark.parametrize("way", ["export", "strict export", "symbolic_trace"])
def test_a_recorded_graph_trains(layer, way):
    module = type(
        "Module", (torch.nn.Module,), {"forward": lambda _, x, y, z, t: layer(x, y, z, t)}
    )()
    inputs = inputs_of("cpu")
    if way == "symbolic_trace":
        graph = torch.fx.symbolic_trace(module)
    else:
        graph = torch.export.export(module, tuple(inputs), strict=way != "export").module()
    assert_exact(result_and_gradients(graph, inputs), result_and_gradients(layer, inputs))


def test_gradients_of_each_sample(device, layer):
    x, first, second, target = inputs_of(device, 6, torch.float64)
    gradient = torch.func.grad(lambda weight, x, target: layer(x, weight, second, target).sum())
    each = torch.vmap(gradient, (None, 0, 0))(first, x[:, None], target[:, None])
    expected = result_and_gradients(layer, [x[4:5], first, second, target[4:5]])[2]
    torch.testing.assert_close(each[4], expected)


def test_opcheck(device):
    x, first, second, target = inputs_of(device)
    objective, grads = [0.0, 1.0, 0.0, 0.0], torch.ones(200, device=device)
    head = x, first, second[0], target >= 0, "logprobs", [target, None], objective, None, False, 128
    for op, arguments in [
        (ops._scaled, (x.float(), grads, x.dtype)),
        (ops._logit_terms, (*head, 128, 1.0)),
        (ops._chunked_loss, (*head, grads, [True] * 3, None, None, None)),
        (ops._chunked_loss, (*head, grads, [False, True, False], torch.float32, None, None)),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.gpu
def test_a_graph_replays_on_inputs_that_overflow(layer):
    inputs = inputs_of("cuda")
    result_and_gradients(layer, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = result_and_gradients(layer, inputs)
    inputs[0].normal_(0, 40)
    inputs[3].random_(64)
    graph.replay()
    assert all(own.isfinite().all() for own in results)
    assert_exact(results, result_and_gradients(layer, inputs))
