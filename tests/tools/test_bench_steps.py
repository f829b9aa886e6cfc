"""The benchmark of whole training steps."""

import re
from dataclasses import replace

import pytest
import torch

from cutlass_ops.__main__ import main
from cutlass_ops._bench import gpu_time, report, steps
from cutlass_ops._bench.training import Recipe, Training, decoder
from support import ops_run_by

pytest.importorskip("transformers")
TINY = Recipe("tiny", "llama", decoder("llama", 2, 64, 96, 8, vocab_size=104), 2, 16)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batches": 2, "float32_weights": True},
        {"lora_dropout": 0, "checkpointing": True},
        {"lora_dropout": 0, "four_bits": True},
    ],
    ids=str,
)
def test_the_stacks_compute_one_step(changes, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    recipe = replace(TINY, **changes)
    eager, compiled, ours = (Training(recipe, own, "cpu") for own in ("eager", "compiled", "ours"))
    expected = eager.results()
    assert expected[1].all()
    for other in (compiled, ours):
        torch.testing.assert_close(other.results(), expected, rtol=0.03, atol=0)
    assert ops_run_by(ours.step)["cutlass_ops::_logit_terms"] == recipe.micro_batches
    assert not ops_run_by(eager.step)["cutlass_ops::_logit_terms"]


def test_the_ratio_is_over_the_fastest_peer_that_is_right():
    figures = dict.fromkeys(["peak_gb", *gpu_time.KINDS, "idle", "launches"], 1)
    given = {"eager": (8, 1.0), "liger": (1, 2.0), "compiled": (3, 1.0), "ours": (4, 1.0)}
    stacks = {name: figures | {"ms": ms, "results": [loss]} for name, (ms, loss) in given.items()}
    record = steps.record_of(TINY, stacks) | {"failures": {"both": "no memory"}}
    assert (record["ratio"], record["fastest_peer"], record["over_eager"]) == (0.75, "compiled", 2)
    lines = report.line(record).splitlines()
    assert record["correct"] and [own.split()[0] for own in lines if "WRONG" in own] == ["liger"]
    assert lines[-1].strip() == "both  not timed: no memory"


@pytest.mark.parametrize("compiles", [True, False])
def test_the_chart_has_the_steps_that_compiled_torch_got_right(compiles, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    figures = dict.fromkeys(["peak_gb", *gpu_time.KINDS, "idle", "launches"], 1)

    def measure(recipe):
        given = {"eager": (500, 1.0), "ours": (100, 1.0)}
        if compiles:
            given["compiled"] = 137, 1.0 if recipe.name == "llama-1b" else 2.0
        stacks = {key: figures | {"ms": ms, "results": [loss]} for key, (ms, loss) in given.items()}
        return steps.record_of(recipe, stacks) | {"failures": {}}

    monkeypatch.setattr(steps, "Runner", lambda *_: measure)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    chart = tmp_path / "steps.svg"
    assert main(["bench", "--mode", "steps", "--only", "full", "--chart", str(chart)]) == 0
    texts = set(re.findall(r"<!-- (.*) -->", chart.read_text()))
    assert ({"full/llama-1b", "1.37", "compiled torch"} <= texts) == compiles
    assert ("geometric mean" in texts) != compiles and "full/qwen3-0.6b" not in texts


def test_a_kernel_that_starts_early_counts_from_the_end_of_the_one_before():
    spans = [
        ("void cutlass_ops::(anonymous namespace)::quantize_rows<float>(Job)", 1000, 5000),
        ("nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 0, 4000),
        ("void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>(Params)", 6000, 8000),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_mm_0", 8000, 9000),
        ("void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>()", 9000, 12000),
    ]
    expected = {"products": 4, "attention": 2, "optimizer": 3, "rest": 2}
    assert gpu_time.milliseconds_by_kind(spans) == expected


@pytest.mark.gpu
def test_each_stack_is_timed_in_a_process_of_its_own():
    record = steps.Runner([TINY], ["routed"], quick=True)(TINY)
    assert record["correct"] and list(record["stacks"]) == ["eager", "routed", "ours"]
    for own in record["stacks"].values():
        assert all(own[key] > 0 for key in ("ms", "peak_gb", *gpu_time.KINDS))
