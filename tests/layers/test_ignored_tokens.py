"""Tokens that do not count reach no result of a head, and cost its products nothing."""

import math

import pytest
import torch

from cutlass_ops import linear_cross_entropy, linear_divergence, token_logprobs
from cutlass_ops._bench import gpu_time
from heads import inputs_of
from support import assert_exact, needs_hopper, never_waiting, relative_error, result_and_gradients


def with_entropy(x, weight, target, bias, **options):
    logprobs, entropy, _ = token_logprobs(x, weight, target, bias, entropy=True, **options)
    return (logprobs + entropy).sum()


def divergence(x, weight, target, bias, **options):
    teacher = x.detach().roll(1, 1), weight.detach()
    return linear_divergence(
        x, weight, *teacher, bias=bias, mask=target >= 0, beta=0.5, reduction="sum", **options
    )


HEADS = {
    "loss": lambda *inputs, **options: linear_cross_entropy(*inputs, reduction="sum", **options),
    "logprobs": lambda *inputs, **options: token_logprobs(*inputs, **options).logprobs.sum(),
    "entropy": with_entropy,
    "divergence": divergence,
}
each_head = pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)


def spoil_free_memory(device):
    """So that a read of what was never written shows."""
    sizes = [2**own for own in range(8, 24)] * 4 * (device == "cuda")
    return len(
        [torch.full((size,), math.nan, dtype=torch.float16, device=device) for size in sizes]
    )


@each_head
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("chunk_size", [None, 256])
@pytest.mark.parametrize("kept", [0, 1, 130, 699])
def test_they_may_hold_nan(device, head, half, chunk_size, kept):
    x, weight, target, bias = inputs_of(700, 64, 2100, device, half, ignored=5)
    counts = torch.randperm(700, device=device) < kept
    given = [
        x.masked_fill(~counts[:, None], math.nan),
        weight,
        target.masked_fill(~counts, -100),
        bias,
    ]
    spoil_free_memory(device)
    loss, of_x, *others = result_and_gradients(
        lambda *own: head(*own, chunk_size=chunk_size), given
    )
    assert not of_x[~counts].any()
    expected = result_and_gradients(
        head, [x[counts], weight, target[counts], bias], None, torch.float64
    )
    for own, exact in zip((loss, of_x[counts], *others), expected, strict=True):
        assert relative_error(own, exact) < 0.02 if kept else not own.any()


@pytest.mark.few_logits
def test_so_they_may_among_few_logits(device):
    x, weight, target, bias = inputs_of(20, 16, 33, device)
    given = [x.masked_fill(target[:, None] < 0, math.nan), weight, target, bias]
    for options in ({}, {"z_loss": 0.1}):
        ours, clean = (
            result_and_gradients(
                lambda *own, more=options: linear_cross_entropy(*own, **more), inputs
            )
            for inputs in (given, [x, weight, target, bias])
        )
        assert_exact(ours, clean)


@pytest.mark.gpu
@each_head
def test_a_graph_replays_with_any_number_of_them(head):
    inputs = inputs_of(1500, 128, 9000, "cuda")
    labels = inputs[2].clamp_min(0)
    result_and_gradients(head, inputs)
    with never_waiting():
        result_and_gradients(head, inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = result_and_gradients(head, inputs)
    for share in (0.9, 1, 0, 0.3):
        inputs[2].copy_(labels.masked_fill(torch.rand(1500, device="cuda") < share, -100))
        graph.replay()
        assert_exact(results, result_and_gradients(head, inputs))


@pytest.mark.gpu
@each_head
def test_the_products_stop_at_the_last_token_that_counts(head):
    needs_hopper()
    x, weight, target, bias = inputs_of(8192, 1024, 32000, "cuda", ignored=5)

    def milliseconds(labels):
        def step():
            result_and_gradients(head, [x, weight, labels, bias])

        # The least, since other tests may share the GPU.
        return min(
            gpu_time.milliseconds_by_kind(gpu_time.kernels_of(step))["products"] for _ in range(7)
        )

    few = target.masked_fill(torch.arange(8192, device="cuda") % 32 > 0, -100)
    assert milliseconds(few) < 0.4 * milliseconds(target)
