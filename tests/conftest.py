from collections import Counter

import pytest
import torch
from hypothesis import settings

from cutlass_ops._layers import chunk, cross_entropy
from support import runs_here

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _small_losses_fuse_too(request, monkeypatch):
    """Or else only large tests would reach the loss's kernels."""
    if not request.node.get_closest_marker("few_logits"):
        monkeypatch.setattr(cross_entropy, "MOST_UNFUSED_LOGITS", -1)
        monkeypatch.setattr(chunk, "LEAST_BOUNDED_WEIGHT", 1)


@pytest.fixture
def kernel(request):
    if not runs_here(request.param):
        pytest.skip("not built for this GPU")
    return request.param


def pytest_terminal_summary(terminalreporter):
    outcomes = Counter()
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        outcomes.update(dict(report.user_properties).get("opinfo", {}))
    for outcome, count in sorted(outcomes.items()):
        terminalreporter.line(f"OpInfo samples, {outcome}: {count}")
