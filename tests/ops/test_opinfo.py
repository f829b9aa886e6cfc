"""The samples and error inputs of torch's own OpInfo, against `gemm` and under `enable()`."""

import contextlib
from collections import Counter

import pytest
import torch

import cutlass_ops
from cutlass_ops import gemm

# gemm's arguments for each op.
OPS = {
    "addmm": lambda c, a, b, alpha=1, beta=1: (a, b, c, alpha, beta),
    "baddbmm": lambda c, a, b, alpha=1, beta=1: (a, b, c, alpha, beta),
    "mm": lambda a, b: (a, b),
    "bmm": lambda a, b: (a, b),
    "matmul": lambda a, b: (a, b),
    "nn.functional.linear": lambda x, weight, bias=None: (x, weight.t(), bias),
}
each_op = pytest.mark.parametrize("name", OPS)


@pytest.fixture
def infos(name):
    pytest.importorskip("expecttest", reason="torch's OpInfo needs expecttest")
    # The import forbids setting torch.backends' flags, until this block ends.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    found = [info for info in op_db if info.name == name]
    assert found
    return found


def samples_of(infos, device):
    for info in infos:
        for dtype in sorted(info.supported_dtypes(device), key=str):
            for sample in info.reference_inputs(device, dtype):
                yield info, sample
                yield info, sample.noncontiguous()


def with_gradients(function, sample, dtype=None):
    def leaf(tensor):
        own = tensor.to(dtype or tensor.dtype).detach()
        return own.requires_grad_(own.is_floating_point() or own.is_complex())

    inputs = [leaf(tensor) for tensor in (sample.input, *sample.args)]
    result = function(*inputs, **sample.kwargs)
    if not result.requires_grad:
        return [result]
    return [result, *torch.autograd.grad(result, inputs, torch.ones_like(result))]


def assert_as_accurate_as_torch(function, info, sample, context=contextlib.nullcontext):
    theirs = with_gradients(info.op, sample)
    with context():
        ours = with_gradients(function, sample)
    if not sample.input.is_floating_point() or sample.input.dtype == torch.float64:
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
        return
    for own, other, exact in zip(
        ours, theirs, with_gradients(info.op, sample, torch.float64), strict=True
    ):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        if exact.numel():
            rounding = torch.finfo(own.dtype).eps * exact.abs().max()
            assert (own - exact).abs().max() <= 2 * (other - exact).abs().max() + rounding


@contextlib.contextmanager
def counted(record_property, route):
    """Yields a function that runs one check and counts its outcome."""
    counts, failures = Counter(), []

    def run(check, *arguments):
        try:
            reason = check(*arguments)
        except (AssertionError, RuntimeError, pytest.fail.Exception) as error:
            failures.append(f"{arguments[-1]}: {error}")
            counts[f"{route}, failed"] += 1
        else:
            counts[f"{route}, not applicable ({reason})" if reason else f"{route}, passed"] += 1

    yield run
    record_property("opinfo", dict(counts))
    assert not failures, "\n".join(failures[:5])
    assert counts[f"{route}, passed"]


@each_op
def test_gemm(name, infos, device, record_property):
    def ours(*tensors, **scalars):
        return gemm(*OPS[name](*tensors, **scalars))

    def check_error(sample):
        with pytest.raises(RuntimeError, match="gemm: "):
            ours(sample.input, *sample.args, **sample.kwargs)

    def check(info, sample):
        a, b, *_ = OPS[name](sample.input, *sample.args, **sample.kwargs)
        if a.is_floating_point() and min(a.dim(), b.dim()) >= 2:
            return assert_as_accurate_as_torch(ours, info, sample)
        check_error(sample)
        return "gemm refuses " + (
            "vectors" if a.is_floating_point() else "complex and integer dtypes"
        )

    with counted(record_property, f"gemm on {device}") as run:
        for info, sample in samples_of(infos, device):
            run(check, info, sample)
        for error in errors_of(infos, device):
            run(check_error, error.sample_input)


@pytest.mark.gpu
@each_op
def test_torchs_op_under_enable(infos, record_property):
    def check(info, sample):
        assert_as_accurate_as_torch(info.op, info, sample, cutlass_ops.enabled)

    def check_error(error):
        sample = error.sample_input
        with cutlass_ops.enabled(), pytest.raises(error.error_type, match=error.error_regex):
            infos[0].op(sample.input, *sample.args, **sample.kwargs)

    cutlass_ops.routed(clear=True)
    with counted(record_property, "under enable()") as run:
        for info, sample in samples_of(infos, "cuda"):
            run(check, info, sample)
        for error in errors_of(infos, "cuda"):
            run(check_error, error)
    assert cutlass_ops.routed()


def errors_of(infos, device):
    return [
        error for info in infos if info.error_inputs_func for error in info.error_inputs(device)
    ]
