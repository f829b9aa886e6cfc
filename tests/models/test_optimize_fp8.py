"""`optimize(fp8=True)` on whole blocks: norms, q, k and v, the gate, residuals and adapters."""

import copy
from functools import partial

import pytest
import torch

from cutlass_ops import configure, optimize
from cutlass_ops._bench.accuracy import fp8_tolerance
from cutlass_ops._patterns import fp8_gain
from optimized import expects_bypass
from support import assert_exact, needs_hopper, ops_run_by, relative_error, tiny_model

PRODUCT, QUANTIZE = "cutlass_ops::_scaled_gemm", "cutlass_ops::_in_blocks"
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def _small_layers_gain_too(monkeypatch, device):
    """But for k and v, which only join q."""
    if device == "cuda":
        needs_hopper()
    monkeypatch.setattr(fp8_gain, "LEAST_USES", 128)
    monkeypatch.setattr(fp8_gain, "LEAST_TOKENS", 100)
    monkeypatch.setattr(fp8_gain, "LEAST_ADAPTED_TOKENS", 100)
    torch.compiler.reset()


def models(family, device, dtype=torch.bfloat16, adapt=lambda model: model, **changes):
    stock = tiny_model(family, initializer_range=0.03, use_cache=False, **SIZES | changes)
    stock = adapt(stock.to(device, dtype))
    model = copy.deepcopy(stock)
    return model, stock, optimize(model, fp8=True)


def tokens_on(device, length=75):
    return torch.randint(3, 101, (2, length), generator=torch.Generator().manual_seed(0)).to(device)


def step(model, tokens, autocast=False):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    return [loss.detach(), *(own.grad for own in model.parameters() if own.requires_grad)]


def assert_near(results, expected, products=8):
    for place, (own, other) in enumerate(zip(results, expected, strict=True)):
        assert own.dtype == other.dtype
        assert relative_error(own, other.double()) < fp8_tolerance(products), place


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "phi3", "cohere"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_has_four_layers(device, family, autocast):
    model, stock, report = models(family, device, torch.float32 if autocast else torch.bfloat16)
    run = partial(step, tokens=tokens_on(device), autocast=autocast)
    assert_near(run(model), run(stock))
    ran = ops_run_by(partial(run, model))
    # Each has three products and reads its input, its gradient and its weight twice. The gate's
    # two weights have a gradient each.
    assert (ran[PRODUCT], ran[QUANTIZE]) == (13, 16)
    assert not any(unfused for _, unfused, _ in report.calls.values())


def test_a_norm_hands_over_its_operand_with_the_same_values(device, monkeypatch):
    model, tokens = models("llama", device)[0], tokens_on(device)
    with torch.profiler.profile(record_shapes=True) as profile:
        results = step(model, tokens)
    shapes = [own.input_shapes for own in profile.events() if own.name == QUANTIZE]
    # With a factor for each token, and a gain.
    assert [own[5:7] for own in shapes].count([[150], [256]]) == 2
    assert (
        ops_run_by(partial(step, model, tokens))["aten::add"]
        == ops_run_by(partial(step, (optimize(plain := copy.deepcopy(model)), plain)[1], tokens))[
            "aten::add"
        ]
    )
    monkeypatch.setattr(fp8_gain, "layer_surely_gains", lambda *_: False)
    check = assert_exact if device == "cuda" else partial(assert_near, products=1)
    check(results, step(model, tokens))


