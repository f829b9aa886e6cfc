"""Runs the built kernels under compute-sanitizer, with torch's caching allocator off.

memcheck takes every row. racecheck and initcheck take the kernels that are not CUTLASS's.
Each takes the passes of a transformer block, of its adapters, of experts and of a divergence.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from sanitized_passes import run_adapter_passes, run_block_passes, run_divergence, run_expert_passes
from torch import Tensor

import cutlass_ops
from cutlass_ops._layers import chunk
from cutlass_ops._native import native
from cutlass_ops._ops.call import call_of
from cutlass_ops._planning.arguments import planned_call

WGMMA_KINDS = ("pingpong", "cooperative", "streamk")
OWN_KINDS = (*WGMMA_KINDS, "sliced", "dmma", "shallow", "streaming", "packed", "direct", "plain")
TOOLS = ("memcheck", "racecheck", "initcheck")


def rows_for(tool: str, pattern: str) -> list[cutlass_ops.Kernel]:
    major, minor = torch.cuda.get_device_capability()
    arch = 10 * major + minor
    return [
        row
        for row in cutlass_ops.kernels()
        if row.built and (arch == 90 if row.arch == 90 else arch >= row.arch)
        if tool == "memcheck" or row.kind in OWN_KINDS
        if re.search(pattern, row.name)
    ]


def matrices(
    rows: int, cols: int, order: str, dtype: torch.dtype, offset: int = 0, pitch_step: int = 1
) -> Tensor:
    """Two that end where their allocation does. A copy from the host runs no kernel of torch's."""
    count, length = (cols, rows) if order == "col" else (rows, cols)
    pitch = length + -length % pitch_step
    memory = torch.randint(-3, 4, (offset + (2 * count - 1) * pitch + length,)).to(dtype).cuda()
    stored = memory.as_strided((2, count, length), (count * pitch, pitch, 1), offset)
    return stored.mT if order == "col" else stored


def exercise(row: cutlass_ops.Kernel, tool: str) -> None:
    m, n, k = (max(side, 16) for side in row.tile)
    if row.dtype.itemsize == 1:
        run_scaled(row, m, n, k)
        return
    long_k = min(5 * k, 240) if row.kind in ("packed", "shallow") else 5 * k
    run_plans(row, m + 8, n + 24, long_k + 8)  # in place
    run_plans(row, m + 3, n + 5, k + 7, offset=1)
    run_plans(row, m + 3, n + 5, long_k + 3, pitch_step=8)  # aligned rows that end inside a vector
    run_plans(row, 13, 9, long_k, split_k=3)  # odd, so that initcheck sees the slices' stores
    if row.kind in ("pingpong", "cooperative"):
        for slices in (2, 4):
            run_plans(row, m + 3, n + 8, 4 * k, split_k=slices, joined=tool == "initcheck")
    if row.kind in WGMMA_KINDS:
        # On so few SMs a small problem takes several waves, and its tiles are drawn.
        sms = torch.cuda.get_device_properties().multi_processor_count
        left, steps = (4, 4) if row.kind == "streamk" else (2, 1)
        with cutlass_ops.configure(reserved_sms=sms - left):
            run_plans(row, 2 * m + 3, 2 * n + 8, steps * k, drawn=True)
    run_symmetric(row, m + n + 3, k + 8, with_c=False)
    # The sums that wait for c are stored by TMA, which initcheck would take for unwritten.
    if tool != "initcheck" or row.kind not in WGMMA_KINDS:
        run_symmetric(row, m + n + 3, k + 8, with_c=True)
    if row.kind in WGMMA_KINDS:
        run_symmetric(row, m + n + 8, k + 8, with_c=False)  # the store itself mirrors
    if row.fuses:
        run_fused(row, m + 8, n + 24, k + 8)
    if row.kind in WGMMA_KINDS and row.dtype.itemsize == 2 and not row.variant:
        run_segments(row, m + 8, n, k + 8)
    if row.variant:
        run_variant(row, m + 8, n + 24, k + 8, tool)
    if row.kind == "plain" or (row.kind in WGMMA_KINDS[:2] and row.dtype.itemsize == 2):
        run_groups(row, m, n + 8, k + 8)
    if row.variant in ("gate", "dgate"):
        run_gathered(row, m, n + 8, k + 8)


