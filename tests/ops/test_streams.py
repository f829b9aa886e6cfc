"""Streams, threads, graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cutlass_ops import gemm
from support import assert_exact, integers, one_of_each_kind, reference, run_python

pytestmark = pytest.mark.gpu

# One each of: a small kernel, TMA, a repack, and K slices.
SHAPES = [(64, 123, 6), (520, 776, 264), (1001, 1003, 517), (24, 40, 65536)]
LONG_CYCLES = 100_000_000


def operands(m, n, k):
    return integers(m, k, dtype=torch.bfloat16), integers(k, n, dtype=torch.bfloat16)


@pytest.mark.parametrize("by_argument", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_side_stream_behind_a_long_kernel(shape, by_argument):
    a, b = operands(*shape)
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    # Loads the kernels and fills the stream's memory pool, either of which may synchronize.
    gemm(late, b, stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG_CYCLES)
        late.copy_(a)
    with torch.cuda.stream(None if by_argument else stream):
        result = gemm(late, b, stream=stream if by_argument else None)
    assert not stream.query(), "the call waited for the GPU"
    assert torch.cuda.current_stream() != stream
    stream.synchronize()
    assert_exact(result, reference(a, b))


@pytest.mark.parametrize("split_k", [1, 3])
@one_of_each_kind()
def test_each_kind_on_a_new_thread_a_busy_stream_and_in_a_graph(kernel, split_k):
    """Each call reads the result of the one before, which is unaligned and so may be repacked."""
    x, late = (integers(300, 201, dtype=kernel.dtype) for _ in range(2))
    shift = torch.eye(201, dtype=kernel.dtype, device="cuda").roll(1, 1)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def chain():
        result = x
        for _ in range(4):
            result = gemm(result, shift, kernel=kernel.name, split_k=split_k, stream=stream)
        return result

    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        replayed = chain()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG_CYCLES // 10)
        x.copy_(late)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(chain).result()
    stream.synchronize()
    assert_exact(result, late.roll(4, 1))
    torch.cuda.empty_cache()
    graph.replay()
    assert_exact(replayed, result)


def test_casts_and_the_backward_pass_follow_the_stream_argument():
    a, b = integers(72, 40), integers(40, 56).requires_grad_()
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG_CYCLES)
        late.copy_(a)
    with torch.autocast("cuda", torch.float16):
        result = gemm(late, b, stream=stream)
    (grad,) = torch.autograd.grad(result, b, torch.ones_like(result))
    torch.cuda.synchronize()
    assert_exact(result, reference(a, b, dtype=torch.float16))
    assert_exact(grad, a.sum(0)[:, None].expand(40, 56))


def test_four_threads_on_four_streams():
    problems = [operands(*shape) for shape in SHAPES]
    torch.cuda.synchronize()

    def work(_):
        stream = torch.cuda.Stream()
        return [[gemm(a, b, stream=stream) for a, b in problems] for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        rounds = [results for thread in pool.map(work, range(4)) for results in thread]
    torch.cuda.synchronize()
    expected = [reference(a, b) for a, b in problems]
    for results in rounds:
        assert_exact(results, expected)


@pytest.mark.parametrize("size", [8, 264, 1001, 2048])
def test_a_graph_of_dependent_calls_replays_with_new_inputs(dtype, size):
    x = integers(size, size, dtype=dtype)
    shift = torch.eye(size, dtype=dtype, device="cuda").roll(1, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = x
        for step in range(12):
            result = gemm(result, shift, split_k=2 if step % 3 == 0 else None)
    for _ in range(3):
        x.copy_(integers(size, size, dtype=dtype))
        torch.cuda.empty_cache()
        graph.replay()
        assert_exact(result, x.roll(12, 1))


@one_of_each_kind()
def test_a_small_operand_that_changes_is_not_read_from_a_stale_cache(kernel):
    """Each call may start while the one before still runs, and L1 still holds the old weight."""
    x = integers(30000, 32, dtype=kernel.dtype)
    weights, weight = integers(6, 32, 32, dtype=kernel.dtype), x.new_empty(32, 32)
    eye, results = torch.eye(32, dtype=x.dtype, device="cuda"), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for own in weights:
            gemm(own, eye, out=weight)
            results.append(gemm(x, weight, kernel=kernel.name))
    graph.replay()
    assert_exact(results, [reference(x, own) for own in weights])


def test_first_calls_in_a_capture_a_thread_and_a_backward_pass():
    done = run_python("""
        import threading, torch, cutlass_ops
        a = torch.ones(1024, 1024, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [cutlass_ops.gemm(a, a)]
        graph.replay()

        out = torch.empty_like(a)
        thread = threading.Thread(target=lambda: results.append(cutlass_ops.gemm(a, a, out=out)))
        thread.start()
        thread.join()

        leaf = a.clone().requires_grad_()
        results += torch.autograd.grad(cutlass_ops.gemm(leaf, a), leaf, a)
        assert [bool((result == 1024).all()) for result in results] == [True] * 3
    """)
    assert done.stderr == ""


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = (tensor.to("cuda:1") for tensor in operands(520, 776, 264))
    assert_exact(gemm(a, b), reference(a, b))
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="the stream is on cuda:0"):
        gemm(a, b, stream=torch.cuda.Stream(0))


@pytest.mark.gpu
def test_more_shapes_than_a_thread_remembers_plans_for():
    a, b = integers(70_000, 1).clone(), integers(1, 1).clone()
    for rows in range(1, len(a) + 1):
        result = gemm(a[:rows], b, kernel="sm70_f32_direct")
    assert_exact(result, a * b)
    for rows in range(1, len(a), 997):
        assert_exact(gemm(a[:rows], b, kernel="sm70_f32_direct"), a[:rows] * b)
