"""Finds the fastest plan of each of the user's shapes."""

import math
import os
import sys
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from .._measure import timing
from .._measure.case import Case, spell_shape
from .._ops.activations import Activation
from .._ops.call import Precision
from .._routing import Route, timed_by
from . import tuning_file, workload
from .arguments import planned_call
from .explain import Plan
from .search import Search
from .subjects import Subject, precision_of, search_of, subjects_in
from .workload import RoutedCase

Problem = (
    str | os.PathLike[str] | Sequence[int] | Sequence[Tensor | None] | Mapping[str, Any] | Route
)

_FINALISTS = 4
_LEAST_SECONDS = {"burst": 0.5, "sustained": 3.0}
"""Of a shape's share of the budget: less would not tell its finalists apart."""
_TORCHS_MARGIN = 1.02
"""Within it, the timing's noise or our shorter host time may well decide."""


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """What `tune` found for one shape."""

    shape: tuple[int, int, int, int]
    """Batch, M, N and K."""
    dtype: torch.dtype
    plan: Plan
    us: float
    before_us: float
    """Of the plan that `gemm` ran until now."""
    plans_timed: int
    m_range: tuple[int, int] | None = None
    """For a route: the least and the most M that its entry serves."""
    torch_us: float | None = None
    """For a route."""
    torch_wins: bool = False
    """Whether `enable()` is to leave the range to torch."""


def tune(
    shapes: Problem | Iterable[Problem],
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    a: str | None = None,
    b: str | None = None,
    c: bool = False,
    out_dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    kind: str = "plain",
    activation: Activation | None = None,
    backward: bool = False,
    budget_s: float | None = None,
    progress: bool = True,
) -> list[Tuned]:
    """Times the plans of each shape on the current GPU, and adds the winners to a JSON file.

    `gemm` uses them once you call `load_tuning(path)`. The file is saved after each shape.

    Args:
        shapes: Each is (M, N, K), (batch, M, N, K), "64x123x6", the path of a CSV file, or the
            tensors (a, b) or (a, b, c) of a call, or a dict of any arguments of `explain`. Only the
            tensors' dtypes and layouts are used, and the values of `offsets` and `target`.
            Or it is a `Route`, from `routed(kept=True)`, which is also timed against torch, and
            whose entry serves a range of M.
        dtype: For shapes that do not say, as are `a`, `b` ("row" or "col") and `c` (whether a
            whole matrix is added). The orders are "row", or those of a layer's product.
        out_dtype: As in `gemm`, and so is `precision`.
        kind: Of the product that each shape stands for, as in "gate", "loss", "groups-m" or
            "fp8-block". docs/tuning.md lists them.
        activation: As in `explain`, and so is `backward`. A shape then gets a bias or, backward,
            the activation's inputs.
        budget_s: About how many seconds to take. The shapes that take the most time, counting a
            route's calls, go first and get the most. Those left at the end stay untuned.
        progress: Whether to report on standard error.
    """
    defaults = {"dtype": str(dtype), "c": str(c)}
    defaults |= {name: order for name, order in (("a", a), ("b", b)) if order is not None}
    if out_dtype:
        defaults["out"] = str(out_dtype)
    if precision not in (None, *get_args(Precision)):
        raise ValueError(f"precision must be 'ieee', 'tf32' or 'tf32x3', not {precision!r}")
    options = {
        "out_dtype": out_dtype,
        "precision": precision,
        "activation": activation,
        "backward": backward,
    }
    allowed = precision or torch.backends.cuda.matmul.fp32_precision
    given = list(subjects_in(shapes, defaults, kind, options))
    subjects = [
        replace(subject, dtype=allowed)
        if isinstance(subject, Case) and subject.dtype == "fp32" and allowed.startswith("tf32")
        else subject
        for subject in given
        if not isinstance(subject, Route)
    ]
    subjects += workload.cases_of(route for route in given if isinstance(route, Route))
    return [result for _, result in tune_each(subjects, Path(path), progress, budget_s)]


