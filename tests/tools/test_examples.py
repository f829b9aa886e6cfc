"""The examples and the manual's code run, and say what they should."""

import re

import pytest
import torch

from support import ROOT, run_python, tiny_model


def output_of(example, *arguments):
    return run_python(f"""
        import runpy, sys
        sys.argv[1:] = {arguments!r}
        runpy.run_path('examples/{example}.py', run_name='__main__')
    """).stdout


def test_the_demo_times_products_and_a_model():
    pytest.importorskip("transformers")
    output = output_of("demo")
    assert len(re.findall(r"(?m)( +\d+\.\d\d){3}$", output)) == 5 and "against compiled" in output
    stock, optimized = re.search(r"loss is ([\d.]+), .* ([\d.]+)\.\n", output).groups()
    assert float(optimized) == pytest.approx(float(stock), abs=0.01) and "gated_mlp" in output


def test_muon_orthogonalizes_as_with_torch():
    ranges = re.findall(r"from ([\d.]+) to ([\d.]+)", output_of("muon"))
    theirs, ours = ([float(value) for value in own] for own in ranges)
    assert ours == pytest.approx(theirs, abs=0.03) and 0.6 < ours[0] < ours[1] < 1.25


@pytest.mark.gpu
def test_a_prompt_keeps_its_bits_in_any_batch():
    assert "batch_invariant=True: [0, 0, 0, 0]" in output_of("batch_invariant")


def test_a_small_model_learns_as_with_torch():
    output = output_of("train")
    rows = [
        tuple(map(float, row)) for row in re.findall(r"(?m)^ *\d+ +([\d.]+) +([\d.]+)$", output)
    ]
    assert rows[-1][0] < rows[0][0] / 4
    assert all(ours == pytest.approx(theirs, abs=0.05) for ours, theirs in rows)
    assert ("weight gradient" if torch.cuda.is_available() else "There is no GPU") in output


@pytest.mark.parametrize("lora", [[], ["--lora", "8"]])
def test_fine_tuning_differs_less_by_optimizing_than_by_a_seed(tmp_path, lora):
    transformers = pytest.importorskip("transformers")
    tiny_model("llama", vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    output = output_of(
        "fine_tune", "--model", str(tmp_path), "--length", "32", "--lr", "3e-3", *lora
    )
    losses = [float(loss) for loss in re.findall(r"(?m)^ *\d+ +[\d.]+ +([\d.]+) +[\d.]+$", output)]
    assert len(losses) == 20 and losses[-1] < (0.95 if lora else 0.7) * losses[0]
    optimized, reseeded = map(float, re.findall(r"from stock, .*: (.*)", output))
    assert "gated_mlp" in output and ("with LoRA" in output) == bool(lora) and optimized < reseeded


def test_dpo_learns_the_preference():
    pytest.importorskip("transformers")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output_of("dpo"))]
    assert losses[0] == 0.693 and losses[-1] < 0.3


@pytest.mark.parametrize("experts", [0, 3])
def test_fp8_learns_as_bfloat16_does(experts):
    sizes = f"--steps 40 --layers 1 --width 64 --batch 8 --length 32 --experts {experts}"
    output = output_of("train_fp8", *sizes.split())
    rows = re.findall(r"(?m)^ *\d+ +([\d.]+) +([\d.]+)$", output)
    wide, narrow = ([float(loss) for loss in curve] for curve in zip(*rows, strict=True))
    assert narrow[-1] < 0.8 * narrow[0] and narrow != wide
    assert narrow == pytest.approx(wide, rel=0.01)


def test_the_convolution_matches_torch():
    assert "matches F.conv1d" in output_of("conv1d")


@pytest.mark.gpu
def test_many_small_products_agree_by_every_route():
    assert len(re.findall(r"[\d.]+ us", output_of("many_small"))) == 8


@pytest.mark.parametrize(
    ("page", "pattern"),
    [
        ("README.md", r"mlp \(2\): gated_mlp"),
        ("docs/guides/fine_tuning.md", "lm_head: token_logprobs.*linear with LoRA"),
        ("docs/guides/pretraining.md", "q_proj: linear in FP8.*experts: experts in FP8"),
        ("docs/guides/products.md", "^plan "),
        ("docs/experts.md", r"Size\(\[100, 64]"),
        ("docs/fp8.md", r"Size\(\[300, 500]"),
        ("docs/architecture.md", "^plan +sm90_bf16_pingpong_[0-9x]+_rc_gate"),
        ("docs/gram.md", "True"),
        ("docs/adding_a_kernel.md", "True"),
        pytest.param("docs/invariance.md", "True", marks=pytest.mark.gpu),
        ("docs/tiles.md", "A nearby legal shape"),
        pytest.param("docs/tuning.md", "2 plans", marks=pytest.mark.gpu),
    ],
)
def test_the_code_of_a_page(page, pattern, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for extra in re.findall(r"(?m)^import (peft|trl)$", "".join(blocks)):
        pytest.importorskip(extra)
    start = f"import os, cutlass_ops; os.chdir({str(tmp_path)!r})"
    assert re.search(pattern, run_python("\n".join([start, *blocks])).stdout, re.DOTALL)


def test_the_links_of_the_manual_lead_somewhere():
    def anchors_of(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
        return {re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for path, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_accumulating_in_float32_is_far_more_accurate():
    fused, rounded = map(float, re.findall(r"largest error (\S+)", output_of("accumulate")))
    assert fused < rounded / 50
