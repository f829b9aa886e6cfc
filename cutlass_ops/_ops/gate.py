"""A gate of any form, or an activation, as a pass over one tensor of preactivations."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .._native import native
from . import registry
from .call import ops
from .prologue import wide

Layout = Literal["halves", "interleaved", "no_gate"]
"""Where the gate's and up's values lie in a row. As in csrc/kernels/passes/gate.h."""
_LAYOUTS = get_args(Layout)


@torch.inference_mode(False)
def _cuts_at_a_limit() -> bool:
    """Whether `clamp` passes no gradient to a value on its limit. Releases of torch differ, and in
    16 bits many values lie there. The node is called by hand, so that no engine starts."""
    one = torch.ones((), device="cpu", requires_grad=True)
    return not one.clamp_max(1).grad_fn(one.detach())  # type: ignore[misc, operator]


_CUTS_AT_A_LIMIT = _cuts_at_a_limit()


class Gate(NamedTuple):
    """`activation(alpha * gate) / alpha * (up + up_offset)`, of a gate that is at most its limit
    and an up that is within its own. With no gate it is the activation alone."""

    activation: str
    """Those of the layers, or "relu2", the square of ReLU."""
    layout: Layout = "halves"
    gate_limit: float = math.inf
    up_limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0

    @property
    def is_usual(self) -> bool:
        """Whether the epilogues have it."""
        return self == Gate(self.activation) and self.activation != "relu2"

    def apply(self, preactivations: Tensor, grad: Tensor | None = None) -> Tensor:
        """The hidden values. With their gradient, that of the preactivations."""
        result: Tensor = ops._gate.default(preactivations, grad, *self[:2], self[2:])
        return result

    def in_steps(self, preactivations: Tensor) -> Tensor:
        """Which autograd can follow."""
        gate, up = self._clamped(*self._parts(preactivations))
        return (self._activated(gate) ** (1 + self._squares) * up).to(preactivations.dtype)

    def gradient_in_steps(self, preactivations: Tensor, grad: Tensor) -> Tensor:
        given = self._parts(preactivations)
        gate, up = self._clamped(*given)
        root = self._activated(gate)
        of_root = grad * up * (2 * root if self._squares else 1)
        (of_gate,) = ops._epilogue.default("dactivate", [of_root], [gate], self._root)
        cuts = torch.ge if _CUTS_AT_A_LIMIT else torch.gt
        parts = [of_gate.masked_fill(cuts(given[0], self.gate_limit), 0)]
        if self.layout != "no_gate":
            of_up = grad * root ** (1 + self._squares)
            parts.append(of_up.masked_fill(cuts(given[1].abs(), self.up_limit), 0))
        joined = torch.stack(parts, 2 if self.layout == "interleaved" else 1)
        return joined.flatten(1).to(preactivations.dtype)

    @property
    def _squares(self) -> bool:
        return self.activation == "relu2"

    @property
    def _root(self) -> str:
        return "relu" if self._squares else self.activation

    def _parts(self, preactivations: Tensor) -> tuple[Tensor, Tensor]:
        values = preactivations.to(wide(preactivations))
        if self.layout == "no_gate":
            return values, values.new_ones(())
        if self.layout == "interleaved":
            return values[:, ::2], values[:, 1::2]
        gate, up = values.tensor_split(2, 1)
        return gate, up

    def _clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        gate = gate.clamp_max(self.gate_limit) * self.alpha
        if self.layout == "no_gate":
            return gate, up
        return gate, up.clamp(-self.up_limit, self.up_limit) + self.up_offset

    def _activated(self, gate: Tensor) -> Tensor:
        values: Tensor = ops._epilogue.default("activate", [gate], [], self._root)[0]
        return values / self.alpha


def _gate(
    preactivations: Tensor, grad: Tensor | None, activation: str, layout: str,
    numbers: Sequence[float],
) -> Tensor:  # fmt: skip
    form = Gate(activation, layout, *numbers)  # type: ignore[arg-type]
    result: Tensor = _fake_gate(preactivations, grad, activation, layout, numbers)
    hidden = (result if grad is None else grad).size(1)
    if result.is_cuda and result.element_size() == 2 and hidden % 8 == 0:
        settings = form._root, form._squares, _LAYOUTS.index(layout), form[2:]
        native.apply_gate(preactivations, grad, result, *settings, _CUTS_AT_A_LIMIT)
        return result
    with torch.no_grad():
        if grad is None:
            return result.copy_(form.in_steps(preactivations))
        return result.copy_(form.gradient_in_steps(preactivations, grad))


@registry.fake_of("_gate", _gate)
def _fake_gate(
    preactivations: Tensor, grad: Tensor | None, activation: str, layout: str,
    numbers: Sequence[float],
) -> Tensor:  # fmt: skip
    rows, cols = preactivations.shape
    return preactivations.new_empty(rows, cols // (1 + (grad is None and layout != "no_gate")))
