"""A whole decoder layer of each family fuses, and trains as the stock one does."""

import copy
from types import MethodType

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from cutlass_ops import configure, optimize
from cutlass_ops._bench import gpu_time
from optimized import assert_alike, batch, pair, trained
from support import needs_hopper, never_waiting, ops_run_by, relative_error

SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 192, "use_cache": False}
NO_LOGITS = {"output_router_logits": False}
FAMILIES = {
    **{
        own: (own, {})
        for own in ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3"]
    },
    **{own: (own, {}) for own in ["olmo", "olmo2", "glm", "glm4", "cohere", "cohere2"]},
    **{own: (own, NO_LOGITS) for own in ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe"]},
    "granite": ("granite", {"residual_multiplier": 0.3}),
    "partial rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "biases and one kv head": ("qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
    "clipped": ("olmo", {"clip_qkv": 2.0}),
    "a gain for each head": ("cohere", {"use_qk_norm": True}),
    "a layer with no rope": ("smollm3", {"no_rope_layers": [1, 0]}),
    "yarn": (
        "llama",
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3}},
    ),
    "eager attention": ("qwen3", {"attn_implementation": "eager"}),
}


def blocks(name="llama", device="cpu", **changes):
    family, own = FAMILIES[name]
    return pair(family, device, **SIZES | own | changes)


def assert_fused(model, report, **more):
    ran = ops_run_by(lambda: trained(model, **more))
    # Before transformers 5, a block asks for the type of its experts' result.
    has_old_experts = any(".experts.0" in own for own in report.changed)
    parts = ("self_attn", "norm") if has_old_experts else ("self_attn", "norm", "layers.0")
    assert not [own for own in report.skipped if own.endswith(parts)], report
    assert ran["cutlass_ops::_heads_forward"] == ran["cutlass_ops::_heads_backward"] >= 2
    return ran


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    stock, model, report = blocks(name)
    assert_alike(model, stock)
    ran = assert_fused(model, report)
    assert ran["cutlass_ops::_projections"] == 2 * (FAMILIES[name][0] != "phi3")
    assert not ran["NegBackward0"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_gradient_is_within_twice_eagers_error(name, mode):
    needs_hopper()
    # Each token takes all the experts, so that a rounding changes no choice.
    stock, model, _ = blocks(name, "cuda", initializer_range=0.05, num_experts_per_tok=4)
    dtype = torch.float32 if mode == "autocast" else getattr(torch, mode)
    wide = copy.deepcopy(stock.to(dtype)).double()
    if hasattr(wide, "set_experts_implementation") and hasattr(wide.model.layers[0].mlp, "experts"):
        for own in (wide, stock):
            own.set_experts_implementation("eager")
    tokens = torch.randint(3, 101, (4, 128), device="cuda")

    def run(own):
        own.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
            logits = own(tokens).logits
        (
            logits.double().logsumexp(-1) - logits.gather(2, tokens[..., None])[..., 0]
        ).sum().backward()
        return {"logits": logits} | {key: weight.grad for key, weight in own.named_parameters()}

    exact, theirs = run(wide), run(stock)
    ran = ops_run_by(lambda: run(model.to(dtype)))
    assert ran["cutlass_ops::_heads_backward"] >= 2 and ran["cutlass_ops::_norm_backward"] >= 3
    for key, own in run(model).items():
        assert relative_error(own, exact[key]) <= 2 * relative_error(theirs[key], exact[key]), key


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "most"), [("llama", 24), ("qwen3", 25), ("gemma3_text", 31), ("cohere", 22)]
)
def test_kernels_that_a_layer_launches(name, most):
    needs_hopper()
    counts = []
    tokens = torch.randint(3, 101, (2, 2048), device="cuda")
    for layers in (1, 2):
        sizes = {
            "hidden_size": 2048,
            "head_dim": 128,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        }
        model = blocks(name, "cuda", num_hidden_layers=layers, **sizes, intermediate_size=4096)[
            1
        ].bfloat16()

        def step(model=model):
            model.zero_grad()
            model(tokens, labels=tokens).loss.backward()

        step()
        kernels = [
            own
            for own, *_ in gpu_time.kernels_of(step)
            if gpu_time.kind_of(own) != "attention" and "Memset" not in own
        ]
        counts.append(len(kernels))
    assert counts[1] - counts[0] <= most


@pytest.mark.parametrize("name", ["qwen3", "glm", "partial rotary"])
def test_packed_positions_that_differ_between_rows(device, name):
    stock, model, report = blocks(name, device)
    for positions in (torch.arange(48).view(4, 12) % 7, torch.arange(12)[None] % 5):
        assert_alike(model, stock, position_ids=positions.to(device))
        assert_fused(model, report, position_ids=positions.to(device))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "glm"])
