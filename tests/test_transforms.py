"""vmap and the FLOP counter."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import gemm, mlp
from support import assert_exact, integers, reference, run_python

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
