"""An optimized model computes what the stock one would at that moment."""

import copy
import functools
import random
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from cutlass_ops import optimize
from optimized import assert_alike, batch, expects_bypass, fused_calls, pair, trained
from support import tiny_model

transformers = pytest.importorskip("transformers")
pytestmark = expects_bypass
SCALE = 1


def doubled(function):
    return functools.wraps(function)(lambda *given, **options: 2 * function(*given, **options))


class Base(nn.Module):
    limit = None

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act, self.steps, self.table = F.silu, [], {}
        self.config, self.drop = SimpleNamespace(inner=SimpleNamespace(clamp=None)), nn.Dropout(0.0)
        self.extra, self._shift = nn.ModuleList(), 0
        self.finish = functools.partial(self.scaled, by=1)

    @property
    def shift(self):
        return self._shift

    @staticmethod
    def scaled(h, by, more=1):
        return h if by * more * SCALE == 1 else h * by * more * SCALE

    def hidden(self, x):
        h = self.drop(self.act(self.gate(x)) * self.up(x))
        for step in (*self.steps, *self.extra):
            h = step(h)
        for limit in (self.config.inner.clamp, self.limit, self.table.get("limit")):
            if limit is not None:
                h = h.clamp(max=limit)
        if hasattr(self, "offset") or self.shift or not isinstance(self.up, nn.Linear):
            h = h + 1
        if self.gate.weight is self.up.weight or not self.up.weight.requires_grad:
            h = h + 2
        if torch.is_autocast_enabled("cpu") or x.dtype == torch.float64 or x.dim() == 4:
            h = h + 3
        return self.finish(h)


class Changeable(Base):
    def hidden(self, x):
        return super().hidden(x)

    def forward(self, x):
        return self.down(self.hidden(x))


def fake_quantized(x, weight, bias=None):
    return torch._C._nn.linear(x, weight + ((weight * 8).round() / 8 - weight).detach(), bias)


CHANGES = {
    "function": lambda m, patch: setattr(m, "act", F.relu),
    "other function": lambda m, patch: setattr(m, "act", torch.tanh),
    "config": lambda m, patch: setattr(m.config.inner, "clamp", 0.1),
    "list": lambda m, patch: m.steps.append(torch.tanh),
    "dict": lambda m, patch: m.table.update(limit=0.1),
    "module list": lambda m, patch: m.extra.append(nn.Tanh()),
    "new attribute": lambda m, patch: setattr(m, "offset", 0),
    "property": lambda m, patch: setattr(m, "_shift", 1),
    "partial": lambda m, patch: m.finish.keywords.update(by=2),
    "dropout": lambda m, patch: setattr(m.drop, "p", 0.5),
    "child": lambda m, patch: setattr(m, "down", nn.Sequential(nn.Tanh(), m.down)),
    "child's class": lambda m, patch: setattr(m, "drop", nn.Tanh()),
    "child's forward": lambda m, patch: setattr(m.up, "forward", doubled(m.up.forward)),
    "bias": lambda m, patch: setattr(m.down, "bias", None),
    "tie": lambda m, patch: setattr(m.up, "weight", m.gate.weight),
    "frozen": lambda m, patch: m.up.requires_grad_(False),
    "method": lambda m, patch: setattr(m, "hidden", doubled(m.hidden)),
    "parametrized": lambda m, patch: nn.utils.parametrize.register_parametrization(
        m.down, "weight", nn.Softsign()
    ),
    "hook": lambda m, patch: m.up.register_forward_hook(lambda _, x, y: y.mul_(2)),
    "pre-hook": lambda m, patch: m.down.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda m, patch: m.drop.register_full_backward_hook(
        lambda _, g, o: (2 * g[0],)
    ),
    "class attribute": lambda m, patch: patch(Base, "limit", 0.1),
    "base's method": lambda m, patch: patch(Base, "hidden", lambda m, x: m.up(x).sin()),
    "code": lambda m, patch: patch(Base.scaled, "__code__", (lambda h, by, more: -h).__code__),
    "default": lambda m, patch: patch(Base.scaled, "__defaults__", (2,)),
    "global": lambda m, patch: patch(f"{__name__}.SCALE", 2),
    "F.linear": lambda m, patch: patch(F, "linear", fake_quantized),
    "under F.silu": lambda m, patch: patch(torch._C._nn, "silu", torch.sin),
    "Linear.forward": lambda m, patch: patch(nn.Linear, "forward", lambda m, x: x @ m.weight.T),
    "Linear.__call__": lambda m, patch: patch(nn.Linear, "__call__", lambda m, x: x @ m.weight.T),
    "operator": lambda m, patch: patch(torch.Tensor, "__mul__", torch.Tensor.add),
}


