"""Replaces the `forward` of each module of a model that a fused layer can stand in for."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import MethodType
from typing import Any

from torch.nn import Module

from . import head, norm
from . import mlp as gated
from .expression import Skip

_MARK = "_is_fused_by_cutlass_ops"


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
            attributes = vars(forward.__self__)
            # A tool that has wrapped it since keeps its wrapper, and the mark alone turns it off.
            attributes.pop(_MARK, None)
            if attributes.get("forward") is forward:
                del attributes["forward"]
        self._forwards.clear()

    def __repr__(self) -> str:
        lines = []
        for title, modules in (("Changed", self.changed), ("Skipped", self.skipped)):
            alike = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in modules.items())
            lines.append(f"{title}: {len(modules)}")
            for (name, text), count in alike.items():
                lines.append(f"  {name or '(the model)'}{f' ({count})' * (count > 1)}: {text}")
        return "\n".join(lines)


def optimize(model: Module, *, mlp: bool = True, loss: bool = True, norms: bool = True) -> Report:
    """Gives a model fused layers, in place. Its parameters and its state dict do not change.

    Args:
        mlp: Gated MLPs run `gated_mlp`.
        loss: A language model of transformers runs `linear_cross_entropy`. A call with labels in
            training mode then returns no logits.
        norms: RMS norms run torch's fused `rms_norm`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, not {type(model).__name__}")
    kinds: list[tuple[bool, Any, str]] = [
        (loss, head, "linear_cross_entropy"),
        (mlp, gated, "gated_mlp"),
        (norms, norm, "rms_norm"),
    ]
    report = Report()
    for name, module in model.named_modules():
        for wanted, kind, function in kinds:
            if wanted and kind.is_candidate(module):
                try:
                    report._forwards.append(_replace_forward(module, kind.forward_for))
                    report.changed[name] = function
                except Skip as reason:
                    report.skipped[name] = str(reason)
                break
    return report


def _replace_forward(module: Module, forward_for: Callable[[Module], Any]) -> MethodType:
    attributes = vars(module)
    if "forward" in attributes:
        ours = _MARK in attributes
        raise Skip("it is optimized already" if ours else "another tool has replaced its forward")
    forward = MethodType(_switched(forward_for(module), type(module).forward), module)
    attributes.update({"forward": forward, _MARK: True})
    return forward


@cache
def _switched(fused: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    # By this name, a pickled model gets the forward of its class and needs nothing of ours.
    def forward(module: Module, *arguments: Any, **options: Any) -> Any:
        run = fused if getattr(module, _MARK, False) else original
        return run(module, *arguments, **options)

    # Trainer and generate read it.
    vars(forward)["__signature__"] = inspect.signature(original)
    return forward
