"""Replaces the `forward` of each module of a model that a fused layer can stand in for."""

import re
from collections import Counter
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch.nn import Module

from .._plain import FP8_FORWARDS
from . import experts as mixture
from . import fp8 as large_linear
from . import head, norm, switch
from . import mlp as gated
from .expression import Skip, settings_of


@dataclass(frozen=True, repr=False)
class Report:
    """What `optimize` did. The keys are the modules' names, in which "" is the model itself."""

    changed: dict[str, str] = field(default_factory=dict)
    """What each now runs."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each was left as it is."""
    _forwards: list[MethodType] = field(default_factory=list, compare=False)

    def undo(self) -> None:
        """Gives the changed modules their own `forward` back."""
        for forward in self._forwards:
            switch.restore(forward)
        self._forwards.clear()

    def __repr__(self) -> str:
        lines = []
        for title, modules in (("Changed", self.changed), ("Skipped", self.skipped)):
            alike = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in modules.items())
            lines.append(f"{title}: {len(modules)}")
            for (name, text), count in alike.items():
                lines.append(f"  {name or '(the model)'}{f' ({count})' * (count > 1)}: {text}")
        return "\n".join(lines)


def optimize(
    model: Module,
    *,
    mlp: bool = True,
    loss: bool = True,
    experts: bool = True,
    norms: bool = True,
    fp8: bool = False,
) -> Report:
    """Gives a model fused layers, in place. Its parameters and its state dict do not change.

    Args:
        mlp: Gated MLPs run `gated_mlp`.
        loss: A language model of transformers runs `linear_cross_entropy`. A call with labels in
            training mode then returns no logits.
        experts: The experts of a model of transformers run `experts`.
        norms: RMS norms run torch's fused `rms_norm`.
        fp8: The linear layers that are large enough to gain multiply in FP8, and so does a gated
            MLP of such layers. The head never does.
    """
    if not isinstance(model, Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, not {type(model).__name__}")
    kinds: list[tuple[bool, Any, str]] = [
        (loss, head, "linear_cross_entropy"),
        (experts, mixture, "experts"),
        (mlp, gated, "gated_mlp"),
        (norms, norm, "rms_norm"),
        (fp8, large_linear, "linear in FP8"),
    ]
    report, heads = Report(), large_linear.heads_of(model) if fp8 else set()
    for name, module in model.named_modules():
        for wanted, kind, function in kinds:
            if wanted and kind.is_candidate(module):
                try:
                    switch.check_replaceable(module)
                    if kind is large_linear and module in heads:
                        raise Skip("it is a head, which needs more bits than FP8 has")
                    fused = kind.forward_for(module)
                    settings = () if kind is head else settings_of(module)
                    report._forwards.append(switch.replace(module, fused, settings))
                    report.changed[name] = function
                    if kind is large_linear:
                        FP8_FORWARDS.add(report._forwards[-1].__func__)
                except Skip as reason:
                    report.skipped[name] = str(reason)
                break
    return report