def run_plans(
    row: cutlass_ops.Kernel,
    m: int,
    n: int,
    k: int,
    offset: int = 0,
    pitch_step: int = 1,
    split_k: int = 1,
    drawn: bool = False,
    joined: bool = False,
) -> None:
    """The problem as it is and swapped, in large clusters."""
    a = matrices(m, k, row.layouts[0], row.dtype, offset, pitch_step)
    b = matrices(k, n, row.layouts[1], row.dtype, offset, pitch_step)
    c = matrices(m, n, "row", row.dtype, offset, pitch_step) if m % 8 else None
    exact = on_host(a) @ on_host(b) + (0 if c is None else on_host(c))
    call = call_of(a, b, c, kernel=row.name, split_k=split_k)
    plans = [plan for plan in call.candidates_on_gpu(0) if plan.fields()["drawn"] or not drawn]
    if not plans:
        sys.exit(f"no plan of {row.name} draws its tiles")
    # Other slices of aligned rows are stored by TMA, which initcheck would take for unwritten.
    plans = [plan for plan in plans if plan.fields()["joined"] or not joined]
    check_each_way(call, plans, exact.to(row.dtype))


def check_each_way(call: Any, plans: list[Any], expected: Tensor) -> None:
    """The most complex plan that swaps the operands, and the most complex that does not."""
    for plan in {plan.fields()["swap"]: plan for plan in sorted(plans, key=complexity)}.values():
        check(call, plan, expected)


def complexity(plan: Any) -> tuple[bool, bool, tuple[int, int]]:
    fields = plan.fields()
    return fields["joined"], fields["stream_k"] > 0, fields["cluster"]


def run_symmetric(row: cutlass_ops.Kernel, m: int, k: int, with_c: bool) -> None:
    x = matrices(m, k, row.layouts[0], row.dtype)[1]
    c = matrices(m, m, "row", row.dtype)[1] if with_c else None
    exact = on_host(x) @ on_host(x).T + (0 if c is None else on_host(c))
    call = call_of(x, x.T, c, kernel=row.name, split_k=1)
    plan = max(call.candidates_on_gpu(0), key=lambda plan: plan.fields()["triangular"])
    check(call, plan, exact.to(row.dtype))


def run_fused(row: cutlass_ops.Kernel, m: int, n: int, k: int) -> None:
    backward = row.layouts[1] == "row"
    a, b = matrices(m, k, "row", row.dtype)[1], matrices(k, n, row.layouts[1], row.dtype)[1]
    c, product = matrices(m if backward else 1, n, "row", row.dtype)[1], on_host(a) @ on_host(b)
    exact = product * (on_host(c) > 0) if backward else (product + on_host(c)).relu()
    call = planned_call(a, b, c, kernel=row.name, activation="relu", backward=backward)
    plan = call.candidates_on_gpu(0)[0]
    if not plan.fields()["fused"]:
        sys.exit(f"{row.name} does not fuse")
    check(call, plan, exact.to(row.dtype))
    if not backward:
        # This one also stores the activation's inputs.
        torch.ops.cutlass_ops._product([a], [b], c, "activate", [], "gelu", 1, row.name)
        torch.cuda.synchronize()


def run_segments(row: cutlass_ops.Kernel, m: int, n: int, k: int) -> None:
    """Along K and along N, where the row takes them, and with a low-rank term."""
    a, b = (matrices(*form, row.dtype).unbind() for form in ((m, k, "row"), (k, n, row.layouts[1])))
    for left, axis in ((a, 0), (a[1:], 1)):
        exact = torch.cat([*map(on_host, left)], 1) @ torch.cat([*map(on_host, b)], axis)
        low_rank = low_rank_term(row, m, exact.size(1))
        for term, added in (((), 0), (low_rank, on_host(low_rank[0]) @ on_host(low_rank[1]))):
            call = call_of(left, b, kernel=row.name, split_k=1, low_rank=term)
            if plans := [own for own in call.candidates_on_gpu(0) if own.fields()["fused"]]:
                check_each_way(call, plans, (exact + added).to(row.dtype))


