"""`optimize(fp8=True)` on experts."""

import copy

import pytest
import torch
from tiny_experts import (
    beside,
    calls_of,
    compiled,
    experts_of,
    routed,
    step,
)
from torch._dynamo.testing import CompileCounterWithBackend

from cutlass_ops import configure
from cutlass_ops._bench.accuracy import fp8_tolerance
from cutlass_ops._patterns import fp8_gain
from optimized import expects_bypass
from support import needs_hopper, ops_run_by, relative_error

pytest.importorskip("transformers.integrations.moe")
pytestmark = expects_bypass

FP8 = "cutlass_ops::_in_blocks"


@pytest.fixture
def small_fp8(monkeypatch, device):
    """From 20 tokens on, which have two slots each among four experts."""
    if device == "cuda":
        needs_hopper()
    monkeypatch.setattr(fp8_gain, "LEAST_USES_OF_EXPERTS", 64)
    monkeypatch.setattr(fp8_gain, "LEAST_SLOTS", 10)
    layer = experts_of("mixtral", hidden_size=128, intermediate_size=128)
    triple = beside(layer.to(device, torch.bfloat16), fp8=True)
    return *triple, lambda tokens: routed(tokens, 128, torch.bfloat16, device)


def test_fp8_takes_the_calls_with_enough_tokens(small_fp8):
    stock, ours, report, inputs = small_fp8
    assert report.changed == {"": "experts in FP8"}
    assert calls_of(FP8, ours, *inputs(20)) and not calls_of(FP8, ours, *inputs(19))
    given = inputs(200)
    for found, expected in zip(step(ours, *given), step(stock, *given), strict=True):
        assert relative_error(found, expected.double()) < fp8_tolerance(6)
    with configure(batch_invariant=True), torch.no_grad():
        assert torch.equal(ours(*(own[:1] for own in given)), ours(*given)[:1])
    assert calls_of(FP8, copy.deepcopy(ours), *given)
    ran = ops_run_by(lambda: torch.func.grad(lambda x: ours(x, *given[1:]).sum())(given[0]))
    assert not ran[FP8] and not report.calls[""].unfused
    report.undo()
    assert not calls_of(FP8, ours, *given)


@pytest.mark.parametrize("trains", [False, True])
def test_fp8_with_a_dynamic_number_of_tokens(trains, small_fp8):
    _, ours, _, inputs = small_fp8
    run = compiled(ours, backend=(counter := CompileCounterWithBackend("aot_eager")), dynamic=True)
    with torch.set_grad_enabled(trains):
        for tokens in (5, 50):
            run(*(given := inputs(tokens)))
            assert bool(ops_run_by(lambda: run(*given))[FP8]) == trains
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("family", "width", "reason"),
    [
        ("mixtral", 48, "too small"),
        ("mixtral", 192, "multiples of 128"),
        ("gpt_oss", 128, "interl"),
    ],
)
def test_the_report_tells_why_experts_are_not_in_fp8(family, width, reason, monkeypatch):
    monkeypatch.setattr(fp8_gain, "LEAST_USES_OF_EXPERTS", 64)
    monkeypatch.setattr(fp8_gain, "LEAST_SLOTS", 1)
    _, ours, report = beside(experts_of(family, hidden_size=128, intermediate_size=width), fp8=True)
    assert report.changed[""].startswith("experts (not in FP8") and reason in report.changed[""]
    assert not calls_of(FP8, ours, *routed(9, 128))
