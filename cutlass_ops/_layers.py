"""Linear layers whose bias and activation run in the product's epilogue."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]

_ops = torch.ops.cutlass_ops
_aten = torch.ops.aten
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation | None = None
) -> Tensor:
    """`activation(x @ weight.T + bias)`.

    Args:
        x: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        bias: Shape (out_features,).
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
    """
    _check_layer("linear", x.shape, weight, bias, "weight", "bias")
    if activation is None:
        return _like(x, _affine(_rows(x), weight, bias))
    check_activation(activation)
    inputs = _autocast(_rows(x), weight, bias)
    if _is_transformed(inputs):
        return _like(x, _FUNCTIONS[activation](_affine(*inputs)))
    if _needs_graph(inputs):
        return _like(x, _Linear.apply(*inputs, activation))
    return _like(x, _forward(*inputs, activation=activation, for_backward=False)[0])


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    activation: Activation = "gelu",
) -> Tensor:
    """`linear(linear(x, w1, b1, activation=activation), w2, b2)`, with a faster backward pass."""
    check_activation(activation)
    _check_layer("mlp", x.shape, w1, b1, "w1", "b1")
    _check_layer("mlp", (*x.shape[:-1], w1.size(0)), w2, b2, "w2", "b2")
    inputs = _autocast(_rows(x), w1, b1, w2, b2)
    if _is_transformed(inputs):
        return _like(x, _affine(_FUNCTIONS[activation](_affine(*inputs[:3])), *inputs[3:]))
    if _needs_graph(inputs):
        return _like(x, _Mlp.apply(*inputs, activation))
    hidden, _ = _forward(*inputs[:3], activation=activation, for_backward=False)
    return _like(x, _affine(hidden, *inputs[3:]))


def check_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in _FUNCTIONS:
        names = ", ".join(map(repr, _FUNCTIONS))
        raise ValueError(f"activation must be one of {names}, not {activation!r}")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str
    ) -> Tensor:
        result, inner = _forward(x, weight, bias, activation=activation, for_backward=True)
        ctx.save_for_backward(x, weight, bias, inner)
        ctx.activation = activation
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, inner = ctx.saved_tensors
        # A second derivative needs the activation's inputs as part of the graph.
        if torch.is_grad_enabled():
            inner = _affine(x, weight, bias)
        grad = _backpropagate(grad, inner, ctx.activation)
        return *_layer_gradients(ctx.needs_input_grad[:3], grad, x, weight), None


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
    ) -> Tensor:
        hidden, inner = _forward(x, w1, b1, activation=activation, for_backward=True)
        ctx.save_for_backward(x, w1, b1, w2, hidden if ctx.needs_input_grad[3] else None, inner)
        ctx.activation = activation
        return _affine(hidden, w2, b2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w1, b1, w2, hidden, inner = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled():
            inner = _affine(x, w1, b1)
            hidden = _FUNCTIONS[ctx.activation](inner)
        _, *second = _layer_gradients((False, *wanted[3:5]), grad, hidden, w2)
        if not any(wanted[:3]):
            return None, None, None, *second, None
        if torch.is_grad_enabled():
            grad = _backpropagate(_ops.gemm.default(grad, w2), inner, ctx.activation)
        else:
            grad = _ops._backpropagated.default(grad, w2, inner, ctx.activation)
        return *_layer_gradients(wanted[:3], grad, x, w1), *second, None


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _ops.gemm.default(x, weight.T, bias)
    return result


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str, for_backward: bool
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
    wanted: tuple[bool, ...], grad: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor | None, ...]:
    return (
        _ops.gemm.default(grad, weight) if wanted[0] else None,
        _ops.gemm.default(grad.T, x) if wanted[1] else None,
        _column_sums(grad) if wanted[2] else None,
    )


def _column_sums(grad: Tensor) -> Tensor:
    """A product with ones reads a tall matrix at the memory's rate, and `sum` at far less."""
    rows, cols = grad.shape
    if not (
        grad.is_cuda
        and grad.element_size() == 2
        and rows >= 2048
        and cols % 8 == 0
        and grad.is_contiguous()
    ):
        return grad.sum(0)
    sums: Tensor = _ops.gemm.default(grad.new_ones(1, rows), grad)
    return sums.squeeze(0)


def _check_layer(
    function: str,
    shape: tuple[int, ...],
    weight: Tensor,
    bias: Tensor | None,
    weight_name: str,
    bias_name: str,
) -> None:
    if weight.dim() != 2 or not shape or shape[-1] != weight.size(1):
        raise RuntimeError(
            f"{function}: {weight_name} of shape {list(weight.shape)} does not suit inputs of "
            f"shape {list(shape)}; they must be (out_features, in_features) and (..., in_features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"{function}: {bias_name} has shape {list(bias.shape)}, but {weight_name} of shape "
            f"{list(weight.shape)} needs [{weight.size(0)}]"
        )


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """Outside the autograd functions, so that gradients reach each leaf in its own dtype."""
    device = tensors[0].device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )


def _is_transformed(tensors: tuple[Tensor | None, ...]) -> bool:
    """By torch.func or forward-mode AD. The autograd functions here serve neither."""
    return torch._C._are_functorch_transforms_active() or any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def _needs_graph(tensors: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.size(-1))


def _like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.size(1))
