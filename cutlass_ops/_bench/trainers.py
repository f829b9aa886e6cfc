"""Times the steps of TRL's trainers, with LoRA and their own defaults, stock and optimized."""

import gc
import random
import statistics
import string
import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from .._models.optimize import optimize
from .accuracy import is_near
from .extras import needed
from .report import Record, compared
from .steps import LLAMA_1B

_SETTLING_STEPS, _TIMED_STEPS = 3, 6


class Job(NamedTuple):
    name: str
    """Of the trainer."""
    batch: int
    lengths: dict[str, int]
    """Of each column of the data, in tokens."""
    config: dict[str, Any] = LLAMA_1B
    group: str = "trainers"

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"


JOBS = [
    Job("SFT", 8, {"text": 1023}),
    Job("DPO", 4, {"prompt": 256, "chosen": 764, "rejected": 764}),
]


def measure(job: Job, device: str = "cuda") -> Record:
    (stock_us, expected), (us, found) = (_train(job, own, device) for own in (False, True))
    correct = is_near(torch.tensor(expected), torch.tensor(found))
    return {"group": job.group, "name": job.name, **compared(stock_us, us), "correct": correct}


def _train(job: Job, optimized: bool, device: str) -> tuple[float, float]:
    """The median step's microseconds, and the mean loss."""
    transformers, trl, peft, datasets = (
        needed(own, own) for own in ("transformers", "trl", "peft", "datasets")
    )
    gc.collect()
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**job.config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if optimized:
        optimize(model)
    steps, draw, ends = _SETTLING_STEPS + _TIMED_STEPS, random.Random(0), []
    # To a tokenizer of bytes, a letter is a token.
    columns = {
        name: ["".join(draw.choices(string.ascii_letters, k=k)) for _ in range(steps * job.batch)]
        for name, k in job.lengths.items()
    }
    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{job.name}Config")(
            folder, per_device_train_batch_size=job.batch, max_steps=steps, learning_rate=0,
            use_cpu=device == "cpu", report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = getattr(trl, f"{job.name}Trainer")(
            model=model, args=settings, train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=transformers.ByT5Tokenizer(), callbacks=[clock],
            peft_config=peft.LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"),
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        # The trainer waits for each step's loss, so the host's clock is the GPU's.
        loss = trainer.train().training_loss
    times = [end - start for start, end in pairwise(ends[_SETTLING_STEPS - 1 :])]
    return statistics.median(times) * 1e6, loss
