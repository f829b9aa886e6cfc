"""A mixture of MLPs, in which each token chooses some."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops import prologue, registry
from .._ops.activations import Activation, check_activation
from .._ops.gate import Gate, Layout
from .._ops.quantize import BLOCK
from . import expert_passes
from .expert_passes import Inputs, Settings


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation | Literal["relu2"] = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    interleaved: bool = False,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    alpha: float = 1,
    up_offset: float = 0,
    fp8: bool = False,
    kernel: str | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """For each token, the weighted sum of `gated_mlp` by the experts that it chose.

    Args:
        x: Shape (..., in_features).
        gate_up: Shape (experts, 2 * hidden_features, in_features), with the gate's rows first. For
            a weight that is stored transposed, pass its `.mT`; and so for `down`.
        down: Shape (experts, out_features, hidden_features).
        expert_ids: Integers of shape (..., top). One that names no expert is skipped.
        expert_weights: Of the same shape, in any floating-point dtype.
        activation: As in `gated_mlp`, or "relu2", the square of ReLU.
        gate_up_bias: One row for each expert, and so has `down_bias`.
        gated: If not, `gate_up` has hidden_features rows, and an expert is a plain MLP.
        interleaved: The rows of the gate and of up take turns, with the gate's first.
        gate_limit: The gate is clamped to at most this, and up to within `up_limit` of 0.
        alpha: With `up_offset`, gives `activation(alpha * gate) / alpha * (up + up_offset)`.
        fp8: Multiplies in FP8, forward and backward.
        kernel: As in `gated_mlp`, and so is `backward_kernel`.
    """
    form: dict[str, Any] = {
        "activation": activation, "gated": gated, "interleaved": interleaved,
        "gate_limit": gate_limit, "up_limit": up_limit, "alpha": alpha, "up_offset": up_offset,
    }  # fmt: skip
    gate = _gate_of(**form)
    tensors = x, gate_up, down, expert_ids, expert_weights
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    if prologue.has_proxy(*tensors, *biases.values()):
        forced = {"kernel": kernel, "backward_kernel": backward_kernel}
        return prologue.recorded(experts, *tensors, fp8=fp8, **biases, **form, **forced)
    prologue.check_tensors(
        "experts", biases, x=x, gate_up=gate_up, down=down,
        expert_ids=expert_ids, expert_weights=expert_weights,
    )  # fmt: skip
    _check(*tensors, gated, biases)
    return experts_unchecked(*tensors, gate, gate_up_bias, down_bias, fp8, kernel, backward_kernel)


def experts_unchecked(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, fp8: bool,
    kernel: str | None = None, backward_kernel: str | None = None,
) -> Tensor:  # fmt: skip
    """Their shapes must suit."""
    ids, weights = prologue.rows_of(ids).long(), prologue.rows_of(weights)
    given = Inputs(prologue.rows_of(x), gate_up, down, weights, gate_up_bias, down_bias)
    dtype = prologue.fp8_result_dtype("experts", *given[:3], *given[4:]) if fp8 else None
    if dtype and not (ids.numel() and gate_up.numel() and down.numel()):
        dtype = None
    if dtype:
        inputs, gate = _for_fp8(given, gate, dtype)
    else:
        inputs = _autocast(given, ids)
    inputs = inputs._replace(x=inputs.x.contiguous(), weights=weights.to(prologue.wide(inputs.x)))
    uncast = (inputs if dtype else given)[1:3]
    result = _run(*inputs, *uncast, ids, *gate[:2], list(gate[2:]), dtype, kernel, backward_kernel)
    if dtype and down.size(1) % BLOCK:
        result = result[:, : down.size(1)].contiguous()
    return prologue.shaped_like(x, result)


def _gate_of(
    activation: str, gated: bool, interleaved: bool, gate_limit: float | None,
    up_limit: float | None, alpha: float, up_offset: float,
) -> Gate:  # fmt: skip
    check_activation(activation, "relu2")
    if not gated and (interleaved or up_limit is not None or up_offset):
        raise ValueError("experts: gated=False takes no interleaved, up_limit or up_offset")
    if activation == "relu2" and alpha != 1:
        raise ValueError("experts: relu2 takes no alpha, which would only scale it")
    limits = [math.inf if own is None else own for own in (gate_limit, up_limit)]
    if any(isinstance(own, Tensor) for own in (*limits, alpha, up_offset)):
        raise TypeError("experts: the limits, alpha and up_offset are numbers, not tensors")
    # The bounds are literals, since torch.compile would trace a global float as an input.
    if not (
        limits[0] > -1e38 and limits[1] >= 0 and 1e-38 < alpha < 1e38 and abs(up_offset) < 1e38
    ):
        raise ValueError(
            "experts: gate_limit and up_offset must be finite, up_limit at least 0 and alpha over "
            f"0, not {gate_limit}, {up_offset}, {up_limit} and {alpha}"
        )
    layout: Layout = "no_gate" if not gated else "interleaved" if interleaved else "halves"
    return Gate(activation, layout, *map(float, (*limits, alpha, up_offset)))


def _check(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gated: bool,
    biases: dict[str, Tensor | None],
) -> None:  # fmt: skip
    suits = gate_up.dim() == down.dim() == 3 and x.dim() > 0
    if not suits or gate_up.shape != (down.size(0), (1 + gated) * down.size(2), x.size(-1)):
        raise RuntimeError(
            f"experts: x, gate_up and down must be (..., d), (E, {'2' * gated}h, d) and "
            f"(E, out, h), not {list(x.shape)}, {list(gate_up.shape)} and {list(down.shape)}"
        )
    for (name, bias), weight in zip(biases.items(), (gate_up, down), strict=True):
        if bias is not None and bias.shape != weight.shape[:2]:
            raise RuntimeError(
                f"experts: {name} has shape {list(bias.shape)}, but its weight of shape "
                f"{list(weight.shape)} needs {list(weight.shape[:2])}"
            )
    if not (ids.dim() == x.dim() and ids.shape[:-1] == x.shape[:-1] and weights.shape == ids.shape):
        raise RuntimeError(
            f"experts: x of shape {list(x.shape)} needs a row of expert_ids and of expert_weights "
            f"for each token, but their shapes are {list(ids.shape)} and {list(weights.shape)}"
        )
    if not prologue.holds_indices(ids) or not weights.is_floating_point():
        raise RuntimeError(
            "experts: expert_ids must hold integers and expert_weights floats, not "
            f"{ids.dtype} and {weights.dtype}"
        )


def _autocast(given: Inputs, ids: Tensor) -> Inputs:
    """Where the slots can choose only a few of the experts, the weights are left for those."""
    x, *biases = prologue.autocast(given.x, *given[4:])
    slots, matrices = ids.numel(), given[1:3]
    are_few = prologue.is_static(slots) and 0 < 2 * slots <= given.down.size(0)
    is_left = are_few and x.dtype == prologue.autocast_dtype(x)
    if not (is_left := is_left and all(own.dtype == torch.float32 for own in matrices)):
        matrices = prologue.autocast(*matrices)
    names = "gate_up", "down", "gate_up_bias", "down_bias"
    for name, own in list(zip(names, (*matrices, *biases), strict=True))[2 * is_left :]:
        if own is not None and own.dtype != x.dtype:
            raise RuntimeError(f"experts: x is {x.dtype}, but {name} is {own.dtype}")
    return Inputs(x, matrices[0], matrices[1], given.weights, biases[0], biases[1])


def _for_fp8(given: Inputs, gate: Gate, dtype: torch.dtype) -> tuple[Inputs, Gate]:
    """No block may hold both the gate and up, or two experts. Other forms take a padded copy."""
    x, gate_up, down, weights, *biases = given
    biases = [own if own is None else own.to(dtype) for own in biases]
    width, outputs, hidden = (-own % BLOCK for own in (x.size(1), *down.shape[1:]))

    def in_parts(rows: Tensor, width: int) -> Tensor:
        size = down.size(2)
        if gate.layout == "interleaved":
            parts = rows.unflatten(1, (size, 2)).transpose(1, 2)
        else:
            parts = rows.unflatten(1, (1 + (gate.layout == "halves"), size))
        padded: Tensor = rows.new_zeros(
            rows.size(0), parts.size(1), size + hidden, rows.size(2) + width
        )
        padded[:, :, :size, : rows.size(2)] = parts
        return padded.flatten(1, 2)

    if width or hidden or gate.layout == "interleaved":
        x, gate_up = F.pad(x, (0, width)), in_parts(gate_up, width)
        biases[0] = biases[0] if biases[0] is None else in_parts(biases[0][..., None], 0)[..., 0]
    if outputs or hidden:
        down = F.pad(down, (0, hidden, 0, outputs))
        biases[1] = biases[1] if biases[1] is None else F.pad(biases[1], (0, outputs))
    layout: Layout = "no_gate" if gate.layout == "no_gate" else "halves"
    return Inputs(x, gate_up, down, weights, biases[0], biases[1]), gate._replace(layout=layout)


def _experts_of_rows(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None,
    uncast_gate_up: Tensor, uncast_down: Tensor, ids: Tensor,
    activation: str, layout: str, numbers: list[float], fp8_result: torch.dtype | None,
    kernel_name: str | None, backward_kernel: str | None,
) -> Tensor:  # fmt: skip
    gate = Gate(activation, layout, *numbers)  # type: ignore[arg-type]
    inputs = Inputs(x, gate_up, down, weights.contiguous(), gate_up_bias, down_bias)
    settings = Settings(gate, fp8_result, kernel_name, backward_kernel)
    return expert_passes.run(settings, inputs, (uncast_gate_up, uncast_down), ids)


_run = registry.recorded_whole("_experts", _experts_of_rows)
