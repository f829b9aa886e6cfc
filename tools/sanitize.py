"""Runs the built kernels under compute-sanitizer, with torch's caching allocator off.

memcheck takes every row. racecheck and initcheck take the kernels that are not CUTLASS's.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops._ops.call import call_of

OWN_KINDS = ("sliced", "dmma", "shallow", "streaming", "packed", "direct")
TOOLS = ("memcheck", "racecheck", "initcheck")


def rows_for(tool: str) -> list[cutlass_ops.Kernel]:
    major, minor = torch.cuda.get_device_capability()
    arch = 10 * major + minor
    return [
        row
        for row in cutlass_ops.kernels()
        if row.built and (arch == 90 if row.arch == 90 else arch >= row.arch)
        if tool == "memcheck" or row.kind in OWN_KINDS
    ]


def matrices(
    rows: int, cols: int, order: str, dtype: torch.dtype, offset: int = 0, pitch_step: int = 1
) -> Tensor:
    """Two that end where their allocation does. A copy from the host runs no kernel of torch's."""
    lines, length = (cols, rows) if order == "col" else (rows, cols)
    pitch = length + -length % pitch_step
    memory = torch.randint(-3, 4, (offset + (2 * lines - 1) * pitch + length,)).to(dtype).cuda()
    stored = memory.as_strided((2, lines, length), (lines * pitch, pitch, 1), offset)
    return stored.mT if order == "col" else stored


def exercise(row: cutlass_ops.Kernel) -> None:
    """Each problem as it is and swapped, in large clusters."""
    m, n, k = (max(side, 16) for side in row.tile)
    depth = min(5 * k, 240) if row.kind in ("packed", "shallow") else 5 * k
    problems = [
        (m + 8, n + 24, depth + 8, 0, 1, 1),  # in place
        (m + 3, n + 5, k + 7, 1, 1, 1),  # unaligned
        (m + 3, n + 5, depth + 3, 0, 8, 1),  # aligned lines that end inside a vector
        (13, 9, depth, 0, 1, 3),  # in slices
    ]
    for rows, cols, inner, offset, pitch_step, split_k in problems:
        a = matrices(rows, inner, row.layouts[0], row.dtype, offset, pitch_step)
        b = matrices(inner, cols, row.layouts[1], row.dtype, offset, pitch_step)
        c = matrices(rows, cols, "row", row.dtype, offset, pitch_step) if rows % 8 else None
        exact = on_host(a) @ on_host(b) + (0 if c is None else on_host(c))
        call = call_of(a, b, c, kernel=row.name, split_k=split_k)
        plans = sorted(call.candidates_on_gpu(0), key=lambda plan: plan.fields()["cluster"])
        for plan in {plan.fields()["swap"]: plan for plan in plans}.values():
            out = torch.empty(2, rows, cols, dtype=row.dtype, device="cuda")
            call.run(plan, out)
            if not torch.equal(out.cpu(), exact.to(row.dtype)):
                sys.exit(f"wrong result: {plan.fields()}")


def exercise_fused() -> None:
    x, weight = (matrices(rows, 72, "row", torch.bfloat16)[1] for rows in (4100, 1032))
    bias = matrices(1, 1032, "row", torch.bfloat16)[1, 0]
    ops = torch.ops.cutlass_ops
    _, inputs = ops._activated(x, weight.T, bias, "gelu", True)
    ops._backpropagated(x, matrices(72, 1032, "row", torch.bfloat16)[1], inputs, "gelu")
    torch.cuda.synchronize()


def on_host(view: Tensor) -> Tensor:
    """By its whole storage, since a view with gaps would be gathered by a kernel of torch's."""
    memory = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage().cpu())
    return memory.as_strided(view.shape, view.stride(), view.storage_offset()).double()


def sanitize(tool: str, shard: int, shards: int) -> bool:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
    command += [sys.executable, __file__, tool, "--jobs", str(shards), "--shard", str(shard)]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{tool} failed:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help="default: " + " ".join(TOOLS))
    parser.add_argument("--jobs", type=int, default=2, help="processes for each tool")
    parser.add_argument("--shard", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not torch.cuda.is_available() or not shutil.which("compute-sanitizer"):
        sys.exit("This needs a CUDA GPU, and the CUDA toolkit's compute-sanitizer on the PATH.")
    tools = given.tools or TOOLS
    if given.shard is not None:
        for row in rows_for(tools[0])[given.shard :: given.jobs]:
            exercise(row)
        if (tools[0], given.shard) == ("memcheck", 0):
            exercise_fused()
        return
    with ThreadPoolExecutor(len(tools) * given.jobs) as pool:
        shards = range(given.jobs)
        runs = {t: [pool.submit(sanitize, t, shard, given.jobs) for shard in shards] for t in tools}
    clean = {tool: all(run.result() for run in own) for tool, own in runs.items()}
    for tool in tools:
        print(f"{tool}: {'clean' if clean[tool] else 'NOT clean'} on {len(rows_for(tool))} rows")
    sys.exit(not all(clean.values()))


if __name__ == "__main__":
    main()
