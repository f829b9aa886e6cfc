"""One optimized module: what it should fuse, and what became of its calls."""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from .._patterns.rewrite import Kind

SITE = "_cutlass_ops_site"
"""The attribute by which a module has its site."""
SETTLES_ITSELF = "its first call settles its compute_dtype"
_OPTIONS = {
    "activation": "mlp",
    "norm": "norms",
    "head": "loss",
    "embedding": "loss",
    "packed": "lora",
}


@dataclass(eq=False)
class Group:
    """What the sites of one `optimize` call share."""

    programs: dict[Any, list[Any]] = field(default_factory=dict)
    """By a module's class."""
    sites: "weakref.WeakSet[Site]" = field(default_factory=weakref.WeakSet)
    parameters: "weakref.WeakValueDictionary[int, Any]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    """Those that the model had, by their ids. An offloader makes others, which must not last."""
    warned: set[str] = field(default_factory=set)
    counting: set[Any] = field(default_factory=set)
    """The classes, with gradients or without, whose numbers are new at each call."""
    head_calls: list[int] = field(default_factory=lambda: [0])
    """Copies share it, since peft trains a copy of a head in its place."""
    head_calls_seen: int = 0
    has_head: bool = False
    adopts: bool = False
    """Whether LoRA layers that come later get a site."""
    adopted: "list[Site]" = field(default_factory=list)
    is_copy: bool = False
    """It has no report, and is often a reference model, so it gives no warnings."""


@dataclass
class Mixture:
    """What only a site of experts has."""

    implementation: str | None = None
    """Of transformers, when they were optimized."""
    has_router: bool = False
    """Whether the site's module is their parent, which routes to them."""
    fp8: bool = False
    """Whether a call that gains by FP8 takes it."""
    judged: Any = None
    """The last verdict on them, with what it followed from."""


class Site:
    """Replicas and shallow copies of a module share its site. It holds none of their tensors."""

    def __init__(self, name: str, kind: Kind, function: str, group: Group) -> None:
        self.name, self.kind, self.function, self.group = name, kind, function, group
        self.is_active = True
        self.is_guess = False
        """A last layer that may be no head, and is listed only once it has fused."""
        self.watches = False
        """Whether it audits its group at each backward pass."""
        self.module: weakref.ref[Module] | None = None
        self.method = "forward"
        group.sites.add(self)
        self.mixture = Mixture()
        self.note = ""
        """What the report says after its function."""
        self.entered = self.fused = self.by_torch = self.traces = 0
        self.unfused: Counter[str] = Counter()
        self.bypass = ""
        """Why its last call in training was not fused, if so."""
        self.fault = ""
        """Why it must never be fused again, if so."""
        self.programs: list[Any] = []
        self.numbers: dict[bool, set[Any]] = {}
        """Those among its arguments that it was traced with, with gradients and without."""
        self.trains_entropy = False
        """Of a head: whether a trainer's last loss had a gradient for its entropy."""
        self.input_may_change = False
        """Whether the code that calls it writes to tensors in place."""
        # Compiled code is shared among layers, and only a tensor can tell it which one runs.
        with torch._C._DisableTorchDispatch():
            self.token = torch.empty(0, device="cpu")
        vars(self.token)["site"] = weakref.ref(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Site":
        own = self.group
        group = memo.setdefault(
            id(own),
            Group(
                own.programs,
                head_calls=own.head_calls,
                has_head=own.has_head,
                adopts=own.adopts,
                is_copy=True,
            ),
        )
        twin = Site(self.name, self.kind, self.function, group)
        twin.mixture = replace(self.mixture, judged=None)
        for name in "is_active", "is_guess", "watches", "fault", "input_may_change":
            setattr(twin, name, getattr(self, name))
        return twin

    def enter(self) -> None:
        self.entered += 1
        self.group.head_calls[0] += self.kind == "head"

    def count(
        self, reason: str, is_training: bool, by_torch: bool = False, corrects: bool = False
    ) -> None:
        """`reason` is empty for a fused call. One that `corrects` was counted as fused before."""
        change = -corrects if reason else 1
        self.fused += change
        self.by_torch += change * by_torch
        if reason:
            self.unfused[reason] += 1
        else:
            self.is_guess = False
        if is_training:
            self.bypass = reason
            # Nothing was known of attention before its first call. A block's parts warn themselves,
            # and an embedding gains too little to warn of.
            is_expected = self.kind in ("block", "embedding") or (
                self.kind == "attention" and not self.fused
            )
            is_expected |= reason.endswith(SETTLES_ITSELF)
            if reason and not (self.is_guess or self.group.is_copy or is_expected):
                self._warn(reason)

    def _warn(self, reason: str) -> None:
        if (option := _OPTIONS.get(self.kind, self.kind)) not in self.group.warned:
            self.group.warned.add(option)
            warnings.warn(
                f"cutlass_ops: {self.name or 'the model'} trains without {self.function}, since "
                f"{reason}. The result of optimize() counts all such calls. "
                f"Pass it {option}=False if this is expected.",
                stacklevel=2,
            )