def test_prefill_and_then_one_token_from_the_cache(device, name):
    stock, model, report = blocks(name, device, use_cache=True)
    tokens = batch(device)["input_ids"]
    with torch.no_grad():
        cache = model.eval()(tokens[:, :-1]).past_key_values
        last = model(tokens[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(last, stock.eval()(tokens).logits[:, -1:], atol=1e-4, rtol=1e-4)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    for cache in (None, "static"):
        options = {
            "max_new_tokens": 40,
            "do_sample": False,
            "eos_token_id": None,
            "cache_implementation": cache,
        }
        ours, theirs = (
            own.generate(tokens, attention_mask=mask, disable_compile=True, **options)
            for own in (model, stock)
        )
        assert torch.equal(ours, theirs)
    assert not report.calls["model.layers.1"].unfused


def test_the_cache_has_the_stock_dtypes_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        theirs, ours = (
            own(**batch(device)).past_key_values.layers[0]
            for own in blocks("qwen3", device, use_cache=True)[:2]
        )
    assert (ours.keys.dtype, ours.values.dtype) == (theirs.keys.dtype, theirs.values.dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    stock, model, report = blocks("qwen3", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(model, stock)
    ran = ops_run_by(lambda: trained(model))
    assert ran["cutlass_ops::_heads_forward"] == 2 * ran["cutlass_ops::_heads_backward"] > 0
    assert not report.skipped


def test_counts_that_change_with_each_batch_need_no_new_trace():
    stock, model, report = blocks()
    for count in range(1, 40):
        model(**batch(), num_items_in_batch=count, max_length_q=count)
    assert not report.calls["model.layers.0"].unfused
    assert_alike(model, stock, num_items_in_batch=7)


@pytest.mark.parametrize("off", ["attention", "norms", "mlp"])
def test_each_part_can_be_left(off):
    stock, model, report = blocks("qwen3")
    report.undo()
    optimize(model, **{off: False})
    assert_alike(model, stock)
    ran = ops_run_by(lambda: trained(model))
    found = {
        own: ran[f"cutlass_ops::{op}"] > 0
        for own, op in [("attention", "_heads"), ("norms", "_norm"), ("mlp", "_mlp")]
    }
    assert found == {own: own != off for own in found}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "glm", "cohere", "granite", "olmo2", "phi3"])
def test_compiled_layers_fuse_the_same(device, name, dynamic):
    torch.compiler.reset()
    stock, model, report = blocks(name, device, num_hidden_layers=1)
    eagerly = ops_run_by(lambda: trained(model))
    backend = CompileCounterWithBackend(
        "inductor" if device == "cuda" and name == "qwen3" else "aot_eager"
    )
    model.model.layers[0].compile(fullgraph=True, dynamic=dynamic, backend=backend)
    assert_alike(model, stock)
    ran = ops_run_by(lambda: trained(model))
    passes = [
        f"cutlass_ops::_{op}_{way}" for op in ("norm", "heads") for way in ("forward", "backward")
    ]
    assert [ran[own] for own in passes] == [eagerly[own] for own in passes] and not report.skipped
    if dynamic:
        graphs = backend.frame_count
        tokens = torch.randint(3, 101, (3, 17), device=device)
        torch.testing.assert_close(
            model(tokens, labels=tokens).loss, stock(tokens, labels=tokens).loss
        )
        assert backend.frame_count == graphs


@pytest.mark.gpu
def test_a_layer_in_a_cuda_graph():
    model = blocks("qwen3", "cuda")[1].bfloat16()
    layer, x = (
        model.model.layers[0],
        torch.randn(2, 64, 128, device="cuda").bfloat16().requires_grad_(),
    )
    tables = model.model.rotary_emb(x, torch.arange(64, device="cuda")[None])

    def run():
        y = layer(x, position_embeddings=tables)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        with never_waiting():
            run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    x.detach().normal_()
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert all(
            relative_error(own, fresh.double()) < 1e-2
            for own, fresh in zip(replayed, run(), strict=True)
        )
        assert torch.equal(replayed[0], run()[0])


@pytest.mark.gpu
def test_a_token_keeps_its_bits_under_batch_invariance(monkeypatch):
    needs_hopper()
    interface = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS

    def mixes_no_tokens(module, q, k, v, *others, **options):
        return (q * (k + v).repeat_interleave(2, 1)).transpose(1, 2), None

    monkeypatch.setitem(interface, "sdpa", mixes_no_tokens)
    sizes = {"hidden_size": 1024, "head_dim": 128, "intermediate_size": 2048}
    _, model, report = blocks("qwen3", "cuda", **sizes)
    tokens, positions = (
        torch.randint(3, 101, (4, 700), device="cuda"),
        torch.arange(700, device="cuda")[None],
    )
    with configure(batch_invariant=True), torch.no_grad():
        whole = model.bfloat16().model(tokens, position_ids=positions).last_hidden_state
        for part in (slice(300, 301), slice(5, 70)):
            alone = model.model(
                tokens[2:3, part], position_ids=positions[:, part]
            ).last_hidden_state
            assert torch.equal(alone, whole[2:3, part])
    assert not report.calls["model.layers.0"].unfused


def test_a_kernel_from_the_hub_in_the_place_of_rope_runs():
    stock, model, report = blocks()
    assert_alike(model, stock)
    for own in (stock, model):
        swappable = getattr(own.model.layers[0].self_attn, "_kernel_funcs", None)
        if not swappable or not hasattr(
            type(stock.model.layers[0].self_attn).forward, "__wrapped__"
        ):
            pytest.skip("the package kernels does not wrap attention here")
        for function in swappable.values():
            function.forward = MethodType(lambda self, q, k, *others: (2 * q, k), function)
    with pytest.warns(UserWarning, match="hub"):
        assert_alike(model, stock)
    assert "hub" in report.skipped["model.layers.0.self_attn"]


def test_a_checkpoint_hands_back_parameters_as_they_are_then():
    stock, model, _ = blocks()
    grads = []
    for own in (stock, model):
        own.gradient_checkpointing_enable({"use_reentrant": False})
        hidden = own.model(batch()["input_ids"])[0]
        with torch.no_grad():
            own.model.layers[0].mlp.down_proj.weight.mul_(2)
        for keeps in (True, False):
            hidden.sin().sum().backward(retain_graph=keeps)
        grads.append([it.grad for it in own.model.parameters()])
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            hidden.sum().backward()
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)
