"""Linear layers whose bias and activation run in the product's epilogue."""

import math
from collections.abc import Callable
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from . import _fused

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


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
    if activation is not None:
        check_activation(activation)
    if isinstance(x, Proxy) or isinstance(weight, Proxy):
        return _recorded(linear, x, weight, bias, activation=activation)
    if x.is_nested:
        return _on_components(x, lambda dense: linear(dense, weight, bias, activation=activation))
    _check_layer("linear", x.shape, weight, bias, "weight", "bias")
    if activation is None:
        return _like(x, _fused.affine(_rows(x), weight, bias))
    rows, weight, bias = _autocast(_rows(x), weight, bias)
    return _like(x, _fused.linear(rows, weight, bias, activation))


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
    if isinstance(x, Proxy) or isinstance(w1, Proxy):
        return _recorded(mlp, x, w1, b1, w2, b2, activation=activation)
    if x.is_nested:
        return _on_components(x, lambda dense: mlp(dense, w1, b1, w2, b2, activation=activation))
    _check_layer("mlp", x.shape, w1, b1, "w1", "b1")
    _check_layer("mlp", (*x.shape[:-1], w1.size(0)), w2, b2, "w2", "b2")
    rows, w1, b1, w2, b2 = _autocast(_rows(x), w1, b1, w2, b2)
    return _like(x, _fused.mlp(rows, w1, b1, w2, b2, activation))


def ops_to_save() -> list[Any]:
    """The ops in which `gemm` and the layers multiply, for a selective checkpointing policy."""
    ops = torch.ops.cutlass_ops
    return [ops.gemm.default, ops._gemm.default, ops._activated.default]


def check_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in _fused.ACTIVATIONS:
        names = ", ".join(map(repr, _fused.ACTIVATIONS))
        raise ValueError(f"activation must be one of {names}, not {activation!r}")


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


def _recorded(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """As one node of a `symbolic_trace`, which knows no shapes to check."""
    return cast(Tensor, Proxy.__torch_function__(function, (), arguments, options))


def _on_components(x: Any, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs a layer once on all rows of a nested tensor."""
    if x.layout != torch.jagged:
        parts = x.unbind()
        rows = [_rows(part) for part in parts]
        results = layer(torch.cat(rows)).split([len(own) for own in rows])
        return torch.nested.as_nested_tensor(list(map(_like, parts, results)))
    if x._ragged_idx == x.dim() - 1:
        raise RuntimeError(f"a layer's features cannot be jagged, as they are in {list(x.shape)}")
    return torch.nested.nested_tensor_from_jagged(
        layer(x.values()),
        x.offsets(),
        x.lengths(),
        x._ragged_idx,
        x._maybe_min_seqlen,
        x._maybe_max_seqlen,
    )


def _rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.size(-1))


def _like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.size(1))
