"""Training steps of stock models under `enable()` alone."""

from collections.abc import Sequence
from functools import partial

from .._routing import enabled
from .training import Recipe, Training, decoder
from .works import Sides, Work

_LLAMA = decoder("llama", 4, 4096, 14336, 32, vocab_size=32000)
_RECIPES = [
    Recipe("models", "gpt2", {"model_type": "gpt2"}, 16, 1024, float32_weights=True),
    Recipe("models", "llama", _LLAMA, float32_weights=True),
]


def _sides(recipe: Recipe, peers: Sequence[str]) -> Sides:
    step = Training(recipe).results
    return {"torch": step, "ours": enabled()(step)}


WORK = [Work(own.group, own.name, partial(_sides, own), True) for own in _RECIPES]
