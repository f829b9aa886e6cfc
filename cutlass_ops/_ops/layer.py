"""What the layers share: checks, the forms of their input, and a product's gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from .call import ops

_LEAST_ROWS_TO_MULTIPLY = 2048
_library = torch.library.Library("cutlass_ops", "FRAGMENT")


def define_composite(name: str, function: Callable[..., Tensor]) -> None:
    """Dynamo records such an op whole, and autograd then runs it.

    Its own tracing of an autograd function loses a gradient when two arguments are one tensor,
    and all gradients in a strict export.
    """
    _define(name, function, "CompositeImplicitAutograd")


def recorded_whole(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, which compiling and exporting see as one composite op."""
    define_composite(name, function)
    op = getattr(ops, name).default

    def run(*arguments: Any) -> Tensor:
        is_traced = torch.compiler.is_compiling() and not is_transformed()
        result: Tensor = (op if is_traced else function)(*arguments)
        return result

    return run


def fake_of(name: str, function: Callable[..., Any]) -> Any:
    """Makes `function` an op that tracing does not enter, with the decorated fake kernel."""
    _define(name, function, "CompositeExplicitAutograd")
    return torch.library.register_fake(f"cutlass_ops::{name}", lib=_library)


def _define(name: str, function: Callable[..., Any], key: str) -> None:
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, key)


def ops_to_save() -> list[Any]:
    """The ops in which `gemm` and the layers multiply, for a selective checkpointing policy."""
    names = "gemm", "_gemm", "_activated", "_gated", "_logit_terms", "_chunked_loss"
    others = "_gram", "_grouped", "_grouped_gate", "_scaled_gemm"
    return [getattr(ops, name).default for name in (*names, *others)]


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


def check_tensors(function: str, optional: dict[str, Any] | None = None, **tensors: Any) -> None:
    """That they are dense tensors, all on one device. The `optional` ones may be None."""
    tensors |= {name: own for name, own in (optional or {}).items() if own is not None}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{function}: {name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_nested:
            raise RuntimeError(f"{function}: {name} must be dense; pass a jagged tensor's values()")
    (first, device), *others = ((name, own.device) for name, own in tensors.items())
    for name, own in others:
        if own != device:
            raise RuntimeError(f"{function}: {first} is on {device} but {name} is on {own}")


def holds_indices(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Outside the autograd functions, so that gradients reach each leaf in its own dtype."""
    device = tensors[0].device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )


def recorded(function: Callable[..., Any], *arguments: Any, **options: Any) -> Tensor:
    """As one node of a `symbolic_trace`, which knows no shapes to check."""
    return cast(Tensor, Proxy.__torch_function__(function, (), arguments, options))


def on_components(x: Any, layer: Callable[[Tensor], Tensor]) -> Tensor:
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


def factors_needed(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each serves only the other's gradient."""
    wants_x, wants_weight, *_ = ctx.needs_input_grad
    return x if wants_weight else None, weight if wants_x else None


def plus(grad: Any, other: Tensor | None) -> Any:
    return grad if other is None else grad + other


def gradients(
    wanted: tuple[bool, ...], grad: Tensor | None, x: Tensor, weight: Tensor
) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    return (
        ops.gemm.default(grad, weight) if wanted[0] else None,
        ops.gemm.default(grad.T, x) if wanted[1] else None,
        column_sums(grad) if wanted[2] else None,
    )


def differentiated(
    function: Callable[..., Tensor], tensors: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Gradients that have derivatives themselves, from running an unfused `function` again."""
    # Views, so that one tensor in two slots gets each slot's gradient once.
    leaves: list[Any] = [own if own is None else own.view_as(own) for own in tensors]
    asked = [leaf for leaf, wants in zip(leaves, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(function(*leaves), asked, grad, create_graph=True))
    return [next(found) if wants else None for wants in wanted]


def column_sums(grad: Tensor) -> Tensor:
    """A product with ones reads a tall matrix at the memory's rate, and `sum` at far less."""
    rows, cols = grad.shape
    # A dynamic number of rows counts as many: to compare it would tie the graph to one answer.
    is_short = isinstance(rows, int) and rows < _LEAST_ROWS_TO_MULTIPLY
    if is_short or not (
        grad.is_cuda and grad.element_size() == 2 and cols % 8 == 0 and grad.is_contiguous()
    ):
        return grad.sum(0)
    sums: Tensor = ops.gemm.default(grad.new_ones(1, rows), grad)
    return sums.squeeze(0)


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


def needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
