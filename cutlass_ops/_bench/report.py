"""Turns the benchmark's records into tables and a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# The heading, width and format of each field that a record may have.
_COLUMNS = {
    "group": ("group", "<9", ""),
    "name": ("name", "<18", ""),
    "dtype": ("dtype", "<6", ""),
    "shape": ("[batch x] MxNxK", "<18", ""),
    "torch_us": ("torch us", ">9", ".1f"),
    "ours_us": ("ours us", ">9", ".1f"),
    "ratio": ("ratio", ">6", ".2f"),
    "torch_mb": ("torch MB", ">9", ".0f"),
    "ours_mb": ("ours MB", ">9", ".0f"),
    "cublaslt": ("cublaslt", ">8", ".2f"),
    "compile": ("compile", ">8", ".2f"),
    "floor_share": ("of floor", ">8", ".0%"),
    "plan": ("plan", "", ""),
    "best": ("| best plan", "", ""),
}


def heading(record: Record) -> str:
    return "  ".join(
        f"{title:{width}}" for key, (title, width, _) in _COLUMNS.items() if key in record
    )


def line(record: Record) -> str:
    cells = [
        f"{'-' if record[key] is None else format(record[key], style):{width}}"
        for key, (_, width, style) in _COLUMNS.items()
        if key in record
    ]
    return "  ".join(cells + ([] if record["correct"] else ["WRONG RESULT"]))


def summarize(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """The ratios of each group, and of all together."""
    groups: dict[str, list[float]] = {}
    for record in records:
        groups.setdefault(record["group"], []).append(record["ratio"])
    groups["all"] = [record["ratio"] for record in records]
    return {
        group: {
            "shapes": len(ratios),
            "geometric_mean": statistics.geometric_mean(ratios),
            "lowest": min(ratios),
            "highest": max(ratios),
        }
        for group, ratios in groups.items()
    }


def summary_table(summary: dict[str, dict[str, float]]) -> str:
    rows = [
        "{:<9}  {shapes:>6}  {geometric_mean:>14.3f}  {lowest:>6.2f}  {highest:>7.2f}".format(
            group, **figures
        )
        for group, figures in summary.items()
    ]
    return "\n".join(["group      shapes  geometric mean  lowest  highest", *rows])


def draw(records: Sequence[Record], title: str, path: Path) -> None:
    """A dot for each shape and a bar for each group's geometric mean."""
    from matplotlib.figure import Figure

    groups = {name: figures for name, figures in summarize(records).items() if name != "all"}
    figure = Figure(figsize=(8, 1.3 + 0.36 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.4", linewidth=1)
    axes.scatter(
        [record["ratio"] for record in records],
        [record["group"] for record in records],
        alpha=0.55,
        label="one shape",
    )
    means = [figures["geometric_mean"] for figures in groups.values()]
    axes.scatter(means, list(groups), marker="|", s=300, color="black", label="geometric mean")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.set(title=title, xlabel="ratio of times")
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
