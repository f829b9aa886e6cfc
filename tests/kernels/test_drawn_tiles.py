"""Tiles are drawn from a counter: the bits do not depend on who runs them, or beside what."""

from functools import partial

import pytest
import torch

from cutlass_ops import gemm
from cutlass_ops._measure import timing
from cutlass_ops._ops.call import call_of
from support import (
    assert_exact,
    check_each_plan,
    counters_used_up,
    integers,
    needs_hopper,
    run_python,
)

ROWS = [
    "sm90_bf16_pingpong_128x128x64_rc",
    "sm90_bf16_cooperative_128x256x64_rc",
    "sm90_bf16_streamk_128x256x64_rc",
]
each_row = pytest.mark.parametrize("name", ROWS)


def real_operands(m=4200, n=3848, k=1096):
    """On real data, another order of the sums would show."""
    needs_hopper()
    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    return a, b.T


@pytest.mark.gpu
@each_row
@pytest.mark.parametrize("held", [1, 16, 100])
def test_each_cluster_gives_the_same_bits_beside_held_sms(name, held):
    a, b = real_operands()
    call = call_of(a, b, kernel=name, split_k=1, out_dtype=torch.float32)
    plans = [plan for plan in call.candidates_on_gpu(0) if not plan.fields()["swap"]]
    # 32 SMs that are left at random may have no room for a large cluster.
    plans = [p for p in plans if held < 100 or max(p.fields()["cluster"]) == 1]
    assert plans and all(plan.fields()["drawn"] for plan in plans)
    alone, beside = torch.full((2, len(plans), len(a), b.size(1)), torch.nan, device="cuda")

    def run_all(results):
        for plan, out in zip(plans, results, strict=True):
            call.run(plan, out)

    work = timing.Work(partial(run_all, alone))
    work.run = partial(run_all, beside)
    timing.one_burst(work, held)
    assert torch.equal(beside, alone)


@pytest.mark.gpu
@each_row
def test_many_streams_at_once(name):
    a, b = real_operands()
    product = partial(gemm, a, b, kernel=name, out_dtype=torch.float32)
    alone, streams = product(), [torch.cuda.Stream() for _ in range(8)]
    torch.cuda.synchronize()
    results = [product(stream=stream) for _ in range(3) for stream in streams]
    torch.cuda.synchronize()
    assert all(torch.equal(result, alone) for result in results)


@pytest.mark.gpu
@each_row
def test_two_graphs_of_one_stream_replay_at_once_beside_it(name):
    a, b = real_operands()
    product = partial(gemm, a, b, kernel=name, out_dtype=torch.float32)
    alone = product()
    home, *others = (torch.cuda.Stream() for _ in range(3))
    graphs, results = [torch.cuda.CUDAGraph() for _ in others], []
    for graph in graphs:
        with torch.cuda.graph(graph, stream=home):
            results += [product() for _ in range(4)]
    for _ in range(3):
        for result in results:
            result.fill_(torch.nan)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, others, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        eager = [product(stream=home) for _ in range(4)]
        torch.cuda.synchronize()
        assert all(torch.equal(result, alone) for result in results + eager)


@pytest.mark.gpu
def test_a_first_draw_inside_a_capture():
    needs_hopper()
    done = run_python("""
        import torch, cutlass_ops
        a = torch.ones(4096, 1024, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = cutlass_ops.gemm(a, a.T)
        graph.replay()
        assert cutlass_ops.explain(a, a.T).drawn and bool((result == 1024).all())
    """)
    assert done.stderr == ""


@pytest.mark.gpu
def test_with_no_counter_free_the_bits_stay_and_graphs_give_theirs_back():
    a, b = real_operands()
    out = torch.empty(len(a), b.size(1), device="cuda")
    product = partial(gemm, a, b, kernel=ROWS[-1], out=out)
    drawn = product().clone()
    with counters_used_up(product):
        fixed = timing.captured(product, [()], 1)
    out.fill_(torch.nan)
    fixed.run()
    assert_exact(out, drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["row", "col"])
def test_waves_that_sum_k_backward(order):
    needs_hopper()
    a = integers(3000, 6664, dtype=torch.bfloat16, order=order)
    check_each_plan(a, integers(6664, 3336, dtype=torch.bfloat16), out_dtype=torch.float32)


@pytest.mark.gpu
def test_streams_that_are_destroyed_give_their_counters_back():
    needs_hopper()
    pytest.importorskip("cuda.bindings.runtime")
    run_python("""
        import torch, cutlass_ops
        from cuda.bindings import runtime
        from cutlass_ops._native import native
        a = torch.ones(4096, 512, device="cuda", dtype=torch.bfloat16)
        b, outs = a.clone().T, a.new_zeros(8, 4096, 4096)
        assert cutlass_ops.explain(a, b).drawn
        before = native.free_tile_counters(0)
        torch.cuda.synchronize()
        for turn in range(5000):
            _, handle = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)
            stream = torch.cuda.ExternalStream(int(handle))
            cutlass_ops.gemm(a, b, out=outs[turn % 8], stream=stream)
            runtime.cudaStreamDestroy(handle)
            if turn % 1000 == 0:
                torch.cuda.synchronize()
                outs.zero_()
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        assert native.free_tile_counters(0) >= before - 160 and bool((outs == 512).all())
    """)
