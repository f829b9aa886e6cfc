"""The shapes of parameters that another tool stores in its own way."""

from typing import Any


def shape_of(parameter: Any) -> tuple[int, ...]:
    """ZeRO-3 empties a parameter between its uses, and bitsandbytes flattens its 4-bit codes."""
    packed = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return tuple(getattr(parameter, "ds_shape", None) or packed or parameter.shape)
