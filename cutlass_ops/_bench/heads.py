"""The functions of a head beside TRL's, and with no gradient beside torch's bare products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.cross_entropy import linear_cross_entropy
from .._layers.divergence import linear_divergence
from .._layers.logprobs import token_logprobs
from .extras import needed
from .layers import random_rows, random_weight
from .works import Sides, Step, Work

_IGNORED = 0.75


class _Head(NamedTuple):
    trls: Step
    ours: Step
    """Each gives first what is differentiated."""
    leaves: Sequence[Tensor]
    products: Sequence[tuple[Tensor, Tensor]]


def _operands(tokens: int, width: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    return random_rows(tokens, width), random_weight(vocabulary, width), target


def _trls_logprobs(x: Tensor, weight: Tensor, target: Tensor, *outputs: str) -> Sequence[Tensor]:
    utils = needed("trl.trainer.utils", "trl")
    options = 1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, outputs
    return utils._ChunkedLogProbFunction.apply(x, weight, None, target, *options)[:2]  # type: ignore[no-any-return]


def _logprobs(*shape: int, frozen: bool = False) -> _Head:
    x, weight, _ = given = _operands(*shape)
    return _Head(
        partial(_trls_logprobs, *given, "entropy", "is_top1"),
        lambda: token_logprobs(*given, entropy=True)[:2],  # type: ignore[arg-type, return-value]
        [x] if frozen else [x, weight],
        [(x, weight)],
    )


def _ignored(*shape: int) -> _Head:
    x, weight, target = _operands(*shape)
    target[torch.randperm(len(x))[: int(_IGNORED * len(x))]] = -100

    def trls() -> Sequence[Tensor]:
        counts = target != -100
        return [-_trls_logprobs(x[counts], weight, target[counts])[0].mean()]

    products = [(x[target != -100], weight)]
    return _Head(trls, lambda: [linear_cross_entropy(x, weight, target)], [x, weight], products)


def _divergence(tokens: int, width: int, vocabulary: int, teacher: int, beta: float) -> _Head:
    trls = needed("trl.trainer.distillation_trainer", "trl")._chunked_divergence_loss
    heads = [_operands(tokens, own, vocabulary)[:2] for own in (width, teacher)]
    (x, weight), (teacher_x, teacher_weight) = heads
    mask = torch.ones(1, tokens, dtype=torch.long, device="cuda")
    return _Head(
        lambda: trls(x[None], teacher_x[None], weight, teacher_weight, mask, beta)[:1],
        lambda: [linear_divergence(*heads[0], *heads[1], beta=beta, mask=mask[0])],
        [x, weight],
        heads,
    )


def _both_ways(build: Callable[[], _Head], peers: Sequence[str]) -> Sides:
    head = build()
    grad = torch.randn_like(head.ours()[0])
    leaves = [own.requires_grad_() for own in head.leaves]

    def step(forward: Step) -> Sequence[Tensor]:
        results = forward()
        return *(own.detach() for own in results), *torch.autograd.grad(results[0], leaves, grad)

    return {"torch": partial(step, head.trls), "ours": partial(step, head.ours)}


def _no_grad(build: Callable[[], _Head], peers: Sequence[str]) -> Sides:
    head = build()
    expected = head.trls()

    def multiply() -> Sequence[Tensor]:
        """TRL's results still judge ours."""
        for x, weight in head.products:
            torch.mm(x, weight.T)
        return expected

    return {"torch": multiply, "ours": head.ours}


_HEADS: list[tuple[str, str, Any]] = [
    ("logprobs", "8192x4096x128256", partial(_logprobs, 8192, 4096, 128256)),
    ("logprobs", "16384x1024x151936", partial(_logprobs, 16384, 1024, 151936)),
    ("logprobs", "frozen-8192x2048x128256", partial(_logprobs, 8192, 2048, 128256, frozen=True)),
    ("ignored", "8192x2048x128256", partial(_ignored, 8192, 2048, 128256)),
    ("divergence", "kl-8192x2048x128256", partial(_divergence, 8192, 2048, 128256, 4096, 0)),
    ("divergence", "jsd-8192x1024x151936", partial(_divergence, 8192, 1024, 151936, 2560, 0.5)),
]
WORK = [Work(group, name, partial(_both_ways, build)) for group, name, build in _HEADS]
WORK += [Work(f"{group}-no-grad", name, partial(_no_grad, build)) for group, name, build in _HEADS]
