"""A linear layer's operands as a graph holds them, and as the layers' ops take them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

Operands = Sequence[Any]
"""A layer's weight, its bias, whether the weight is transposed, its adapter and its packing.

An adapter is None, or A, B, a scale and the probability of its dropout. A packing is None, or the
dtype of the products and then the tensors that go with 4-bit codes.
"""
PACKING_SIZE = 5
SCALES_IN_OUTER_BLOCK = 256


def unpacked(
    x: Tensor, layers: Sequence[Operands], masks: Sequence[int] = (0, 1, 2)
) -> tuple[Tensor, list[Tensor], list[Any], tuple[list[Any], ...]]:
    """x, the weights, the biases and the lists of csrc/binding/layers/attachments.h, if any."""
    weights = [own[0].T if own[2] else own[0] for own in layers]
    biases = [own[1] for own in layers]
    factors: list[Any] = []
    settings: list[float] = []
    packings: list[Any] = []
    if any(own[3] for own in layers):
        for mask, own in zip(masks, layers, strict=False):
            a, b, scale, dropout = own[3] or (None, None, 0, 0)
            factors += a, b
            settings += scale, dropout, mask
    if any(own[4] for own in layers):
        for place, own in enumerate(layers):
            dtype, *tensors = own[4] or [None]
            packings += *tensors, *[None] * (PACKING_SIZE - len(tensors))
            if dtype and biases[place] is not None:
                biases[place] = biases[place].to(dtype)
        if layers[0][4]:
            x = x.to(layers[0][4][0])
    return x, weights, biases, (factors, settings, packings) if factors or packings else ()


def has_halves(scales: int, is_nested: bool) -> bool:
    """Whether no scale of a 4-bit weight serves both."""
    return scales % (2 * SCALES_IN_OUTER_BLOCK if is_nested else 2) == 0


def halves_of(layer: Operands) -> list[Operands]:
    """The layers that give the two halves of its columns. They share its adapter's A."""
    weight, bias, is_transposed, adapter, packing = layer
    weights = weight.flatten().chunk(2) if packing else weight.chunk(2, int(is_transposed))
    biases = [None] * 2 if bias is None else bias.chunk(2)
    adapters: list[Any] = [None] * 2
    packings: list[Any] = [None] * 2
    if adapter:
        adapters = [(adapter[0], own, *adapter[2:]) for own in adapter[1].chunk(2)]
    if packing:
        dtype, levels, scales, *nested = packing
        packings = [(dtype, levels, own) for own in scales.chunk(2)]
        for half, outer in enumerate(nested[1].chunk(2) if nested else ()):
            packings[half] += nested[0], outer, nested[2]
    return list(zip(weights, biases, [is_transposed] * 2, adapters, packings, strict=True))
