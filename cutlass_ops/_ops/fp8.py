"""The layers with all their products in FP8. docs/fp8.md has the recipe and its reasons."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import gradients, layer, registry, scaled_gemm  # noqa: F401
from .call import ops
from .quantize import FLOATS

Blocks = Sequence[Any]
"""The values and the scales of a matrix with K last."""
_STRIPS, _SQUARES = "1x128", "128x128"


def result_dtype(function: str, x: Tensor, *others: Tensor | None) -> torch.dtype:
    """Under autocast nothing is cast first, since quantizing reads any of the dtypes."""
    if layer.is_transformed_or_wrapped(x, *others):
        raise RuntimeError(
            f"{function}: fp8=True takes plain tensors, outside torch.func and forward-mode AD"
        )
    dtypes = [own.dtype for own in (x, *others) if own is not None]
    casts = x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type)
    if not all(own in FLOATS and (casts or own == x.dtype) for own in dtypes):
        raise RuntimeError(
            f"{function}: fp8=True needs one dtype of float16, bfloat16 or float32, not {dtypes}"
        )
    return torch.get_autocast_dtype(x.device.type) if casts else x.dtype


def _check_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("fp8=True has no second derivative, and so takes no create_graph=True")


def _quantized(
    *sources: Tensor,
    activation: str | None = None,
    plain: str | None = None,
    transposed: str | None = None,
) -> list[Blocks]:
    """Each result and then its transpose. Those with no scaling are pairs of None."""
    found = iter(
        ops._in_blocks.default(sources, activation, plain, transposed)
        if plain or transposed
        else ()
    )
    wanted = [plain, transposed] * max(1, len(sources) - 1)
    return [(next(found), next(found)) if scaling else (None, None) for scaling in wanted]


def _product(
    a: Blocks, b: Blocks, dtype: torch.dtype, c: Tensor | None = None, *forced: Any
) -> Tensor:
    """a @ b.T"""
    result: Tensor = ops._scaled_gemm.default(a[0], b[0].T, a[1], b[1].T, c, dtype, False, *forced)
    return result


def _forward(x: Blocks, weight: Tensor, *others: Any) -> Tensor:
    return _product(x, _quantized(weight, plain=_SQUARES)[0], *others)


def _backward(grad: Blocks, weight: Tensor, *others: Any) -> Tensor:
    """A second read of the weight costs less than keeping its transpose until now."""
    return _product(grad, _quantized(weight, transposed=_SQUARES)[1], *others)


def _of_input(*sources: Tensor, for_weights: bool, activation: str | None = None) -> list[Blocks]:
    transposed = _SQUARES if for_weights else None
    return _quantized(*sources, activation=activation, plain=_STRIPS, transposed=transposed)


def _of_gradient(
    *sources: Tensor, for_input: bool, for_weights: bool, activation: str | None = None
) -> list[Blocks]:
    plain, transposed = (_STRIPS if wanted else None for wanted in (for_input, for_weights))
    return _quantized(*sources, activation=activation, plain=plain, transposed=transposed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, trains: bool, *others: Any
    ) -> Tensor:
        wants_x, wants_weight, *_ = ctx.needs_input_grad
        rows, columns = _of_input(x, for_weights=trains and wants_weight)
        ctx.save_for_backward(weight if wants_x else None, *columns)
        ctx.dtypes = x.dtype, weight.dtype
        dtype, *forced = others
        return _forward(rows, weight, dtype, bias, *forced)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_first_derivative()
        weight, *x = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, *others = gradients.asked_for(ctx)
        rows, columns = _of_gradient(grad, for_input=wants_x, for_weights=wants_weight)
        return (
            _backward(rows, weight, ctx.dtypes[0]) if wants_x else None,
            _product(columns, x, ctx.dtypes[1]) if wants_weight else None,
            gradients.column_sums(grad) if wants_bias else None,
            *(None for _ in others),
        )


class _GatedMlp(torch.autograd.Function):
    """The hidden values, and the gradients of the gate's inputs, exist only in FP8."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *others: Any
    ) -> Tensor:
        trains, dtype, ctx.activation, kernel, ctx.kernel = others
        wants_x, wants_gate, wants_up, wants_down, *_ = ctx.needs_input_grad
        rows, columns = _of_input(x, for_weights=trains and (wants_gate or wants_up))
        inner = [_forward(rows, weight, dtype, None, kernel) for weight in (gate, up)]
        rows, hidden = _of_input(
            *inner, for_weights=trains and wants_down, activation=ctx.activation
        )
        ctx.save_for_backward(
            *((gate, up) if wants_x else (None, None)),
            *((down, *inner) if wants_x or wants_gate or wants_up else (None, None, None)),
            *columns,
            *hidden,
        )
        ctx.dtypes = x.dtype, gate.dtype, up.dtype, down.dtype
        return _forward(rows, down, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_first_derivative()
        gate, up, down, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        inner, x, hidden = saved[:2], saved[2:4], saved[4:]
        wants_x, wants_gate, wants_up, wants_down, *others = wanted = gradients.asked_for(ctx)
        grads: list[Tensor | None] = [None] * (4 + len(others))
        rows, columns = _of_gradient(grad, for_input=any(wanted[:3]), for_weights=wants_down)
        if wants_down:
            grads[3] = _product(columns, hidden, ctx.dtypes[3])
        if not any(wanted[:3]):
            return tuple(grads)
        del saved, hidden, columns
        inner.append(_backward(rows, down, inner[0].dtype, None, ctx.kernel))
        both = _of_gradient(
            *inner, for_input=wants_x, for_weights=wants_gate or wants_up, activation=ctx.activation
        )
        del inner
        for place, weight in ((1, gate), (2, up)):
            rows, columns = both.pop(0), both.pop(0)
            if wants_x:
                grads[0] = _backward(rows, weight, ctx.dtypes[0], grads[0])
            if wanted[place]:
                grads[place] = _product(columns, x, ctx.dtypes[place])
        return tuple(grads)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    kernel_name: str | None,
    split_k: int | None,
) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    trains = torch.is_grad_enabled()
    result: Tensor = _Linear.apply(x, weight, bias, trains, dtype, kernel_name, split_k)
    return result


def _gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    dtype: torch.dtype,
    activation: str,
    kernel_name: str | None,
    backward_kernel: str | None,
) -> Tensor:
    options = torch.is_grad_enabled(), dtype, activation, kernel_name, backward_kernel
    result: Tensor = _GatedMlp.apply(x, gate, up, down, *options)
    return result


linear = registry.recorded_whole("_fp8_linear", _linear)
gated_mlp = registry.recorded_whole("_fp8_gated_mlp", _gated_mlp)
