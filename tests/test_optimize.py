"""`optimize` on tiny models of transformers, against the same models as they were."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops import optimize
from support import assert_exact, ops_run_by, relative_error, tiny_model

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
DENSE = {
    **{family: {} for family in ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma")},
    **{family: {} for family in ("olmo2", "olmo3", "smollm3")},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gemma3_text": {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 3.0},
}
OTHERS = {
    "gpt2": {},
    "cohere": {},
    "cohere2": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "olmoe": EXPERTS | {"num_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen2_moe": EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 8, "kv_lora_rank": 8},
}


def pair(family="llama", device="cpu", **changes):
    stock = tiny_model(family, **(DENSE | OTHERS).get(family, {}) | changes).to(device)
    model = copy.deepcopy(stock)
    return stock, model, optimize(model)


def batch(device="cpu"):
    tokens = torch.randint(3, 101, (4, 12), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def trained(model, **more):
    model.zero_grad()
    loss = model(**batch(next(model.parameters()).device), **more).loss
    loss.backward()
    return [loss.detach(), *(own.grad for own in model.parameters() if own.requires_grad)]


def assert_alike(model, stock, **more):
    torch.testing.assert_close(trained(model, **more), trained(stock, **more), atol=2e-5, rtol=1e-4)


def fused_calls(model):
    """Of the MLPs, and of the loss."""
    ran = ops_run_by(lambda: trained(model))
    return ran["cutlass_ops::_gated"], ran["cutlass_ops::_logit_terms"]


@pytest.mark.parametrize("family", DENSE | OTHERS)
def test_a_model_keeps_its_loss_gradients_and_state(family):
    stock, model, report = pair(family)
    assert_alike(model, stock)
    assert_exact(model.state_dict(), stock.state_dict())
    assert report.changed[""] == "linear_cross_entropy" and fused_calls(model)[1] == 1
    if family in DENSE:
        assert not report.skipped and "rms_norm" in report.changed.values()
        assert fused_calls(model)[0] == 2


def test_gemma_3_with_vision():
    text = tiny_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).train()
    optimize(model := copy.deepcopy(stock))
    assert_alike(model, stock, token_type_ids=torch.zeros(4, 12, dtype=torch.long))
    assert model(**batch(), token_type_ids=torch.zeros(4, 12, dtype=torch.long)).logits is None


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_before(device, family, autocast):
    stock, model, _ = pair(family, device)
    exact = torch.cat([own.flatten() for own in trained(stock)[1:]]).double()

    def error(own):
        if autocast:
            own.forward = torch.autocast(device, torch.bfloat16)(own.forward)
        grads = trained(own if autocast else own.bfloat16())[1:]
        assert {grad.dtype for grad in grads} == {torch.float32 if autocast else torch.bfloat16}
        return relative_error(torch.cat([grad.flatten() for grad in grads]), exact)

    assert error(model) < 1.5 * error(stock)


def test_only_a_training_call_with_labels_loses_its_logits():
    stock, model, _ = pair()
    inputs = batch()
    expected = stock(**inputs)
    assert model(**inputs).logits is None and "logits" not in model(**inputs)
    loss, logits, *_ = model(inputs["input_ids"], *[None] * 4, inputs["labels"], return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, expected.loss)
    torch.testing.assert_close(model(inputs["input_ids"]).logits, expected.logits)
    torch.testing.assert_close(model.eval()(**inputs).logits, expected.logits)
    assert "" not in optimize(stock, loss=False).changed
    torch.testing.assert_close(stock(**inputs).logits, expected.logits)


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": torch.arange(48).view(4, 12), "ignore_index": 5},
    ],
    ids=str,
)
def test_the_arguments_of_the_loss(more):
    stock, model, _ = pair()
    assert_alike(model, stock, **more)


def test_trainer_accumulates_and_evaluates(device, tmp_path):
    stock, model, report = pair()
    rows = [dict(zip(batch(), own, strict=True)) for own in zip(*batch().values(), strict=True)] * 4

    def history(own):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
            logging_steps=1, eval_strategy="steps", eval_steps=2, learning_rate=1e-2,
            save_strategy="no", report_to=[], use_cpu=device == "cpu", disable_tqdm=True,
            bf16=device == "cuda",
        )  # fmt: skip
        trainer = transformers.Trainer(
            own, arguments, train_dataset=rows, eval_dataset=rows,
            compute_metrics=lambda found: {"spread": float(found.predictions.std())},
        )  # fmt: skip
        ran = ops_run_by(trainer.train)
        keys = "loss", "grad_norm", "eval_loss", "eval_spread"
        log = [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]
        return log, ran["cutlass_ops::_logit_terms"]

    (ours, calls), (theirs, _) = history(model), history(stock)
    assert calls == 8 and len(ours) == 12
    assert ours == pytest.approx(theirs, rel=1e-3 if device == "cpu" else 0.03)
    report.undo()
    assert fused_calls(model.train()) == (0, 0)


def test_generate_and_save_pretrained(device, tmp_path):
    stock, model, _ = pair(device=device)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    options = {"input_ids": batch(device)["input_ids"], "max_new_tokens": 5, "do_sample": False}
    assert_exact(model.eval().generate(**options), stock.eval().generate(**options))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert_exact(loaded.state_dict(), stock.state_dict())


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("targets", "calls"), [(["q_proj"], (2, 1)), (["up_proj"], (0, 1)), (["lm_head"], (2, 0))]
)
def test_lora(targets, calls, lora_first):
    def adapted(own):
        torch.manual_seed(2)
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(own, config)

    stock, model = adapted(tiny_model("llama")), tiny_model("llama")
    if lora_first:
        report = optimize(model := adapted(model))
        assert ("peft" in str(report)) == (calls != (2, 1))
    else:
        optimize(model)
        model = adapted(model)
    assert_alike(model, stock)
    assert fused_calls(model) == calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    stock, model, _ = pair(device=device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(model, stock)
    assert fused_calls(model) == (4, 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_compile(device, family):
    torch.compiler.reset()
    stock, model, _ = pair(family, device, num_hidden_layers=1, use_cache=False)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_alike(compiled, stock)
    assert fused_calls(compiled) == (1, 1)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("lm_head", (2, 0)),
        ("model.layers.0.mlp.act_fn", (1, 1)),
        ("model.layers.0.mlp.up_proj", (1, 1)),
    ],
)
def test_a_hook_that_is_added_later_runs(name, calls):
    stock, model, _ = pair()
    for own in (stock, model):
        own.get_submodule(name).register_forward_hook(lambda module, inputs, result: 2 * result)
    assert_alike(model, stock)
    assert fused_calls(model) == calls


def test_a_loss_function_or_a_vocabulary_that_changes_later():
    stock, model, _ = pair()
    for own in (stock, model):
        torch.manual_seed(3)
        own.resize_token_embeddings(120, mean_resizing=False)
    assert_alike(model, stock)
    assert fused_calls(model) == (2, 1)
    stock.loss_function = model.loss_function = lambda logits, **others: logits.square().mean()
    assert_alike(model, stock)


def test_copies_undo_and_a_second_call():
    stock, model, report = pair()
    twin, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert not (again := optimize(model)).changed and "already" in again.skipped[""]
    assert "model.layers.*.mlp (2): gated_mlp" in str(report)
    report.undo()
    model.lm_head.weight.data.zero_()
    assert (fused_calls(model), fused_calls(twin)) == ((0, 0), (2, 1))
    assert_alike(twin, stock)
    assert_alike(unpickled, stock)
    assert fused_calls(unpickled) == (0, 0)
    assert not optimize(unpickled).skipped and fused_calls(unpickled) == (2, 1)


def doubled(function):
    return functools.wraps(function)(lambda *given, **options: 2 * function(*given, **options))


def with_z_loss(original):
    @functools.wraps(original)
    def forward(self, *given, **options):
        output = original(self, *given, **options)
        output.loss += output.logits.logsumexp(-1).square().mean()
        return output

    return forward


@pytest.mark.parametrize("optimize_first", [False, True])
@pytest.mark.parametrize("changed", ["loss", "forward", "eps"])
def test_a_change_under_the_old_name_is_obeyed(changed, optimize_first, monkeypatch):
    stock, model = tiny_model("llama"), tiny_model("llama")
    if optimize_first:
        optimize(model)
    if changed == "forward":
        monkeypatch.setattr(type(model), "forward", with_z_loss(type(model).forward))
    elif changed == "loss":
        stock.loss_function = model.loss_function = doubled(model.loss_function)
    else:
        stock.model.norm.variance_epsilon = model.model.norm.variance_epsilon = 1.0
    optimize(model)
    assert_alike(model, stock)


def test_tracing_sees_the_stock_modules():
    layer, x = pair()[1].model.layers[0], torch.randn(3, 32)
    both = torch.nn.Sequential(layer.input_layernorm, layer.mlp)
    for traced in (torch.fx.symbolic_trace(both), torch.jit.trace(both, x)):
        torch.testing.assert_close(traced(x), both(x))


NO_AUTOCAST = torch.autocast("cpu", enabled=False)


class OwnMLP(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.w1, self.w2, self.w3 = (torch.nn.Linear(8, 8, bias=False) for _ in range(3))
        self.function, self.seen = function, []

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: m.w2(m.w3(x) * F.gelu(m.w1(x))), None),
        (
            lambda m, x: m.w2(F.silu(m.w1(x).clamp(max=7)) * m.w3(x)),
            "it computes w2(mul(silu(clamp",
        ),
        (lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)) * 2, "it computes"),
        (lambda m, x: F.dropout(m.w2(F.silu(m.w1(x)) * m.w3(x)), 0, m.training), "in training"),
        (lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)) if x.sum() > 0 else x, "cannot be traced"),
        (lambda m, x: (x.mul_(1), m.w2(F.silu(m.w1(x)) * m.w3(x)))[1], "side effects"),
        (lambda m, x: m.w2(F.silu(m.w1(m.seen.append(x) or x)) * m.w3(x)), "side effects"),
        (lambda m, x: m.w2(F.silu(m.w1(setattr(m, "x", x) or x)) * m.w3(x)), "side effects"),
        (lambda m, x: m.w2(F.silu(torch.no_grad()(m.w1.__call__)(x)) * m.w3(x)), "switches"),
        (lambda m, x: m.w2(F.silu(NO_AUTOCAST(m.w1.__call__)(x)) * m.w3(x)), "switches"),
    ],
)
def test_an_mlp_is_known_by_its_math(function, reason):
    module, x = OwnMLP(function), torch.randn(3, 8)
    expected, report = module(x), optimize(module)
    assert len(module.seen) <= 1
    assert reason in report.skipped[""] if reason else report.changed == {"": "gated_mlp"}
    torch.testing.assert_close(module(x), expected)


def test_what_is_not_known_is_skipped_with_its_reason():
    assert "gate_proj has a bias" in str(pair(mlp_bias=True)[2])
    assert "it computes down_proj(mul(mish" in str(pair(hidden_act="mish")[2])
    assert "not known" in pair("stablelm")[2].skipped[""]
    assert "transformer.h.*.mlp (2)" in str(pair("gpt2")[2])
    model = tiny_model("llama")
    model.model.norm.forward = lambda x: x
    report = optimize(model, mlp=False)
    assert report.skipped == {"model.norm": "another tool has replaced its forward"}
    assert "gated_mlp" not in report.changed.values()
    with pytest.raises(TypeError, match="not OrderedDict"):
        optimize(model.state_dict())
