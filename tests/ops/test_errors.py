"""Bad input gets an exception that names the cause, and the next call works."""

import functools
import math
import sys

import pytest
import torch

import cutlass_ops
from cutlass_ops import gemm, kernels
from support import assert_exact, check, integers, one_of_each_kind, reference

BAD_CALLS = {
    r"\[3, 4\] and \[3, 4\] cannot be multiplied": lambda a, b: gemm(a, a),
    r"at least 2 dimensions.*\[4\]": lambda a, b: gemm(a[0], b),
    r"batch dimensions.*do not broadcast": lambda a, b: gemm(a.expand(2, 3, 4), b.expand(3, 4, 5)),
    r"c of shape \[4, 5\] does not broadcast.*\[3, 5\]": lambda a, b: gemm(a, b, b),
    r"c of shape \[1, 3, 5\] does not": lambda a, b: gemm(a, b, a.new_zeros(1, 3, 5)),
    "a is torch.float32 but b is torch.float16": lambda a, b: gemm(a, b.half()),
    "c is torch.float64": lambda a, b: gemm(a, b, b[0].double()),
    "not torch.int32": lambda a, b: gemm(a.int(), b.int()),
    "not torch.complex64": lambda a, b: gemm(a.cfloat(), b.cfloat()),
    "a must be a dense tensor, not Sparse": lambda a, b: gemm(a.to_sparse(), b),
    "must be real": lambda a, b: gemm(a, b, alpha=1j),
    "cannot be torch.float16": lambda a, b: gemm(a, b, out_dtype=torch.float16),
    "precision must be.*not 'fast'": lambda a, b: gemm(a, b, precision="fast"),
    "precision applies to": lambda a, b: gemm(a.half(), b.half(), precision="tf32"),
    "no kernel is named 'fastest'": lambda a, b: gemm(a, b, kernel="fastest"),
    "split_k must be 1 or more, not 0": lambda a, b: gemm(a, b, split_k=0),
    "split_k must be 1 or more, not -9": lambda a, b: gemm(a, b, split_k=-(10**20)),
    r"alpha is 1e\+40, .*overflow.*bfloat16": lambda a, b: gemm(
        a.bfloat16(), b.bfloat16(), None, 1e40
    ),
    r"beta is -1e\+39, .*overflow": lambda a, b: gemm(a, b, b[0], beta=-1e39),
    r"alpha is 1e\+300": lambda a, b: gemm(a, b, alpha=1e300, out=a @ b),
    "no memory could hold": lambda a, b: gemm(
        a[:1].expand(2**20, 2**20, 4), b[:, :1].expand(4, 2**30)
    ),
    "at most 2147483647": lambda a, b: gemm(a[:1].expand(2**31, 4), b),
    r"out has shape \[4, 5\] but the result": lambda a, b: gemm(a, b, out=b.clone()),
    "cannot be torch.float64": lambda a, b: gemm(a, b, out=(a @ b).double()),
    "out is torch.float16 but out_dtype": lambda a, b: gemm(
        a.half(), b.half(), out_dtype=torch.float32, out=(a @ b).half()
    ),
    "out overlaps a": lambda a, b: gemm(a, b[:, :4], out=a),
    "out overlaps b": lambda a, b: gemm(a, b, out=b[1:]),
    "out overlaps c without being c": lambda a, b: gemm(a, b, (c := a @ b)[0], out=c),
    "elements of out overlap": lambda a, b: gemm(a, b, out=a.new_zeros(5).expand(3, 5)),
    "out= does not support autograd": lambda a, b: gemm(a.clone().requires_grad_(), b, out=a @ b),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(device, message):
    a, b = integers(3, 4, device=device), integers(4, 5, device=device)
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](a, b)
    check(a, b)


def test_factors_that_their_sums_can_hold(device):
    ones = torch.ones(2, 2, device=device)
    assert_exact(gemm(ones, ones, alpha=math.inf), ones * math.inf)
    assert_exact(gemm(ones.double(), ones.double(), alpha=1e40), ones.double() * 2e40)
    assert_exact(gemm(ones.half() * 2**-14, ones.half(), alpha=2**20), ones.half() * 128)


@pytest.mark.parametrize("split_k", [sys.maxsize, 10**20])
def test_the_largest_split_is_lowered(device, dtype, split_k):
    check(*(integers(300, 300, dtype=dtype, device=device) for _ in "ab"), split_k=split_k)