def low_rank_term(row: cutlass_ops.Kernel, m: int, n: int) -> list[Tensor]:
    return [matrices(*form, row.dtype)[1] for form in ((m, 24, "row"), (24, n, row.layouts[1]))]


def run_variant(row: cutlass_ops.Kernel, m: int, n: int, k: int, tool: str) -> None:
    a, b = matrices(m, k, "row", row.dtype)[1], matrices(k, n, row.layouts[1], row.dtype)
    ops = torch.ops.cutlass_ops
    inputs = {"gate": 0, "dgate": 2, "add_dactivate": 2, "add_dgate": 3}
    if row.variant in inputs:
        inner = [matrices(m, n, "row", row.dtype)[1] for _ in range(inputs[row.variant])]
        right = b.unbind()[row.variant != "gate" :]
        given = [a], right, None, row.variant, inner, "silu", 1, row.name
        ops._product(*given)
        low_a, low_b = low_rank_term(row, m, n * len(right))
        if not row.variant.startswith("add"):
            ops._product(*given, low_a=low_a, low_b=low_b)
    elif row.variant == "add_norm":
        residual, gain = matrices(m, n, "row", row.dtype)[1], matrices(1, n, "row", row.dtype)[1, 0]
        ops._product([a], [b[1]], gain, "add_norm", [residual, gain], kernel_name=row.name)
    else:
        weight, bias = b[1].T[3:], matrices(1, n - 3, "row", row.dtype)[1, 0]
        run_head(row, a, weight, bias, tool)
        # A gradient so small that the terms must take a share of it.
        terms = matrices(m, n + -n % 64, "row", torch.bfloat16)[1]
        factors, tiny = (torch.full((m,), value).cuda() for value in (1e-12, 1e-30))
        native.balance_terms(terms, factors, tiny, torch.empty_like(factors))
    torch.cuda.synchronize()


def run_head(row: cutlass_ops.Kernel, x: Tensor, weight: Tensor, bias: Tensor, tool: str) -> None:
    """With some tokens ignored, so that the products end at a bound."""
    chunk.LEAST_BOUNDED_WEIGHT, tokens = 1, len(x)
    target, counts = torch.randint(len(weight), (tokens,)).cuda(), (torch.rand(tokens) < 0.7).cuda()
    kind, others = "loss" if row.variant == "exp" else "logprobs", [target, None]
    if row.variant == "dentropy":
        kind, others = "entropy", [target, *(torch.rand(own, tokens).cuda() for own in (5, 2))]
    for cap in (0, 30):
        given = x, weight, bias, counts, kind, others, [0, 1, cap, 0], row.name, False, tokens
        # Such logits are far apart, so some rows overflow and are repaired. That reads TMA's
        # stores, which initcheck has not seen.
        if tool != "initcheck":
            torch.ops.cutlass_ops._chunked_loss(*given, None, [True] * 3, None, None, None)
        elif kind != "entropy":
            torch.ops.cutlass_ops._logit_terms(*given, 0, 1)


def ragged_offsets(tile: int) -> tuple[Tensor, int]:
    """Groups that are short, empty and over a tile, then a bad offset, and the extent to divide."""
    return torch.tensor([3, 3, tile + 9, -1, tile + 30]).int(), tile + 37