def test_a_norm_that_something_else_reads_has_its_values(device):
    model, stock, _ = models("llama", device)
    seen = []
    for own in (model, stock):
        norm = own.model.layers[0].input_layernorm
        norm.register_forward_hook(lambda _, __, result: seen.append(result))
        step(own, tokens_on(device))
    assert relative_error(seen[0], seen[1].double()) < 0.01


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_bits(device, reentrant):
    model, tokens = models("qwen3", device)[0], tokens_on(device)
    expected = step(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(step(model, tokens), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_layers_stay_fused(device, dynamic):
    model, tokens = models("llama", device)[0], tokens_on(device)
    expected = step(model, tokens)
    model.model.layers[0].compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_near(step(model, tokens), expected, 1)
    ran = ops_run_by(partial(step, model, tokens))
    assert (ran[PRODUCT], ran[QUANTIZE]) == (13, 16)
    with torch.no_grad():
        for length, count in ((75, 4), (9, 0)):
            model(given := tokens_on(device, length))
            ran = ops_run_by(partial(model, given))
            assert (ran[PRODUCT], ran[QUANTIZE]) == (count, 2 * count)


def test_a_token_has_the_same_bits_in_any_batch(device):
    model, tokens = models("llama", device)[0], tokens_on(device)
    mlp, x = model.model.layers[0].mlp, torch.randn(150, 256, device=device).bfloat16()
    with configure(batch_invariant=True), torch.no_grad():
        assert ops_run_by(partial(model, tokens[:1, :1]))[PRODUCT] == 4
        if device == "cuda":
            assert_exact(mlp(x[:3]), mlp(x)[:3])


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"r": 16, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **options))


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "up_proj"]], ids=str)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_frozen_base_runs_in_fp8_under_its_adapters(device, targets, is_first):
    adapt = partial(with_lora, target_modules=targets)
    model, stock, _ = models("llama", device, adapt=adapt if is_first else lambda own: own)
    model, stock = (model, stock) if is_first else (adapt(model), adapt(stock))
    for own in (model, stock):
        own.enable_input_require_grads()
    run = partial(step, tokens=tokens_on(device), autocast=True)
    assert_near(run(model), run(stock))
    ran = ops_run_by(partial(run, model))
    assert ran[PRODUCT] == 8 and ran["cutlass_ops::_adapters_forward"] == (
        4 if targets == "all-linear" else 2
    )
    if targets == "all-linear":
        assert ops_run_by(partial(step, model, tokens_on(device, 9)))[PRODUCT] == 0


def test_dropout_has_the_masks_of_the_16_bit_layers(device):
    model, stock, _ = models(
        "llama", device, adapt=partial(with_lora, lora_dropout=0.3, lora_alpha=64)
    )
    optimize(stock)
    assert_near(*(step(own, tokens_on(device), True) for own in (model, stock)))


@expects_bypass
@pytest.mark.parametrize("change", ["trains", "ragged"])
def test_an_adapted_layer_that_is_reported_in_fp8_runs_in_it(device, change):
    hidden = 320 if change == "ragged" else 384
    model, stock, report = models("llama", device, adapt=with_lora, intermediate_size=hidden)
    run = partial(step, tokens=tokens_on(device), autocast=True)
    run(model)
    for own in (model, stock):
        own.requires_grad_() if change == "trains" else own.enable_input_require_grads()
    assert_near(run(model), run(stock))
    assert ops_run_by(partial(run, model))[PRODUCT] >= 10
    assert sum("FP8" in own for own in report.changed.values()) == 7


def test_a_narrow_k_keeps_its_16_bits_if_it_cannot_join_q(device):
    model = tiny_model("llama", **SIZES).to(device, torch.bfloat16)
    skipped = optimize(model, fp8=True, attention=False).skipped
    assert "too small" in skipped["model.layers.0.self_attn.k_proj"]


def test_compiled_graphs_follow_batch_invariance_under_autocast(device):
    model = torch.nn.Sequential(torch.nn.RMSNorm(256), torch.nn.Linear(256, 256)).to(device)
    optimize(model, fp8=True, loss=False)
    compiled, x = torch.compile(model, backend="aot_eager"), torch.randn(150, 256, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert ops_run_by(partial(compiled, x[:8]))[PRODUCT] == 0
        with configure(batch_invariant=True):
            assert ops_run_by(partial(compiled, x[:8]))[PRODUCT] == 1
            assert_exact(compiled(x[:8]), compiled(x)[:8])
