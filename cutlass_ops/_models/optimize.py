"""Gives a site to each module of a model that a fused layer can stand in for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from .._ops.quantize import BLOCK
from .._patterns.fp8_gain import weight_gains
from .._patterns.hardware import fault_of_weights
from .._patterns.rewrite import LAYER_KINDS, Kind
from ..nn import MLP, GatedMLP
from . import adapters, packed, probe, subclass, trainers
from . import experts as mixture
from . import heads as head_finder
from .report import Report
from .site import SITE, Group, Site
from .wrappers import fault_of_adapter, is_wrapper

_OUR_MLPS = MLP, GatedMLP
_LEAST_WORDS = 16384
"""Of an embedding whose whole gradient is worth avoiding."""


def optimize(
    model: Module,
    *,
    mlp: bool = True,
    loss: bool = True,
    experts: bool = True,
    norms: bool = True,
    attention: bool = True,
    lora: bool = True,
    fp8: bool = False,
) -> Report:
    """Gives a model fused layers, in place. Its parameters and its state dict do not change.

    A module is known by what it computes. Each call checks that again, and runs the module's own
    code if it has come to compute something else.

    Args:
        mlp: MLPs run `gated_mlp` or `mlp`.
        loss: In training mode, the head's logits are computed only if something reads them. A
            cross-entropy of them runs `linear_cross_entropy` instead. A large embedding adds
            only the rows that it looked up to a gradient that is there already. TRL's trainers
            run `token_logprobs` and `linear_divergence`.
        experts: The experts of a model of transformers run `experts`.
        norms: RMS norms, and layer norms with no bias, run as one pass each way. A block's
            residual adds join those passes or its products.
        attention: q, k and v are one product, and their norms and RoPE one pass. Attention itself
            stays the model's own.
        lora: peft's LoRA adapters, whether added before or after, join the products of their base
            layers. So do the 4-bit weights of bitsandbytes.
        fp8: The linear layers that are large enough to gain multiply in FP8, and so does a gated
            MLP of such layers. Large experts do in calls with many tokens. The head never does.
    """
    if not isinstance(model, Module):
        raise TypeError(f"optimize: model must be a torch.nn.Module, not {type(model).__name__}")
    survey = _Survey(model)
    try:
        with _as_in_training(model):
            # An MLP's trace depends on the sites of its layers, so those come first.
            if loss:
                survey.add_heads()
            if fp8:
                survey.add_fp8_layers(attention)
            if lora:
                survey.add_adapters()
            if experts:
                survey.add_experts(fp8)
            if norms:
                survey.add_traced("norm")
            if mlp:
                survey.add_traced("mlp")
                survey.add_traced("activation")
            if attention:
                survey.add_attention()
            if attention and norms:
                survey.add_blocks()
            if loss:
                survey.add_guessed_heads()
                survey.add_embeddings()
    except BaseException:
        survey.report().undo()
        raise
    survey.choose_watcher()
    survey.serve_trainers()
    return survey.report()


@contextmanager
def _as_in_training(model: Module) -> Iterator[None]:
    """Without `train()`, which a module may override."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            vars(module)["training"] = True
        with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
            yield
    finally:
        for module, mode in modes:
            vars(module)["training"] = mode


def _gains_by_fp8(layer: Any) -> bool:
    return weight_gains(layer.out_features, layer.in_features)


