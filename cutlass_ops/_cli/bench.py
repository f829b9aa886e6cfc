"""Times gemm against torch, and checks each result."""

import argparse
import gc
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._bench import (
    cases,
    cliffs,
    groups,
    heads,
    host,
    instructions,
    invariant,
    layers,
    models,
    report,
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
from .._bench.peers import PEERS
from .._bench.training import STACKS, Recipe
from .._measure.case import Case
from .._measure.shapes import cases_from, is_shape
from .._measure.timing import CONDITIONS
from . import common

Subject = Case | works.Work | Recipe | trainers.Job | cliffs.Cliff
Measure = Callable[[Any], report.Record]

_MODES = {
    "suite": "the given shapes, or else the shipped ones (the default)",
    "random": "random shapes",
    "layers": "random layers of transformers",
    "routed": "torch's own calls with enable() and without, on random shapes and layers",
    "sweep": "a layer's product with M around the edges of tiles",
    "grouped": "experts' products against torch._grouped_mm",
    "scaled-groups": "experts' products in FP8 against torch's, in FP8 or else in bfloat16",
    "scaled": "8-bit products against torch._scaled_mm and _int_mm",
    "invariant": "a layer's product under batch invariance",
    "gram": "gram against x @ x.T",
    "cliffs": "awkward strides and broadcasts",
    "selection": "the chosen plan against the others, on random shapes",
    "steps": "training steps after optimize(), against eager torch, Liger and torch.compile",
    "models": "fused layers, and steps of other models under enable() or optimize()",
    "heads": "log-probabilities, ignored labels and distillation, against TRL's functions",
    "trainers": "steps of TRL's trainers after optimize(), against stock",
    "wmma": "a naive WMMA kernel beside the mma and wgmma kernels",
    "host": "the host's time for a call",
}
_WITH_NO_PEERS = "routed", "cliffs", "selection", "heads", "trainers", "wmma", "host"
_OTHER_RATIOS = {
    "routed": "torch's time over that with enable()",
    "selection": "the chosen plan's time over the best plan's",
    "steps": "the fastest peer's time over that of optimize() alone",
    "models": "torch eager's time over ours",
    "heads": "TRL's time over ours, or with no gradient that of torch's bare products",
    "trainers": "the stock trainer's time over ours",
    "wmma": "torch's time over the kernel's",
    "host": "torch's host time over ours",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shapes(parser, required=False)
    add = parser.add_argument
    add(
        "--mode",
        choices=list(_MODES),
        default="suite",
        help="; ".join(f"{mode}: {subjects}" for mode, subjects in _MODES.items()),
    )
    add("--only", nargs="+", metavar="PATTERN", help="groups or names, as in: large 'tiny/cube*'")
    add(
        "--peers",
        nargs="+",
        choices=[*PEERS, "liger"],
        default=[],
        help="also time these; whole_k is torch with split-K forbidden, liger is for --mode "
        "models, and deepgemm for grouped and scaled",
    )
    add(
        "--stacks",
        nargs="+",
        choices=STACKS,
        default=STACKS,
        help="for --mode steps (default: all). ours is optimize() alone, routed adds enable(), "
        "both compiles the layers, and passes leaves the products to torch. "
        "eager and ours are always timed",
    )
    add(
        "--conditions",
        nargs="+",
        choices=list(CONDITIONS),
        default=list(CONDITIONS),
        help="for the modes from suite to gram: a burst after a rest, "
        "sustained at the power limit, or a burst beside a kernel that holds 1 or 16 SMs (default: "
        "all). The times shown are those of the first",
    )
    count, seed = common.integer(1, 1_000_000), common.integer(-(2**63), 2**64 - 1)
    add("--count", type=count, default=200, help="how many random shapes (default: 200)")
    add("--seed", type=seed, default=0, help="of the random shapes (default: 0)")
    add("--quick", action="store_true", help="take fewer samples, with more noise")
    add(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE or standard output"
    )
    add("--chart", type=Path, metavar="FILE", help="draw a .png or .svg; needs matplotlib")


def run(arguments: argparse.Namespace) -> int:
    chosen, measure = _work(arguments)
    _check_outputs(arguments)
    if not torch.cuda.is_available():
        raise SystemExit("bench: there is no CUDA GPU to time")
    say = partial(common.say, stream=sys.stderr if arguments.json == "-" else sys.stdout)
    ratio = _OTHER_RATIOS.get(arguments.mode, "torch's time over ours")
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    title = f"{machine}: {ratio}"
    say(title)

    torch.manual_seed(arguments.seed)
    records: list[report.Record] = []
    try:
        for number, case in enumerate(chosen, 1):
            with case.precision() if isinstance(case, Case) else nullcontext():
                records.append(measure(case))
            # A model that a cycle keeps alive would count in the next one's peak.
            if isinstance(case, works.Work):
                gc.collect()
            torch.cuda.empty_cache()
            if number == 1:
                say(f"{'':9}{report.heading(records[0])}")
            say(f"{f'{number}/{len(chosen)}':9}{report.line(records[-1])}")
    finally:
        # What was measured survives an error or an interruption.
        if records:
            summary = report.summarize(records)
            say(f"\n{report.summary_table(summary)}")
            text = json.dumps({"title": title, "summary": summary, "records": records}, indent=1)
            if arguments.json == "-":
                common.say(text)
            elif arguments.json:
                Path(arguments.json).write_text(text)
    if arguments.chart and (times := report.step_times(records)):
        report.draw_steps(times, machine, arguments.chart)
    elif arguments.chart:
        report.draw(records, title, arguments.chart)
    return 0 if all(record["correct"] for record in records) else 1


def _work(arguments: argparse.Namespace) -> tuple[Sequence[Subject], Measure]:
    quick, conditions = arguments.quick, list(dict.fromkeys(arguments.conditions))
    against_torch = partial(
        speed.measure, peers=arguments.peers, conditions=conditions, quick=quick
    )
    draw = arguments.count, arguments.seed
    modes: dict[str, tuple[Callable[[], Sequence[Subject]], Measure | None]] = {
        "suite": (cases.suite, against_torch),
        "random": (partial(cases.random_cases, *draw), against_torch),
        "layers": (partial(cases.layer_cases, *draw), against_torch),
        "routed": (
            partial(routing.cases, *draw),
            partial(routing.measure, conditions=conditions, quick=quick),
        ),
        "sweep": (cases.sweep_cases, against_torch),
        "grouped": (groups.cases, against_torch),
        "scaled-groups": (scaled_groups.cases, against_torch),
        "scaled": (scaled.cases, against_torch),
        "invariant": (invariant.cases, against_torch),
        "gram": (symmetric.cases, against_torch),
        "cliffs": (lambda: cliffs.CASES, partial(cliffs.measure, quick=quick)),
        "selection": (partial(cases.random_cases, *draw), partial(selection.measure, quick=quick)),
        "wmma": (lambda: instructions.CASES, partial(instructions.measure, quick=quick)),
        "models": (
            lambda: [*models.WORK, *layers.WORK],
            partial(works.measure, peers=arguments.peers, quick=quick),
        ),
        "heads": (lambda: heads.WORK, partial(works.measure, peers=[], quick=quick)),
        "trainers": (lambda: trainers.JOBS, trainers.measure),
        "steps": (lambda: steps.RECIPES, None),
        "host": (lambda: host.CASES, host.measure),
    }
    if arguments.peers and arguments.mode == "steps":
        raise SystemExit("bench: --mode steps takes --stacks, not --peers")
    for peer, own in (("liger", ["models"]), ("deepgemm", ["grouped", "scaled"])):
        if peer in arguments.peers and arguments.mode not in own:
            raise SystemExit(f"bench: {peer} is a peer only for --mode {' or '.join(own)}")
    if arguments.peers and arguments.mode in _WITH_NO_PEERS:
        common.say(f"bench: --mode {arguments.mode} times no peers", stream=sys.stderr)
    own_subjects, measure = modes[arguments.mode]
    available: Sequence[Subject]
    if arguments.shapes:
        if arguments.mode not in ("suite", "selection", "host"):
            raise SystemExit(f"bench: --mode {arguments.mode} takes no shapes")
        available = given = common.cases_of(arguments)
        if arguments.mode == "host" and not all(map(host.is_addmm, given)):
            raise SystemExit("bench: --mode host times addmm: give --c, and no batch or --out")
    else:
        available = own_subjects()
    chosen: Any = _matching(available, arguments.only or ["*"])
    return chosen, measure or steps.Runner(chosen, arguments.stacks, quick)


def _matching(available: Sequence[Subject], patterns: Sequence[str]) -> list[Subject]:
    def matches(case: Subject, pattern: str) -> bool:
        return any(fnmatch(text, pattern) for text in (case.group, case.name, case.label))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in available):
            known = ", ".join(dict.fromkeys(case.group for case in available))
            raise SystemExit(f"bench: no shape matches {pattern!r}; the groups are {known}")
    return [case for case in available if any(matches(case, pattern) for pattern in patterns)]


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the timing, so that no result is lost."""
    for path in (Path(name) for name in (arguments.json, arguments.chart) if name and name != "-"):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SystemExit(f"bench: {path} is not a writable file in a folder that exists")
    if arguments.json and _holds_shapes(arguments.json):
        raise SystemExit(f"bench: --json would write to {arguments.json}; put shapes before it")
    if arguments.chart and arguments.chart.suffix.lower() not in (".png", ".svg"):
        raise SystemExit(f"bench: the chart must be a .png or .svg file, not {arguments.chart}")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        raise SystemExit("bench: --chart needs matplotlib. Run `pip install matplotlib`.")


def _holds_shapes(name: str) -> bool:
    try:
        return (
            is_shape(name)
            or name.lower().endswith(".csv")
            or (Path(name).is_file() and bool(cases_from([name], {})))
        )
    except ValueError:
        return False
