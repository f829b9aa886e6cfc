"""`optimize` on tiny models of transformers, against the same models as they were."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch

from cutlass_ops import optimize
from cutlass_ops._models import probe
from optimized import (
    BYPASS,
    DENSE,
    OTHERS,
    assert_alike,
    batch,
    expects_bypass,
    fused_calls,
    pair,
    trained,
)
from support import (
    HAS_TORCHSCRIPT,
    assert_exact,
    needs_hopper,
    ops_run_by,
    relative_error,
    run_python,
    tiny_model,
)

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.mark.parametrize("family", DENSE | OTHERS)
def test_a_model_keeps_its_loss_gradients_and_state(family):
    stock, model, report = pair(family)
    assert_alike(model, stock)
    assert_exact(model.state_dict(), stock.state_dict())
    assert report.changed["lm_head"] == "linear_cross_entropy" and fused_calls(model)[1] == 1
    if family in DENSE:
        assert not report.skipped and "rms_norm" in report.changed.values()
        assert fused_calls(model)[0] == 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_before(device, family, autocast):
    stock, model, _ = pair(family, device)
    # Weights that bfloat16 holds, so that all the error is the arithmetic's.
    stock, model = stock.bfloat16().float(), model.bfloat16().float()
    exact = torch.cat([own.flatten() for own in trained(stock)[1:]]).double()

    def error(own):
        if autocast:
            own.forward = torch.autocast(device, torch.bfloat16)(own.forward)
        grads = trained(own if autocast else own.bfloat16())[1:]
        assert {grad.dtype for grad in grads} == {torch.float32 if autocast else torch.bfloat16}
        return relative_error(torch.cat([grad.flatten() for grad in grads]), exact)

    assert error(model) < 1.5 * error(stock)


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


@expects_bypass
@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("targets", "calls"), [(["q_proj"], (2, 1)), (["up_proj"], (2, 1)), (["lm_head"], (2, 0))]
)
def test_lora(targets, calls, lora_first):
    def adapted(own):
        torch.manual_seed(2)
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(own, config)

    stock, model = adapted(tiny_model("llama")), tiny_model("llama")
    if lora_first:
        report = optimize(model := adapted(model))
    else:
        report = optimize(model)
        model = adapted(model)
    assert_alike(model, stock)
    assert fused_calls(model) == calls
    listed = list(report.changed.values())
    assert (listed.count("gated_mlp"), listed.count("linear_cross_entropy")) == calls
    assert listed.count("linear with LoRA") == 2 * (targets != ["lm_head"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    stock, model, _ = pair(device=device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(model, stock)
    assert fused_calls(model) == (4, 1)


def test_a_head_that_is_replaced_to_resize_the_vocabulary():
    stock, model, report = pair()
    for own in (stock, model):
        torch.manual_seed(3)
        own.resize_token_embeddings(120, mean_resizing=False)
    assert_alike(model, stock)
    assert fused_calls(model) == (2, 1)
    report.undo()
    assert type(model.lm_head) is torch.nn.Linear


def test_copies_undo_and_a_second_call():
    stock, model, report = pair()
    twin, unpickled = copy.deepcopy(model), pickle.loads(pickled := pickle.dumps(model))
    assert not (again := optimize(model)).changed and "already" in again.skipped["lm_head"]
    assert "model.layers.*.mlp (2): gated_mlp" in str(report)
    report.undo()
    assert [type(own) for own in model.modules()] == [type(own) for own in stock.modules()]
    model.lm_head.weight.data.zero_()
    assert (fused_calls(model), fused_calls(twin)) == ((0, 0), (2, 1))
    assert_alike(twin, stock)
    assert_alike(unpickled, stock)
    assert fused_calls(unpickled) == (0, 0) and b"cutlass_ops" not in pickled
    assert not optimize(unpickled).skipped and fused_calls(unpickled) == (2, 1)


def test_a_forward_that_is_only_the_classs_own_is_no_obstacle():
    """Such an attribute is in the pickles of the first release."""
    model = tiny_model("llama")
    model.lm_head.forward = model.lm_head.forward
    assert not optimize(model).skipped and fused_calls(model) == (2, 1)


@pytest.mark.parametrize("duplicate", [copy.copy, torch.nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_or_a_replica_runs_its_own_weights(duplicate):
    def replica(module):
        twin = duplicate(module)
        twin._modules = {name: replica(child) for name, child in module._modules.items()}
        twin._parameters = {}
        for name, own in module._parameters.items():
            setattr(twin, name, own if own is None else 1.5 * own)
        return twin

    stock, model, _ = pair()
    losses = []
    for own in (stock, model):
        ran = ops_run_by(lambda own=own: losses.append(replica(own)(**batch()).loss))
    torch.testing.assert_close(*losses)
    assert not losses[1].isclose(model(**batch()).loss)
    assert (ran["cutlass_ops::gate"], ran["cutlass_ops::_logit_terms"]) == (2, 1)


@pytest.mark.gpu
def test_data_parallel():
    stock, model, _ = pair(device="cuda")
    grads = []
    for own in (stock, model):
        torch.nn.DataParallel(own, [0, 0])(**batch("cuda"), use_cache=False).loss.sum().backward()
        grads.append([weight.grad for weight in own.parameters()])
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_dropped_model_is_freed_at_once(family):
    trained(pair(family)[1])  # The first imports keep their callers' frames.
    gc.collect()
    gc.disable()
    try:
        model, report = pair(family, output_router_logits=False)[1:]
        trained(model)
        memory = [weakref.ref(own.untyped_storage()) for own in model.parameters()]
        del model
        assert not any(own() for own in memory) and report.calls["lm_head"].fused == 1
    finally:
        gc.enable()
    report.undo()


def test_an_error_midway_leaves_the_model_as_it_was(monkeypatch):
    model = tiny_model("llama").eval()
    before = [(type(own), set(vars(own)), own.training) for own in model.modules()]
    monkeypatch.setattr(probe, "methods_of", lambda module: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimize(model)
    assert [(type(own), set(vars(own)), own.training) for own in model.modules()] == before


def test_tracing_and_export_see_the_stock_modules():
    layer, x = pair()[1].model.layers[0], torch.randn(3, 32)
    both = torch.nn.Sequential(layer.input_layernorm, layer.mlp)
    exported = [torch.export.export(both, (x,), strict=own).module() for own in (False, True)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", BYPASS)
        scripts = [torch.jit.trace(both, x)] if HAS_TORCHSCRIPT else []
        for traced in (torch.fx.symbolic_trace(both), *scripts, *exported):
            torch.testing.assert_close(traced(x), both(x))


def test_a_model_that_is_built_on_the_meta_device():
    stock = tiny_model("llama")
    with torch.device("meta"):
        model = type(stock)(stock.config)
        report = optimize(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb
    assert not report.skipped and fused_calls(model) == (2, 1)


def test_the_report_counts_calls_and_warns_once():
    _, model, report = pair()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", BYPASS)
        trained(model)
        model.eval()(**batch())
    assert report.calls["model.norm"] == (2, {}, 0)
    assert report.calls["lm_head"] == (1, {"it is not in training mode": 1}, 0)
    hooks = [own.mlp.up_proj.register_forward_hook(lambda *_: None) for own in model.model.layers]
    with pytest.warns(UserWarning, match="mlp trains without gated_mlp, since up_proj has") as seen:
        trained(model.train()), trained(model)
    assert len(seen) == 1
    assert report.calls["model.layers.1.mlp"] == (2, {"up_proj has a hook": 2}, 0)
    assert report.skipped["model.layers.1.mlp"] == "up_proj has a hook"
    assert "model.layers.*.mlp: 4 fused; 4 unfused, since up_proj has a hook" in str(report)
    for hook in hooks:
        hook.remove()
    trained(model)
    assert not report.skipped and report.changed["model.layers.1.mlp"] == "gated_mlp"


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_trainer_that_goes_around_the_head_is_reported(checkpoints):
    _, model, report = pair()
    if checkpoints:
        model.gradient_checkpointing_enable()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", BYPASS)
        trained(model)
    with pytest.warns(UserWarning, match="lm_head trains without") as seen:
        for _ in range(3):
            hidden = model.model(batch()["input_ids"]).last_hidden_state
            (hidden @ model.lm_head.weight.T).sum().backward()
    assert len(seen) == 1 and "did not call it" in report.skipped["lm_head"]
    assert list(report.calls["lm_head"].unfused.values()) == [2]


def test_a_module_that_is_replaced_later_is_reported():
    stock, model, report = pair()
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp.forward = stock.model.layers[0].mlp, lambda x: x
    with pytest.warns(UserWarning, match="trains without gated_mlp") as seen:
        trained(model)
    assert len(seen) == 1 and report.skipped == {
        "model.layers.0.mlp": "its module has been replaced",
        "model.layers.1.mlp": "another tool has replaced its forward",
    }


@pytest.mark.filterwarnings("error:cutlass_ops")
def test_a_trained_copy_of_the_head_and_a_frozen_model_give_no_warning():
    model = pair()[1]
    copy.deepcopy(model).requires_grad_(False)(**batch()).logits.sum()
    config = peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config)
    assert [fused_calls(model) for _ in range(2)] == [(2, 1)] * 2


def test_what_is_not_known_is_skipped_with_its_reason():
    assert "it computes linear, mish, linear, mul, linear" in str(pair(hidden_act="mish")[2])
    assert "model.decoder.layers.0" in optimize(tiny_model("opt")).skipped
    model = tiny_model("llama")
    model.model.norm.forward = lambda x: x
    report = optimize(model, mlp=False)
    assert report.skipped == {"model.norm": "another tool has replaced its forward"}
    assert "gated_mlp" not in report.changed.values()
    assert not optimize(
        tiny_model("llama"), mlp=False, loss=False, norms=False, attention=False, lora=False
    ).changed
    with pytest.raises(TypeError, match="not OrderedDict"):
        optimize(model.state_dict())


@expects_bypass
@pytest.mark.parametrize("optimize_first", [False, True])
@pytest.mark.parametrize("kind", ["sparse", "quantized"])
def test_weights_that_only_torch_can_multiply(kind, optimize_first):
    stock, model = tiny_model("llama"), tiny_model("llama")
    report = optimize(model) if optimize_first else None
    for own in (stock, model):
        if kind == "quantized":
            ao = pytest.importorskip("torchao.quantization")
            ao.quantize_(own, ao.Int8WeightOnlyConfig(set_inductor_config=False))
        else:
            for layer in (own.lm_head, own.model.layers[0].mlp.up_proj):
                layer.weight = torch.nn.Parameter(layer.weight.detach().to_sparse(), False)
    report = report or optimize(model)
    torch.testing.assert_close(model(**batch()).loss, stock(**batch()).loss)
    assert {"lm_head", "model.layers.0.mlp"} <= report.skipped.keys()


def test_offloaded_weights():
    stock, model, _ = pair()
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    with torch.no_grad():
        ours, theirs = model(**batch()), stock(**batch())
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits))


def test_it_needs_no_transformers():
    run_python(
        """
        import sys, torch, cutlass_ops
        layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
        report = cutlass_ops.optimize(model := torch.nn.Sequential(*layers))
        model(torch.randn(3, 8))
        assert report.calls[""].fused == 1 and "transformers" not in sys.modules
        """
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
def test_on_another_gpu_torch_multiplies(dtype, monkeypatch):
    needs_hopper()
    exact = torch.cat([own.flatten() for own in trained(pair(device="cuda")[0])[1:]]).double()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (10, 0))
    stock, model, report = pair(device="cuda")
    assert "torch's products are likely faster" in report.skipped["model.layers.0.mlp"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", BYPASS)
        ran = ops_run_by(lambda: trained(model.to(dtype)))
    assert not any("gemm" in name or "_product" in name for name in ran if "cutlass_ops" in name)
    assert report.calls["lm_head"].by_torch == (dtype != torch.float16)
    ours, theirs = (
        relative_error(torch.cat([grad.flatten() for grad in trained(own)[1:]]), exact)
        for own in (model, stock.to(dtype))
    )
    assert ours < 1.5 * theirs + 1e-5
