"""`configure` and `enabled`, in blocks that overlap on several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cutlass_ops import configure, explain, gemm
from cutlass_ops._setting import Changes, Setting
from support import assert_exact, integers, meta, needs_hopper, reference


def is_invariant():
    return explain(meta(17, 16384), meta(16384, 256), arch=90).split_k == 1


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield [lambda work, own=own: own.submit(work).result() for own in (first, second)]


def opened(**settings):
    block = configure(**settings)
    block.__enter__()
    return lambda: block.__exit__(None, None, None)


@pytest.mark.parametrize("second_wants", [True, False])
@pytest.mark.parametrize("first_to_end", [0, 1])
def test_invariance_holds_until_the_last_block_that_wants_it_ends(
    threads, second_wants, first_to_end
):
    wants = [True, second_wants]
    ends = [on(lambda w=w: opened(batch_invariant=w)) for on, w in zip(threads, wants, strict=True)]
    seen = [is_invariant()]
    for place in (first_to_end, 1 - first_to_end):
        threads[place](ends[place])
        seen.append(is_invariant())
    assert seen == [True, wants[1 - first_to_end], False]


def test_a_block_takes_back_its_own_threads_changes_alone(threads):
    seen = []
    setting = Setting(0, seen.append, safest=max)
    with Changes((setting, 5)):
        threads[0](lambda: setting.change(2))
        assert seen[-1] == 5
        setting.change(9)
        assert seen[-1] == 9
    assert seen[-1] == 2
    for value in range(1000):
        setting.change(value)
    with Changes((setting, 1)):
        assert seen[-1] == 1
    assert seen[-1] == 999 and len(setting._changes) < 6


def test_a_bad_value_changes_nothing():
    with pytest.raises(TypeError, match="dependent_launch must be True or False"):
        configure(batch_invariant=True, dependent_launch="no")
    assert not is_invariant()


@pytest.mark.gpu
@pytest.mark.parametrize("dependent", [False, True])
def test_dependent_launch_decides_the_edges_of_a_graph(dependent):
    needs_hopper()
    runtime = pytest.importorskip("cuda.bindings.runtime")
    a, graph = integers(256, 256, dtype=torch.half), torch.cuda.CUDAGraph(keep_graph=True)
    with configure(dependent_launch=dependent), torch.cuda.graph(graph):
        results = [gemm(a, a), gemm(a, a, split_k=4), gemm(a[:, 1:], a[1:])]
    graph.replay()
    assert_exact(results, [reference(a, a), reference(a, a), reference(a[:, 1:], a[1:])])
    count = runtime.cudaGraphGetEdges(graph.raw_cuda_graph())[-1]
    edges = runtime.cudaGraphGetEdges(graph.raw_cuda_graph(), count)[3]
    assert count >= 2 and any(int(edge.type) for edge in edges) == dependent
