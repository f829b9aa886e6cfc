"""Finds the fastest plan of each of the user's shapes."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _shapes
from .._case import Case, Operands, rotation_length, spell_shape
from .._ops.activations import Activation
from .._ops.call import Precision, call_of
from .._timing import GRAPH_US
from . import tuning_file
from .explain import Plan
from .search import MOST_INPUTS, Search

Problem = str | os.PathLike[str] | Sequence[int] | Sequence[Tensor | None]

_FINALISTS = 4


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
    progress: bool = True,
) -> list[Tuned]:
    """Times the plans of each shape on the current GPU, and adds the winners to a JSON file.

    `gemm` uses them once you call `load_tuning(path)`. The file is saved after each shape.

    Args:
        shapes: Each is (M, N, K), (batch, M, N, K), "64x123x6", the path of a CSV file, or the
            tensors (a, b) or (a, b, c) of a call. Only the tensors' dtypes and layouts are used.
        dtype: For shapes that do not say, as are `a`, `b` ("row" or "col") and `c` (whether a
            whole matrix is added). `b` is "row", or "col" for a layer's forward product.
        out_dtype: As in `gemm`, and so is `precision`.
        activation: As in `explain`, and so is `backward`. A shape then gets a bias or, backward,
            the activation's inputs.
        progress: Whether to report on standard error.
    """
    defaults = {"dtype": str(dtype), "a": a, "c": str(c)}
    if b is not None:
        defaults["b"] = b
    if out_dtype:
        defaults["out"] = str(out_dtype)
    if precision not in (None, "ieee", "tf32", "tf32x3"):
        raise ValueError(f"precision must be 'ieee', 'tf32' or 'tf32x3', not {precision!r}")
    options = {
        "out_dtype": out_dtype,
        "precision": precision,
        "activation": activation,
        "backward": backward,
    }
    math = precision or torch.backends.cuda.matmul.fp32_precision
    subjects = [
        replace(subject, dtype=math)
        if isinstance(subject, Case) and subject.dtype == "fp32" and math.startswith("tf32")
        else subject
        for subject in _subjects(shapes, defaults, options)
    ]
    return tune_each(subjects, Path(path), options, progress)


def tune_each(
    subjects: Sequence[Case | Operands], path: Path, options: dict[str, Any], progress: bool
) -> list[Tuned]:
    """`options` are those of `call_of`, for the subjects that are tensors."""
    for case in subjects:
        if isinstance(case, Case):
            call_of(*case.operands("meta"), **case.options).result_shape()
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{path} is not a file in a folder that can be written to")
    if path.exists():
        tuning_file.read(path)
    if not torch.cuda.is_available():
        raise RuntimeError("tune: there is no CUDA GPU to time")

    results = []
    for number, subject in enumerate(subjects, 1):
        with (
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            _search(subject, options) as search,
        ):
            label = f"tune {number}/{len(subjects)}" if progress else ""
            results.append(_tune(search, path, label))
        del search
        torch.cuda.empty_cache()
    return results


def _tune(search: Search, path: Path, label: str) -> Tuned:
    _warn_of_limits(search.entrants[0].candidate, path)
    key = search.entrants[0].candidate.tuning_key()
    problem = dict(zip(tuning_file.PROBLEM, key, strict=True))
    batch, m, n, k = (problem[name] for name in ("batch", "m", "n", "k"))

    def say(text: str, end: str) -> None:
        if label and (end == "\n" or sys.stderr.isatty()):
            shape = spell_shape(batch, m, n, k)
            print(
                f"{label}: {shape} {problem['dtype']}: {text}", end=end, file=sys.stderr, flush=True
            )

    say(f"running {len(search.entrants)} plans", "\r")
    ranked = search.by_single_runs()
    shortlist, timed = search.shortlist(ranked), len(ranked)
    search.screen(shortlist, lambda done: say(f"timing the best, {done} of {len(shortlist)}", "\r"))
    winner, us, before_us = search.final(_FINALISTS, GRAPH_US)
    say(f"{timed} plans timed, {before_us:.1f} us before, {us:.1f} us now", "\n")
    plan = {name: winner.fields[name] for name in tuning_file.PLAN}
    entry = {"gpu": torch.cuda.get_device_name(), **problem, **plan, "us": round(us, 2)}
    tuning_file.add(path, [entry])
    return Tuned(
        shape=(batch, m, n, k),
        dtype=getattr(torch, problem["dtype"]),
        plan=Plan(**winner.fields),
        us=us,
        before_us=before_us,
        plans_timed=timed,
    )


def _warn_of_limits(candidate: Any, path: Path) -> None:
    """A tuning file does not record them, so its plans would also run without them."""
    all_sms = torch.cuda.get_device_properties().multi_processor_count
    limits = [
        "with split-K forbidden" * candidate.whole_k,
        f"for a share of {candidate.sm_count} SMs" * (candidate.sm_count < all_sms),
    ]
    if any(limits):
        words = " and ".join(filter(None, limits))
        warnings.warn(f"tune: these plans are chosen {words}; load {path} only so", stacklevel=2)


def _subjects(
    given: Any, defaults: dict[str, str], options: dict[str, Any]
) -> Iterator[Case | Operands]:
    epilogue = options["activation"], options["backward"]
    if isinstance(given, str | os.PathLike):
        yield from _shapes.cases_from([os.fspath(given)], defaults, *epilogue)
        return
    if isinstance(given, Tensor) or not isinstance(given, Iterable):
        raise TypeError(
            f"tune: a {type(given).__name__} is not a shape, a file or a pair of tensors"
        )
    items = list(given)
    if items and all(isinstance(item, int) for item in items):
        yield from _shapes.cases_from(["x".join(map(str, items))], defaults, *epilogue)
    elif len(items) in (2, 3) and all(isinstance(item, Tensor) for item in items[:2]):
        operands = Operands(items[0], items[1], items[2] if len(items) == 3 else None)
        if 0 in (*call_of(*operands, **options).result_shape(), operands.a.size(-1)):
            raise ValueError("tune: an empty product has no plans")
        yield operands
    else:
        for item in items:
            yield from _subjects(item, defaults, options)


@contextmanager
def _search(subject: Case | Operands, options: dict[str, Any]) -> Iterator[Search]:
    if isinstance(subject, Case):
        with subject.precision():
            yield Search(subject.rotation(MOST_INPUTS), subject.options)
    else:
        count = rotation_length(subject.a.nbytes + subject.b.nbytes, MOST_INPUTS)
        a, b, c = subject
        copies = [Operands(_like(a), _like(b), c if c is None else _like(c)) for _ in range(count)]
        yield Search(copies, options)


def _like(tensor: Tensor) -> Tensor:
    """Random values on the current GPU, with the same strides and alignment."""
    size = tensor.element_size()
    offset = (tensor.storage_offset() if tensor.is_meta else tensor.data_ptr() // size) % 64
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.randn(offset + span + 1, dtype=tensor.dtype, device="cuda")
    return memory.as_strided(tensor.shape, tensor.stride(), offset)
