"""A layer's `kernel`, `backward_kernel` and `split_k` reach its products by every way to run it.

The CPU refuses a GPU's kernel and a split of 0, which shows that they came through.
"""

import pytest
import torch

from cutlass_ops import linear, mlp

NAME = "sm70_f32_direct"
REFUSED = f"{NAME} needs CUDA tensors"
FORCED = {
    "plain kernel": (linear, {"kernel": NAME}, REFUSED),
    "plain split": (linear, {"split_k": 0}, "split_k must be 1 or more"),
    "kernel": (linear, {"activation": "gelu", "kernel": NAME}, REFUSED),
    "split": (linear, {"activation": "gelu", "split_k": 0}, "split_k must be 1 or more"),
    "mlp kernel": (mlp, {"kernel": NAME}, REFUSED),
    "backward kernel": (mlp, {"backward_kernel": NAME}, REFUSED),
}


class Layer(torch.nn.Module):
    def __init__(self, function, options):
        super().__init__()
        self.function, self.options = function, options
        self.weight = torch.nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        weights = (self.weight, None) * (2 if self.function is mlp else 1)
        return self.function(x, *weights, **self.options)


def nested(x, layout):
    return torch.nested.as_nested_tensor([x, x[:2]], layout=layout)


def compiled(layer, backend):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend=backend)


TRAINING = {
    "eager": lambda layer, x: layer(x),
    "second derivative": lambda layer, x: (
        torch.autograd.grad(layer(x).square().sum(), layer.weight, create_graph=True)[0]
        .detach()
        .requires_grad_()
    ),
    "jagged": lambda layer, x: layer(nested(x, torch.jagged)).values(),
    "strided": lambda layer, x: layer(nested(x, torch.strided)).unbind()[0],
    "dynamo": lambda layer, x: compiled(layer, "eager")(x),
    "aot": lambda layer, x: compiled(layer, "aot_eager")(x),
    "export": lambda layer, x: torch.export.export(layer, (x,), strict=False).module()(x),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True).module()(x),
    "symbolic_trace": lambda layer, x: torch.fx.symbolic_trace(layer)(x),
}
FORWARD = {
    "no_grad": torch.no_grad()(lambda layer, x: layer(x)),
    "inductor": torch.no_grad()(lambda layer, x: compiled(layer, "inductor")(x)),
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x,)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("forced", FORCED)
@pytest.mark.parametrize("way", TRAINING)
def test_in_training(way, forced):
    function, options, message = FORCED[forced]
    with pytest.raises(RuntimeError, match=message):
        TRAINING[way](Layer(function, options), torch.randn(4, 8)).sum().backward()


@pytest.mark.parametrize("forced", [name for name in FORCED if "backward" not in name])
@pytest.mark.parametrize("way", FORWARD)
def test_forward(way, forced):
    function, options, message = FORCED[forced]
    with pytest.raises(RuntimeError, match=message):
        FORWARD[way](Layer(function, options), torch.randn(4, 8))


def test_a_backward_kernel_is_not_forced_forward():
    x, weight = torch.randn(2, 8, 8, requires_grad=True)
    weights = weight, None, weight, None
    torch.testing.assert_close(mlp(x, *weights, backward_kernel=NAME), mlp(x, *weights))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_split_of_twenty_digits_is_lowered(activation):
    x = torch.randn(8, 8)
    expected = linear(x, x, activation=activation)
    torch.testing.assert_close(linear(x, x, activation=activation, split_k=10**20), expected)
