"""Many calls: each against float64, and from several threads against a serial run."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import pytest
import torch

from cutlass_ops import gemm, linear
from cutlass_ops._ops.call import call_of
from support import SENTINEL, gemm_rows, integers, placement, reference, runs_here, surrounded

pytestmark = pytest.mark.gpu

PROBLEMS = int(os.environ.get("CUTLASS_OPS_TEST_PROBLEMS", "100000"))
SHARDS = 20
CHECKED_AT_ONCE = 250


def near_an_edge(rng, tile):
    multiple = max(tile, rng.choice([1, 8])) * rng.choice([1, 1, 1, 2, 3, 5])
    return max(
        1, rng.choice([multiple + rng.choice([-8, -1, 0, 0, 1, 8]), rng.randint(1, multiple)])
    )


def run_a_problem(rng, row, forced):
    """Returns whether it went wrong, still on the GPU; what it was; and any plan that was drawn."""
    m, n, k = (near_an_edge(rng, side) for side in row.tile)
    k = min(k * rng.choice([1, 1, 1, 7]), 256 if row.kind in ("packed", "shallow") else 4000)
    out_dtype = (
        rng.choice([row.dtype, row.dtype, torch.float32]) if row.dtype.itemsize == 2 else row.dtype
    )
    batch = rng.choice([(), (), (), (2,), (rng.randint(1, 1 + 2**16 // (m * n + k * (m + n))),)])
    places = [placement(rng) for _ in range(4)]
    for place, order, length in zip(places, row.layouts, [(k, m), (n, k)], strict=False):
        if order in ("row", "col") and rng.random() < 0.6:
            place.clear()
            place.update(order=order, pad=-length[order == "col"] % 8)
    a = integers(*rng.choice([batch, batch, ()]), m, k, dtype=row.dtype, **places[0])
    b = integers(*batch, k, n, dtype=row.dtype, **places[1])
    c_shape = rng.choice([None, None, (n,), (m, 1), (m, n), (*batch, m, n)])
    c = c_shape and integers(*c_shape, dtype=rng.choice([row.dtype, out_dtype]), **places[2])
    scalars = rng.choice([(1, 1), (1, 1), (2, -3), (-0.5, 0.25), (1, 0)])
    options = {"out_dtype": out_dtype, "split_k": rng.choice([None, None, 1, 2, 5])}
    options |= {"precision": row.precision} if row.dtype == torch.float32 else {}
    options |= {"kernel": row.name} if forced else {}

    where = places[3] if rng.random() < 0.5 else {}
    out, wanted = (surrounded((*batch, m, n), out_dtype, "cuda", SENTINEL, **where) for _ in "12")
    wanted.copy_(reference(a, b, c, *scalars, out_dtype))
    plan = None
    if forced and not where:
        # Any of the kernel's plans, so that each swap and cluster has its turn.
        call = call_of(a, b, c, *scalars, **options)
        candidate = rng.choice(call.candidates_on_gpu(0))
        call.run(candidate, out)
        plan = candidate.fields()
        assert plan["kernel"] == row.name
    else:
        gemm(a, b, c, *scalars, out=out, **options)
    problem = batch, m, n, k, places, c_shape, scalars, options
    return (out._base != wanted._base).any(), problem, plan


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_problems_on_every_row_match_float64(shard):
    rng, rows = random.Random(shard), [row for row in gemm_rows() if runs_here(row)]
    count = max(PROBLEMS // SHARDS, 2 * len(rows))
    plans = []
    for first in range(0, count, CHECKED_AT_ONCE):
        turns = range(first, min(first + CHECKED_AT_ONCE, count))
        done = [
            run_a_problem(rng, rows[turn % len(rows)], turn // len(rows) % 5 < 4) for turn in turns
        ]
        verdicts, problems, drawn = zip(*done, strict=True)
        assert not list(compress(problems, torch.stack(verdicts).tolist()))
        plans += filter(None, drawn)
    # The problems must reach each path that a plan can take, or they would pass for nothing.
    assert {plan["swap"] for plan in plans} == {False, True}
    assert {plan["repack"] for plan in plans} == {(), ("a",), ("b",), ("a", "b")}
    assert max(plan["split_k"] for plan in plans) > 1
    assert any(plan["cluster"] != (1, 1) for plan in plans) == any(
        r.cluster != (1, 1) for r in rows
    )


def mixed_calls():
    """Each kind of kernel, repacks, slices and a fused layer, on values whose sums are inexact."""
    shapes = [(64, 123, 6), (264, 520, 136), (301, 203, 517), (24, 40, 16384), (1, 2048, 1024)]
    calls = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for m, n, k in shapes:
            a, b, c = (torch.randn(s, dtype=dtype, device="cuda") for s in [(m, k), (k, n), (n,)])
            calls.append(lambda a=a, b=b, c=c: gemm(a, b, c, 0.5, 2))
    for row in {row.kind: row for row in gemm_rows() if runs_here(row)}.values():
        a, b = (torch.randn(s, dtype=row.dtype, device="cuda") for s in [(2, 264, 256), (256, 72)])
        calls.append(lambda a=a, b=b, name=row.name: gemm(a, b, kernel=name))
    x, weight = (torch.randn(s, device="cuda").bfloat16() for s in [(1024, 64), (1024, 64)])
    return [*calls, lambda: linear(x, weight, activation="gelu")]


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def test_four_threads_get_the_serial_bits_and_memory_stays_flat():
    calls = mixed_calls()
    expected = [call().view(torch.uint8) for call in calls]
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def work(index, count):
        rng = random.Random(index + count)
        with torch.cuda.stream(streams[index]):
            differs = torch.zeros((), dtype=torch.bool, device="cuda")
            for turn in range(count):
                which = turn if turn < len(calls) else rng.randrange(len(calls))
                differs |= (calls[which]().view(torch.uint8) != expected[which]).any()
            return differs.item()

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(work, range(4), [2000] * 4))
        host, device = resident_megabytes(), torch.cuda.memory_allocated()
        reserved = torch.cuda.memory_reserved()
        assert not any(pool.map(work, range(4), [PROBLEMS // 4] * 4))
        assert resident_megabytes() - host < 2
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (device, reserved)
