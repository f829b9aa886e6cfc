"""Operands of small integers, for which the float64 reference is exact."""

import functools
import math
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops._native import native
from cutlass_ops._ops.call import call_of

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/stored"
"""Files as released versions wrote them, which must never change."""
SENTINEL = 7777.0
GUARD = 64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PRECISIONS = ["ieee", "tf32", "tf32x3"]
FUNCTIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
each_activation = pytest.mark.parametrize("activation", FUNCTIONS)


def surrounded(shape, dtype, device, fill, order="row", offset=0, pad=0, step=1, gap=0):
    """A view amid `fill`: `pad` more between rows or columns, and `gap` more between matrices."""
    *batch, rows, cols = shape
    count, length = (cols, rows) if order == "col" else (rows, cols)
    pitch = length * step + pad
    strides = [step, pitch] if order == "col" else [pitch, step]
    size = count * pitch + gap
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


def placement(rng):
    odd = {"offset": [1, 2, 4], "pad": [1, 2, 8], "step": [2], "gap": [1, 8]}
    chosen = {key: rng.choice(values) for key, values in odd.items() if rng.random() < 0.15}
    return chosen | {"order": rng.choice(["row", "row", "col"])}


def reference(a, b, c=None, alpha=1, beta=1, dtype=None):
    exact = alpha * (a.double() @ b.double())
    return (exact if c is None else exact + beta * c.double()).to(dtype or a.dtype)


def restored(values, scale):
    """8-bit values times their scales, in float64."""
    if scale.numel() == 1 or values.numel() == 0:
        return values.double() * scale.sum()
    rows, cols = (
        torch.arange(size, device=scale.device) // (1 if own == size else size if own == 1 else 128)
        for size, own in zip(values.shape, scale.shape, strict=True)
    )
    return values.double() * scale[rows][:, cols]


def assert_exact(result, expected, note=""):
    torch.testing.assert_close(
        result, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}\n{text}"
    )


def assert_only_out_written(out, expected, note=""):
    assert_exact(out, expected, note)
    out.fill_(SENTINEL)
    assert (out._base == SENTINEL).all(), f"wrote outside out: {note}"


def fused(a, b, epilogue="linear", bias=None, inputs=(), **options):
    """The outputs of the op `_product`. An operand is a tensor, or a list of segments."""
    a, b = ([own] if isinstance(own, torch.Tensor) else own for own in (a, b))
    return torch.ops.cutlass_ops._product(a, b, bias, epilogue, inputs, **options)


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
    assert_exact(cutlass_ops.gemm(a, b, c, alpha, beta, **options), expected, "automatic")
    if a.is_cuda:
        out = surrounded(expected.shape, expected.dtype, a.device, SENTINEL)
        wanted = surrounded(expected.shape, expected.dtype, a.device, SENTINEL).copy_(expected)
        # Small integers are exact in every precision, and each has plans of its own.
        free = a.dtype == torch.float32 and not options.keys() & {"precision", "kernel"}
        for more in [{"precision": name} for name in PRECISIONS] if free else [{}]:
            call = call_of(a, b, c, alpha, beta, **options, **more)
            check_plans(call, out, lambda: (out._base != wanted._base).any())


def check_plans(call, out, is_wrong):
    """Waits for the GPU only once, since there may be thousands."""
    candidates = call.candidates_on_gpu(out.device.index)
    verdicts = torch.ones(len(candidates), dtype=torch.bool, device=out.device)
    for index, candidate in enumerate(candidates):
        call.run(candidate, out.fill_(SENTINEL))
        verdicts[index] = is_wrong()
    wrong = [candidates[index].fields() for index in verdicts.nonzero().flatten().tolist()]
    assert not wrong, f"{len(wrong)} of {len(candidates)} plans are wrong, first {wrong[0]}"


def runs_here(kernel):
    major, minor = torch.cuda.get_device_capability()
    arch = 10 * major + minor
    return kernel.built and (arch == 90 if kernel.arch == 90 else arch >= kernel.arch)


def gemm_rows():
    return [row for row in cutlass_ops.kernels() if row.dtype.itemsize > 1]


HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def each_of(*rows):
    return pytest.mark.parametrize("kernel", rows, indirect=True, ids=lambda row: row.name)


def one_of_each_kind():
    """A built row of each kind and precision, for a test that every family must pass."""
    rows = {(row.kind, row.precision): row for row in gemm_rows() if row.built}
    return each_of(*rows.values())


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def run_python(source, **variables):
    """In a new process, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, timeout=300, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ops_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return Counter(event.name for event in profile.events())


def needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if not any(row.built and row.arch == 90 for row in cutlass_ops.kernels()):
        pytest.skip("needs a build for Hopper")


@contextmanager
def matmul_setting(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def counters_used_up(product):
    """By graphs of a product that draws its tiles, which give them back afterwards."""
    torch.cuda.synchronize()
    graphs, pool = [], torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        while native.free_tile_counters(0) > 0:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)
            product()
            graphs[-1].capture_end()
    yield
    graphs.clear()
    deadline = time.monotonic() + 10
    while native.free_tile_counters(0) == 0:
        assert time.monotonic() < deadline, "no counter came back"


def no_split_k(dtype=torch.bfloat16):
    name = "fp16" if dtype == torch.float16 else "bf16"
    return matmul_setting(f"allow_{name}_reduced_precision_reduction", (False, False))


def tiny_model(family, **changes):
    """A language model of transformers in training mode, whose norms have weights that matter."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    if family == "gpt2":
        sizes |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.add_(torch.randn_like(weight), alpha=0.2)
    return model.train()


def relative_error(result, exact):
    return float((result.detach().double() - exact.detach()).norm() / exact.detach().norm())


def assert_as_accurate(ours, theirs, exact, note=""):
    """Within twice torch's error against float64, and one rounding."""
    for place, (own, other, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert own.shape == truth.shape and own.dtype == other.dtype
        allowed = 2 * relative_error(other, truth) + torch.finfo(own.dtype).eps
        assert relative_error(own, truth) <= allowed, (place, note)


def result_and_gradients(function, inputs, grad=None, dtype=None):
    """For the inputs that hold floats, which are first cast to `dtype`."""
    given = [
        own.detach().to(dtype or own.dtype).requires_grad_()
        if own is not None and own.is_floating_point()
        else own
        for own in inputs
    ]
    result = function(*given)
    leaves = [own for own in given if own is not None and own.requires_grad]
    grad = torch.ones_like(result) if grad is None else grad.to(result.dtype)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad)]
