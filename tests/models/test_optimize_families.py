"""Every causal family of the installed transformers, and its other kinds of model."""

import pytest
import torch
from tiny_families import report_of_a_step, text, tiny, transformers

CAUSAL = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WITH_VISION = "llava gemma3 paligemma qwen2_vl qwen2_5_vl qwen3_vl mistral3 idefics3 internvl"


def ran(report):
    return {function for name, function in report.changed.items() if report.calls[name].fused}


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_family_fuses_its_head(family):
    stock = tiny(family, may_fail=True)
    report = report_of_a_step(stock, text())
    head = getattr(stock, "lm_head", None)
    is_custom = isinstance(head, torch.nn.Linear) and type(head) is not torch.nn.Linear
    # Open-Llama multiplies by its embedding's weight, and has no head.
    if (is_custom and "lm_head" in report.skipped) or family == "open-llama":
        assert report.skipped.keys() & {"lm_head", ""}
    else:
        assert "linear_cross_entropy" in ran(report)


@pytest.mark.parametrize("family", WITH_VISION.split())
def test_a_vision_language_family_fuses_its_head(family):
    inputs = text()
    if "gemma" in family:
        inputs["token_type_ids"] = torch.zeros_like(inputs["labels"])
    stock = tiny(family, transformers.AutoModelForImageTextToText, inputs)
    assert {"linear_cross_entropy", "gated_mlp", "rms_norm"} <= ran(report_of_a_step(stock, inputs))


@pytest.mark.parametrize(
    ("family", "task", "layers"),
    [
        ("bert", "MaskedLM", {"mlp"}),
        ("bert", "TokenClassification", {"mlp"}),
        ("gpt2", "CausalLM", {"mlp"}),
        ("t5", "Seq2SeqLM", {"mlp", "rms_norm"}),
        ("mt5", "Seq2SeqLM", {"gated_mlp", "rms_norm"}),
        ("bart", "Seq2SeqLM", set()),
        ("whisper", "SpeechSeq2Seq", set()),
        ("vit", "ImageClassification", {"mlp"}),
    ],
)
def test_other_kinds_of_model(family, task, layers):
    inputs = {name: text()[name] for name in ("input_ids", "labels")}
    if task.endswith("Classification"):
        inputs["labels"] %= 2
    if family == "whisper":
        inputs = {"input_features": torch.randn(2, 80, 3000), "labels": inputs["labels"]}
    elif family == "vit":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": inputs["labels"][:, 0]}
        # An older ViT has its two layers in two modules, and calls them beside its attention.
        layers = (
            {"linear"} if hasattr(transformers.models.vit.modeling_vit, "ViTOutput") else layers
        )
    stock = tiny(
        family, getattr(transformers, f"AutoModelFor{task}"), inputs, decoder_start_token_id=1
    )
    assert ran(report_of_a_step(stock, inputs)) >= {"linear_cross_entropy", *layers}


def test_all_norms_of_gemma_4():
    stock = tiny("gemma4_text")
    norms = {name for name, own in stock.named_modules() if "RMSNorm" in type(own).__name__}
    report = report_of_a_step(stock, text())
    assert norms and all(report.calls[name].fused for name in norms)
