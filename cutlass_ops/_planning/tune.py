"""Finds the fastest plan of each of the user's shapes."""

import math
import os
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from .. import _timing as timing
from .._case import Case, spell_shape
from .._ops.activations import Activation
from .._ops.call import Precision, call_of
from .._routing import Route, timed_by
from . import tuning_file, workload
from .explain import Plan
from .search import Search
from .subjects import Subject, search_of, subjects_in
from .workload import RoutedCase

Problem = str | os.PathLike[str] | Sequence[int] | Sequence[Tensor | None] | Route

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
    a: str = "row",
    b: str | None = None,
    c: bool = False,
    out_dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    activation: Activation | None = None,
    backward: bool = False,
    budget_s: float | None = None,
    progress: bool = True,
) -> list[Tuned]:
    """Times the plans of each shape on the current GPU, and adds the winners to a JSON file.

    `gemm` uses them once you call `load_tuning(path)`. The file is saved after each shape.

    Args:
        shapes: Each is (M, N, K), (batch, M, N, K), "64x123x6", the path of a CSV file, or the
            tensors (a, b) or (a, b, c) of a call. Only the tensors' dtypes and layouts are used.
            Or it is a `Route`, from `routed(kept=True)`, which is also timed against torch, and
            whose entry serves a range of M.
        dtype: For shapes that do not say, as are `a`, `b` ("row" or "col") and `c` (whether a
            whole matrix is added). `b` is "row", or "col" for a layer's forward product.
        out_dtype: As in `gemm`, and so is `precision`.
        activation: As in `explain`, and so is `backward`. A shape then gets a bias or, backward,
            the activation's inputs.
        budget_s: About how many seconds to take. The shapes that take the most time, counting a
            route's calls, go first and get the most. Those left at the end stay untuned.
        progress: Whether to report on standard error.
    """
    defaults = {"dtype": str(dtype), "a": a, "c": str(c)}
    if b is not None:
        defaults["b"] = b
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
    given = list(subjects_in(shapes, defaults, options))
    subjects = [
        replace(subject, dtype=allowed)
        if isinstance(subject, Case) and subject.dtype == "fp32" and allowed.startswith("tf32")
        else subject
        for subject in given
        if not isinstance(subject, Route)
    ]
    subjects += workload.cases_of(route for route in given if isinstance(route, Route))
    return [result for _, result in tune_each(subjects, Path(path), options, progress, budget_s)]


def tune_each(
    subjects: Sequence[Subject],
    path: Path,
    options: dict[str, Any],
    progress: bool,
    budget_s: float | None = None,
) -> list[tuple[Any, Tuned]]:
    """`options` are those of `call_of`, for the subjects that are tensors."""
    if budget_s is not None and not budget_s > 0:
        raise ValueError(f"budget_s must be a positive number of seconds, not {budget_s!r}")
    for case in subjects:
        if isinstance(case, Case):
            call_of(*case.operands("meta"), **case.options).result_shape()
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{path} is not a file in a folder that can be written to")
    if path.exists():
        tuning_file.read(path)
    if not torch.cuda.is_available():
        raise RuntimeError("tune: there is no CUDA GPU to time")

    deadline = time.monotonic() + (budget_s or math.inf)
    loads = [_load(subject, options) if budget_s else 1.0 for subject in subjects]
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
            search_of(subjects[index], options) as search,
        ):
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


def _load(subject: Subject, options: dict[str, Any]) -> float:
    """The estimated microseconds of all its calls."""
    if not isinstance(subject, Case):
        return float(call_of(*subject, **options).estimate_on_gpu(torch.cuda.current_device()))
    with subject.precision():
        each = _load(subject.operands("meta"), subject.options)
    return each * (subject.calls if isinstance(subject, RoutedCase) else 1)


def _tune(subject: Subject, search: Search, seconds: float, path: Path, label: str) -> Tuned:
    _warn_of_limits(search.entrants[0].candidate, path)
    key = search.entrants[0].candidate.tuning_key()
    problem = dict(zip(tuning_file.PROBLEM, key, strict=True))
    rival, m_range = None, None
    if isinstance(subject, RoutedCase):
        problem, m_range = problem | subject.problem, subject.m_range
        rival = timing.captured_for(timing.GRAPH_US, subject.with_torch, search.inputs)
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