@pytest.mark.gpu
@one_of_each_kind()
def test_each_kind_lowers_the_largest_split(kernel):
    a, b = integers(70, 200, dtype=kernel.dtype), integers(200, 40, dtype=kernel.dtype)
    check(a, b, kernel=kernel.name, split_k=sys.maxsize)


def test_a_stream_of_the_wrong_type():
    with pytest.raises(TypeError, match="not int"):
        gemm(torch.ones(2, 2), torch.ones(2, 2), stream=0)


def test_a_kernel_cannot_be_forced_on_the_cpu():
    with pytest.raises(RuntimeError, match="needs CUDA tensors"):
        gemm(torch.ones(2, 2), torch.ones(2, 2), kernel=kernels()[0].name)


def test_out_may_be_c_and_bumps_its_version(device):
    a, b, c = (integers(*shape, device=device) for shape in [(3, 4), (4, 5), (3, 5)])
    expected, version = reference(a, b, c, 2, 3), c._version
    assert_exact(gemm(a, b, c, 2, 3, out=c), expected)
    assert c._version > version


def test_out_may_interleave_with_an_operand(device):
    both, b = integers(6, 9, device=device), integers(4, 5, device=device)
    assert_exact(gemm(both[:, :4], b, out=both[:, 4:]), reference(both[:, :4], b))


def test_out_works_in_inference_mode(device):
    with torch.inference_mode():
        a, b, c = (integers(*shape, device=device) for shape in [(3, 4), (4, 5), (3, 5)])
        assert_exact(gemm(a, b, out=c), reference(a, b))


@pytest.mark.gpu
def test_mixed_devices():
    a = torch.ones(2, 2, device="cuda:0")
    with pytest.raises(RuntimeError, match="a is on cuda:0 but b is on cpu"):
        gemm(a, a.cpu())
    with pytest.raises(RuntimeError, match="a is on cpu but c is on cuda:0"):
        gemm(a.cpu(), a.cpu(), a)


@pytest.mark.gpu
def test_a_forced_kernel_says_why_it_cannot_run():
    a = torch.ones(2, 2, device="cuda")
    name = next(kernel.name for kernel in kernels() if kernel.dtype == torch.float64)
    with pytest.raises(RuntimeError, match="it takes float64, not float32"):
        gemm(a, a, kernel=name)


@pytest.mark.gpu
def test_out_of_memory():
    ones = functools.partial(torch.ones((), dtype=torch.float16, device="cuda").expand)
    with pytest.raises(torch.OutOfMemoryError):
        gemm(ones(2**20, 8), ones(8, 2**20))
    with pytest.raises(torch.OutOfMemoryError):
        gemm(ones(2**13, 2**20), ones(2**20, 2**13), split_k=2**13)
    check(integers(3, 4), integers(4, 5))


def _calls():
    x, w, ids = torch.ones(4, 8), torch.ones(8, 8), torch.zeros(4, 1, dtype=torch.long)
    bias, narrow, one = w[0], w.to(torch.float8_e4m3fn), w[:1, :1]
    return {
        "linear": {"x": x, "weight": w, "bias": bias},
        "mlp": {"x": x, "w1": w, "b1": bias, "w2": w, "b2": bias},
        "gated_mlp": {"x": x, "gate": w, "up": w, "down": w},
        "linear_cross_entropy": {"x": x, "weight": w, "target": ids[:, 0], "bias": bias},
        "experts": {"x": x, "gate_up": w[None], "down": w[None, :, :4]}
        | {"expert_ids": ids, "expert_weights": x[:, :1]},
        "grouped_gemm": {"a": x, "b": w[None], "offsets": ids[0].int(), "bias": w[:1]},
        "gram": {"x": w, "c": w},
        "quantize": {"x": x},
        "scaled_gemm": {"a": narrow, "b": narrow, "a_scale": one, "b_scale": one, "c": w},
        "explain": {"a": x, "b": w, "c": bias},
    }


@pytest.mark.parametrize(
    ("function", "name"), [(key, name) for key, names in _calls().items() for name in names]
)
def test_an_argument_that_is_no_tensor_is_named(function, name):
    is_optional = name in ("bias", "b1", "b2", "c", "a_scale", "b_scale")
    for wrong in [[1.0]] if is_optional else [None, [1.0]]:
        with pytest.raises(TypeError, match=f"{function}: {name} must be a tensor, not"):
            getattr(cutlass_ops, function)(**_calls()[function] | {name: wrong})
