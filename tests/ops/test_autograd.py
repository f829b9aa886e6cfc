"""Gradients, forward mode and autocast."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from cutlass_ops import gemm
from support import assert_exact, integers, reference

SHAPES = [
    ((3, 4), (4, 5), (3, 5)),
    ((3, 4), (4, 5), (5,)),
    ((3, 4), (4, 5), ()),
    ((2, 3, 4), (4, 5), (3, 1)),
    ((3, 4), (2, 4, 5), (1,)),
    ((2, 1, 3, 4), (2, 4, 2), (2, 3, 2)),
    ((3, 0), (0, 5), (5,)),
    ((0, 3, 4), (4, 5), (5,)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_first_and_second_derivatives(device, shapes):
    inputs = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]
    scaled = functools.partial(gemm, alpha=1.5, beta=-0.5)
    assert gradcheck(scaled, inputs, check_forward_ad=True)
    assert gradgradcheck(scaled, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_of_a_sum(device, dtype, wanted):
    inputs = [integers(*shape, dtype=dtype, device=device) for shape in [(24, 9), (9, 16), (16,)]]
    leaf = inputs[wanted].requires_grad_()
    (ours,) = torch.autograd.grad(gemm(*inputs, 2, 3).sum(), leaf)
    assert_exact(ours, torch.autograd.grad(reference(*inputs, 2, 3).sum(), leaf)[0])


def test_a_gradient_has_its_operands_layout(device):
    x, weight = integers(8, 4, device=device), torch.randn(6, 4, device=device, requires_grad=True)
    assert torch.autograd.grad(gemm(x, weight.T).sum(), weight)[0].is_contiguous()


def test_gradients_through_out_dtype(device):
    a, b = (integers(*s, dtype=torch.bfloat16, device=device) for s in [(24, 9), (9, 16)])
    inputs = [t.requires_grad_() for t in (a, b, integers(24, 16, device=device))]
    grad = integers(24, 16, device=device)
    ours = torch.autograd.grad(gemm(*inputs, 2, 3, out_dtype=torch.float32), inputs, grad)
    exact = torch.autograd.grad(reference(*inputs, 2, 3, torch.float32), inputs, grad)
    assert_exact(ours, exact)


def test_changing_a_saved_operand_is_caught(device):
    a, b = torch.randn(3, 4, device=device, requires_grad=True), torch.randn(4, 5, device=device)
    result = gemm(a, b)
    gemm(torch.ones(4, 2, device=device), torch.ones(2, 5, device=device), out=b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_long_chain_is_freed_without_recursion():
    x = weight = torch.ones(1, 1, requires_grad=True)
    for _ in range(50_000):
        x = gemm(x, weight)
    assert x.item() == 1
    del x


def test_torch_func(device):
    a, b, tangent = (integers(*shape, device=device) for shape in [(3, 4), (4, 5), (3, 4)])
    assert_exact(torch.func.grad(lambda x: gemm(x, b).sum())(a), b.sum(1).expand(3, 4))
    assert_exact(
        torch.func.jvp(lambda x: gemm(x, b), (a.clone(),), (tangent.clone(),))[1], tangent @ b
    )


@pytest.mark.parametrize("region", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype, region):
    other = dtype if dtype == torch.float64 else torch.float32
    a = integers(24, 9, dtype=dtype, device=device).requires_grad_()
    b, c = (integers(*s, dtype=other, device=device).requires_grad_() for s in [(9, 16), (16,)])
    with torch.autocast(device, region):
        result = gemm(a, b, c)
    expected = reference(a, b, c, dtype=dtype if dtype == torch.float64 else region)
    assert_exact(result, expected)
    assert_exact(*(torch.autograd.grad(y.sum(), (a, b, c)) for y in (result, expected)))


def test_autocast_keeps_a_float32_c_for_a_float32_result(device):
    a, b = integers(24, 9, device=device), integers(9, 16, device=device)
    c = integers(16, device=device) + 2**-12
    with torch.autocast(device, torch.bfloat16):
        result = gemm(a, b, c, out_dtype=torch.float32, precision="ieee")
    assert_exact(result, reference(a, b, c))