def tune_each(
    subjects: Sequence[Subject],
    path: Path,
    progress: bool,
    budget_s: float | None = None,
) -> list[tuple[Any, Tuned]]:
    if budget_s is not None and not budget_s > 0:
        raise ValueError(f"budget_s must be a positive number of seconds, not {budget_s!r}")
    for case in subjects:
        if isinstance(case, Case):
            planned_call(**case.arguments("meta")).result_shape()
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{path} is not a file in a folder that can be written to")
    if path.exists():
        tuning_file.read(path)
    if not torch.cuda.is_available():
        raise RuntimeError("tune: there is no CUDA GPU to time")

    deadline = time.monotonic() + (budget_s or math.inf)
    loads = [_load(subject) if budget_s else 1.0 for subject in subjects]
    order = sorted(range(len(subjects)), key=lambda index: -loads[index])
    results: list[tuple[Any, Tuned]] = []
    load_left = sum(loads)
    for number, index in enumerate(order, 1):
        seconds_left = deadline - time.monotonic()
        if results and seconds_left < _LEAST_SECONDS["burst"]:
            break
        with (
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            timed_by("tuner"),
            precision_of(subjects[index]),
        ):
            search = search_of(subjects[index])
            share = max(seconds_left * loads[index] / load_left, _LEAST_SECONDS[search.condition])
            label = f"tune {number}/{len(subjects)}" if progress else ""
            result = _tune(subjects[index], search, min(share, seconds_left), path, label)
        results.append((subjects[index], result))
        load_left = max(load_left - loads[index], loads[order[-1]])
        del search
        torch.cuda.empty_cache()
    if progress and len(results) < len(subjects):
        print(f"tune: no time is left for {len(subjects) - len(results)} more", file=sys.stderr)
    return results


def _load(subject: Subject) -> float:
    """The estimated microseconds of all its calls."""
    with precision_of(subject):
        call = planned_call(**subject.arguments("meta") if isinstance(subject, Case) else subject)
        each = float(call.estimate_on_gpu(torch.cuda.current_device()))
    return each * (subject.calls if isinstance(subject, RoutedCase) else 1)


def _tune(subject: Subject, search: Search, seconds: float, path: Path, label: str) -> Tuned:
    _warn_of_limits(search.entrants[0].candidate, path)
    problem = search.entrants[0].candidate.tuning_key()
    rival, m_range = None, None
    if isinstance(subject, RoutedCase):
        problem, m_range = subject.problem, subject.m_range
        if not (subject.groups or subject.scales):
            operands = [(own["a"], own["b"], own["c"]) for own in search.inputs]
            rival = timing.captured_for(timing.GRAPH_US, subject.with_torch, operands)
    batch, m, n, k = (problem[name] for name in ("batch", "m", "n", "k"))

    def say(text: str, end: str) -> None:
        if label and (end == "\n" or sys.stderr.isatty()):
            shape = spell_shape(batch, m, n, k)
            print(
                f"{label}: {shape} {problem['dtype']}: {text}", end=end, file=sys.stderr, flush=True
            )

    search.allow(seconds)
    say(f"running {len(search.entrants)} plans", "\r")
    ranked = search.by_single_runs()
    shortlist, timed = search.shortlist(ranked), len(ranked)
    search.screen(shortlist, lambda done: say(f"timing the best, {done} of {len(shortlist)}", "\r"))
    winner, us, before_us = search.final(_FINALISTS, timing.GRAPH_US, rival=rival)
    torch_us = search.rival_us
    torch_wins = torch_us is not None and torch_us * _TORCHS_MARGIN < us
    against = f", torch {torch_us:.1f} us" if torch_us else ""
    say(f"{timed} plans timed, {before_us:.1f} us before, {us:.1f} us now{against}", "\n")
    plan = {name: winner.fields[name] for name in tuning_file.PLAN}
    reach = {"m_range": m_range, "torch_wins": torch_wins}
    entry = {"gpu": torch.cuda.get_device_name(), **problem, **reach, **plan, "us": round(us, 2)}
    tuning_file.add(path, [entry])
    return Tuned(
        shape=(batch, m, n, k),
        dtype=getattr(torch, problem["dtype"]),
        plan=Plan(**winner.fields),
        us=us,
        before_us=before_us,
        plans_timed=timed,
        m_range=m_range,
        torch_us=torch_us,
        torch_wins=torch_wins,
    )


def _warn_of_limits(candidate: Any, path: Path) -> None:
    """A tuning file does not record them, so its plans would also run without them."""
    all_sms = torch.cuda.get_device_properties().multi_processor_count
    limits = [
        "with split-K forbidden or batch invariance" * candidate.whole_k,
        f"for a share of {candidate.sm_count} SMs" * (candidate.sm_count < all_sms),
    ]
    if any(limits):
        words = " and ".join(filter(None, limits))
        warnings.warn(f"tune: these plans are chosen {words}; load {path} only so", stacklevel=2)
