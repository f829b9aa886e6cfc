"""TRL's trainers run our head once their model is optimized, and log what they log without."""

import pickle
import sys

import pytest
import torch

from cutlass_ops import optimize
from cutlass_ops._models.site import SITE
from optimized import BYPASS
from support import ops_run_by, run_python, tiny_model

transformers, datasets, peft, trl = map(
    pytest.importorskip, ("transformers", "datasets", "peft", "trl")
)
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", f"error:{BYPASS.replace(':', '.')}")

PROMPTS = ["The sky is", "Two and two make", "A", "Water boils at a"] * 2
GOOD, BAD = (
    [" blue.", " four", " word", " hundred degrees"] * 2,
    [" green", " five or so", " x", " dawn"] * 2,
)
SAMPLING = {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "temperature": 0.8}


def reward(completion_ids, **others):
    return [float(sum(own) % 7) for own in completion_ids]


# For each: its data, its settings, and whether it is given a second model.
TRAINERS = {
    "SFT": ({"completion": GOOD}, {}, None),
    "DPO": ({"chosen": GOOD, "rejected": BAD}, {}, "ref_model"),
    "KTO": ({"completion": GOOD, "label": [True, False] * 4}, {}, "ref_model"),
    "GRPO": ({}, SAMPLING, None),
    "RLOO": ({}, SAMPLING, None),
    "Distillation": ({}, {"max_completion_length": 6, "beta": 0.5}, "teacher_model"),
}


def trainer_of(name, folder, device="cpu", family="llama", when=None, lora=False, **settings):
    """`when` is "before" or "after" the trainer is built."""
    columns, defaults, second = TRAINERS[name]
    sizes = {
        "vocab_size": 384,
        "hidden_size": 64,
        "final_logit_softcapping": 3.0 if family == "gemma2" else None,
    }
    tiny_model(family, **sizes).save_pretrained(folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    others = {"reward_funcs": reward} if "num_generations" in defaults else {}
    if second and not (lora and second == "ref_model"):
        others[second] = tiny_model(family, **sizes | {"hidden_size": 32})
    if lora:
        others["peft_config"] = peft.LoraConfig(
            "CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
    config = getattr(trl, f"{name}Config")(
        str(folder), per_device_train_batch_size=4, max_steps=3, logging_steps=1,
        use_cpu=device == "cpu", bf16=device == "cuda", report_to=[], save_strategy="no",
        learning_rate=1e-3, disable_tqdm=True, **defaults | settings,
    )  # fmt: skip
    report = optimize(model) if when == "before" else None
    torch.manual_seed(1)
    trainer = getattr(trl, f"{name}Trainer")(
        model=model, args=config, processing_class=transformers.ByT5Tokenizer(padding_side="left"),
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS, **columns}), **others,
    )  # fmt: skip
    return trainer, optimize(model) if when == "after" else report


def logs_of(trainer):
    ran = ops_run_by(trainer.train)
    steps = trainer.state.log_history[:-1]
    skipped = "time", "per_second", "mfu", "flop"
    return [
        {key: own for key, own in step.items() if not any(it in key for it in skipped)}
        for step in steps
    ], ran


def took_trls_head(ran):
    return any(name.startswith("Chunked") for name in ran)


def check_alike(name, folder, device="cpu", when="before", steps=3, tolerance=2e-3, **options):
    expected, ran = logs_of(trainer_of(name, folder, device, **options)[0])
    assert took_trls_head(ran)
    trainer, report = trainer_of(name, folder, device, when=when, **options)
    found, ran = logs_of(trainer)
    assert not took_trls_head(ran) and ran["cutlass_ops::_chunked_loss"] >= 3
    assert report.changed["lm_head"] == (
        "linear_divergence" if name == "Distillation" else "token_logprobs"
    )
    for own, other in zip(found[:steps], expected[:steps], strict=True):
        assert own == pytest.approx(other, rel=tolerance, abs=tolerance, nan_ok=True)


@pytest.mark.parametrize(("when", "lora"), [("before", True), ("after", False)])
@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainer_tracks_stock(name, when, lora, tmp_path):
    check_alike(name, tmp_path, when=when, lora=lora)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DPO", {"family": "gemma2"}),
        ("Distillation", {"family": "gemma2"}),
        ("GRPO", {"entropy_coef": 0.1, "lora": True}),
    ],
)
def test_caps_and_an_entropy_bonus(name, options, tmp_path):
    check_alike(name, tmp_path, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_in_bfloat16(name, tmp_path):
    check_alike(name, tmp_path, "cuda", steps=1, tolerance=0.1, lora=True)


def test_other_trainers_and_an_undone_one_keep_trls_head(tmp_path):
    first, report = trainer_of("SFT", tmp_path, when="before")
    assert took_trls_head(logs_of(trainer_of("SFT", tmp_path)[0])[1])
    report.undo()
    assert took_trls_head(logs_of(first)[1])


def test_what_is_not_known_is_left_and_reported(tmp_path, monkeypatch):
    trainer, report = trainer_of("DPO", tmp_path, when="before", use_weighting=True)
    with pytest.warns(UserWarning, match="log_sum_sq_probs"):
        assert took_trls_head(logs_of(trainer)[1])

    class Newer(trl.kernels.ChunkedLogProbFunction):
        @staticmethod
        def forward(ctx, *arguments):
            return trl.kernels.ChunkedLogProbFunction.forward(ctx, *arguments)

    monkeypatch.setattr(sys.modules["trl.trainer.utils"], "_ChunkedLogProbFunction", Newer)
    trainer, report = trainer_of("SFT", tmp_path, when="before")
    with pytest.warns(UserWarning, match="form that is not known"):
        assert logs_of(trainer)[1]["Newer"] == 3
    assert "form that is not known" in report.skipped["lm_head"]


def test_a_head_that_trl_has_widened_stays_its_own(tmp_path):
    trainer, report = trainer_of("GRPO", tmp_path, when="before", cast_lm_head_to_fp32=True)
    with pytest.warns(UserWarning, match="replaced its forward"):
        assert took_trls_head(logs_of(trainer)[1])
    assert not report.calls["lm_head"].fused


def test_the_logits_are_kept_again_once_the_entropy_leaves_the_loss():
    optimize(model := tiny_model("llama"))
    trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    tokens = torch.randint(99, (2, 5))

    def step(*names):
        outputs = model(tokens, labels=tokens, fused_lm_head=True)
        sum(outputs[name].sum() for name in names).backward()
        return getattr(model.lm_head, SITE).trains_entropy

    assert step("log_probs", "entropy") and not step("log_probs")
    replaced = trl.trainer.utils._ChunkedLogProbFunction
    assert pickle.loads(pickle.dumps(replaced)) is trl.kernels.ChunkedLogProbFunction


def test_trl_may_be_imported_later_and_gets_its_function_back():
    done = run_python("""
        import sys, torch, transformers, cutlass_ops
        config = transformers.LlamaConfig(vocab_size=99, hidden_size=64, num_hidden_layers=1)
        report = cutlass_ops.optimize(model := transformers.LlamaForCausalLM(config))
        assert "trl" not in sys.modules
        from trl.trainer import utils
        original, tokens = utils._ChunkedLogProbFunction, torch.randint(99, (2, 5))
        utils.add_fused_lm_head(model)
        model(tokens, labels=tokens, fused_lm_head=True).loss.backward()
        print(report.changed["lm_head"], utils._ChunkedLogProbFunction is original)
        report.undo()
        print(utils._ChunkedLogProbFunction is original)
    """)
    assert done.stdout.split()[-3:] == ["token_logprobs", "False", "True"], done.stderr
