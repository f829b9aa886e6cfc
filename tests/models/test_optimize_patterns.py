"""`optimize` knows an MLP or a norm by what it computes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cutlass_ops import optimize
from support import ops_run_by, relative_error

NO_AUTOCAST = torch.autocast("cpu", enabled=False)


class Anything(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function, self.seen = function, []
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def mlp_of(function, bias=False):
    sizes = {"w1": (8, 16), "w3": (8, 16), "both": (8, 32), "w2": (16, 8)}
    layers = {name: nn.Linear(*own, bias=bias) for name, own in sizes.items()}
    return Anything(function, **layers, idle=nn.Dropout(0.0), drop=nn.Dropout(0.5))


def norm_of(function):
    return Anything(function, weight=nn.Parameter(torch.randn(8)))


def results(module, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = module(x.clone())
    leaves = [x, *module.parameters()]
    return [y, *torch.autograd.grad(y, leaves, torch.randn_like(y), materialize_grads=True)]


def checked(stock, compiled):
    """The report, after calls that must give stock's results."""
    module = copy.deepcopy(stock)
    report = optimize(module, loss=False)
    assert not module.seen
    torch.compiler.reset()
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    for tokens in [(2, 5), (3, 7), (1, 1)]:
        x = 3 * torch.randn(*tokens, 8)
        torch.testing.assert_close(results(run, x), results(stock, x), atol=2e-5, rtol=1e-4)
    return report


def halves(m, x, split):
    gate, up = split(m.both(x))
    return m.w2(F.silu(gate) * up)


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def as_rows(m, x):
    batch, length, width = x.shape
    return m.w2(F.relu(m.w1(x.view(batch * length, width)))).view(batch, length, -1)


