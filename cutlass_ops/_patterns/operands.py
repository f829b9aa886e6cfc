"""A linear layer's operands as a graph holds them, and as the layers' ops take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Operands = Sequence[Any]
"""The fields of a `Layer`, which a graph holds as a plain tuple."""
PACKING_SIZE = 5
SCALES_IN_OUTER_BLOCK = 256


class Layer(NamedTuple):
    weight: Any
    bias: Any
    is_transposed: bool
    adapter: Any = None
    """A, B, a scale and the probability of its dropout."""
    packing: Any = None
    """The dtype of the products, and then the tensors that go with 4-bit codes."""
    fp8: bool = False


def unpacked(
    x: Tensor, layers: Sequence[Layer], masks: Sequence[int] = (0, 1, 2)
) -> tuple[Tensor, list[Tensor], list[Any], tuple[list[Any], ...]]:
    """x, the weights, the biases and the lists of csrc/binding/layers/attachments.h, if any."""
    weights = [own.weight.T if own.is_transposed else own.weight for own in layers]
    biases = [own.bias for own in layers]
    factors: list[Any] = []
    settings: list[float] = []
    packings: list[Any] = []
    if any(own.adapter for own in layers):
        for mask, own in zip(masks, layers, strict=False):
            a, b, scale, dropout = own.adapter or (None, None, 0, 0)
            factors += a, b
            settings += scale, dropout, mask
    if any(own.packing for own in layers):
        for place, own in enumerate(layers):
            dtype, *tensors = own.packing or [None]
            packings += *tensors, *[None] * (PACKING_SIZE - len(tensors))
            if dtype and biases[place] is not None:
                biases[place] = biases[place].to(dtype)
        if layers[0].packing:
            x = x.to(layers[0].packing[0])
    return x, weights, biases, (factors, settings, packings, []) if factors or packings else ()


def has_halves(scales: int, is_nested: bool) -> bool:
    """Whether no scale of a 4-bit weight serves both."""
    return scales % (2 * SCALES_IN_OUTER_BLOCK if is_nested else 2) == 0


def halves_of(layer: Layer) -> list[Layer]:
    """The layers that give the two halves of its columns. They share its adapter's A."""
    weight, bias, is_transposed, adapter, packing, fp8 = layer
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
    parts = zip(weights, biases, adapters, packings, strict=True)
    return [Layer(own[0], own[1], is_transposed, own[2], own[3], fp8) for own in parts]
