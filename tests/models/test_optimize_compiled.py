"""An optimized model fuses the same under torch.compile, and adds no graph break."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from cutlass_ops import optimize
from cutlass_ops.nn import Linear
from optimized import (
    assert_alike,
    batch,
    computes_logits,
    expects_bypass,
    fused_calls,
    pair,
    trained,
)
from support import ops_run_by, relative_error


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_whole_model(device, family, dynamic):
    stock, model, report = pair(family, device, num_hidden_layers=1, use_cache=False)
    # GPT-2 logs a warning when it first looks for its loss.
    model.loss_type = "ForCausalLM"
    backend = "inductor" if device == "cuda" and not dynamic else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    assert_alike(compiled, stock)
    assert not computes_logits(lambda: trained(compiled))
    assert not report.skipped and set(map(str, report.calls.values())) == {
        str(report.calls["lm_head"])
    }
    assert report.calls["lm_head"].fused == 2
    assert fused_calls(compiled) == (family != "gpt2", 1)
    ours, theirs = (own(**batch(device)).logits for own in (compiled, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_layers_share_one_graph_and_count_apart(checkpoints):
    stock, model, report = pair(num_hidden_layers=3, use_cache=False)
    twin, backend = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    for own in (model, twin):
        if checkpoints:
            own.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in own.model.layers:
            # A newer transformers breaks the graph inside a checkpoint.
            layer.compile(fullgraph=not checkpoints, backend=backend)
        assert_alike(own, stock)
    assert checkpoints or backend.frame_count == 1
    assert all(1 <= own.fused <= 1 + checkpoints for own in report.calls.values())
    assert fused_calls(model) == (3 + 3 * checkpoints, 1)


def test_checkpoints_inside_a_compiled_model():
    stock, model, report = pair(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, backend="aot_eager")
    assert_alike(compiled, stock)
    assert report.calls["model.layers.1.mlp"].fused and fused_calls(compiled) == (4, 1)


def test_many_classes_do_not_share_a_limit():
    class Norm(nn.Module):
        def forward(self, x):
            return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()

    for number in range(12):
        report = optimize(module := type(f"Norm{number}", (Norm,), {})())
        torch.compile(module, fullgraph=True, backend="eager")(torch.randn(3, 8))
        assert report.calls[""].fused == 1


@expects_bypass
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_change_and_undo_are_obeyed(dynamic):
    stock, model, report = pair(num_hidden_layers=1, use_cache=False)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    trained(compiled)
    stock.model.norm.variance_epsilon = model.model.norm.variance_epsilon = 1.0
    assert_alike(compiled, stock)
    for own in (stock, model):
        own.model.layers[0].mlp.act_fn = nn.Tanh()
    assert_alike(compiled, stock)
    assert "tanh" in report.skipped["model.layers.0.mlp"]
    report.undo()
    assert fused_calls(compiled) == (0, 0)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 16), nn.Linear(16, 101, bias=False)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.mlp(self.table(tokens)))


def loss_of(logits, tokens):
    return F.cross_entropy(logits.view(-1, 101), tokens.view(-1))


def in_autocast(model, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model(tokens), tokens)
    return loss * (torch.ones(1, 1) @ torch.full((1, 1), 1.001)).sum()


def with_a_break(model, tokens):
    logits = model(tokens)
    torch._dynamo.graph_break()
    return loss_of(logits, tokens)


@expects_bypass
@pytest.mark.parametrize(
    ("step", "fuses"),
    [
        (lambda model, tokens: loss_of(model(tokens), tokens), True),
        (in_autocast, True),
        (lambda model, tokens: model(tokens).square().mean(), False),
        (
            lambda model, tokens: (
                loss_of(model(tokens), tokens) + loss_of(model(tokens + 1), tokens)
            ),
            None,
        ),
        (with_a_break, True),
    ],
)
def test_a_compiled_step(step, fuses):
    stock, tokens = Small(), torch.randint(100, (3, 7))
    report = optimize(model := copy.deepcopy(stock))
    compiled = torch.compile(step, fullgraph=step is not with_a_break, backend="aot_eager")
    ours, theirs = compiled(model, tokens), step(stock, tokens)
    ours.backward(), theirs.backward()
    tolerance = 0.02 if step is in_autocast else 1e-5
    assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < tolerance
    assert relative_error(model.table.weight.grad, stock.table.weight.grad) < tolerance
    assert report.calls["mlp"].fused and fuses in (None, report.calls["head"].fused)


def test_the_loss_outside_a_compiled_model_and_any_number_of_tokens():
    report = optimize(model := Small())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    loss_of(compiled(tokens := torch.randint(101, (3, 5))), tokens).backward()
    for length in (9, 300):
        tokens = torch.randint(101, (3, length))
        with torch.compiler.set_stance("fail_on_recompile"):
            ran = ops_run_by(lambda tokens=tokens: loss_of(compiled(tokens), tokens).backward())
        assert ran["cutlass_ops::_logit_terms"] == ran["cutlass_ops::dactivate"] == 1
    assert report.calls["head"] == (3, {}, 0)


@expects_bypass
def test_a_graph_break_inside_an_optimized_module():
    stock, x = Small().mlp, torch.randn(3, 16)
    optimize(model := copy.deepcopy(stock))
    for own in (stock, model):
        own[1].register_forward_hook(torch.compiler.disable(lambda module, inputs, y: 2 * y))
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), stock(x))


@pytest.mark.filterwarnings("error:cutlass_ops")
def test_the_head_fuses_across_a_graph_break_of_the_models_own():
    """GPT-2 has one, where it looks for its loss."""
    stock, model, report = pair("gpt2", num_hidden_layers=1, use_cache=False)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        assert_alike(compiled, stock)
    assert report.calls["lm_head"] == (2, {}, 0)


@expects_bypass
@torch._dynamo.config.patch(compiled_autograd=True)
def test_compiled_autograd():
    Linear(2, 2)  # from here on, a hook sees every module that gets a child
    stock, tokens = Small(), torch.randint(100, (3, 7))
    optimize(model := copy.deepcopy(stock))
    for own in (stock, model):
        step = torch.compile(
            lambda own: loss_of(own(tokens), tokens).backward(), backend="aot_eager"
        )
        step(own)
    torch.testing.assert_close(model.table.weight.grad, stock.table.weight.grad)
