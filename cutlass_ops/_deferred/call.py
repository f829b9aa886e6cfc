"""One call of a head, and the tensors that its logits are computed from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def product(self) -> Tensor:
        logits: Tensor = torch.ops.aten.linear.default(*self)
        return logits


@dataclass(eq=False)
class Call:
    """It counts once in the report, by what becomes of its logits."""

    token: Any
    is_training: bool
    by_torch: bool
    """Whether the loss leaves its products to torch."""
    dtype: torch.dtype
    wanted: tuple[bool, ...]
    """The gradients of x, the weight and the bias."""
    outcome: str | None = None
    """Empty if it is fused, or else the reason."""

    def count(self, outcome: str) -> None:
        site = self.token.site()
        if site is not None and not self.outcome and outcome != self.outcome:
            site.count(outcome, self.is_training, self.by_torch, corrects=self.outcome == "")
            self.outcome = outcome
