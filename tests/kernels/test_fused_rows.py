"""Every row that can fuse, forced by name through the layers, and tuned.

The operands are small integers, some scaled by a power of two, so that each product's sums are
exact in either dtype. Only the activation and its derivative then round.
"""

from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_ops import Plan, explain, kernels, linear, load_tuning, mlp, tune, unload_tuning
from support import FUNCTIONS, assert_exact, each_activation, each_of, integers, ops_run_by

pytestmark = pytest.mark.gpu

K = 136
POINTWISE = ("relu", "clamp", "threshold", "gelu", "silu")


def fusing_rows(b_order):
    return [row for row in kernels() if row.fuses and row.layouts[1] == b_order]


def named(name):
    return next(row for row in kernels() if row.name == name)


def sizes(kernel):
    """M and N with ragged edges: just past a tile, and then for over three waves."""
    m, n, _ = kernel.tile
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    return [(2 * m + 21, 2 * n + 40), (sm_count // 2 * m + 21, 6 * n + 40)]


def signs(*shape, dtype):
    """-1, 0 or 1, so that no sum of K products needs more than the 8 bits of bfloat16."""
    return integers(*shape, dtype=dtype).clamp_(-1, 1)


def layer_inputs(m, n, dtype, with_bias):
    """The activation's inputs are eighths, mostly within 3 of zero, where it bends."""
    bias = signs(n, dtype=dtype) if with_bias else None
    return signs(m, K, dtype=dtype), signs(n, K, dtype=dtype).div_(8), bias


def exact_inputs(x, weight, bias):
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def with_pointwise_ops(function):
    results = []
    names = ops_run_by(lambda: results.append(function()))
    assert any(name.startswith("cutlass_ops::") for name in names)
    return results[0], [name for name in names if any(word in name for word in POINTWISE)]


def assert_rounded(result, exact, activation, scale=1):
    """The bounds of the activations in test_layers.py, for values that were scaled by so much."""
    if activation == "relu":
        assert_exact(result.double(), exact)
    else:
        eps = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result.double(), exact, rtol=eps, atol=1e-6 * scale)


def check_forward(x, weight, bias, activation, **forced):
    """In inference and in training, which also stores the activation's inputs."""
    plan = explain(x, weight.T, bias, activation=activation, **forced)
    leaf = x.detach().requires_grad_()
    (inferred, trained), pointwise = with_pointwise_ops(
        lambda: [linear(own, weight, bias, activation=activation, **forced) for own in (x, leaf)]
    )
    inputs = exact_inputs(x, weight, bias)
    for result in (inferred, trained.detach()):
        assert_rounded(result, FUNCTIONS[activation](inputs), activation)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.detach()), id):
        linear(leaf, weight, bias, activation=activation, **forced)
    _, kept = saved
    assert_exact(kept.double(), inputs.relu() if activation == "relu" else inputs)
    return plan, pointwise


def check_backward(x, w1, b1, activation, kernel=None):
    """The backward product is no output of `mlp`, so it is taken from the op on its way."""
    (m, _), n = x.shape, w1.size(0)
    w2, grad = signs(K, n, dtype=x.dtype), signs(m, K, dtype=x.dtype)
    plan = explain(grad, w2, x.new_empty(m, n), activation=activation, backward=True, kernel=kernel)
    leaf = x.detach().requires_grad_()
    result = mlp(leaf, w1, b1, w2, None, activation=activation, backward_kernel=kernel)

    def backward():
        return torch.autograd.grad(result, leaf, grad, retain_graph=True)

    _, pointwise = with_pointwise_ops(backward)
    with BackwardProduct() as seen:
        backward()
    inputs = exact_inputs(x, w1, b1).requires_grad_()
    of_hidden = grad.double() @ w2.double()
    (exact,) = torch.autograd.grad(FUNCTIONS[activation](inputs), inputs, of_hidden)
    assert_rounded(seen.result, exact, activation, scale=of_hidden.abs().max().item())
    return plan, pointwise


class BackwardProduct(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.ops.cutlass_ops._product.default:
            (self.result,) = result
        return result


@each_of(*fusing_rows("col"))
@each_activation
def test_a_forward_row(kernel, activation):
    for size, with_bias in product(sizes(kernel), [False, True]):
        inputs = layer_inputs(*size, kernel.dtype, with_bias)
        plan, pointwise = check_forward(*inputs, activation, kernel=kernel.name)
        assert (plan.kernel, plan.fused, pointwise) == (kernel.name, True, [])


@each_of(*fusing_rows("row"))
@each_activation
def test_a_backward_row(kernel, activation):
    for size, with_bias in product(sizes(kernel), [False, True]):
        inputs = layer_inputs(*size, kernel.dtype, with_bias)
        plan, pointwise = check_backward(*inputs, activation, kernel=kernel.name)
        assert (plan.kernel, plan.fused, pointwise) == (kernel.name, True, [])


@each_of(named("sm90_bf16_cooperative_128x128x64_rc"), named("sm70_f16_direct"))
@each_activation
def test_a_pointwise_step_follows_a_row_that_cannot_fuse(kernel, activation):
    inputs = layer_inputs(277, 296, kernel.dtype, with_bias=True)
    for check in (check_forward, check_backward):
        plan, pointwise = check(*inputs, activation, kernel=kernel.name)
        assert (plan.kernel, plan.fused, bool(pointwise)) == (kernel.name, False, True)


@each_of(fusing_rows("col")[0])
def test_a_pointwise_step_follows_a_forced_split(kernel):
    inputs = layer_inputs(277, 296, kernel.dtype, with_bias=True)
    plan, pointwise = check_forward(*inputs, "gelu", kernel=kernel.name, split_k=2)
    assert (plan.split_k, plan.fused, bool(pointwise)) == (2, False, True)


@each_of(fusing_rows("col")[0])
def test_a_row_that_cannot_run_says_why(kernel):
    x = torch.ones(8, 8, dtype=torch.float64, device="cuda")
    with pytest.raises(RuntimeError, match=f"{kernel.name} cannot run this problem"):
        linear(x, x, activation="gelu", kernel=kernel.name)


@pytest.mark.parametrize("backward", [False, True])
def test_a_layer_runs_the_plan_that_was_tuned_for_it(backward, tmp_path, request):
    request.addfinalizer(unload_tuning)
    path, check = tmp_path / "tuning.json", check_backward if backward else check_forward
    (result,) = tune((256, 128, K), path, activation="silu", backward=backward, progress=False)
    inputs = layer_inputs(256, 128, torch.bfloat16, with_bias=True)
    assert load_tuning(path) == 1
    plan, pointwise = check(*inputs, "silu")
    assert plan.tuned and Plan.__str__(plan) == str(result.plan)
    assert bool(pointwise) != plan.fused
    assert not check(*inputs, "gelu")[0].tuned
