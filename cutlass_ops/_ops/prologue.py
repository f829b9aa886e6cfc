"""What an op or a layer does first: its checks, and the forms of its input."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from .._native import native

FLOATS = torch.float16, torch.bfloat16, torch.float32
"""Those that can be quantized."""


def check_shapes(
    function: str,
    shape: tuple[int, ...],
    weight: Tensor,
    bias: Tensor | None,
    weight_name: str,
    bias_name: str = "bias",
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


def check_types(function: str, optional: dict[str, Any] | None = None, **tensors: Any) -> None:
    """That they are tensors. The `optional` ones may be None."""
    for name, tensor in (tensors | optional if optional else tensors).items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in tensors):
            raise TypeError(f"{function}: {name} must be a tensor, not {type(tensor).__name__}")


def check_tensors(function: str, optional: dict[str, Any] | None = None, **tensors: Any) -> None:
    """That they are dense tensors, all on one device. The `optional` ones may be None."""
    first = ""
    for name, own in (tensors | optional if optional else tensors).items():
        if own is None and name not in tensors:
            continue
        if not isinstance(own, Tensor):
            check_types(function, **{name: own})
        if own.is_nested:
            raise RuntimeError(f"{function}: {name} must be dense; pass a jagged tensor's values()")
        if not first:
            first, device = name, own.device
        elif own.device != device:
            raise RuntimeError(f"{function}: {first} is on {device} but {name} is on {own.device}")


def holds_indices(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def wide(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """On the tensor's device, or None if autocast is off there."""
    device = x.device.type
    is_on = device in ("cuda", "cpu") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Outside the autograd functions, so that gradients reach each leaf in its own dtype.

    Autocast keeps the cast of a weight for its region, but not that of a view. So cast first.
    """
    dtype = autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    if not torch.compiler.is_compiling():
        return tuple(own if own is None else native.autocast_cast(own) for own in tensors)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )


def has_proxy(*tensors: Any) -> bool:
    return any(isinstance(own, Proxy) for own in tensors)


def recorded(function: Callable[..., Any], *arguments: Any, **options: Any) -> Tensor:
    """As one node of a `symbolic_trace`, which knows no shapes to check."""
    return cast(Tensor, Proxy.__torch_function__(function, (), arguments, options))


def diverted(
    layer: Callable[..., Tensor], tensors: dict[str, Any], options: dict[str, Any],
    optional: tuple[str, ...] = (),
) -> Tensor | None:  # fmt: skip
    """The result of a call on a proxy or on a nested tensor. That of any other is None, once its
    types are checked. The `tensors` are the layer's positional arguments, of which the `optional`
    ones may be None."""
    x, *others = tensors.values()
    if has_proxy(x, *others):
        return recorded(layer, x, *others, **options)
    for name, own in tensors.items():
        if not isinstance(own, Tensor) and (own is not None or name not in optional):
            check_types(layer.__name__, **{name: own})
    return (
        _on_components(x, lambda dense: layer(dense, *others, **options)) if x.is_nested else None
    )


def _on_components(x: Any, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs a layer once on all rows of a nested tensor."""
    if x.layout != torch.jagged:
        parts = x.unbind()
        rows = [rows_of(part) for part in parts]
        results = layer(torch.cat(rows)).split([len(own) for own in rows])
        return torch.nested.as_nested_tensor(list(map(shaped_like, parts, results)))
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


def rows_of(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.size(-1))


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.size(1))


def is_transformed(*tensors: Tensor | None) -> bool:
    """By torch.func or forward-mode AD. The autograd functions here serve neither."""
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    )


def is_transformed_or_wrapped(*tensors: Tensor | None) -> bool:
    """A DTensor is wrapped. It has rules for `gemm`, but none for some fused ops."""
    return is_transformed(*tensors) or any(
        hasattr(tensor, "__tensor_flatten__") for tensor in tensors
    )


def is_static(size: int) -> bool:
    """To compare one that is not would tie a compiled graph to one answer."""
    if not torch.compiler.is_dynamo_compiling():
        return isinstance(size, int)
    # Dynamo takes a symbol for an int. The import is slow.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def fp8_result_dtype(function: str, x: Tensor, *others: Tensor | None) -> torch.dtype:
    """Under autocast nothing is cast first, since quantizing reads any of the dtypes."""
    if is_transformed_or_wrapped(x, *others):
        raise RuntimeError(
            f"{function}: fp8=True takes plain tensors, outside torch.func and forward-mode AD"
        )
    dtypes = [own.dtype for own in (x, *others) if own is not None]
    autocasts = autocast_dtype(x)
    if not all(own in FLOATS and (autocasts or own == x.dtype) for own in dtypes):
        raise RuntimeError(
            f"{function}: fp8=True needs one dtype of float16, bfloat16 or float32, not {dtypes}"
        )
    return autocasts or x.dtype
