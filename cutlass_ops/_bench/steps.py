"""Times whole training steps on each stack, in a process of its own."""

import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import pairwise
from typing import Any

import torch

from . import gpu_time
from .accuracy import TOLERANCE, fp8_tolerance, is_near
from .extras import needed
from .report import Record
from .training import PEER_STACKS, Recipe, Training, decoder

LLAMA_1B = decoder("llama", 16, 2048, 8192, 32, vocab_size=128256, tie_word_embeddings=True)
_LLAMA_8B = decoder("llama", 8, 4096, 14336, 32, vocab_size=128256)
_WHOLE_8B = _LLAMA_8B | {"num_hidden_layers": 32}
_QWEN = decoder("qwen3", 28, 1024, 3072, 16, vocab_size=151936, tie_word_embeddings=True)
QWEN_MOE = decoder(
    "qwen3_moe", 4, 2048, 6144, 32, vocab_size=151936, num_key_value_heads=4, head_dim=128,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
RECIPES = [
    Recipe("full", "llama-1b", LLAMA_1B),
    Recipe("full", "qwen3-0.6b", _QWEN),
    Recipe("full", "llama-8b-widths", _LLAMA_8B),
    Recipe("mixed", "llama-1b", LLAMA_1B, 2, micro_batches=4, float32_weights=True),
    Recipe("lora", "llama-1b", LLAMA_1B, lora_dropout=0.0),
    Recipe("lora", "llama-8b-widths", _LLAMA_8B, lora_dropout=0.05),
    Recipe("whole", "llama-8b-lora", _WHOLE_8B, 1, 4096, lora_dropout=0.05),
    Recipe(
        "whole",
        "llama-8b-qlora",
        _WHOLE_8B,
        2,
        lora_dropout=0.05,
        four_bits=True,
        checkpointing=True,
    ),
    Recipe("short", "qwen3-0.6b", _QWEN, 1, 1024),
    Recipe("short", "llama-1b-lora", LLAMA_1B, 1, 512, lora_dropout=0.0, checkpointing=True),
    Recipe("moe", "qwen3-30b-widths", QWEN_MOE),
    Recipe("fp8", "llama-8b-widths", _LLAMA_8B, fp8=True),
]

_SETTLE_SECONDS = 0.6
_LEAST_STEPS, _QUICK_STEPS = 5, 3
_CORES_FOR_A_RECIPE = 4
_COMPILING_STACKS = "liger", "compiled", "both"


class Runner:
    """The processes of a few recipes import and compile side by side. Then each is timed alone."""

    def __init__(self, recipes: Sequence[Recipe], stacks: Sequence[str], quick: bool) -> None:
        self._recipes, self._quick = list(recipes), quick
        # Eager's results judge the others, and the ratios are over ours.
        self._stacks = list(dict.fromkeys(["eager", *stacks, "ours"]))
        self._ready: dict[tuple[str, str], ProcessPoolExecutor] = {}

    def __call__(self, recipe: Recipe) -> Record:
        if not self._ready:
            first = self._recipes.index(recipe)
            count = max(1, len(os.sched_getaffinity(0)) // _CORES_FOR_A_RECIPE)
            self._prepare(self._recipes[first : first + count])
        stacks, failures = {}, {}
        for stack in self._stacks:
            with self._ready.pop((recipe.label, stack)) as process:
                measured = process.submit(_measure, recipe, stack, self._quick)
                if error := measured.exception():
                    failures[stack] = str(error).removeprefix("bench: ").partition("\n")[0]
                else:
                    stacks[stack] = measured.result()
        for stack in failures.keys() & {"eager", "ours"}:
            raise RuntimeError(f"{recipe.label} failed on the stack {stack}: {failures[stack]}")
        return record_of(recipe, stacks) | {"failures": failures}

    def _prepare(self, recipes: Sequence[Recipe]) -> None:
        jobs = []
        for recipe in recipes:
            for stack in self._stacks:
                process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._ready[recipe.label, stack] = process
                jobs.append(process.submit(_warm_up, recipe, stack))
        # What fails here is tried again when it is timed, with the GPU to itself.
        wait(jobs)


def record_of(recipe: Recipe, stacks: dict[str, Record]) -> Record:
    """A peer whose results are not eager's does not count as the fastest."""
    results = {name: list(map(torch.tensor, own.pop("results"))) for name, own in stacks.items()}
    tolerance = fp8_tolerance(1) if recipe.fp8 else TOLERANCE
    for name, own in stacks.items():
        pairs = zip(results["eager"], results[name], strict=True)
        own["correct"] = all(is_near(expected, found, tolerance) for expected, found in pairs)
    peers = [name for name in PEER_STACKS if name in stacks and stacks[name]["correct"]]
    fastest = min(peers, key=lambda name: stacks[name]["ms"], default="eager")
    return {
        "group": recipe.group,
        "name": recipe.name,
        "ratio": stacks[fastest]["ms"] / stacks["ours"]["ms"],
        "fastest_peer": fastest,
        "over_eager": stacks["eager"]["ms"] / stacks["ours"]["ms"],
        "stacks": stacks,
        "correct": all(own["correct"] for name, own in stacks.items() if name not in PEER_STACKS),
    }


def _warm_up(recipe: Recipe, stack: str) -> None:
    # The other cores are for the other processes.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    family = recipe.config["model_type"]
    needed(f"transformers.models.{family}.modeling_{family}", "transformers")
    if recipe.lora_dropout is not None:
        needed("peft", "peft")
    if stack in _COMPILING_STACKS:
        try:
            Training(recipe.with_one_layer(), stack).backward()
        finally:
            gc.collect()
            torch.cuda.empty_cache()


def _measure(recipe: Recipe, stack: str, quick: bool) -> Record:
    training = Training(recipe, stack)
    results = [own.tolist() for own in training.results()]
    torch.cuda.reset_peak_memory_stats()
    start, settling = time.perf_counter(), 0
    while time.perf_counter() - start < _SETTLE_SECONDS:
        training.step().item()
        settling += 1
    ms = _median_ms(training, _QUICK_STEPS if quick else max(_LEAST_STEPS, settling))
    peak = torch.cuda.max_memory_allocated()
    kernels = gpu_time.kernels_of(training.step)
    by_kind = gpu_time.milliseconds_by_kind(kernels)
    return {
        "ms": ms,
        "peak_gb": peak / 1e9,
        **by_kind,
        # The profiler slows the host, so its gaps would be too long.
        "idle": max(0, ms - sum(by_kind.values())),
        "launches": len(kernels),
        "results": results,
    }


def _median_ms(training: Training, count: int) -> float:
    """Nothing waits between steps, so the host may run ahead as it does in training."""
    ends: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for end in ends:
        training.step()
        end.record()
    ends[-1].synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in pairwise(ends))
