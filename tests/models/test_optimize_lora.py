"""peft's LoRA runs inside the fused layers, and trains as it does in the stock model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from adapted import SIZES, adapted_pair, assert_fused, peft, with_lora
from cutlass_ops import optimize
from optimized import BYPASS, DENSE, assert_alike, batch, expects_bypass, trained
from support import HAS_TORCHSCRIPT, ops_run_by, relative_error, tiny_model

transformers = pytest.importorskip("transformers")


def ops_of(model):
    return ops_run_by(lambda: trained(model))


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "granite"]
)
def test_all_projections(family, lora_first):
    stock, model, report = adapted_pair(tiny_model(family, **DENSE[family]), "cpu", lora_first)
    assert_alike(model, stock)
    ran = ops_of(model)
    assert_fused(ran, 8)
    assert ran["cutlass_ops::gate"] == ran["cutlass_ops::dgate"] == 2 and not report.skipped
    assert list(report.changed.values()).count("linear with LoRA") == (
        8 if family == "phi3" else 14
    )
    if family in ("llama", "qwen3"):
        assert not ran["AddBackward0"] and ran["cutlass_ops::_heads_forward"] == 2


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"targets": ["q_proj", "v_proj"]}, 2),
        ({"targets": ["o_proj", "up_proj"], "use_rslora": True}, 4),
        ({"targets": ["down_proj"], "layers_to_transform": [1]}, 1),
        ({"rank_pattern": {"q_proj": 1, "k_proj": 256}, "alpha_pattern": {"v_proj": 3}}, 8),
    ],
)
def test_targets_ranks_and_scales(options, groups):
    stock, model, report = adapted_pair(**options)
    assert_alike(model, stock)
    assert_fused(ops_of(model), groups)
    for own in (stock, model):
        for layer in own.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scale_layer(0.3)
    assert_alike(model, stock)
    assert_fused(ops_of(model), groups)
    assert not report.skipped


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_transposed_weights_with_biases():
    stock, model, _ = adapted_pair("gpt2", bias="all")
    assert_alike(model, stock)
    assert_fused(ops_of(model), 8)


def vit(device="cpu", **options):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=4, intermediate_size=136,
        image_size=32, patch_size=4,
    )  # fmt: skip
    return adapted_pair(transformers.ViTModel(config, add_pooling_layer=False), device, **options)


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_vit_and_a_lone_layer(lora_first):
    lone = torch.nn.Sequential(torch.nn.Linear(32, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))
    pairs = vit(lora_first=lora_first), adapted_pair(lone, "cpu", lora_first, targets=["0"])
    x = torch.randn(2, 3, 32, 32)
    for (stock, model, _), groups in zip(pairs, (4, 1), strict=True):

        def run(own):
            result = own(x)[0]
            leaves = [it for it in own.parameters() if it.requires_grad]
            return [result, *torch.autograd.grad(result.sin().sum(), leaves)]

        torch.testing.assert_close(run(model), run(stock), atol=1e-4, rtol=1e-4)
        ran = ops_run_by(lambda own=model: run(own))
        assert ran["cutlass_ops::_adapters_backward"] == groups


@pytest.mark.parametrize("lora_first", [False, True])
def test_disabling_merging_saving_and_loading(lora_first, tmp_path):
    stock, model, report = adapted_pair(lora_first=lora_first)
    tokens = batch()["input_ids"]

    def assert_same_logits(own, fused_adapters):
        with torch.no_grad():
            torch.testing.assert_close(own(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=0)
            ran = ops_run_by(lambda: own(tokens))
        assert (ran["cutlass_ops::_adapters_forward"], ran["cutlass_ops::gate"]) == (
            fused_adapters,
            2,
        )

    assert_same_logits(model, 8)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_logits(model, 0)
    model.merge_adapter()
    assert_same_logits(model, 0)
    model.unmerge_adapter()
    assert_same_logits(model, 8)
    assert_same_logits(copy.deepcopy(model), 8)
    assert b"cutlass_ops" not in pickle.dumps(model)
    model.save_pretrained(tmp_path)
    optimize(fresh := tiny_model("llama"))
    assert_same_logits(peft.PeftModel.from_pretrained(fresh, tmp_path), 8)
    assert_same_logits(merged := model.merge_and_unload(), 0)
    assert not report.skipped and "linear with LoRA" not in report.changed.values()
    assert "lora" not in str(merged)


def test_the_option_undo_and_a_copy_that_is_adapted_later():
    stock = with_lora(tiny_model("llama"))
    report = optimize(model := tiny_model("llama"))
    twin = with_lora(copy.deepcopy(model))
    assert_fused(ops_of(twin), 8)
    report.undo()
    model = with_lora(model)
    assert all("cutlass_ops" not in str(vars(own).keys()) for own in model.modules())
    assert "gate_proj is a peft" in str(optimize(model, lora=False))
    assert_alike(model, stock)
    assert not ops_of(model)["cutlass_ops::_adapters_forward"]
    weight = weakref.ref(next(twin.parameters()))
    del twin
    gc.collect()
    assert weight() is None


@expects_bypass
@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("options", "reason"),
    [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "has a bias"), ({}, "several active")],
)
def test_what_is_not_fused_is_reported(options, reason, lora_first):
    stock, model, report = adapted_pair(
        tiny_model("llama", attention_bias=True, mlp_bias=True), "cpu", lora_first, **options
    )
    for own in () if options else (stock, model):
        torch.manual_seed(3)
        own.add_adapter("second", copy.deepcopy(own.peft_config["default"]))
        own.base_model.set_adapter(["default", "second"])
    assert_alike(model, stock)
    for suffix in ("0.self_attn.o_proj", "0.mlp.up_proj"):
        assert reason in next(
            text for name, text in report.skipped.items() if name.endswith(suffix)
        )


@expects_bypass
def test_hooks_and_adapters_for_each_row():
    stock, model, _ = adapted_pair()
    for own in (stock, model):
        layer = own.base_model.model.model.layers[0]
        layer.mlp.up_proj.lora_A["default"].register_forward_hook(lambda _, x, y: y * 2)
        layer.self_attn.k_proj.base_layer.register_forward_hook(lambda _, x, y: y + 1)
    with pytest.warns(UserWarning, match=BYPASS):
        assert_alike(model, stock)
    names = ["default", "__base__"] * 2
    with torch.no_grad():
        ours, theirs = (
            own.eval().base_model(batch()["input_ids"], adapter_names=names).logits
            for own in (model, stock)
        )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("frozen", ["lora_A", "lora_B"])
def test_one_factor_frozen(frozen):
    stock, model, _ = adapted_pair()
    for own in (stock, model):
        for name, weight in own.named_parameters():
            weight.requires_grad_(weight.requires_grad and frozen not in name)
    assert_alike(model, stock)


@pytest.mark.parametrize("autocast", [False, True])
def test_training_saves_no_float32_input_and_nothing_for_frozen_weights(device, autocast):
    def saved_by(**options):
        base = tiny_model("llama", **SIZES).bfloat16()
        model = adapted_pair(base, device, **options)[1]
        model.enable_input_require_grads()
        mlp, x = model.base_model.model.model.layers[0].mlp, torch.randn(3, 7, 128, device=device)
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with hooks, torch.autocast(device, torch.bfloat16, enabled=autocast):
            mlp(x.bfloat16().requires_grad_())
        assert all(own.dtype == torch.bfloat16 for own in saved if 21 in own.shape)
        return sorted(own.size(1) for own in saved if 21 in own.shape)

    # t of each input, x, and the gate's two inputs and result.
    assert saved_by(lora_dropout=0.1) == [64, 64, 128, 256, 256, 256]
    assert saved_by(targets=["up_proj"]) == [64, 128, 256, 256]
    assert saved_by(targets=["q_proj"]) == [256, 256]


def test_accumulation_second_derivatives_and_torch_func(device):
    base = tiny_model("llama", attn_implementation="eager", **SIZES)
    stock, model, _ = adapted_pair(base.bfloat16() if device == "cuda" else base, device)
    tokens = batch(device)["input_ids"]

    def run(own):
        leaves = {name: it for name, it in own.named_parameters() if it.requires_grad}

        def loss_of(given):
            return torch.func.functional_call(own, given, tokens).logits.float().sin().mean()

        for factor in (1, 2, 4):
            (factor * loss_of(leaves)).backward()
        first = torch.autograd.grad(loss_of(leaves), list(leaves.values()), create_graph=True)
        second = torch.autograd.grad(sum(it.square().sum() for it in first), list(leaves.values()))
        found = (
            [it.grad for it in leaves.values()],
            second,
            torch.func.grad(loss_of)(leaves).values(),
        )
        return [torch.cat([it.flatten() for it in part]) for part in found]

    exact = run(copy.deepcopy(stock).double())
    for ours, theirs, truth in zip(run(model), run(stock), exact, strict=True):
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)


def test_float16_keeps_the_range_of_float32_adapters(device):
    layer = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)).half()
    stock, model, _ = adapted_pair(layer, device, targets=["0"])
    x = torch.randn(50, 64, device=device).half()
    grads = []
    for own in (stock.base_model.model[0], model.base_model.model[0]):
        own.lora_B["default"].weight.data *= 1e-7
        own.scaling["default"] = 16.0
        assert own(x.index_fill(1, x.new_zeros(1).long(), 6e4)).isfinite().all()
        own(x).backward(x * 1e-4)
        grads.append(own.lora_A["default"].weight.grad)
    assert grads[1].dtype == torch.float32 and relative_error(grads[1], grads[0].double()) < 2e-3


def test_no_tokens_and_flops():
    stock, model, _ = adapted_pair(lora_dropout=0.1)
    mlps = [own.base_model.model.model.layers[0].mlp for own in (stock, model)]
    mlps[1](torch.zeros(0, 32)).sum().backward()
    assert not mlps[1].up_proj.lora_A["default"].weight.grad.any()
    counts = []
    for mlp in mlps:
        with FlopCounterMode(display=False) as counter:
            mlp(torch.randn(5, 32, requires_grad=True)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_compiled_layers(family, dynamic):
    torch.compiler.reset()
    stock, model, report = adapted_pair(tiny_model(family, use_cache=False))
    backend = CompileCounterWithBackend("aot_eager")
    for layer in model.base_model.model.model.layers:
        layer.compile(fullgraph=True, dynamic=dynamic, backend=backend)
    assert_alike(model, stock)
    assert_fused(ops_of(model), 8)
    graphs, tokens = backend.frame_count, torch.randint(3, 101, (3, 17))
    torch.testing.assert_close(*(own(tokens, labels=tokens).loss for own in (model, stock)))
    assert not report.skipped and (backend.frame_count == graphs or not dynamic)
    for own in (stock, model):
        own.base_model.model.model.layers[1].self_attn.o_proj.scale_layer(0.3)
    assert_alike(model, stock)


def test_modules_that_only_look_like_pefts_and_scripted_ones():
    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base_layer = torch.nn.Linear(8, 8)
            self.lora_A, self.lora_B = (torch.nn.Linear(*own, False) for own in ((8, 2), (2, 8)))

        def forward(self, x):
            return self.base_layer(x) + 2 * self.lora_B(self.lora_A(x))

    optimize(torch.nn.Linear(2, 2))
    last = torch.jit.script(torch.nn.Tanh()) if HAS_TORCHSCRIPT else torch.nn.Tanh()
    model, x = torch.nn.Sequential(Adapted(), last), torch.randn(3, 8)
    expected = model(x)
    assert optimize(model).changed == {"0": "linear with LoRA"}
    torch.testing.assert_close(model(x), expected)


@expects_bypass
def test_attention_fuses_again_once_its_adapters_can():
    stock, model, report = adapted_pair(lora_first=False, use_dora=True)
    trained(model)
    for own in (stock, model):
        torch.manual_seed(3)
        own.add_adapter(
            "plain", peft.LoraConfig(target_modules=own.peft_config["default"].target_modules)
        )
        own.set_adapter("plain")
    assert_alike(model, stock)
    assert_fused(ops_of(model), 8)
    assert not report.skipped


def test_a_checkpoint_whose_passes_see_other_tensors():
    grads = []
    for own in adapted_pair()[:2]:
        own.gradient_checkpointing_enable({"use_reentrant": False})
        given = {
            name: it.detach().requires_grad_(it.requires_grad)
            for name, it in own.named_parameters()
        }
        logits = torch.func.functional_call(own, given, batch()["input_ids"]).logits
        grads.append(
            torch.autograd.grad(
                logits.sin().sum(), [it for it in given.values() if it.requires_grad]
            )
        )
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_frozen_head_is_not_copied_and_never_stale(device, axis):
    stock, model, _ = adapted_pair(tiny_model("llama", **SIZES).bfloat16(), device)
    given, weight = batch(device), model.get_output_embeddings().weight
    first, second = model(**given).logits, model(**given).logits
    assert first._origin.now.weight.data_ptr() == weight.data_ptr()
    assert relative_error(first + 0, stock(**given).logits.double()) < 0.05
    weight.data.copy_(weight.data.roll(4, axis))
    with pytest.raises(RuntimeError, match=r"frozen weight of a head changed.*loss=False"):
        second + 0