def run_groups(row: cutlass_ops.Kernel, m: int, n: int, k: int) -> None:
    forms = {"row": ["m"], "col": ["k"] * (row.layouts[1] == "row"), "any": ["m", "k"]}
    for form in forms[row.layouts[0]]:
        offsets, extent = ragged_offsets(m if form == "m" else k)
        rows, depth = (extent, k) if form == "m" else (m + 8, extent)
        a = matrices(rows, depth, row.layouts[0], row.dtype)[1]
        b = matrices(depth, n, row.layouts[1], row.dtype)[1]
        b = b.expand(len(offsets), -1, -1) if form == "m" else b
        # The last group also takes the last rows.
        for bias, last in ((None, 1 << 30), (matrices(len(offsets), n, "row", row.dtype)[1], 0)):
            offsets[-1] = last or extent - 7
            exact = cutlass_ops.grouped_gemm(
                on_host(a), on_host(b), offsets, bias=None if bias is None else on_host(bias)
            )
            call = call_of(a, b, bias, kernel=row.name, offsets=offsets.cuda())
            check(call, max(call.candidates_on_gpu(0), key=complexity), exact.to(row.dtype))


def run_gathered(row: cutlass_ops.Kernel, m: int, n: int, k: int) -> None:
    offsets, extent = ragged_offsets(m)
    a, tokens = matrices(7, k, "row", row.dtype)[1], torch.randint(7, (extent,)).int().cuda()
    ops, count, ends = torch.ops.cutlass_ops, len(offsets), offsets.cuda()
    if row.variant == "gate":
        gate_up = matrices(2 * n, k, "row", row.dtype)[1].expand(count, -1, -1)
        ops._product(
            [a], gate_up.mT.chunk(2, 2), None, "gate", [], "silu", 1, row.name, None, ends, tokens
        )
    else:
        down = matrices(k, n, "row", row.dtype)[1].expand(count, -1, -1)
        inner = matrices(extent, n, "row", row.dtype)
        ops._product(
            [a],
            [down],
            None,
            "dgate",
            inner.unbind(),
            "silu",
            0,
            row.name,
            None,
            ends,
            tokens,
            True,
        )
    for terms in (1, 5):
        places = torch.randint(-1, 7, (9, terms)).int().cuda()
        ops._summed(a, places, torch.ones(9, terms).cuda())
    torch.cuda.synchronize()


def run_scaled(row: cutlass_ops.Kernel, m: int, n: int, k: int) -> None:
    sms = torch.cuda.get_device_properties().multi_processor_count
    for in_blocks in (False, True)[: 1 + row.dtype.is_floating_point]:
        run_scaled_plans(row, m + 3, n + 5, 9 * k + 3, in_blocks, 1)
        run_scaled_plans(row, 13, 9, 4 * k, in_blocks, 2)
        with cutlass_ops.configure(reserved_sms=sms - 2):
            run_scaled_plans(row, 2 * m + 3, 2 * n + 8, 2 * k, in_blocks, 1)
        if row.dtype.is_floating_point:
            run_scaled_groups(row, m, n + 8, in_blocks)
    sources = [matrices(m + 3, n + 16, "row", torch.bfloat16)[1] for _ in range(3)]
    for scaling in ("tensor", "row", "1x128", "128x128"):
        cutlass_ops.quantize(sources[0], row.dtype, scaling=scaling)
    for cols in (16, 64, 112, 1024, 1040):  # each kernel for rows
        cutlass_ops.quantize(matrices(37, cols, "row", torch.bfloat16)[1], row.dtype, scaling="row")
    for count, activation in ((1, None), (2, "silu"), (3, "silu")):
        torch.ops.cutlass_ops._in_blocks(sources[:count], activation, "1x128", "marked")
    if row.dtype.is_floating_point:
        sources[0][5, 7] = 1e5
        _, _, a, a_scale = torch.ops.cutlass_ops._in_blocks(sources[:1], None, "1x128", "marked")
        given = a, a.T, a_scale, a_scale.T, None, torch.bfloat16
        torch.ops.cutlass_ops._scaled_gemm(*given, kernel_name=row.name, split_k=1, marked=True)
    torch.cuda.synchronize()


