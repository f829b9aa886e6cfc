"""One weight of all the experts, which knows its three products: forward, dgrad and wgrad.

As in csrc/binding/layers/weight.h, each kind has the same members, so the layer is written once.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.call import ops
from .._ops.gate import Gate
from .slots import Routing


class Operand(NamedTuple):
    """Values with a row for each place, as the products read them: by rows forward and in dgrad,
    and by columns in wgrad."""

    rows: Any = None
    row_scales: Any = None
    columns: Any = None
    column_scales: Any = None
    tokens: Tensor | None = None
    """If `rows` has one for each token instead, and the product is to gather them."""


class Uses(NamedTuple):
    by_rows: bool
    by_columns: bool


class Dense:
    """Its `matrices` are (experts, outputs, inputs). If they are not of the products' dtype, it
    casts those that a slot has chosen."""

    def __init__(self, matrices: Tensor, routing: Routing, dtype: torch.dtype) -> None:
        self.matrices, self.routing, self.dtype = matrices, routing, dtype

    @staticmethod
    def read(values: Tensor, uses: Uses) -> Operand:
        return Operand(values, None, values)

    def read_tokens(self, values: Tensor, factors: Tensor | None, uses: Uses) -> Operand:
        """From a row for each token. Each place may have a factor."""
        if factors is None and not uses.by_columns:
            return Operand(values, tokens=self.routing.tokens)
        return self.read(self.routing.spread(values, factors), uses)

    def forward(self, x: Operand, bias: Tensor | None, kernel: str | None = None) -> Tensor:
        matrices, offsets, chosen = self._cast
        bias = bias if bias is None or chosen is None else bias.index_select(0, chosen)
        result: Tensor = ops._grouped.default(
            self._rows(x), matrices.mT, offsets, bias, None, kernel
        )
        return result

    def dgrad(self, grad: Operand, kernel: str | None = None) -> Tensor:
        result: Tensor = ops._grouped.default(self._rows(grad), *self._cast[:2], None, None, kernel)
        return result

    def wgrad(self, grad: Operand, x: Operand, dtype: torch.dtype) -> Tensor:
        """It lies as the matrices do, so that autograd keeps it without a copy."""
        if _is_transposed(self.matrices):
            return self._outer_products(x, grad, dtype).mT
        return self._outer_products(grad, x, dtype)

    def gated(
        self, x: Operand, bias: Tensor | None, gate: Gate, kernel: str | None, saves: bool,
        uses: Uses,
    ) -> tuple[Operand, Sequence[Tensor]]:  # fmt: skip
        """The hidden values, and the preactivations if it `saves` them: together, or apart."""
        if gate.is_usual and bias is None and not _is_transposed(self.matrices):
            matrices, offsets, _ = self._cast
            hidden, *saved = ops._product.default(
                [x.rows], matrices.mT.tensor_split(2, 2), None, "gate", (), gate.activation,
                int(saves), kernel, None, offsets, x.tokens,
            )  # fmt: skip
            return self.read(hidden, uses), saved
        preactivations = self.forward(x, bias, kernel)
        return self.read(gate.apply(preactivations), uses), [preactivations] * saves

    def dgated(
        self, grad: Operand, saved: Sequence[Tensor], gate: Gate, kernel: str | None, uses: Uses,
        keeps_values: bool,
    ) -> tuple[Operand, Any]:  # fmt: skip
        """The gradient of the preactivations that its input was made of, also unquantized if it
        `keeps_values`."""
        if len(saved) == 1:
            values = gate.apply(saved[0], self.dgrad(grad, kernel))
        else:
            matrices, offsets, _ = self._cast
            (values,) = ops._product.default(
                [grad.rows], [matrices], None, "dgate", saved, gate.activation, 0, kernel, None,
                offsets, grad.tokens, side_by_side=True,
            )  # fmt: skip
        return self.read(values, uses), values if keeps_values else None

    def _rows(self, x: Operand) -> Any:
        return x.rows if x.tokens is None else self.routing.spread(x.rows)

    def _outer_products(self, left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        offsets = self.routing.offsets
        result: Tensor = ops._grouped.default(left.columns.T, right.columns, offsets, None, dtype)
        return result

    @cached_property
    def _cast(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The matrices, their offsets, and which expert each is if they are not all."""
        matrices, offsets = self.matrices, self.routing.offsets
        if matrices.dtype == self.dtype:
            return matrices, offsets, None
        # A group for each place. Where an expert has several, the first has all their rows.
        numbers = torch.arange(len(self.routing.slots), dtype=torch.int32, device=offsets.device)
        chosen = torch.searchsorted(offsets[:-1], numbers, right=True, out_int32=True)
        stored = matrices.mT if _is_transposed(matrices) else matrices
        cast = ops._summed.default(stored.flatten(1), chosen[:, None], None, self.dtype)
        cast = cast.unflatten(1, stored.shape[1:])
        return cast if stored is matrices else cast.mT, offsets.index_select(0, chosen), chosen


