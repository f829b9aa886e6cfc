"""Which gradients the layers compute, and how often they cast a weight."""

from functools import partial

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import cutlass_ops
from support import assert_exact, needs_torchscript

D, H = 16, 24


def _experts(x, gate_up, down):
    ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3
    return cutlass_ops.experts(x, gate_up, down, ids, torch.ones_like(x[:, :2]))


def _loss(x, weight, bias, **options):
    target = torch.arange(len(x), device=x.device) % H
    return cutlass_ops.linear_cross_entropy(x, weight, target, bias, **options)


LAYERS = {
    "plain": (cutlass_ops.linear, [(H, D), (H,)]),
    "linear": (partial(cutlass_ops.linear, activation="gelu"), [(H, D), (H,)]),
    "mlp": (cutlass_ops.mlp, [(H, D), (H,), (D, H), (D,)]),
    "gated_mlp": (cutlass_ops.gated_mlp, [(H, D), (H, D), (D, H)]),
    "experts": (_experts, [(3, 2 * H, D), (3, D, H)]),
    "loss": (_loss, [(H, D), (H,)]),
    "loss in chunks": (partial(_loss, reduction="none", chunk_size=8), [(H, D), (H,)]),
}
IN_PYTHON = "experts", "loss", "loss in chunks"
IN_FP8 = {
    "fp8 linear": (partial(cutlass_ops.linear, fp8=True), [(H, D), (H,)]),
    "fp8 gated_mlp": (partial(cutlass_ops.gated_mlp, fp8=True), [(H, D), (H, D), (D, H)]),
}


def layer_of(name, device, dtype=torch.bfloat16):
    layer, shapes = (LAYERS | IN_FP8)[name]
    x, *weights = (
        torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype) / 4)
        for shape in [(20, D), *shapes]
    )
    return layer, x, weights


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


@pytest.mark.parametrize("name", LAYERS | IN_FP8)
def test_autograd_grad_costs_what_freezing_the_others_would(device, name):
    layer, x, weights = layer_of(name, device)
    tensors = [x, *weights]
    expected = torch.autograd.grad(layer(*tensors).sum(), tensors)
    for asked, own in zip(tensors, expected, strict=True):
        frozen = [other if other is asked else other.detach() for other in tensors]
        (least, _), (flops, (found,)) = (
            flops_of(partial(torch.autograd.grad, layer(*given).sum(), [asked]))
            for given in (frozen, tensors)
        )
        if name == "loss in chunks" and asked is x:
            # A frozen head has taken its gradient by now. This needs logits and one product.
            least += 2 * (2 * len(x) * D * H)
        assert flops == least
        assert_exact(found, own)


@pytest.mark.parametrize("name", LAYERS | IN_FP8)
def test_a_zero_bubble_stage_takes_the_weights_gradients_later(device, name):
    if torch.__version__ < "2.13" and name in IN_PYTHON:
        pytest.skip("an older torch frees the nodes of Python functions too soon")
    layer, x, weights = layer_of(name, device)
    # Dense, since the stage copies an expanded gradient, and another layout can get another plan.
    grad = torch.randn_like(layer(x, *weights))
    expected = torch.autograd.grad(layer(x, *weights), [x, *weights], grad)
    _, groups = stage_backward_input([layer(x, *weights).clone()], [grad], [x], iter(weights))
    assert all(weight.grad is None for weight in weights)
    stage_backward_weight(iter(weights), groups)
    assert_exact([own.grad for own in (x, *weights)], list(expected))


@pytest.mark.parametrize("name", ["linear", "mlp", "gated_mlp", *IN_FP8])
def test_compiled_autograd_follows_an_eager_forward_pass(device, name):
    layer, x, weights = layer_of(name, device)
    torch.compiler.reset()
    # The second pass has other values for the same graph, and the third wants other gradients.
    for leaves in ([x, *weights], [x, *weights], weights):
        x.detach().neg_()
        expected = torch.autograd.grad(layer(x, *weights).sum(), leaves)
        loss = layer(x if leaves[0] is x else x.detach(), *weights).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            assert_exact(torch.autograd.grad(loss, leaves), expected)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["linear", "mlp", "gated_mlp"])
def test_a_layer_can_be_traced(name):
    layer, x, weights = layer_of(name, "cpu")
    traced = torch.jit.trace(lambda *own: layer(*own), (x, *weights))
    assert_exact(traced(x[:3], *weights), layer(x[:3], *weights))


class Casts(TorchDispatchMode):
    def __init__(self, weights):
        super().__init__()
        self.places, self.count = {own.data_ptr() for own in weights}, 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is torch.ops.aten._to_copy.default:
            self.count += arguments[0].data_ptr() in self.places
        return op(*arguments, **options or {})


@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_is_cast_once_in_each_region(device, name):
    layer, x, weights = layer_of(name, device, torch.float32)
    for _ in range(2):
        with Casts(weights) as casts, torch.autocast(device, torch.bfloat16):
            results = [layer(x, *weights) for _ in range(4)]
        assert casts.count == len(weights)
        assert_exact(results[-1], layer(x.bfloat16(), *(own.bfloat16() for own in weights)))
        weights[0].data.mul_(2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_a_call_without_gradients_takes_none_from_a_later_one(device, name, mode):
    layer, x, weights = layer_of(name, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        with mode():
            layer(x, *weights)
        result = layer(x, *weights)
    assert all(own.any() for own in torch.autograd.grad(result.sum(), [x, *weights]))


def test_regions_of_two_dtypes_nest(device):
    layer, x, weights = layer_of("gated_mlp", device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        layer(x, *weights)
        with torch.autocast(device, torch.float16):
            assert layer(x, *weights).dtype == torch.float16
