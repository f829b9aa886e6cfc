"""Times gemm against torch, and checks each result."""

import argparse
import gc
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._bench import host, report, steps, works
from .._bench.modes import MODES, Measure, Subject
from .._bench.peers import PEERS
from .._bench.training import STACKS
from .._measure.case import Case
from .._measure.shapes import cases_from, is_shape
from .._measure.timing import CONDITIONS
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_shapes(parser, required=False)
    add = parser.add_argument
    add(
        "--mode",
        choices=list(MODES),
        default="suite",
        help="; ".join(f"{name}: {mode.summary}" for name, mode in MODES.items()),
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
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    title = f"{machine}: {MODES[arguments.mode].ratio}"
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
    mode, peers = MODES[arguments.mode], _peers(arguments)
    available: Sequence[Subject]
    if arguments.shapes:
        if not mode.takes_shapes:
            raise SystemExit(f"bench: --mode {arguments.mode} takes no shapes")
        available = given = common.cases_of(arguments)
        if arguments.mode == "host" and not all(map(host.is_addmm, given)):
            raise SystemExit("bench: --mode host times addmm: give --c, and no batch or --out")
    else:
        available = mode.subjects(*([arguments.count, arguments.seed] if mode.is_drawn else []))
    chosen: Any = _matching(available, arguments.only or ["*"])
    if mode.measure is None:
        return chosen, steps.Runner(chosen, arguments.stacks, arguments.quick)
    conditions = list(dict.fromkeys(arguments.conditions))
    options = {"peers": peers, "conditions": conditions, "quick": arguments.quick}
    return chosen, partial(mode.measure, **{name: options[name] for name in mode.options})


def _peers(arguments: argparse.Namespace) -> list[str]:
    """Those that the mode can time."""
    if arguments.peers and arguments.mode == "steps":
        raise SystemExit("bench: --mode steps takes --stacks, not --peers")
    own = MODES[arguments.mode].peers
    for peer in (peer for peer in arguments.peers if peer not in own):
        others = [name for name, mode in MODES.items() if peer in mode.peers]
        if "suite" not in others:
            raise SystemExit(f"bench: {peer} is a peer only for --mode {' or '.join(others)}")
        common.say(f"bench: --mode {arguments.mode} does not time {peer}", stream=sys.stderr)
    return [peer for peer in arguments.peers if peer in own]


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
