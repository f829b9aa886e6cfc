"""What each mode of the benchmark times, and against whom."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._measure.case import Case
from . import (
    cases,
    cliffs,
    groups,
    heads,
    host,
    instructions,
    invariant,
    layers,
    models,
    routing,
    scaled,
    scaled_groups,
    selection,
    speed,
    steps,
    symmetric,
    trainers,
    works,
)
from .peers import PEERS
from .report import Record
from .training import Recipe

Subject = Case | works.Work | Recipe | trainers.Job | cliffs.Cliff
Measure = Callable[[Any], Record]
_OF_PRODUCTS = tuple(own for own in PEERS if own != "deepgemm")


class Mode(NamedTuple):
    summary: str
    subjects: Callable[..., Sequence[Subject]]
    measure: Callable[..., Record] | None = speed.measure
    """Of one subject. None for the steps, which are prepared together."""
    options: tuple[str, ...] = "peers", "conditions", "quick"
    """Those of the command that `measure` takes."""
    peers: tuple[str, ...] = _OF_PRODUCTS
    ratio: str = "torch's time over ours"
    is_drawn: bool = False
    """Whether `subjects` takes a count and a seed."""
    takes_shapes: bool = False


_with_no_peers = partial(Mode, options=("quick",), peers=())
_under_enable = partial(
    _with_no_peers,
    measure=routing.measure,
    options=("conditions", "quick"),
    ratio="torch's time over that with enable()",
    is_drawn=True,
)
MODES = {
    "suite": Mode(
        "the given shapes, or else the shipped ones (the default)", cases.suite, takes_shapes=True
    ),
    "random": Mode("random shapes", cases.random_cases, is_drawn=True),
    "layers": Mode("random layers of transformers", cases.layer_cases, is_drawn=True),
    "routed": _under_enable(
        "torch's own calls with enable() and without, on random shapes and layers", routing.cases
    ),
    "routed-scaled": _under_enable(
        "torch's 8-bit products with enable() and without, on random layers", scaled.random_cases
    ),
    "sweep": Mode("a layer's product with M around the edges of tiles", cases.sweep_cases),
    "grouped": Mode(
        "experts' products against torch._grouped_mm", groups.cases, peers=tuple(PEERS)
    ),
    "scaled-groups": Mode(
        "experts' products in FP8 against torch's, in FP8 or else in bfloat16", scaled_groups.cases
    ),
    "scaled": Mode(
        "8-bit products against torch._scaled_mm and _int_mm", scaled.cases, peers=tuple(PEERS)
    ),
    "invariant": Mode("a layer's product under batch invariance", invariant.cases),
    "gram": Mode("gram against x @ x.T", symmetric.cases),
    "cliffs": _with_no_peers(
        "awkward strides and broadcasts", lambda: cliffs.CASES, cliffs.measure
    ),
    "selection": _with_no_peers(
        "the chosen plan against the others, on random shapes",
        cases.random_cases,
        selection.measure,
        ratio="the chosen plan's time over the best plan's",
        is_drawn=True,
        takes_shapes=True,
    ),
    "steps": _with_no_peers(
        "training steps after optimize(), against eager torch, Liger and torch.compile",
        lambda: steps.RECIPES,
        None,
        ratio="the fastest peer's time over that of optimize() alone",
    ),
    "models": Mode(
        "fused layers, and steps of other models under enable() or optimize()",
        lambda: [*models.WORK, *layers.WORK],
        works.measure,
        options=("peers", "quick"),
        peers=("compile", "liger"),
        ratio="torch eager's time over ours",
    ),
    "heads": _with_no_peers(
        "log-probabilities, ignored labels and distillation, against TRL's functions",
        lambda: heads.WORK,
        partial(works.measure, peers=[]),
        ratio="TRL's time over ours, or with no gradient that of torch's bare products",
    ),
    "trainers": _with_no_peers(
        "steps of TRL's trainers after optimize(), against stock",
        lambda: trainers.JOBS,
        trainers.measure,
        options=(),
        ratio="the stock trainer's time over ours",
    ),
    "wmma": _with_no_peers(
        "a naive WMMA kernel beside the mma and wgmma kernels",
        lambda: instructions.CASES,
        instructions.measure,
        ratio="torch's time over the kernel's",
    ),
    "host": _with_no_peers(
        "the host's time for a call",
        lambda: host.CASES,
        host.measure,
        options=(),
        ratio="torch's host time over ours",
        takes_shapes=True,
    ),
}
