"""`optimize` on Llama 4's experts, whose own code runs every expert on every token."""

import pytest
import torch
import torch.nn.functional as F
from tiny_experts import OURS, assert_same_step, beside, compiled, model_of, part_of, step

from optimized import assert_alike, expects_bypass
from support import ops_run_by

pytest.importorskip("transformers.integrations.moe")
pytestmark = expects_bypass


def llama4():
    return beside(part_of(model_of("llama4_text"), "Moe"))


@pytest.mark.parametrize("top", [1, 3])
@pytest.mark.parametrize("compiles", [False, True])
def test_llama_4_runs_only_the_chosen_experts(top, compiles):
    stock, ours, report = llama4()
    run, x = compiled(ours) if compiles else ours, torch.randn(2, 5, 32)
    run(x)
    stock.router.top_k = ours.router.top_k = top
    assert_same_step(ours, stock, x, run=run)
    assert report.changed == {"": "experts", "shared_expert": "gated_mlp"} and not report.skipped
    assert report.calls[""] == report.calls["shared_expert"] == (2, {}, 0)
    ran = ops_run_by(lambda: step(ours, x, run=run))
    assert not ran["aten::repeat"] and (compiles or ran[OURS] == 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert [own.dtype for own in run(x)] == [own.dtype for own in stock(x)]


def dense_router(self, x):
    return (logits := F.linear(x, self.weight)).sigmoid(), logits


LLAMA_CHANGES = {
    "hook, or are": lambda own, patch: own.experts.register_forward_hook(lambda *it: 2 * it[2]),
    "wrapped": lambda own, patch: setattr(own, "experts", Doubled(own.experts)),
    "router is changed": lambda own, patch: patch(type(own.router), "forward", dense_router),
    "or hooked": lambda own, patch: own.router.register_forward_hook(
        lambda *it: (it[2][0] + 0.5, it[2][1])
    ),
    "a function that it calls": lambda own, patch: patch(F, "sigmoid", torch.tanh),
    "activation": lambda own, patch: setattr(own.experts, "act_fn", torch.nn.Tanh()),
}


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.base_layer = inner

    def forward(self, x):
        return 2 * self.base_layer(x)


# By default Dynamo misses a hook that comes later, on any model.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("reason", LLAMA_CHANGES)
def test_llama_4_runs_its_own_code_after_a_change(reason, compiles, monkeypatch):
    stock, ours, report = llama4()
    run, x = compiled(ours) if compiles else ours, torch.randn(2, 5, 32)
    step(ours, x, run=run)
    for own in (stock, ours):
        LLAMA_CHANGES[reason](own, monkeypatch.setattr)
    assert_same_step(ours, stock, x, run=run)
    assert report.calls[""].fused == 1 and reason in report.skipped[""]


def test_llama_4_fuses_beside_hooks_that_cannot_change_the_choice():
    stock, model, report = beside(model_of("llama4_text"))
    for own in (stock, model):
        layer = part_of(own, "Moe")
        layer.router.register_forward_pre_hook(lambda _, given: -given[0])
        layer.shared_expert.register_forward_hook(lambda *given: 3 * given[2])
    assert_alike(model, stock, output_hidden_states=True, output_router_logits=True)
    assert report.calls["model.layers.0.feed_forward"] == (1, {}, 0)
