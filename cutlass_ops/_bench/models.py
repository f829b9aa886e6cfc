"""Whole training steps of language models, with random weights and fused AdamW."""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .._models.optimize import optimize
from .._routing import enabled
from .accuracy import fp8_tolerance
from .extras import needed
from .steps import Sides, Step, Work


class _Training:
    """One set of weights, which the copies of its model share."""

    def __init__(self, family: str, batch: int, length: int, autocast: bool, **sizes: Any) -> None:
        transformers = needed("transformers", "transformers")
        config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
        dtype = torch.float32 if autocast else torch.bfloat16
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
            self.tokens = torch.randint(config.vocab_size, (batch, length))
        # With no learning rate, all sides see the same weights, and the update still does its work.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)
        self.autocast = autocast

    def twin(self, optimized: bool = False, fp8: bool = False) -> Any:
        twin = copy.deepcopy(self.model, {id(own): own for own in self.model.parameters()})
        if optimized:
            optimize(twin, fp8=fp8)
        return twin

    def step(self, model: Any) -> Sequence[Tensor]:
        torch.manual_seed(0)
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16) if self.autocast else nullcontext():
            loss = model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        return [loss.detach(), self.model.get_output_embeddings().weight.grad]

    def exactly(self) -> Sequence[Tensor]:
        """One sequence at a time, so that it fits."""
        model = copy.deepcopy(self.model).float().requires_grad_(False)
        weight = model.get_output_embeddings().weight.requires_grad_()
        weight.grad, losses = None, []
        for tokens in self.tokens.split(1):
            loss = model(tokens, labels=tokens).loss / len(self.tokens)
            loss.backward()
            losses.append(loss.detach())
        return [torch.stack(losses).sum(), weight.grad]

    def with_liger(self, optimized: bool = False, **options: bool) -> Step:
        patches = needed("liger_kernel.transformers", "liger-kernel")
        apply = getattr(patches, f"apply_liger_kernel_to_{self.model.config.model_type}")
        names, model = vars(sys.modules[type(self.model).__module__]), self.twin()
        # It also changes the model's Python module, which the other sides need as it was.
        with mock.patch.dict(names):
            apply(model=model, **options)
            rope = {"apply_rotary_pos_emb": names["apply_rotary_pos_emb"]}
        if optimized:
            optimize(model)

        def step() -> Sequence[Tensor]:
            with mock.patch.dict(names, rope):
                return self.step(model)

        return step


def _routed(make: Callable[[], _Training], peers: Sequence[str]) -> Sides:
    training = make()
    step = partial(training.step, training.model)
    return {"torch": step, "ours": enabled()(step)}


def _optimized(make: Callable[[], _Training], peers: Sequence[str]) -> Sides:
    training = make()
    sides: Sides = {
        "exact": training.exactly,
        "torch": partial(training.step, training.model),
        "ours": enabled()(partial(training.step, training.twin(optimized=True))),
    }
    if "compile" in peers:
        torch.compiler.reset()
        for name, optimized in (("compile", False), ("with compile", True)):
            model = torch.compile(training.twin(optimized), dynamic=False)
            sides[name] = partial(training.step, model)
    if "liger" in peers:
        only_norms_and_rope = {"swiglu": False, "fused_linear_cross_entropy": False}
        sides["liger"] = training.with_liger()
        sides["liger alone"] = training.with_liger(**only_norms_and_rope)
        sides["with liger"] = training.with_liger(optimized=True, **only_norms_and_rope)
    return sides


def _in_fp8(make: Callable[[], _Training], peers: Sequence[str]) -> Sides:
    training = make()
    return {
        "torch": partial(training.step, training.model),
        "ours": enabled()(partial(training.step, training.twin(optimized=True, fp8=True))),
    }


def _sizes(layers: int, width: int, hidden: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
    }


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_EXPERTS: dict[str, Any] = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_ROUTED = {
    "gpt2": partial(_Training, "gpt2", 16, 1024, True),
    "llama": partial(_Training, "llama", 4, 2048, True, **_sizes(4, 4096, 14336, 32, 32000)),
}
_OPTIMIZED = {
    "llama-1b": partial(
        _Training, "llama", 4, 2048, False, **_sizes(16, 2048, 8192, 32, 128256), **_TIED
    ),
    "qwen3-0.6b": partial(
        _Training, "qwen3", 8, 2048, False, **_sizes(28, 1024, 3072, 16, 151936), **_TIED
    ),
    "llama-8b-widths": partial(
        _Training, "llama", 4, 2048, False, **_sizes(4, 4096, 14336, 32, 128256)
    ),
    "qwen3-moe": partial(
        _Training, "qwen3_moe", 4, 2048, False, **_sizes(2, 2048, 6144, 32, 151936) | _EXPERTS
    ),
}
_WIDE = "llama-8b-widths"
WORK = [
    *(Work("models", name, partial(_routed, own), True) for name, own in _ROUTED.items()),
    *(Work("optimized", name, partial(_optimized, own), True) for name, own in _OPTIMIZED.items()),
    # The head's gradient follows from the 7 products of each of 4 blocks.
    Work("fp8", _WIDE, partial(_in_fp8, _OPTIMIZED[_WIDE]), True, fp8_tolerance(7 * 4)),
]