GATED = {
    "llama": lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)),
    "commuted": lambda m, x: m.w2(torch.mul(m.w3(x), F.gelu(m.w1(x)))),
    "sigmoid": lambda m, x: m.w2((h := m.w1(x)) * m.w3(x) * h.sigmoid()),
    "dropouts": lambda m, x: m.drop(m.w2(m.idle(F.silu(m.w1(x)) * m.w3(x)))),
    "in place": lambda m, x: m.w2(F.silu(m.w1(x), inplace=True).mul_(m.w3(x))),
    "widened": lambda m, x: m.w2((F.silu(m.w1(x).double()) * m.w3(x)).type_as(x)),
    "residual": lambda m, x: x + 2 * m.w2(F.silu(m.w1(x)) * m.w3(x)),
    "chunk": lambda m, x: halves(m, x, lambda h: h.chunk(2, -1)),
    "swapped": lambda m, x: halves(m, x, lambda h: torch.chunk(h, chunks=2, dim=2)[::-1]),
    "split": lambda m, x: halves(m, x, lambda h: h.split(h.size(-1) // 2, dim=-1)),
    "slices": lambda m, x: halves(m, x, lambda h: (h[..., :16], h[:, :, 16:])),
}
PLAIN = {
    "gelu": lambda m, x: m.drop(m.w2(F.gelu(m.w1(x)))),
    "tanh": lambda m, x: m.w2(new_gelu(m.w1(x))),
    "erf": lambda m, x: m.w2((h := m.w1(x)) * 0.5 * (1.0 + torch.erf(h / 1.41421356))),
    "wrapped": lambda m, x: m.w2(
        (h := m.w1(x)) / 2 * (1 + (h / torch.sqrt(torch.tensor(2.0))).erf())
    ),
    "matmul": lambda m, x: F.linear((x @ m.w1.weight.T).relu(), m.w2.weight, m.w2.bias),
    "rows": as_rows,
}
OTHERS = {
    "clamp": lambda m, x: m.w2(F.silu(m.w1(x).clamp(max=7)) * m.w3(x)),
    "far cap": lambda m, x: m.w2(F.silu(1e9 * (m.w1(x) / 1e9).tanh()) * m.w3(x)),
    "far kink": lambda m, x: m.w2(F.silu(h := m.w1(x)) - (h - 1e40).relu()),
    "quick gelu": lambda m, x: m.w2((h := m.w1(x)) * torch.sigmoid(1.702 * h)),
    "scaled": lambda m, x: m.w2(1.001 * F.silu(m.w1(x)) * m.w3(x)),
    "dropout": lambda m, x: m.w2(m.drop(F.silu(m.w1(x)) * m.w3(x))),
    "two inputs": lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(2 * x)),
    "one half": lambda m, x: m.w2(F.silu(m.both(x)[..., :16])),
    "interleaved": lambda m, x: halves(m, x, lambda h: (h[..., ::2], h[..., 1::2])),
    "rounded": lambda m, x: m.w2(F.gelu(m.w1(x)).bfloat16().float()),
    "detached": lambda m, x: m.w2(F.silu(m.w1(x).detach()) * m.w3(x)),
    "used twice": lambda m, x: m.w2(h := F.gelu(m.w1(x))) + h.mean(-1, keepdim=True),
    "branch": lambda m, x: m.w2(F.gelu(m.w1(x))) if x.sum() > 0 else x,
    "few tokens": lambda m, x: m.w2(F.gelu(m.w1(x))) if x.size(1) > 1 else x,
    "first tokens": lambda m, x: m.w2(F.gelu(m.w1(x[:, :5000]))),
    "appends": lambda m, x: m.w2(F.gelu(m.w1(m.seen.append(x) or x))),
    "sets": lambda m, x: m.w2(F.gelu(m.w1(setattr(m, "x", 1) or x))),
    "no_grad": lambda m, x: m.w2(F.silu(torch.no_grad()(m.w1.__call__)(x)) * m.w3(x)),
    "autocast": lambda m, x: m.w2(F.silu(NO_AUTOCAST(m.w1.__call__)(x)) * m.w3(x)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", GATED | PLAIN)
def test_an_mlp_under_any_spelling(name, bias, compiled):
    report = checked(mlp_of((GATED | PLAIN)[name], bias), compiled)
    assert report.changed == {"": "gated_mlp" if name in GATED else "mlp"}
    assert report.calls[""] == (3, {}, 0)


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_nearly_an_mlp_is_left(name):
    assert not checked(mlp_of(OTHERS[name]), compiled=False).changed


def test_an_input_that_is_written_between_the_layers():
    stock = mlp_of(lambda m, x: m.w2(F.gelu((m.w1(x), x.mul_(2))[0])))
    assert not optimize(stock, loss=False).changed


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: mlp_of(GATED["llama"], bias=True), "dgate"),
        (lambda: mlp_of(GATED["swapped"]), "gate"),
        (
            lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(True), nn.Linear(32, 8)),
            "dactivate",
        ),
        (lambda: nn.TransformerEncoderLayer(8, 2, 32, 0, "gelu"), "dactivate"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_the_fused_op_runs_as_accurately(device, make, op, dtype):
    stock, x = make().to(device), torch.randn(4, 50, 8, device=device)
    optimize(module := copy.deepcopy(stock))
    exact = torch.cat([own.flatten() for own in results(stock, x)]).double()
    errors = []
    for own in (stock, module):
        own.forward = torch.autocast(device, dtype)(own.forward)
        ran = ops_run_by(lambda own=own: errors.append(results(own, x)))
    theirs, ours = (
        relative_error(torch.cat([it.flatten() for it in own]), exact) for own in errors
    )
    assert ran[f"cutlass_ops::{op}"] == 1 and ours < 1.5 * theirs


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def without_autocast(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return m.weight * (x.float() * (mean_square(x.float()) + 0.1).rsqrt()).to(x.dtype)


NORMS = {
    "llama": lambda m, x: m.weight * (x.float() * torch.rsqrt(mean_square(x) + 1e-6)).to(x.dtype),
    "gemma": lambda m, x: (x * (mean_square(x) + 0.1).rsqrt() * (1 + m.weight.float())).type_as(x),
    "pow": lambda m, x: (
        x * torch.pow(torch.mean(x**2, dim=-1, keepdim=True) + 0.1, -0.5) * m.weight
    ),
    "divided": lambda m, x: m.weight * x / (0.1 + (x * x).mean([2], True)).sqrt(),
    "summed": lambda m, x: (
        x * (1 / torch.sqrt(x.square().sum(-1, keepdim=True) / x.size(-1) + 0.1))
    ),
    "unsqueezed": lambda m, x: x * (x.pow(exponent=2).mean(-1).unsqueeze(-1) + 0.1).rsqrt(),
    "no autocast": without_autocast,
    "shifted": lambda m, x: x * (mean_square(x) + 0.1).rsqrt() * m.weight + m.weight,
}
NO_NORMS = {
    "eps outside": lambda m, x: x / (mean_square(x).sqrt() + 0.1),
    "sum": lambda m, x: x * (x.pow(2).sum(-1, keepdim=True) + 0.1).rsqrt(),
    "tokens": lambda m, x: x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt(),
    "variance": lambda m, x: x * (mean_square(x - x.mean(-1, keepdim=True)) + 0.1).rsqrt(),
    "magnitude": lambda m, x: (x * x).sqrt() * (mean_square(x) + 0.1).rsqrt(),
    "fourth power": lambda m, x: x * (mean_square(x * x) + 0.1).rsqrt(),
    "detached": lambda m, x: x * (mean_square(x.detach()) + 0.1).rsqrt(),
    "rounded": lambda m, x: x * (mean_square(x).half().float() + 0.1).rsqrt(),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_under_any_spelling(name, compiled):
    report = checked(norm_of(NORMS[name]), compiled)
    assert report.changed == {"": "rms_norm"} and report.calls[""] == (3, {}, 0)


@pytest.mark.parametrize("name", NO_NORMS)
def test_what_is_nearly_a_norm_is_left(name):
    assert not checked(norm_of(NO_NORMS[name]), compiled=False).changed


@pytest.mark.parametrize("name", ["llama", "gemma"])
@pytest.mark.parametrize("weight", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_keeps_its_dtype(device, name, weight, autocast):
    stock, x = norm_of(NORMS[name]).to(device, weight), torch.randn(40, 8, device=device).bfloat16()
    optimize(module := copy.deepcopy(stock))
    with torch.autocast(device, torch.bfloat16, autocast):
        ours, theirs = module(x), stock(x)
        assert ops_run_by(lambda: module(x))["cutlass_ops::_norm_forward"] == 1
    exact = stock.double()(x.double())
    assert ours.dtype == theirs.dtype
    assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)


def test_a_norm_that_writes_its_input_still_does():
    module = norm_of(lambda m, x: x.float().mul_((mean_square(x) + 0.1).rsqrt()))
    optimize(module)
    x = torch.randn(3, 8)
    assert module(x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1), (0, 1, 2)])
def test_a_norm_keeps_the_order_of_its_inputs_axes(order):
    stock = norm_of(NORMS["llama"])
    optimize(module := copy.deepcopy(stock))
    x = torch.empty_permuted((3, 5, 16), order).normal_()[..., :8]
    torch.testing.assert_close(module(x), stock(x), check_stride=True)
