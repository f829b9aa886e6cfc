"""torch.func, forward-mode AD and the FLOP counter."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import gemm, linear, mlp, nn
from support import assert_exact, fused, integers, reference, run_python

MAPPED = [dims for dims in itertools.product([None, 0, -1], repeat=3) if dims != (None,) * 3]


@pytest.mark.parametrize("shapes", [((3, 4), (4, 5), (5,)), ((3, 4), (2, 4, 5), (3, 1))], ids=str)
def test_vmap(device, shapes):
    for dims in MAPPED:
        inputs = [
            integers(*shape, device=device)
            if dim is None
            else integers(6, *shape, device=device).movedim(0, dim)
            for shape, dim in zip(shapes, dims, strict=True)
        ]
        assert_exact(
            *(torch.vmap(f, dims)(*inputs, alpha=2, beta=3) for f in (gemm, reference)), dims
        )


def test_vmap_without_c_and_of_gradients(device):
    a, b = integers(6, 3, 4, device=device), integers(4, 5, device=device)
    per_sample = [
        torch.vmap(torch.func.grad(lambda w, x, f=f: f(x, w).square().sum()), (None, 0))
        for f in (gemm, torch.mm)
    ]
    assert_exact(*(function(b, a) for function in per_sample))
    assert_exact(*(torch.func.jacfwd(f)(a[0].clone(), b) for f in (gemm, torch.mm)))


def test_vmap_does_not_turn_vectors_into_matrices():
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        torch.vmap(gemm, (0, None))(torch.ones(3, 4), torch.ones(4, 5))


def by_dual_tensor(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def by_vmap_and_backward(function, x):
    stacked = torch.stack([x, x.cos()]).requires_grad_()
    return torch.autograd.grad(torch.vmap(function)(stacked).sum(), stacked)


TRANSFORMS = {
    "dual": by_dual_tensor,
    "vmap": by_vmap_and_backward,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),)),
    "hessian": lambda function, x: torch.func.hessian(lambda x: function(x).sum())(x),
}


@pytest.mark.filterwarnings("error:.*cutlass_ops")
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_of_the_fused_layers(device, transform, trainable):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=trainable)
        for shape in [(2, 3, 4), (5, 4), (5,), (4, 5), (4,)]
    ]
    layers = [
        (lambda *t: linear(*t[:3], activation="silu"), lambda *t: F.silu(F.linear(*t[:3])), 3),
        (mlp, lambda *t: F.linear(F.gelu(F.linear(*t[:3])), *t[3:]), 5),
    ]
    for *sides, count in layers:
        for at in range(count):
            ours, theirs = (
                TRANSFORMS[transform](
                    lambda x, side=side, at=at: side(*inputs[:at], x, *inputs[at + 1 :]),
                    inputs[at].detach(),
                )
                for side in sides
            )
            torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("error:.*cutlass_ops")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_keeps_its_derivatives(device, strict):
    module = torch.nn.Sequential(nn.MLP(8, 16), nn.Linear(8, 4, activation="silu"))
    module.to(device, torch.float64)
    x = torch.randn(3, 8, device=device, dtype=torch.float64)
    layers = module, torch.export.export(module, (x,), strict=strict).module()
    torch.testing.assert_close(
        *(torch.autograd.grad(layer(x).sum(), list(layer.parameters())) for layer in layers)
    )
    torch.testing.assert_close(*(TRANSFORMS["jvp"](layer, x) for layer in layers))


def test_the_fused_backward_product_has_a_derivative(device):
    grad, weight, inner = (torch.randn(s, device=device) for s in [(3, 4), (4, 8), (3, 8)])
    sides = (
        lambda grad: fused(grad, weight, "dactivate", inputs=[inner], activation="gelu")[0],
        lambda grad: torch.ops.aten.gelu_backward(grad @ weight, inner),
    )
    torch.testing.assert_close(*(TRANSFORMS["jvp"](side, grad) for side in sides))


def test_flops_of_forward_and_backward():
    a, b = torch.ones(2, 1, 3, 4), torch.ones(6, 4, 5)
    with FlopCounterMode(display=False) as counter:
        gemm(a, b, out=gemm(a, b))
    assert counter.get_total_flops() == 2 * (2 * 12 * 3 * 4 * 5)

    x, w1, w2 = (torch.ones(shape, requires_grad=True) for shape in [(3, 4), (5, 4), (4, 5)])
    with FlopCounterMode(display=False) as counter:
        mlp(x, w1, None, w2, None).sum().backward()
    assert counter.get_total_flops() == 6 * (2 * 3 * 4 * 5)


@pytest.mark.parametrize("order", [1, -1])
def test_rules_are_registered_in_either_order_of_imports(order):
    imports = ["import cutlass_ops", "import torch.utils.flop_counter, torch.distributed.tensor"]
    run_python(f"""
        {"; ".join(imports[::order])}
        import sys
        assert torch.ops.cutlass_ops.gemm in torch.utils.flop_counter.flop_registry
        assert "cutlass_ops._rules.sharding" in sys.modules
    """)
