"""What `optimize` returns."""

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch.nn import Module

from . import audit, subclass, trainers
from .site import Group, Site


class Calls(NamedTuple):
    fused: int
    unfused: dict[str, int]
    """By the reason."""
    by_torch: int
    """Those among the fused that left their products to torch."""


class Report:
    """What `optimize` did, and what has run since, by modules' names. "" is the model."""

    def __init__(
        self, model: Module, group: Group, sites: Sequence[Site], skipped: dict[str, str]
    ) -> None:
        self._model, self._group = weakref.ref(model), group
        self._first_sites, self._skipped = sites, skipped

    @property
    def _sites(self) -> list[Site]:
        return [*self._first_sites, *self._group.adopted]

    @property
    def changed(self) -> dict[str, str]:
        """What each now runs. One whose last call in training was not fused is in `skipped`."""
        return {own.name: own.function + own.note for own in self._listed() if not own.bypass}

    @property
    def skipped(self) -> dict[str, str]:
        """Why each runs its own code."""
        return self._skipped | {own.name: own.bypass for own in self._listed() if own.bypass}

    @property
    def calls(self) -> dict[str, Calls]:
        """A checkpoint's second pass counts too. A CUDA graph's replays do not."""
        return {
            own.name: Calls(own.fused, dict(own.unfused), own.by_torch)
            for own in self._sites
            if not own.is_guess or own.unfused
        }

    def undo(self) -> None:
        """Gives the changed modules their own code back."""
        self._group.adopts = self._group.has_head = False
        trainers.restore(self._group)
        for site in self._sites:
            subclass.remove(site)

    def _listed(self) -> list[Site]:
        if (model := self._model()) is not None:
            audit.find_unreachable(self._group, model)
        return [own for own in self._sites if not own.is_guess]

    def __repr__(self) -> str:
        lines = []
        for title, modules in (("Changed", self.changed), ("Skipped", self.skipped)):
            lines.append(f"{title}: {len(modules)}")
            alike = Counter((_pattern(name), text) for name, text in modules.items())
            for (name, text), count in alike.items():
                lines.append(f"  {name}{f' ({count})' * (count > 1)}: {text}")
        outcomes: dict[str, Counter[str]] = {}
        for name, (fused, unfused, by_torch) in self.calls.items():
            counts = {"fused": fused - by_torch, "fused around torch's products": by_torch}
            counts |= {f"unfused, since {reason}": count for reason, count in unfused.items()}
            outcomes.setdefault(_pattern(name), Counter()).update(counts)
        if any(+own for own in outcomes.values()):
            lines.append("Calls:")
            for name, own in outcomes.items():
                found = "; ".join(f"{count} {text}" for text, count in (+own).items())
                lines.append(f"  {name}: {found or 'none'}")
        return "\n".join(lines)


def _pattern(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name) or "(the model)"
