"""configure(reserved_sms=...) and torch's carve-out."""

import json
import math
from contextlib import contextmanager

import pytest
import torch

from cutlass_ops import configure, enabled, explain, gemm, linear
from cutlass_ops._native import native
from support import assert_exact, check_each_plan, integers, needs_hopper, reference


def reserved():
    return native.sms_to_leave_free()


@contextmanager
def carve_out(reserved_sms):
    torch._C._set_sm_carveout_experimental(reserved_sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def test_a_call_lasts_and_a_block_restores():
    with configure(reserved_sms=0):
        configure(reserved_sms=4)
        configure()
        with pytest.raises(KeyError), configure(reserved_sms=8):
            assert reserved() == 8
            raise KeyError
        assert reserved() == 4
    assert reserved() == 0


@pytest.mark.parametrize(
    ("count", "error"), [(-1, ValueError), (10**20, ValueError), (1.5, TypeError)]
)
def test_a_bad_count_changes_nothing(count, error):
    with pytest.raises(error):
        configure(reserved_sms=count)
    assert reserved() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [configure, carve_out])
def test_large_products_leave_the_sms_free_forward_and_backward(limit, tmp_path):
    needs_hopper()
    sms = torch.cuda.get_device_properties().multi_processor_count
    x, weight = (integers(4096, 4096, dtype=torch.half).clone().requires_grad_() for _ in "xw")

    def grids():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.autograd.grad(linear(x, weight, activation="relu"), (x, weight), x.detach())
            with enabled():
                x @ weight
            torch.cuda.synchronize()
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        products = [e for e in events if e.get("cat") == "kernel" and "Universal" in e["name"]]
        assert len(products) == 4
        return [math.prod(event["args"]["grid"]) for event in products]

    with limit(reserved_sms=33):
        assert max(grids()) <= sms - 33
    assert min(grids()) > sms - 33


@pytest.mark.gpu
@pytest.mark.parametrize("left", [1, 3, 37])
def test_every_plan_runs_on_the_sms_that_are_left(left):
    a, b = integers(264, 1032, dtype=torch.bfloat16), integers(1032, 392, dtype=torch.bfloat16)
    sms, whole = torch.cuda.get_device_properties().multi_processor_count, explain(a, b)
    with configure(reserved_sms=max(sms - left, 0)):
        check_each_plan(a, b)
    with configure(reserved_sms=sms), pytest.raises(RuntimeError, match="leaves none of this GPU"):
        gemm(a, b)
    assert explain(a, b) == whole
    assert_exact(gemm(a, b), reference(a, b))