def run_scaled_plans(
    row: cutlass_ops.Kernel, m: int, n: int, k: int, in_blocks: bool, split_k: int
) -> None:
    a, b = (matrices(*form, row.dtype, 0, 16)[1] for form in ((m, k, "row"), (k, n, "col")))
    steps, bands = (-(-size // 128) for size in (k, n))
    shapes = ((m, steps), (steps, bands)) if in_blocks else ((m, 1), (1, n))
    a_scale, b_scale = (torch.randint(3, shape).exp2() for shape in shapes)
    exact = cutlass_ops.scaled_gemm(
        on_host(a).to(a.dtype), on_host(b).to(b.dtype), a_scale, b_scale
    )
    scaled = native.Scaled(a_scale.cuda(), b_scale.cuda())
    call = call_of(a, b, out_dtype=exact.dtype, kernel=row.name, split_k=split_k, scaled=scaled)
    check_each_way(call, call.candidates_on_gpu(0), exact)


def run_scaled_groups(row: cutlass_ops.Kernel, m: int, n: int, in_blocks: bool) -> None:
    for in_m in (True, False):
        offsets, extent = ragged_offsets(m if in_m else 256)
        rows, k = (extent, 272) if in_m else (m + 8, extent)
        a, b = (matrices(*own, row.dtype, 0, 16)[1] for own in ((rows, k, "row"), (k, n, "col")))
        steps, bands = (-(-size // 128) for size in (k, n))
        shapes = ((rows, steps), (steps, bands)) if in_blocks else ((rows, 1), (1, n))
        groups = (len(offsets),) * in_m
        a_scale, b_scale = (torch.randint(3, own).exp2() for own in (shapes[0], groups + shapes[1]))
        b = b.expand(*groups, -1, -1)
        left, right = (on_host(own).to(own.dtype) for own in (a, b))
        exact = cutlass_ops.scaled_gemm(left, right, a_scale, b_scale, offsets=offsets)
        scaled = native.Scaled(a_scale.cuda(), b_scale.cuda())
        options = {"kernel": row.name, "scaled": scaled, "offsets": offsets.cuda()}
        call = call_of(a, b, out_dtype=exact.dtype, **options)
        check(call, max(call.candidates_on_gpu(0), key=complexity), exact)


def check(call: Any, plan: Any, expected: Tensor) -> None:
    # initcheck does not see TMA's stores, so it is this NaN that shows an unwritten result.
    out = torch.full_like(expected, torch.nan).cuda()
    if not torch.equal(call.run(plan, out)[0].cpu(), expected):
        sys.exit(f"wrong result: {plan.fields()}")


def on_host(view: Tensor) -> Tensor:
    """By its whole storage, since a view with gaps would be gathered by a kernel of torch's."""
    memory = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage().cpu())
    return memory.as_strided(view.shape, view.stride(), view.storage_offset()).double()


def sanitize(tool: str, shard: int, shards: int, pattern: str) -> bool:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
    command += [sys.executable, __file__, tool, "--jobs", str(shards), "--shard", str(shard)]
    command += [f"--rows={pattern}"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{tool} failed:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help="default: " + " ".join(TOOLS))
    parser.add_argument("--jobs", type=int, default=2, help="processes for each tool")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--shard", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not torch.cuda.is_available() or not shutil.which("compute-sanitizer"):
        sys.exit("This needs a CUDA GPU, and the CUDA toolkit's compute-sanitizer on the PATH.")
    tools = given.tools or TOOLS
    if given.shard is not None:
        for row in rows_for(tools[0], given.rows)[given.shard :: given.jobs]:
            exercise(row, tools[0])
        if given.shard == 0:
            run_block_passes()
            run_divergence()
        if given.shard == given.jobs - 1:
            run_adapter_passes()
            run_expert_passes()
        return
    with ThreadPoolExecutor(len(tools) * given.jobs) as pool:
        shards = range(given.jobs)
        runs = {
            t: [pool.submit(sanitize, t, shard, given.jobs, given.rows) for shard in shards]
            for t in tools
        }
    clean = {tool: all(run.result() for run in own) for tool, own in runs.items()}
    for tool in tools:
        verdict = "clean" if clean[tool] else "NOT clean"
        print(f"{tool}: {verdict} on {len(rows_for(tool, given.rows))} rows and the passes")
    sys.exit(not all(clean.values()))


if __name__ == "__main__":
    main()
