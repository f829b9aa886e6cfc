"""An operand that a batch shares makes one product, and copies stay small."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_ops import explain, gemm
from cutlass_ops._ops.call import call_of
from support import (
    SENTINEL,
    assert_exact,
    assert_only_out_written,
    check,
    check_each_plan,
    integers,
    meta,
    needs_hopper,
    reference,
    surrounded,
)

# Each makes a and b, and gives the batch, M and N of their one product.
SHARED = {
    "sliced": (lambda r: (r(24, 5, 1024)[:, 1:], r(1024, 1032)), (1, 96, 1032)),
    "transposed": (lambda r: (r(5, 24, 1024).transpose(0, 1), r(1024, 1032)), (1, 120, 1032)),
    "first": (lambda r: (r(1032, 1024), r(24, 1024, 3)), (1, 1032, 72)),
    "expanded": (lambda r: (r(1032, 1021).expand(24, -1, -1), r(24, 1021, 1)), (1, 1032, 24)),
    "rank-3": (lambda r: (r(24, 7, 96), r(1, 96, 40)), (1, 168, 40)),
    "vectors": (lambda r: (r(20, 6, 1, 100), r(6, 100, 100)), (6, 20, 100)),
    "heads": (lambda r: (r(2, 3, 4, 9, 64), r(2, 3, 1, 64, 50)), (6, 36, 50)),
    "both": (lambda r: (r(40, 1, 5, 1024), r(1, 44, 1024, 6)), (1, 200, 264)),
}
each_sharing = pytest.mark.parametrize(("make", "extents"), SHARED.values(), ids=SHARED)


def extents_of(a, b):
    return tuple(map(call_of(a, b).candidates_on_arch(90)[0].tuning_key().get, ["batch", "m", "n"]))


@each_sharing
def test_it_is_one_product(make, extents):
    assert extents_of(*make(meta)) == extents


@each_sharing
def test_the_shared_operand_is_never_copied_for_each_matrix(make, extents):
    a, b = make(meta)
    plan = explain(a, b, arch=90, split_k=1)
    stored = a.untyped_storage().nbytes() + b.untyped_storage().nbytes()
    assert plan.workspace_bytes <= 1.25 * stored


def test_a_copy_that_would_cost_more_than_it_saves_is_not_made():
    assert extents_of(meta(8, 513, 4096)[:, 1:], meta(4096, 4096)) == (8, 512, 4096)
    assert extents_of(meta(9999, 5, 16)[:, 1:], meta(16, 16)) == (9999, 4, 16)


@pytest.mark.gpu
@each_sharing
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_with_each_kind_of_c_and_out(make, extents, dtype):
    a, b = make(lambda *shape: integers(*shape, dtype=dtype))
    *batch, m, n = shape = call_of(a, b).result_shape()
    check_each_plan(a, b, split_k=1)
    for c_shape in [shape, (n,), (m, 1), (*batch, 1, n), ()]:
        check(a, b, integers(*c_shape, dtype=dtype), 2, -3)
    for placement in [{}, {"order": "col"}, {"gap": 3}]:
        c = integers(*shape, dtype=dtype)
        out = surrounded(shape, dtype, "cuda", SENTINEL, **placement).copy_(c)
        gemm(a, b, out, 2, -3, out=out)
        assert_only_out_written(out, reference(a, b, c, 2, -3), placement)


@pytest.mark.parametrize("name", ["sliced", "transposed", "first"])
def test_one_copy_of_the_batch_serves_the_shared_matrixs_gradient_too(device, name):
    a, b = SHARED[name][0](lambda *shape: integers(*shape, device=device).requires_grad_())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = gemm(a, b)
    batch = next(own for own in saved if own.dim() == 3)
    assert (batch.mT if name == "first" else batch).is_contiguous()
    grad = integers(*result.shape, device=device)
    found = result, *torch.autograd.grad(result, (a, b), grad)
    assert_exact(found, (a @ b, *torch.autograd.grad(a @ b, (a, b), grad)))


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, arguments, options=None):
        result = op(*arguments, **options or {})
        if op.namespace == "cutlass_ops":
            self.sizes.append(result.numel())
        return result


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["a", "b", "ab"])), max_size=3))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gradient_is_computed_at_its_operands_size(where, dims):
    def operand(name, *extents):
        batch = [size if name in owners else 1 for size, owners in dims]
        while name == "a" and batch[:1] == [1]:
            batch.pop(0)
        return integers(*batch, *extents, device=where, dtype=torch.float64).requires_grad_()

    a, b = operand("a", 4, 5), operand("b", 5, 6)
    grad = integers(*(a @ b).shape, device=where, dtype=torch.float64)
    result = gemm(a, b)
    with Products() as products:
        found = torch.autograd.grad(result, (a, b), grad)
    assert_exact(found, torch.autograd.grad(a @ b, (a, b), grad))
    assert products.sizes == [a.numel(), b.numel()]


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 65536), (512, 256, 1_000_000)])
def test_tf32_copies_no_more_at_a_time_than_its_result_or_32_mib(m, n, k):
    a, b = meta(k, m, dtype=torch.float32).T, meta(k, n, dtype=torch.float32)
    plan = explain(a, b, arch=90, precision="tf32", kernel="sm90_tf32_cooperative_128x256x32_cc")
    sums = 4 * m * n * plan.split_k * (plan.split_k > 1)
    assert plan.passes > 1 and f"in {plan.passes} passes" in str(plan)
    assert plan.workspace_bytes - sums <= max(4 * m * n, 33 << 20)


@pytest.mark.gpu
def test_passes_add_up():
    needs_hopper()
    a, b, c = integers(200, 100_003, order="col"), integers(100_003, 264), integers(200, 264)
    for name in ("cooperative_128x256x32_cc", "streamk_128x256x32_rc", "pingpong_64x128x32_rc"):
        options = {"precision": "tf32", "kernel": f"sm90_tf32_{name}"}
        assert explain(a, b, **options).passes > 1
        check_each_plan(a, b, **options)
        check_each_plan(a, b, c, 2, -3, **options)