class Fp8(Dense):
    """All its extents are whole blocks, and so are the groups. So no scale spans two experts."""

    @staticmethod
    def read(values: Tensor, uses: Uses) -> Operand:
        return _quantized([values], None, uses)

    def read_tokens(self, values: Tensor, factors: Tensor | None, uses: Uses) -> Operand:
        return _quantized([values], None, uses, self.routing.tokens, factors)

    def forward(self, x: Operand, bias: Tensor | None, kernel: str | None = None) -> Tensor:
        return self._product(x, self.matrices, bias, kernel)

    def dgrad(self, grad: Operand, kernel: str | None = None) -> Tensor:
        """A second read of the weight costs less than keeping its transpose until now."""
        return self._product(grad, self.matrices.mT, None, kernel)

    def gated(
        self, x: Operand, bias: Tensor | None, gate: Gate, kernel: str | None, saves: bool,
        uses: Uses,
    ) -> tuple[Operand, Sequence[Tensor]]:  # fmt: skip
        both = self.forward(x, bias, kernel)
        if gate.is_usual:
            return _quantized(both.chunk(2, 1), gate.activation, uses), [both] * saves
        return self.read(gate.apply(both), uses), [both] * saves

    def dgated(
        self, grad: Operand, saved: Sequence[Tensor], gate: Gate, kernel: str | None, uses: Uses,
        keeps_values: bool,
    ) -> tuple[Operand, Any]:  # fmt: skip
        if keeps_values or not gate.is_usual:
            return super().dgated(grad, saved, gate, kernel, uses, keeps_values)
        sources = *saved[0].chunk(2, 1), self.dgrad(grad, kernel)
        return _quantized(sources, gate.activation, uses), None

    def _product(
        self, x: Operand, matrices: Tensor, bias: Tensor | None, kernel: str | None
    ) -> Tensor:
        """`x @ matrices.mT`."""
        count = matrices.size(0)
        if _is_transposed(matrices):
            found = ops._in_blocks.default([matrices.mT.flatten(0, 1)], None, None, "128x128")
            b, scales = (own.unflatten(1, (count, -1)).permute(1, 2, 0) for own in found)
        else:
            found = ops._in_blocks.default([matrices.flatten(0, 1)], None, "128x128", None)
            b, scales = (own.unflatten(0, (count, -1)).mT for own in found)
        result: Tensor = ops._scaled_gemm.default(
            x.rows, b, x.row_scales, scales, bias, self.dtype, False, kernel, None,
            self.routing.offsets,
        )  # fmt: skip
        return result

    def _outer_products(self, left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
        result: Tensor = ops._scaled_gemm.default(
            left.columns, right.columns.T, left.column_scales, right.column_scales.T, None, dtype,
            False, None, None, self.routing.offsets, True,
        )  # fmt: skip
        return result


def _is_transposed(matrices: Tensor) -> bool:
    return matrices.stride(1) == 1 and matrices.stride(2) != 1


def _quantized(
    sources: Sequence[Tensor], activation: str | None, uses: Uses, *weighting: Tensor | None
) -> Operand:
    if not any(uses):
        return Operand()
    scalings = "1x128" if uses.by_rows else None, "marked" if uses.by_columns else None
    found = ops._in_blocks.default(sources, activation, *scalings, *weighting)
    return Operand(*[None, None] * (not uses.by_rows), *found)
