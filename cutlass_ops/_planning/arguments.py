"""Turns the arguments of `explain` into the call that `gemm` or a layer makes of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._layers.chunk import padded_bias
from .._layers.logits import logits_call
from .._native import native
from .._ops.activations import check_activation, needs_preactivation
from .._ops.call import call_of, within_int64
from .._ops.prologue import check_types

Arguments = dict[str, Any]
"""Those of `explain`, by name."""


def planned_call(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    c: Tensor | None = None,
    *,
    activation: str | None = None,
    backward: bool = False,
    up: Tensor | None = None,
    target: Tensor | None = None,
    softcap: float | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    **options: Any,
) -> Any:
    """A forward call is as in training."""
    a, b = segments_of(a), segments_of(b)
    optional = {"c": c, "up": up, "target": target, "a_scale": a_scale, "b_scale": b_scale}
    check_types("explain", optional | {"offsets": options.get("offsets")})
    for name, own in (("a", a), ("b", b)):
        for segment in own:
            check_types("explain", None, **{name: segment})
    options["split_k"] = within_int64(options.get("split_k"))
    if a[0].element_size() == 1 or a_scale is not None or b_scale is not None:
        options["scaled"] = native.Scaled(a_scale, b_scale)
        options["out_dtype"] = options.get("out_dtype") or torch.bfloat16
    if activation is None and (backward or up is not None):
        raise ValueError(f"{'backward' if backward else 'up'} needs an activation")
    if target is not None:
        if activation or len(a) + len(b) > 2:
            raise ValueError("the loss's product takes no activation and no segments")
        of_targets = target.new_zeros(target.shape, dtype=torch.float32)
        return logits_call(
            a[0], b[0], padded_bias(c), target.long(), of_targets, 1, softcap or 0, **options
        )
    if activation is None:
        return call_of(a, b, c, **options)
    check_activation(activation)
    ups, name = ([], "activate") if up is None else ([up], "gate")
    if not backward:
        saves = bool(ups) or needs_preactivation(activation)
        return call_of(
            a, [*b, *ups], c, epilogue=name, activation=activation, saves=saves, **options
        )
    if c is None:
        raise RuntimeError("gemm: backward needs the activation's inputs as c")
    return call_of(a, b, epilogue="d" + name, activation=activation, inputs=[c, *ups], **options)


def segments_of(operand: Any) -> list[Tensor]:
    return list(operand) if isinstance(operand, list | tuple) and operand else [operand]
