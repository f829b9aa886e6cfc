"""Whole training steps and fused layers against torch eager, with the host's time included."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _timing as timing
from .._ops.linear import linear
from .._ops.mlp import mlp
from .._routing import enabled
from .accuracy import is_near

Step = Callable[[], Tensor]
_TOKENS, _WIDTH, _HIDDEN = 16384, 768, 3072
_RUN_US = 20_000


@dataclass(frozen=True)
class Work:
    name: str
    sides: Callable[[], tuple[Step, Step]]
    """torch's step and ours. Each returns a result that depends on all of its products."""
    group: str = "models"

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"


def _language_model(family: str, batch: int, length: int, **sizes: Any) -> tuple[Step, Step]:
    try:
        import transformers
    except ImportError:
        raise SystemExit(
            "bench: this needs transformers. Run `pip install transformers`."
        ) from None

    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        tokens = torch.randint(config.vocab_size, (batch, length))
    # With no learning rate, both sides see the same weights, and the update still does its work.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step() -> Tensor:
        torch.manual_seed(0)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        gradient: Tensor = model.get_input_embeddings().weight.grad
        return gradient

    return step, enabled()(step)


def _random(*shape: int, scale: float = 1) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale


def _linear(fused_peer: bool) -> tuple[Step, Step]:
    x, bias = _random(_TOKENS, _WIDTH), _random(_HIDDEN)
    weight = _random(_HIDDEN, _WIDTH, scale=_WIDTH**-0.5)

    def theirs() -> Tensor:
        if fused_peer:
            return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    return theirs, lambda: linear(x, weight, bias, activation="gelu_tanh")


def _mlp() -> tuple[Step, Step]:
    w1, w2 = (
        _random(_HIDDEN, _WIDTH, scale=_WIDTH**-0.5),
        _random(_WIDTH, _HIDDEN, scale=_HIDDEN**-0.5),
    )
    x, b1, b2, grad = (
        _random(_TOKENS, _WIDTH),
        _random(_HIDDEN),
        _random(_WIDTH),
        _random(_TOKENS, _WIDTH),
    )
    inputs = [tensor.requires_grad_() for tensor in (x, w1, b1, w2, b2)]

    def step(forward: Step) -> Step:
        return lambda: torch.autograd.grad(forward(), inputs, grad)[1]

    return (
        step(lambda: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)),
        step(lambda: mlp(x, w1, b1, w2, b2)),
    )


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WORK = [
    Work("gpt2", partial(_language_model, "gpt2", 16, 1024)),
    Work("llama", partial(_language_model, "llama", 4, 2048, **_LLAMA)),
    Work("linear", partial(_linear, fused_peer=False)),
    Work("linear-vs-fused", partial(_linear, fused_peer=True)),
    Work("mlp", _mlp),
]


def measure(work: Work, quick: bool) -> dict[str, Any]:
    sides = work.sides()
    expected, result = (step().float().cpu() for step in sides)
    torch_mb, ours_mb = (_peak_megabytes(step) for step in sides)
    torch_us, ours_us = timing.sustained([_eager(step) for step in sides], quick)
    return {
        "group": work.group,
        "name": work.name,
        "torch_us": torch_us,
        "ours_us": ours_us,
        "ratio": torch_us / ours_us,
        "torch_mb": torch_mb,
        "ours_mb": ours_mb,
        "correct": is_near(expected, result),
    }


def _peak_megabytes(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e6


def _eager(step: Step) -> timing.Work:
    """Enough steps that a wait for the host before the first does not count."""

    def run(steps: int) -> None:
        for _ in range(steps):
            step()

    steps = timing.calls_in(_RUN_US, timing.start(step)())
    return timing.Work(partial(run, steps), steps)