class _Survey:
    def __init__(self, model: Module) -> None:
        self._names = {
            module: name
            for name, module in model.named_modules()
            if module is model or not isinstance(module, torch.jit.ScriptModule)
        }
        self._parents = {child: own for own in self._names for child in own.children()}
        self._heads, self._group, self._prober = head_finder.Heads(model), Group(), probe.Prober()
        self._group.parameters.update((id(own), own) for own in model.parameters())
        self._sites: dict[Module, Site] = {}
        self._skipped: dict[Module, str] = {}
        self._in_mlps: set[Module] = set()

    def report(self) -> Report:
        sites = [self._sites[own] for own in self._names if own in self._sites]
        skipped = {
            name: self._skipped[own] for own, name in self._names.items() if own in self._skipped
        }
        return Report(next(iter(self._names)), self._group, sites, skipped)

    def add_heads(self) -> None:
        for head in self._heads.wrapped:
            self._skipped[head] = f"it is a {type(head).__module__}.{type(head).__name__}"
        for head in self._heads.of_words:
            if reason := self._try(head, "head"):
                self._skipped[head] = reason
        head_finder.follow_replacements()

    def add_guessed_heads(self) -> None:
        mlps = [own for own in self._names if probe.is_named_as(own, "mlp")]
        mlps += [own for own, site in self._sites.items() if site.kind == "attention"]
        others = {*self._in_mlps, *self._sites, *(it for own in mlps for it in own.children())}
        for head in self._heads.guessed - others:
            if not getattr(head, "activation", None) and not self._try(head, "head"):
                self._sites[head].is_guess = True
        if self._heads.are_missing and not any(own.kind == "head" for own in self._sites.values()):
            self._skipped.setdefault(next(iter(self._names)), "no linear layer is its head")

    def add_fp8_layers(self, joins: bool) -> None:
        layers: Any = filter(head_finder.is_linear_layer, self._names)
        for layer in layers:
            k, n = layer.in_features, layer.out_features
            if layer in self._heads.need_bits:
                reason = "it is a head, which needs more bits than FP8 has"
            elif not (_gains_by_fp8(layer) or (joins and self._shares_input_in_fp8(layer))):
                reason = f"a weight of {n} x {k} is too small to gain by FP8"
            else:
                reason = self._try(layer, "fp8")
            if reason:
                self._skipped.setdefault(layer, reason)

    def _shares_input_in_fp8(self, layer: Any) -> bool:
        """As a narrow k or v does with q, whose product it joins."""
        parent = self._parents.get(layer, layer)
        parent = self._parents.get(parent, parent) if is_wrapper(parent) else parent
        if layer.out_features % BLOCK or not probe.could_attend(parent):
            return False
        layers: Any = [getattr(own, "base_layer", own) for own in parent.children()]
        first = next(filter(head_finder.is_linear_layer, layers), layer)
        is_alike = first.in_features == layer.in_features and first.out_features % BLOCK == 0
        return is_alike and _gains_by_fp8(first)

    def add_adapters(self) -> None:
        for module, name in reversed(self._names.items()):
            if module in self._sites or module in self._heads.wrapped:
                continue
            if packed.is_packed(module):
                site = Site(name, "packed", "linear from 4 bits", self._group)
            elif adapters.is_lora(module):
                site = adapters.new_site(name, self._group)
            else:
                continue
            reason = subclass.fault_of(module, "forward") or fault_of_weights(module)
            if reason := reason or fault_of_adapter(module):
                self._skipped[module] = reason
            else:
                self._install(module, "forward", site)
        adapters.watch(self._names, self._group)

    def add_experts(self, fp8: bool) -> None:
        routed: set[Module] = set()
        for module, name in self._names.items():
            if mixture.takes(module):
                routed.update(module.modules())
                site = Site(name, "experts", "experts", self._group)
                reason = subclass.fault_of(module, "forward")
                if reason := reason or mixture.prepare(site, module, fp8):
                    self._skipped[module] = reason
                else:
                    self._install(module, "forward", site)
            elif (
                type(module).__name__.endswith("Experts")
                and module not in routed
                and not probe.could_be(module, "mlp")
            ):
                self._skipped[module] = "it does not use the experts interface of transformers"

    def add_traced(self, kind: Kind) -> None:
        """Children first, so that the innermost module that holds a pattern gets it."""
        for module in reversed(self._names):
            if module in self._sites or not probe.could_be(module, kind):
                continue
            if kind == "activation" and module in self._in_mlps:
                continue
            reasons = []
            for method in probe.methods_of(module) if kind == "mlp" else ["forward"]:
                reasons.append(self._try(module, kind, method))
                if not reasons[-1]:
                    self._in_mlps.update(module.modules() if kind == "mlp" else ())
                    break
            else:
                holds_one = kind == "mlp" and self._in_mlps.intersection(module.children())
                was_ours = getattr(vars(module).get(SITE), "kind", None) == kind
                is_fused = holds_one or isinstance(module, _OUR_MLPS)
                if was_ours or (probe.looks_like(module, kind) and not is_fused):
                    self._skipped[module] = reasons[0]

    def add_attention(self) -> None:
        inner: set[Module] = set()
        for module in reversed(self._names):
            if module in self._sites or module in self._in_mlps or not probe.could_attend(module):
                continue
            if not inner.intersection(module.modules()):
                inner.add(module)
                self._add_untried(module, "attention", "fused projections and RoPE")

    def add_blocks(self) -> None:
        for module in self._names:
            kinds = [self._sites[own].kind for own in module.children() if own in self._sites]
            if (
                "attention" in kinds
                and "head" not in kinds
                and module not in self._sites
                and probe.could_be_block(module)
            ):
                self._add_untried(module, "block", "fused residual adds")

    def add_embeddings(self) -> None:
        for module in self._names:
            is_large = (
                isinstance(module, torch.nn.Embedding) and module.num_embeddings >= _LEAST_WORDS
            )
            if (
                is_large
                and module not in self._sites
                and not module.sparse
                and module.max_norm is None
            ):
                self._add_untried(module, "embedding", "embedding")

    def _add_untried(self, module: Module, kind: Kind, function: str) -> None:
        """Its first call tells whether it fuses."""
        if reason := subclass.fault_of(module, "forward"):
            self._skipped[module] = reason
        else:
            self._install(module, "forward", Site(self._names[module], kind, function, self._group))

    def choose_watcher(self) -> None:
        """The last site before the head, which runs whatever a trainer does about the head."""
        last = None
        for site in filter(None, map(self._sites.get, self._names)):
            if site.kind not in ("head", "embedding", *LAYER_KINDS):
                last = site
            elif site.kind == "head" and last is not None:
                break
        if last is not None:
            last.watches = True

    def serve_trainers(self) -> None:
        self._group.has_head = any(own.kind == "head" for own in self._sites.values())
        trainers.take_over(self._group)

    def _try(self, module: Module, kind: Kind, method: str = "forward") -> str:
        """Gives it a site, or tells why not."""
        if reason := subclass.fault_of(module, method):
            return reason
        program = self._prober.program(module, kind, method)
        if program is None or program.run is None:
            return program.reason if program else "it does not take one or two tensors"
        if kind not in ("norm", "head") and (reason := fault_of_weights(module, kind == "fp8")):
            return reason
        self._install(
            module, method, Site(self._names[module], kind, program.function, self._group)
        )
        return ""

    def _install(self, module: Module, method: str, site: Site) -> None:
        site.input_may_change = site.kind == "norm" and probe.writes_in_place(
            self._parents.get(module, module)
        )
        subclass.install(module, method, site)
        self._sites[module] = site
        self._skipped.pop(module, None)
