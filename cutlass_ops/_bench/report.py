"""Turns the benchmark's records into tables and charts."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._measure.timing import CONDITIONS
from .gpu_time import KINDS

Record = dict[str, Any]

# The heading, width and format of each field that a record may have.
_COLUMNS = {
    "group": ("group", "<10", ""),
    "name": ("name", "<19", ""),
    "dtype": ("dtype", "<6", ""),
    "shape": ("[batch x] MxNxK", "<22", ""),
    "torch_us": ("torch us", ">9", ".1f"),
    "ours_us": ("ours us", ">9", ".1f"),
    "ratio": ("ratio", ">6", ".2f"),
    **{name: (name.replace("_", " "), f">{max(len(name), 6)}", ".2f") for name in CONDITIONS},
    "torch_mb": ("torch MB", ">9", ".0f"),
    "ours_mb": ("ours MB", ">9", ".0f"),
    "cublaslt": ("cublaslt", ">8", ".2f"),
    "whole_k": ("whole K", ">8", ".2f"),
    "compile": ("compile", ">8", ".2f"),
    "deepgemm": ("deepgemm", ">8", ".2f"),
    "liger": ("liger", ">8", ".2f"),
    "fastest_peer": ("fastest peer", "<12", ""),
    "over_eager": ("over eager", ">10", ".2f"),
    "floor_share": ("of floor", ">8", ".0%"),
    "plan": ("plan", "", ""),
    "best": ("| best plan", "", ""),
}
_STACK_COLUMNS = "ms", "peak_gb", *KINDS, "idle", "launches"


class StepTimes(NamedTuple):
    """One training step's milliseconds on three stacks."""

    label: str
    eager: float
    compiled: float
    ours: float


def compared(torch_us: float, ours_us: float) -> Record:
    return {"torch_us": torch_us, "ours_us": ours_us, "ratio": torch_us / ours_us}


def heading(record: Record) -> str:
    return "  ".join(f"{title:{width}}" for title, width, _ in _columns_of(record).values())


def line(record: Record) -> str:
    cells = [
        f"{'-' if record[key] is None else format(record[key], style):{width}}"
        for key, (_, width, style) in _columns_of(record).items()
    ]
    return "\n".join([_marked(cells, record), *_stack_lines(record)])


def _marked(cells: list[str], record: Record) -> str:
    return "  ".join(cells + ([] if record["correct"] else ["WRONG RESULT"]))


def _stack_lines(record: Record) -> list[str]:
    if "stacks" not in record:
        return []
    lines = ["  ".join(f"{key.replace('_gb', ' GB'):>9}" for key in ("stack", *_STACK_COLUMNS))]
    for name, own in record["stacks"].items():
        cells = [f"{own[key]:>9.{int(key != 'launches')}f}" for key in _STACK_COLUMNS]
        lines.append(_marked([f"{name:>9}", *cells], own))
    lines += [f"{name:>9}  not timed: {why}" for name, why in record["failures"].items()]
    return [f"{'':9}{own}" for own in lines]


def summarize(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """The ratios of each group, and of all together; and those of each condition."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record["group"], []).append(record)
    groups["all"] = list(records)
    return {
        group: {
            "shapes": len(own),
            **_spread(own, "ratio"),
            **{condition: _spread(own, condition) for condition in _conditions_of(records[0])},
        }
        for group, own in groups.items()
    }


def summary_table(summary: dict[str, dict[str, Any]]) -> str:
    conditions = _conditions_of(summary["all"])
    titles = [name.replace("_", " ") for name in conditions] or ["ratio"]
    rows = [["group      shapes", *titles]]
    for group, figures in summary.items():
        spreads = [figures[name] for name in conditions] or [figures]
        cells = [
            "{geometric_mean:.3f} ({lowest:.2f} to {highest:.2f})".format(**s) for s in spreads
        ]
        rows.append([f"{group:<10} {figures['shapes']:>6}", *cells])
    lines = ["  ".join([first, *(f"{c:<22}" for c in others)]).rstrip() for first, *others in rows]
    return "\n".join(["Geometric means, with the lowest and the highest", *lines])


def draw(records: Sequence[Record], title: str, path: Path) -> None:
    """A dot for each shape and a bar for each group's geometric mean, under each condition."""
    from matplotlib.figure import Figure

    groups = {name: figures for name, figures in summarize(records).items() if name != "all"}
    conditions = _conditions_of(records[0]) or ["ratio"]
    height = 1.3 + len(groups) * (0.24 + 0.12 * len(conditions))
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.4", linewidth=1)
    for number, condition in enumerate(conditions):
        shift = (number - (len(conditions) - 1) / 2) * 0.72 / len(conditions)
        places = {name: place + shift for place, name in enumerate(groups)}
        axes.scatter(
            [record[condition] for record in records],
            [places[record["group"]] for record in records],
            s=16,
            alpha=0.6,
            label=condition.replace("_", " "),
        )
        means = [figures.get(condition, figures)["geometric_mean"] for figures in groups.values()]
        label = "geometric mean" if condition == conditions[-1] else None
        axes.scatter(means, list(places.values()), marker="|", s=80, color="black", label=label)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.set(title=title, xlabel="ratio of times")
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def step_times(records: Sequence[Record]) -> list[StepTimes]:
    """Of the training steps that were timed, with right results, on all three stacks."""
    names = StepTimes._fields[1:]
    return [
        StepTimes(f"{own['group']}/{own['name']}", *(own["stacks"][name]["ms"] for name in names))
        for own in records
        if all(own.get("stacks", {}).get(name, {}).get("correct") for name in names)
    ]


def draw_steps(steps: Sequence[StepTimes], title: str, path: Path) -> None:
    """For each step, a bar of our speed and one of eager torch's, where compiled torch's is 1."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.25 * len(steps)), layout="constrained")
    axes = figure.subplots()
    places = range(len(steps))
    ours = axes.barh(places, [own.compiled / own.ours for own in steps], 0.75, label="optimize()")
    eager = [own.compiled / own.eager for own in steps]
    axes.barh(places, eager, 0.3, color="0.8", label="eager torch")
    axes.axvline(1, color="black", linewidth=1, label="compiled torch")
    axes.bar_label(ours, fmt="%.2f", padding=3)
    axes.set_yticks(places, [own.label for own in steps])
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="speed of a training step, over that of compiled torch")
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _conditions_of(record: Record) -> list[str]:
    return [name for name in CONDITIONS if name in record]


def _columns_of(record: Record) -> dict[str, tuple[str, str, str]]:
    repeated = {"ratio"} if _conditions_of(record) else set()
    return {key: column for key, column in _COLUMNS.items() if key in record.keys() - repeated}


def _spread(records: Sequence[Record], key: str) -> dict[str, float]:
    ratios = [record[key] for record in records]
    return {
        "geometric_mean": statistics.geometric_mean(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
    }
