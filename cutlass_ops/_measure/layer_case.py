"""A product of a layer, or one with groups or scales, given by its shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .case import DTYPES, Case

KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "gate": {"gate": True},
    "gate-dx": {"segments": 2},
    "loss": {"loss": True},
    "experts": {"gate": True, "groups": "m"},
    "groups-m": {"groups": "m"},
    "groups-k": {"groups": "k"},
    "fp8-tensor": {"dtype": "fp8", "scales": ("MxK", "NxK")},
    "fp8-row": {"dtype": "fp8", "scales": ("1xK", "1xK")},
    "fp8-block": {"dtype": "fp8", "scales": ("1x128", "128x128")},
    "fp8-groups-m": {"dtype": "fp8", "scales": ("1x128", "128x128"), "groups": "m"},
    "fp8-groups-k": {"dtype": "fp8", "scales": ("1x128", "128x128"), "groups": "k"},
    "int8-row": {"dtype": "int8", "scales": ("1xK", "1xK")},
}


@dataclass(frozen=True, kw_only=True)
class LayerCase(Case):
    """With groups, `batch` is their number. Backward, `c` holds the preactivations."""

    activation: str | None = None
    backward: bool = False
    gate: bool = False
    loss: bool = False
    segments: int = 1
    """Along K, each of which is `k` long."""
    groups: str = ""
    scales: tuple[str, ...] = ()
    """Of a and b, as a tuning file spells them."""

    def __str__(self) -> str:
        words = [
            f"{self.activation}{' gate' * self.gate}{' backward' * self.backward}"
            * bool(self.activation),
            "the loss's logits" * self.loss,
            f"{self.segments} segments" * (self.segments > 1),
            f"groups in {self.groups.upper()}" * bool(self.groups),
            f"scales for {' and '.join(self.scales)}" * bool(self.scales),
        ]
        return ", ".join([super().__str__(), *filter(None, words)])

    def arguments(self, device: str = "cuda") -> dict[str, Any]:
        single = replace(self, batch=1) if self.groups else self
        a, b, c = single.operands(device)
        given: dict[str, Any] = {"a": a, "b": b, "c": c, "out_dtype": DTYPES[self.out]}
        given |= {"activation": self.activation, "backward": self.backward}
        given["precision"] = self.options.get("precision")
        if self.groups == "m":
            b = self.matrix(self.k, self.n, self.b, self.dtype, device)
            given["b"] = b = b if self.batch > 1 else b[None]
        if self.groups:
            given["offsets"] = self._offsets(device)
        if self.gate:
            given["up"] = (b if c is None else c).clone()
        elif self.activation and c is None:
            given["c"] = a.new_empty(self.n).normal_()
        if self.loss:
            given["target"] = torch.randint(self.n, (self.m,), device=device)
        if self.segments > 1:
            given |= {name: [given[name].clone() for _ in range(self.segments)] for name in "ab"}
        if self.scales and self.out != "int32":
            given["a_scale"] = self._scale(self.m, self.scales[0], device)
            b_scale = self._scale(self.n, self.scales[1], device).T
            given["b_scale"] = b_scale.repeat(self.batch, 1, 1) if self.groups == "m" else b_scale
        return given

    def _offsets(self, device: str) -> Tensor:
        """Of groups that differ in size as experts' do, by up to three times."""
        shares = (
            torch.rand(self.batch, generator=torch.Generator().manual_seed(0))
            .add(0.5)
            .double()
            .cumsum(0)
        )
        extent = self.m if self.groups == "m" else self.k
        return (shares / shares[-1] * extent).round().int().to(device)

    def _scale(self, outer: int, spelled: str, device: str) -> Tensor:
        pairs = zip((outer, self.k), spelled.split("x"), strict=True)
        shape = [-(-extent // int(span)) if span.isdigit() else 1 for extent, span in pairs]
        return torch.ones(shape, device=device)


def fields_of(kind: str, activation: str | None, backward: bool) -> dict[str, Any]:
    """What a kind of product adds to a plain case. A gate's activation is SiLU by default."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    fields = KINDS[kind]
    if "gate" in fields:
        activation = activation or "silu"
    elif fields and (activation or backward):
        raise ValueError(f"a product of the kind {kind} takes no activation")
    if activation is None and not backward:
        return fields
    return (
        fields
        | {"activation": activation, "backward": backward}
        | ({"c": "full"} if backward else {})
    )


def usual_orders(fields: Mapping[str, Any]) -> dict[str, str]:
    """A layer multiplies by its weight's transpose forward, and by the weight for dgrad."""
    if fields.get("groups") == "k" and "scales" not in fields:
        return {"a": "col", "b": "row"}
    return {"b": "row" if fields.get("backward") or "segments" in fields else "col"}
