"""Fused layers on matrices of rows, with their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

_ops = torch.ops.cutlass_ops
_aten = torch.ops.aten
_LEAST_ROWS_TO_MULTIPLY = 2048

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _ops.gemm.default(x, weight.T, bias)
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    result: Tensor
    if _is_transformed(x, weight, bias):
        result = ACTIVATIONS[activation](affine(x, weight, bias))
    elif torch.compiler.is_dynamo_compiling():
        result = _ops._linear.default(x, weight, bias, activation)
    elif _needs_graph(x, weight, bias):
        result, _ = _Linear.apply(x, weight, bias, activation)
    else:
        result, _ = _forward(x, weight, bias, activation, for_backward=False)
    return result


def mlp(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, activation: str
) -> Tensor:
    result: Tensor
    if _is_transformed(x, w1, b1, w2, b2):
        result = affine(linear(x, w1, b1, activation), w2, b2)
    elif torch.compiler.is_dynamo_compiling():
        result = _ops._mlp.default(x, w1, b1, w2, b2, activation)
    elif _needs_graph(x, w1, b1):
        result, _ = _Mlp.apply(x, w1, b1, w2, b2, activation)
    else:
        result = affine(_forward(x, w1, b1, activation, for_backward=False)[0], w2, b2)
    return result


# Dynamo's own tracing of an autograd function loses a gradient when two arguments are one tensor,
# and all gradients in a strict export. It records these ops whole, and autograd then runs them.
_library = torch.library.Library("cutlass_ops", "FRAGMENT")
for _function in (linear, mlp):
    _name = f"_{_function.__name__}"
    _schema = torch.library.infer_schema(_function, mutates_args=(), op_name=_name)
    _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, _function, "CompositeImplicitAutograd")


# Both functions also return the activation's inputs. A second derivative then finds them in the
# graph, and nothing is saved to compute them again.
class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str
    ) -> tuple[Tensor, Tensor | None]:
        result, inner = _forward(x, weight, bias, activation, for_backward=True)
        ctx.save_for_backward(*_factors_needed(ctx, x, weight), inner)
        ctx.set_materialize_grads(False)
        ctx.activation = activation
        return result, None if inner is result else inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_inner = grads
        x, weight, inner = ctx.saved_tensors
        if grad is not None:
            of_inner = _plus(_backpropagate(grad, inner, ctx.activation), of_inner)
        return *_layer_gradients(ctx.needs_input_grad[:3], of_inner, x, weight), None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None,
        activation: str,
    ) -> tuple[Tensor, Tensor]:
        hidden, inner = _forward(x, w1, b1, activation, for_backward=True)
        kept_hidden = hidden if ctx.needs_input_grad[3] else None
        ctx.save_for_backward(*_factors_needed(ctx, x, w1), w2, kept_hidden, inner)
        ctx.set_materialize_grads(False)
        ctx.activation = activation
        return affine(hidden, w2, b2), inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, of_inner = grads
        x, w1, w2, hidden, inner = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled():
            hidden = ACTIVATIONS[ctx.activation](inner)
        _, *second = _layer_gradients((False, *wanted[3:5]), grad, hidden, w2)
        if grad is not None:
            if torch.is_grad_enabled():
                grad = _backpropagate(_ops.gemm.default(grad, w2), inner, ctx.activation)
            else:
                grad = _ops._backpropagated.default(grad, w2, inner, ctx.activation)
            of_inner = _plus(grad, of_inner)
        return *_layer_gradients(wanted[:3], of_inner, x, w1), *second, None


def _factors_needed(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each serves only the other's gradient."""
    wants_x, wants_weight, *_ = ctx.needs_input_grad
    return x if wants_weight else None, weight if wants_x else None


def _plus(grad: Any, other: Tensor | None) -> Any:
    return grad if other is None else grad + other


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, *, for_backward: bool
) -> tuple[Tensor, Tensor]:
    """The result, and what the derivative is taken at. For ReLU the result itself will do."""
    keep = for_backward and activation != "relu"
    result, inner = _ops._activated.default(x, weight.T, bias, activation, int(keep))
    return result, inner if keep else result


def _backpropagate(grad: Tensor, inner: Tensor, activation: str) -> Tensor:
    result: Tensor
    if activation == "relu":
        result = _aten.threshold_backward(grad, inner, 0)
    elif activation != "silu":
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        result = _aten.gelu_backward(grad, inner, approximate=approximate)
    elif torch.is_grad_enabled():
        # silu_backward has no derivative.
        sigmoid = inner.sigmoid()
        result = grad * sigmoid * (1 + inner * (1 - sigmoid))
    else:
        result = _aten.silu_backward(grad, inner)
    return result


def _layer_gradients(
    wanted: tuple[bool, ...], grad: Tensor | None, x: Tensor, weight: Tensor
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    return (
        _ops.gemm.default(grad, weight) if wanted[0] else None,
        _ops.gemm.default(grad.T, x) if wanted[1] else None,
        _column_sums(grad) if wanted[2] else None,
    )


def _column_sums(grad: Tensor) -> Tensor:
    """A product with ones reads a tall matrix at the memory's rate, and `sum` at far less."""
    rows, cols = grad.shape
    # A dynamic number of rows counts as many: to compare it would tie the graph to one answer.
    is_short = isinstance(rows, int) and rows < _LEAST_ROWS_TO_MULTIPLY
    if is_short or not (
        grad.is_cuda and grad.element_size() == 2 and cols % 8 == 0 and grad.is_contiguous()
    ):
        return grad.sum(0)
    sums: Tensor = _ops.gemm.default(grad.new_ones(1, rows), grad)
    return sums.squeeze(0)


def _is_transformed(*tensors: Tensor | None) -> bool:
    """By torch.func or forward-mode AD. The autograd functions here serve neither."""
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    )


def _needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
