"""The 4-bit weights of bitsandbytes, with adapters and without."""

import copy

import pytest
import torch

from adapted import SIZES, adapted_pair, assert_fused, peft
from cutlass_ops import optimize
from cutlass_ops._bench.training import in_4_bits
from cutlass_ops._models.packed import state_of
from optimized import assert_alike, batch, expects_bypass, trained
from support import assert_exact, needs_hopper, ops_run_by, relative_error, tiny_model

bnb = pytest.importorskip("bitsandbytes")
ops = torch.ops.cutlass_ops
pytestmark = pytest.mark.filterwarnings("ignore:.*:FutureWarning")


def packed_model(family="llama", device="cpu", dtype=torch.float32, **options):
    model = tiny_model(family, initializer_range=0.05, **SIZES).to(device, dtype)
    return in_4_bits(model, **{"compute_dtype": dtype} | options)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dequantizing_gives_the_bits_of_bitsandbytes(device, dtype, kind, nested):
    for shape, block in (((8, 8), 64), ((301, 448), 64), ((40, 1024), 256)):
        weight = torch.randn(shape, dtype=dtype, device=device)
        layer = bnb.nn.Linear4bit(*reversed(shape), compute_dtype=dtype)
        layer.weight = bnb.nn.Params4bit(
            weight, blocksize=block, compress_statistics=nested, quant_type=kind
        )._quantize(weight.device)
        packing = state_of(layer, type(layer).forward)[1]
        found = ops._dequantize(layer.weight.data.view(len(weight), -1), packing, dtype, False)
        expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        if kind == "nf4" and device == "cuda":
            assert_exact(found, expected)
        # Its other kernels have the levels as constants with fewer digits, or round their own way.
        torch.testing.assert_close(
            found, expected, rtol=max(2e-5, torch.finfo(dtype).eps), atol=1e-7
        )
    with pytest.raises(RuntimeError, match="cannot have 159 scales"):
        ops._dequantize(layer.weight.data.view(40, -1), [packing[0], packing[1][1:]], dtype, False)


@pytest.mark.parametrize("lora_first", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", {"compress_statistics": False, "quant_type": "fp4"}),
        ("phi3", {"quant_storage": torch.float32}),
    ],
)
def test_qlora(family, options, lora_first):
    stock, model, report = adapted_pair(packed_model(family, **options), "cpu", lora_first)
    assert_alike(model, stock)
    ran = ops_run_by(lambda: trained(model))
    assert_fused(ran, 8)
    assert ran["cutlass_ops::gate"] == 2 and not ran["MatMul4Bit"] and not report.skipped


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_no_weight_is_kept_in_16_bits_and_a_checkpoint_skips_the_last(device, dropout):
    base = packed_model(device=device, dtype=torch.bfloat16)
    model = adapted_pair(base, device, lora_dropout=dropout)[1]
    model.enable_input_require_grads()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model.base_model.model.model(batch(device)["input_ids"])
    weights = {(128, 128), (64, 128), (256, 128), (128, 256)}
    assert not [own for own in saved if own.is_floating_point() and own.shape in weights]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert ops_run_by(lambda: trained(model))["cutlass_ops::_dequantize"] == 2 * (7 + 6 + 7)


@pytest.mark.parametrize("mode", ["bfloat16", "prepared", "prepared under autocast"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_each_gradient_is_within_twice_eagers_error(device, family, mode):
    if device == "cuda":
        needs_hopper()
    base = packed_model(family, device, torch.bfloat16)
    if mode != "bfloat16":
        base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    stock, model, report = adapted_pair(base, device, lora_alpha=1)
    wide = copy.deepcopy(stock)
    for layer in wide.modules():
        if isinstance(packed := getattr(layer, "base_layer", None), bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
            layer.base_layer = torch.nn.Linear(1, 1, bias=False)
            layer.base_layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    for own in (stock, model):
        own.forward = torch.autocast(device, torch.bfloat16, "autocast" in mode)(own.forward)
    exact = trained(wide.double())[1:]
    for ours, theirs, truth in zip(trained(model)[1:], trained(stock)[1:], exact, strict=True):
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)
    ran = ops_run_by(lambda: trained(model))
    assert ran["cutlass_ops::_adapters_backward"] == 8
    # Attention in float32 is written out, with an add of its own.
    assert not ran["AddBackward0"] or mode == "prepared"
    assert (
        ran["cutlass_ops::_heads_forward"] == ran["cutlass_ops::gate"] == 2 and not report.skipped
    )


@expects_bypass
def test_what_is_left_to_bitsandbytes(monkeypatch):
    stock = packed_model(compute_dtype=None)
    report = optimize(model := copy.deepcopy(stock))
    tokens = batch()["input_ids"].repeat(1, 2)

    def dequantized_for(tokens):
        with torch.no_grad():
            ran = ops_run_by(lambda: model(tokens))
            torch.testing.assert_close(
                model(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=0
            )
        return ran["cutlass_ops::_dequantize"]

    assert [dequantized_for(tokens) for _ in range(2)] == [0, 14]
    for own in (model, stock):
        for layer in own.eval().modules():
            layer.support_avx512bf16_for_cpu = False
    assert [dequantized_for(own) for own in (tokens[:, :1], tokens)] == [0, 14]
    assert ops_run_by(lambda: model(tokens))["cutlass_ops::_projections"] == 2
    assert "decoding" in str(report)
    product = bnb.matmul_4bit
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *own, **named: 2 * product(*own, **named))
    assert dequantized_for(tokens) == 0


def test_merging_into_4_bits():
    stock, model, _ = adapted_pair(packed_model())
    trained(model)
    with pytest.warns(UserWarning, match="4-bit linear may get different generations"):
        merged = [own.merge_and_unload() for own in (model, stock)]
    tokens = batch()["input_ids"]
    torch.testing.assert_close(*(own(tokens).logits for own in merged), atol=1e-4, rtol=0)


def test_compiled_layers(device):
    torch.compiler.reset()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    _, model, report = adapted_pair(packed_model(device=device, dtype=dtype), device)
    model.enable_input_require_grads()
    expected = torch.cat([own.flatten() for own in trained(model)[1:]]).double()
    for layer in model.base_model.model.model.layers:
        layer.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    found = torch.cat([own.flatten() for own in trained(model)[1:]])
    assert relative_error(found, expected) < (0.05 if device == "cuda" else 1e-5)
    ran = ops_run_by(lambda: trained(model))
    assert ran["cutlass_ops::_dequantize"] == 28 and not report.skipped
    assert_fused(ran, 8)
