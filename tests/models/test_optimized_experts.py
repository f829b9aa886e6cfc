"""`optimize` on tiny mixtures of experts."""

import pickle

import pytest
import torch

from cutlass_ops import optimize
from optimized import assert_alike, batch, expects_bypass, pair, trained
from support import needs_hopper, ops_run_by, relative_error, tiny_model

MOE = pytest.importorskip("transformers.integrations.moe")
pytestmark = expects_bypass

ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "moe_intermediate_size": 16}
FAMILIES = {
    **{family: {} for family in ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe")},
    "deepseek_v3": ROUTED | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
}


def fused_layers(model):
    return ops_run_by(lambda: trained(model))["cutlass_ops::grouped_gate"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_keeps_its_loss_and_gradients(family):
    stock, model, report = pair(family, **FAMILIES[family])
    assert_alike(model, stock)
    assert list(report.changed.values()).count("experts") == fused_layers(model) == 2
    report.undo()
    assert fused_layers(model) == 0
    optimize(model, experts=False)
    assert fused_layers(model) == 0


@pytest.mark.parametrize("name", ["silu", "swish", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_each_activation(name):
    stock, model, _ = pair("mixtral", hidden_act=name)
    assert_alike(model, stock)
    assert fused_layers(model) == 2


def test_experts_with_a_norm_of_their_own_are_skipped():
    model = tiny_model("mixtral")
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    report = optimize(model)
    assert "a norm after each expert" in report.skipped["model.layers.0.mlp.experts"]
    assert report.changed["model.layers.1.mlp.experts"] == "experts"


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu_it_takes_16_bit_layers(autocast):
    """Every token takes every expert, so that no rounding changes the routing."""
    needs_hopper()
    stock, model, _ = pair("qwen3_moe", "cuda", num_experts_per_tok=4)
    assert fused_layers(model) == 0
    exact = torch.cat([own.flatten() for own in trained(stock)[1:]]).double()
    if autocast:
        model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    ours, theirs = (
        relative_error(torch.cat([grad.flatten() for grad in trained(own)[1:]]), exact)
        for own in (model if autocast else model.bfloat16(), stock.bfloat16())
    )
    assert ours < 1.5 * theirs and fused_layers(model) == 2


def test_compile_with_no_break(device):
    _, model, _ = pair("mixtral", device, output_router_logits=False)
    layer = model.bfloat16().model.layers[0].mlp
    x = torch.randn(2, 9, 32, device=device).bfloat16()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), layer(x))
    assert ops_run_by(lambda: compiled(x))["cutlass_ops::grouped_gate"] == 1


def test_generate_pickle_and_checkpointing():
    stock, model, _ = pair("olmoe", output_router_logits=False)
    prompt, options = batch()["input_ids"], {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(own.eval().generate(prompt, **options) for own in (model, stock)))
    assert b"cutlass_ops" not in pickle.dumps(model.config)
    assert fused_layers(pickle.loads(pickle.dumps(model))) == 0
    model.train().gradient_checkpointing_enable()
    assert_alike(model, stock.train())
    assert fused_layers(model) == 4


def test_it_is_registered_with_transformers_and_yields_to_another_choice():
    stock, model, _ = pair("mixtral")
    model.set_experts_implementation("eager")
    assert fused_layers(model) == 0
    stock.set_experts_implementation("cutlass_ops")
    assert fused_layers(stock) == 2
    assert_alike(stock, model)


def test_a_hook_on_the_activation_still_runs():
    _, model, _ = pair("mixtral")
    seen = []
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: seen.append(1))
    assert fused_layers(model) == 1 and seen


def test_another_activation_is_skipped_and_reported():
    _, model, report = pair("mixtral", hidden_act="tanh")
    assert "activation is not known" in report.skipped["model.layers.0.mlp.experts"]
    model.set_experts_implementation("cutlass_ops")
    with pytest.raises(RuntimeError, match="cannot run MixtralExperts: its gate or its activation"):
        trained(model)


def test_a_gated_mlp_that_is_named_experts_stays_one():
    module = type("SharedExperts", (type(tiny_model("llama").model.layers[0].mlp),), {})
    assert optimize(module(tiny_model("llama").config)).changed == {"": "gated_mlp"}


def doubled(function):
    return lambda *given, **options: 2 * function(*given, **options)


CHANGES = {
    "activation": lambda layer, patch: setattr(layer, "act_fn", torch.nn.ReLU()),
    "function": lambda layer, patch: patch(torch.nn.functional, "silu", torch.tanh),
    "gate": lambda layer, patch: setattr(layer, "_apply_gate", lambda h: h.chunk(2, -1)[0]),
    "helper": lambda layer, patch: patch(MOE, "_grouped_linear", doubled(MOE._grouped_linear)),
    "implementation": lambda layer, patch: MOE.ALL_EXPERTS_FUNCTIONS.__setitem__(
        "grouped_mm", doubled(MOE.grouped_mm_experts_forward)
    ),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_obeyed(name, compiled, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(MOE.ALL_EXPERTS_FUNCTIONS, "_local_mapping", {})
    models = pair("mixtral", experts_implementation="grouped_mm")[:2]
    stock, ours = (own.bfloat16().model.layers[0].mlp for own in models)
    run, x = torch.compile(ours, backend="aot_eager") if compiled else ours, torch.randn(2, 9, 32)
    before = run(x := x.bfloat16())
    for own in (stock, ours):
        CHANGES[name](own.experts, monkeypatch.setattr)
    assert relative_error(run(x), stock(x)) < 0.03 < relative_error(before, stock(x))


def test_experts_with_fewer_flags_as_in_transformers_5_0():
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        del layer.mlp.experts.has_gate, layer.mlp.experts.is_concatenated
    optimize(model)
    assert fused_layers(model) == 2
