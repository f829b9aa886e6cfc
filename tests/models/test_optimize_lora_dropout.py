"""An adapter's dropout, and the accuracy of adapters in 16 bits."""

import copy
from contextlib import nullcontext

import pytest
import torch

from adapted import SIZES, Masks, adapted_pair, assert_fused
from cutlass_ops._bench import gpu_time
from optimized import assert_alike, trained
from support import (
    assert_exact,
    needs_hopper,
    never_waiting,
    ops_run_by,
    relative_error,
    tiny_model,
)


def with_dropout(device, family="llama", dropout=0.25, **sizes):
    base = tiny_model(family, **SIZES | sizes)
    return adapted_pair(base.bfloat16() if device == "cuda" else base, device, lora_dropout=dropout)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("checkpointing", [None, False, True])
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_with_the_same_masks_it_is_stock(family, checkpointing):
    stock, model, _ = adapted_pair(tiny_model(family, use_cache=False), lora_dropout=0.25)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    with Masks(model) as masks:
        ours = trained(model)
    assert len(set(masks.drawn.values())) == len(masks.drawn) == (14 if family == "llama" else 8)
    masks.give_to(stock)
    torch.testing.assert_close(ours, trained(stock), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_follows_the_seed_under_checkpointing_too(device, reentrant):
    model = with_dropout(device, attn_implementation="eager")[1]

    def run(seed):
        torch.manual_seed(seed)
        return [own.clone() for own in trained(model)]

    first = run(1)
    assert not torch.equal(trained(model)[1], first[1]) and not torch.equal(run(2)[1], first[1])
    assert_exact(run(1), first)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(run(1), first)


def test_none_in_eval_and_all_at_a_probability_of_one():
    stock, model, _ = with_dropout("cpu")
    assert_alike(model.eval(), stock.eval())
    stock, model, _ = with_dropout("cpu", dropout=1.0)
    assert_alike(model, stock)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    ("family", "mode", "rank"),
    [
        *(("llama", "autocast", rank) for rank in (1, 16, 48, 256)),
        *(("qwen3", mode, 16) for mode in ("bfloat16", "float16", "narrow", "float32 weights")),
        *((family, "autocast", 8) for family in ("qwen2", "gemma2", "phi3", "gpt2")),
    ],
)
def test_each_gradient_is_within_twice_eagers_error(family, mode, rank, dropout):
    needs_hopper()
    sizes = {"hidden_size": 128, "use_cache": False} if family == "gpt2" else SIZES
    base = tiny_model(family, initializer_range=0.05, **sizes)
    base = base.half() if mode == "float16" else base.bfloat16()
    stock, model, _ = adapted_pair(
        base.float() if mode == "float32 weights" else base, "cuda",
        r=rank, lora_alpha=rank / 4, lora_dropout=dropout, adapter_dtype=mode != "narrow",
    )  # fmt: skip
    wide, tokens = copy.deepcopy(stock).double(), torch.randint(3, 101, (4, 128), device="cuda")

    def run(own):
        own.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, mode in ("autocast", "float32 weights")):
            logits = own(tokens).logits
        (
            logits.double().logsumexp(-1) - logits.gather(2, tokens[..., None])[..., 0]
        ).sum().backward()
        grads = {key: it.grad for key, it in own.named_parameters() if it.requires_grad}
        return {"logits": logits} | grads

    ran = ops_run_by(lambda: run(model))
    assert (
        ran["cutlass_ops::_adapters_backward"] == 8 and not ran["cutlass_ops::_dropped"]
    ) or mode == "float16"
    with Masks(model) if dropout else nullcontext() as masks:
        ours = run(model)
    for own in (stock, wide) if dropout else ():
        masks.give_to(own)
    exact, theirs = run(wide), run(stock)
    for key, own in ours.items():
        assert own.dtype == theirs[key].dtype
        assert relative_error(own, exact[key]) <= 2 * relative_error(theirs[key], exact[key]), key


def one_layer(model, tokens=64):
    inner = model.base_model.model.model
    x = torch.randn(2, tokens, inner.config.hidden_size, device=inner.device, dtype=inner.dtype)
    tables = inner.rotary_emb(x, torch.arange(tokens, device=x.device)[None])
    leaves = [x.requires_grad_(), *(it for it in inner.layers[0].parameters() if it.requires_grad)]

    def run():
        y = inner.layers[0](x, position_embeddings=tables)
        return [y.detach(), *torch.autograd.grad(y, leaves, x.detach())]

    return run


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    run = one_layer(with_dropout("cuda", attn_implementation="eager")[1])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        torch.manual_seed(5)
        with never_waiting():
            expected = [run(), run()]
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    torch.manual_seed(5)
    for own in expected:
        graph.replay()
        assert_exact(replayed, own)
    assert not torch.equal(expected[0][0], expected[1][0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_kernels_that_a_layer_launches(family):
    needs_hopper()
    sizes = {"hidden_size": 2048, "head_dim": 128, "intermediate_size": 4096}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 1}
    run = one_layer(with_dropout("cuda", family, **sizes)[1], 2048)
    run()
    ran = ops_run_by(run)
    assert_fused(ran, 4)
    # The product that adds the residual has no adapter's term left to add.
    assert ran["cutlass_ops::add_dgate"] == 1 and not ran["aten::add"] and not ran["aten::mul"]
    names = [own for own, *_ in gpu_time.kernels_of(run) if gpu_time.kind_of(own) != "attention"]
    assert len([own for own in names if "Memset" not in own]) <= 50, names


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_use_one_mask_both_ways(device, checkpointing):
    torch.compiler.reset()
    _, model, report = with_dropout(device, num_hidden_layers=1, attn_implementation="eager")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(1)
    expected = torch.cat([own.flatten() for own in trained(model)[1:]]).double()
    layer = model.base_model.model.model.layers[0]
    # A newer transformers breaks the graph inside a checkpoint.
    backend = "inductor" if device == "cuda" else "aot_eager"
    layer.compile(fullgraph=not checkpointing, backend=backend)
    # Inductor then draws the seeds that eager torch does.
    with torch._inductor.config.patch(fallback_random=True):
        trained(model)
        torch.manual_seed(1)
        found = torch.cat([own.flatten() for own in trained(model)[1:]])
    assert relative_error(found, expected) < (0.05 if device == "cuda" else 1e-5)
    assert not report.skipped
