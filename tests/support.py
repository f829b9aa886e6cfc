"""Operands of small integers, for which the float64 reference is exact."""

import math
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import cutlass_ops
from cutlass_ops._fake import call_of

ROOT = Path(__file__).resolve().parents[1]
SENTINEL = 7777.0
GUARD = 64


def surrounded(shape, dtype, device, fill, order="row", offset=0, pad=0, step=1, gap=0):
    """A view into a buffer of `fill`: `pad` more between lines, and `gap` more between matrices."""
    *batch, rows, cols = shape
    lines, length = (cols, rows) if order == "col" else (rows, cols)
    pitch = length * step + pad
    strides = [step, pitch] if order == "col" else [pitch, step]
    size = lines * pitch + gap
    for extent in reversed(batch):
        strides.insert(0, size)
        size *= max(extent, 1)
    buffer = torch.full((size + offset + 2 * GUARD,), fill, dtype=dtype, device=device)
    return buffer.as_strided(shape, strides, GUARD + offset)


def integers(*shape, dtype=torch.float32, device="cuda", **placement):
    """Has NaN all around it, so that a read outside shows in the result."""
    values = torch.randint(-3, 4, shape, device=device).to(dtype)
    if len(shape) < 2:
        return values
    return surrounded(shape, dtype, device, math.nan, **placement).copy_(values)


def reference(a, b, c=None, alpha=1, beta=1, dtype=None):
    exact = alpha * (a.double() @ b.double())
    return (exact if c is None else exact + beta * c.double()).to(dtype or a.dtype)


def assert_exact(result, expected, note=""):
    torch.testing.assert_close(
        result, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}\n{text}"
    )


def assert_only_out_written(out, expected, note=""):
    assert_exact(out, expected, note)
    out.fill_(SENTINEL)
    assert (out._base == SENTINEL).all(), f"wrote outside out: {note}"


def check(a, b, c=None, alpha=1, beta=1, **options):
    result = cutlass_ops.gemm(a, b, c, alpha, beta, **options)
    assert result.is_contiguous()
    assert_exact(result, reference(a, b, c, alpha, beta, options.get("out_dtype")), options)


def each_plan(a, b, c=None, alpha=1, beta=1, **options):
    """Yields the result of the automatic choice and, on a GPU, of every plan that was weighed."""
    yield "automatic", cutlass_ops.gemm(a, b, c, alpha, beta, **options)
    if a.is_cuda:
        call = call_of(a, b, c, alpha, beta, **options)
        dtype = options.get("out_dtype", a.dtype)
        for candidate in call.candidates_on_gpu(a.device.index):
            out = surrounded(call.result_shape(), dtype, a.device, SENTINEL)
            call.run(candidate, out)
            yield candidate.fields(), out


def check_each_plan(a, b, c=None, alpha=1, beta=1, expected=None, **options):
    if expected is None:
        expected = reference(a, b, c, alpha, beta, options.get("out_dtype"))
    for plan, result in each_plan(a, b, c, alpha, beta, **options):
        if plan == "automatic":
            assert_exact(result, expected, plan)
        else:
            assert_only_out_written(result, expected, plan)


def runs_here(kernel):
    major, minor = torch.cuda.get_device_capability()
    arch = 10 * major + minor
    return kernel.built and (arch == 90 if kernel.arch == 90 else arch >= kernel.arch)


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def run_python(source):
    """In a new process, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr
    return done
