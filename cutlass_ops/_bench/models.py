"""Training steps of stock models under `enable()` alone, of other kinds under `optimize()`, and
generation."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._models.optimize import optimize
from .._routing import enabled
from . import small_gpt
from .extras import needed
from .steps import QWEN_MOE
from .training import Recipe, Training, decoder
from .works import Sides, Step, Work

_LLAMA = decoder("llama", 4, 4096, 14336, 32, vocab_size=32000)
_RECIPES = [
    Recipe("models", "gpt2", {"model_type": "gpt2"}, 16, 1024, float32_weights=True),
    Recipe("models", "llama", _LLAMA, float32_weights=True),
]


def _sides(recipe: Recipe, peers: Sequence[str]) -> Sides:
    step = Training(recipe).results
    return {"torch": step, "ours": enabled()(step)}


Subject = tuple[torch.nn.Module, dict[str, Tensor]]
"""A model and a batch."""


def _nanogpt() -> Subject:
    tokens = torch.randint(small_gpt.WORDS, (12, small_gpt.LENGTH + 1))
    return small_gpt.SmallGpt(), {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def _vit() -> Subject:
    transformers = needed("transformers", "transformers")
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    images, labels = torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
    return model, {"pixel_values": images, "labels": labels}


def _bert() -> Subject:
    transformers = needed("transformers", "transformers")
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    tokens = torch.randint(model.config.vocab_size, (32, 512))
    labels = tokens.masked_fill(torch.rand(tokens.shape) > 0.15, -100)
    return model, {"input_ids": tokens, "labels": labels}


def _optimized_sides(build: Callable[[], Subject], peers: Sequence[str]) -> Sides:
    with torch.device("cuda"):
        stock, batch = build()
    optimize(ours := copy.deepcopy(stock.train()))
    return {"torch": _step_of(stock, batch), "ours": _step_of(ours, batch)}


def _step_of(model: Any, batch: dict[str, Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    first = next(own for own in model.parameters() if own.dim() == 2)

    def step() -> Sequence[Tensor]:
        torch.cuda.manual_seed(0)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            outputs = model(**batch)
        outputs["loss"].backward()
        optimizer.step()
        return outputs["loss"].detach(), first.grad.norm()

    return step


def _generating(peers: Sequence[str]) -> Sides:
    """16 tokens at batch 1, after a prompt of 32."""
    transformers = needed("transformers", "transformers")
    config = transformers.AutoConfig.for_model(**QWEN_MOE | {"num_hidden_layers": 12})
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, 32))
    # Or a rounding could change the experts that a token chooses, and so all of its result.
    for layer in stock.model.layers:
        layer.mlp.gate.weight.data.zero_()
    optimize(ours := copy.deepcopy(stock))

    def first_logits(model: Any) -> Any:
        return model.generate(
            prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0,
            output_logits=True, return_dict_in_generate=True,
        ).logits[:1]  # fmt: skip

    return {"torch": partial(first_logits, stock), "ours": partial(first_logits, ours)}


WORK = [Work(own.group, own.name, partial(_sides, own), True) for own in _RECIPES]
WORK += [
    Work("optimized", name, partial(_optimized_sides, build))
    for name, build in (("nanogpt", _nanogpt), ("vit", _vit), ("bert", _bert))
]
WORK += [Work("generate", "qwen3-moe", _generating)]
