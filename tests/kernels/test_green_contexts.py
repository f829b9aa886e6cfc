"""A green context's limits belong to its streams."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

from cutlass_ops import enabled, explain, gemm, linear
from support import assert_exact, check_each_plan, integers, needs_hopper, reference, run_python

pytestmark = pytest.mark.gpu
driver = pytest.importorskip("cuda.bindings.driver")
IGNORE_SM_COSCHEDULING = 1
"""Its enum has another name in each release of the bindings."""


@pytest.fixture(autouse=True)
def _needs_green_contexts():
    needs_hopper()
    if int(torch.version.cuda.split(".")[0]) < 13:
        pytest.skip("needs CUDA 13")


def checked(function, *arguments):
    status, *results = getattr(driver, function)(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, function
    return results[0] if len(results) == 1 else results


# torch's allocator keeps memory by stream, so a context must outlive its test.
@cache
def green_context(sms, kind):
    """torch rounds up to whole groups of SMs. The driver also hands out loose ones."""
    torch.cuda.synchronize()
    whole = checked("cuDeviceGetDevResource", 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    flags = IGNORE_SM_COSCHEDULING if kind == "loose" else 0
    (group, *_), _, rest = checked("cuDevSmResourceSplitByCount", 1, whole, flags, sms)
    share = rest if kind == "rest" else group
    description = checked("cuDevResourceGenerateDesc", [share], 1)
    default = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = checked("cuGreenCtxCreate", description, 0, default)
    stream = checked(
        "cuGreenCtxStreamCreate", context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0
    )
    return checked("cuCtxFromGreenCtx", context), torch.cuda.ExternalStream(int(stream))


@contextmanager
def inside(sms, kind, by_stream):
    context, stream = green_context(sms, kind)
    torch.cuda.synchronize()
    if not by_stream:
        checked("cuCtxPushCurrent", context)
    try:
        with torch.cuda.stream(stream if by_stream else None):
            yield
            torch.cuda.current_stream().synchronize()
    finally:
        if not by_stream:
            assert int(checked("cuCtxPopCurrent")) == int(context), "the context was replaced"


@pytest.mark.parametrize("by_stream", [False, True])
@pytest.mark.parametrize(
    "share",
    [
        (2, "loose"),
        (12, "loose"),
        (50, "loose"),
        (8, "grouped"),
        (48, "grouped"),
        (112, "rest"),
        (120, "rest"),
    ],
    ids=str,
)
def test_every_plan_runs_in_a_share_of_the_gpu(share, by_stream):
    a, b = integers(520, 1032, dtype=torch.bfloat16), integers(1032, 776, dtype=torch.bfloat16)
    outside, expected = explain(a, b), reference(a, b)
    assert_exact(gemm(a, b), expected)
    with inside(*share, by_stream):
        assert explain(a, b).floor_us > outside.floor_us
        check_each_plan(a, b, expected=expected)
        assert_exact(linear(a, b.T.contiguous(), activation="relu"), expected.relu())
        assert outside.kept_because and not explain(a, b).kept_because
        with enabled():
            assert_exact(a @ b, expected)
    assert explain(a, b) == outside


def test_a_graph_captured_on_a_green_stream():
    a, b = integers(256, 4096, dtype=torch.bfloat16), integers(4096, 256, dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with inside(12, "loose", by_stream=True):
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = gemm(a, b)
        graph.replay()
    assert_exact(result, reference(a, b))


def test_a_first_call_inside_one_changes_nothing_outside():
    source = """
        import torch, cutlass_ops
        from torch.cuda.green_contexts import GreenContext
        torch.manual_seed(0)
        x = torch.randn(4096, 4096, device="cuda").bfloat16()
        if {green}:
            context = GreenContext.create(num_sms=12, device_id=0)
            context.set_context()
            assert (cutlass_ops.gemm(x, x) + x).isfinite().all()
            context.pop_context()
        for m, n in [(64, 4096), (256, 256), (300, 1024), (1024, 1024), (4096, 4096)]:
            a, b = x[:m], x[:n].T
            print(repr(cutlass_ops.explain(a, b)), cutlass_ops.gemm(a, b).view(torch.int16).sum())
    """
    assert (
        run_python(source.format(green=True)).stdout
        == run_python(source.format(green=False)).stdout
    )