def results(module, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(
        y.square().sum(), [x, module.gate.weight], materialize_grads=True
    )


def optimized_pair():
    torch.manual_seed(0)
    stock, x = Changeable(), torch.randn(3, 8)
    report = optimize(module := copy.deepcopy(stock))
    torch.testing.assert_close(results(module, x), results(stock, x))
    assert report.calls[""].fused == 1
    return stock, module, report, x


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_obeyed(name, monkeypatch):
    stock, module, _, x = optimized_pair()
    before = results(stock, x)
    for own in (stock, module):
        CHANGES[name](own, monkeypatch.setattr)
    ours, theirs = results(module, x), results(stock, x)
    monkeypatch.undo()
    assert not theirs[1].allclose(before[1])
    torch.testing.assert_close(ours, theirs)


def test_a_change_to_another_known_function_stays_fused():
    _, module, report, x = optimized_pair()
    module.act = F.relu
    module(x)
    assert report.calls[""] == (2, {}, 0)


class Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is F.linear else result


@pytest.mark.parametrize(
    "region",
    [
        Halving,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: nn.modules.module.register_module_forward_hook(lambda _, x, y: 2 * y),
    ],
    ids=["mode", "autocast", "global hook"],
)
def test_a_region_is_obeyed(region):
    stock, module, report, x = optimized_pair()
    with region():
        torch.testing.assert_close(module(x), stock(x))
    with torch.device("cpu"):
        module(x)
    assert report.calls[""].fused == 2


def test_a_branch_on_the_input_is_obeyed():
    stock, module, _, x = optimized_pair()
    torch.testing.assert_close(module(x[None, None]), stock(x[None, None]))
    torch.testing.assert_close(module(x=x[0]), stock(x[0]))
    torch.testing.assert_close(module.double()(x.double()), stock.double()(x.double()))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(x.double()[:, :5])


def counter():
    count = 0

    def step(h):
        nonlocal count
        count += 1
        return h * count

    return step


def caught(h):
    try:
        return h * random.choice([1, 2])
    except BaseException:
        return h


def imported(h):
    from random import choice

    return h * choice([1, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda h: h if random.random() < 0.5 else -h,
        lambda: lambda h: h if torch.rand(()) < 0.5 else -h,
        lambda: functools.partial(lambda numbers, h: h * next(numbers), iter(range(1, 99))),
        lambda: functools.partial(lambda numbers, h: h * numbers.pop(), list(range(1, 99))),
        counter,
        lambda: caught,
        lambda: imported,
    ],
)
def test_state_that_no_guard_can_check_is_left_to_the_stock_code(make):
    stock, module, report, x = optimized_pair()
    found = []
    for own in (stock, module):
        own.steps.append(make())
        random.seed(0), torch.manual_seed(0)
        found.append([own(x) for _ in range(6)])
    torch.testing.assert_close(*found)
    assert report.calls[""].fused == 1


def test_a_module_that_changes_at_every_call_is_not_traced_for_ever():
    stock, module, report, x = optimized_pair()
    for step in range(50):
        stock.limit = module.limit = step / 100
        torch.testing.assert_close(module(x), stock(x))
    assert "changes from call to call" in report.skipped[""]


def test_threads_trace_at_once():
    stock, found = Changeable(), []
    optimize(module := copy.deepcopy(stock))
    inputs = [torch.randn(*[2] * rank, 8) for rank in (1, 2, 3)] * 2
    threads = [
        threading.Thread(target=lambda x=x: found.append((module(x), stock(x)))) for x in inputs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 6
    torch.testing.assert_close(*zip(*found, strict=True))


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("lm_head", (2, 1)),
        ("model.layers.0", (2, 1)),
        ("model.layers.0.input_layernorm", (2, 1)),
        ("model.layers.0.mlp", (2, 1)),
        ("model.layers.0.mlp.act_fn", (1, 1)),
        ("model.layers.0.mlp.up_proj", (1, 1)),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_is_added_later_runs(name, calls, in_place):
    def hook(module, inputs, result):
        return result.mul_(2) if in_place else 2 * result

    stock, model, _ = pair()
    trained(model)
    for own in (stock, model):
        own.get_submodule(name).register_forward_hook(hook)
    assert_alike(model, stock)
    assert fused_calls(model) == (calls[0], 0 if in_place and name == "lm_head" else calls[1])


def with_z_loss(original):
    @functools.wraps(original)
    def forward(self, *given, **options):
        output = original(self, *given, **options)
        output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
        return output

    return forward


@pytest.mark.parametrize("optimize_first", [False, True])
@pytest.mark.parametrize(
    "changed", ["loss", "fixed_cross_entropy", "cross_entropy", "linear", "forward", "eps"]
)
def test_a_change_to_a_model_of_transformers_is_obeyed(changed, optimize_first, monkeypatch):
    stock, model = tiny_model("llama"), tiny_model("llama")
    if optimize_first:
        optimize(model)
        trained(model)
    if changed == "forward":
        monkeypatch.setattr(type(model), "forward", with_z_loss(type(model).forward))
    elif changed == "loss":
        stock.loss_function = model.loss_function = doubled(model.loss_function)
    elif changed == "eps":
        stock.model.norm.variance_epsilon = model.model.norm.variance_epsilon = 1.0
    elif changed == "linear":
        monkeypatch.setattr(F, "linear", fake_quantized)
    else:
        home = F if changed == "cross_entropy" else transformers.loss.loss_utils
        monkeypatch.setattr(home, changed, doubled(getattr(home, changed)))
    optimize(model)
    assert_alike(model, stock)


@pytest.mark.parametrize("change", ["hook comes", "hook goes", "eval", "mode"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_checkpoints_second_pass_runs_what_the_first_did(family, change):
    """With square layers, the wrong saved tensors would have the right shapes."""
    grads = []
    for own in pair(family, intermediate_size=32, use_cache=False)[:2]:
        parts = [it for name, it in own.named_modules() if name.endswith("act_fn")]

        def add_hooks(parts=parts):
            return [it.register_forward_hook(lambda *_: None) for it in parts]

        hooks = add_hooks() if change == "hook goes" else []
        with Watching() if change == "mode" else nullcontext():
            loss = checkpoint(lambda own=own: own(**batch()).loss, use_reentrant=False)
        for hook in hooks:
            hook.remove()
        if change == "hook comes":
            add_hooks()
        own.train(change != "eval")
        grads.append(torch.autograd.grad(loss, own.parameters()))
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-4)
