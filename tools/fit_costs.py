"""Fits the cost model to measured times, and rewrites cost_constants.h.

    python tools/fit_costs.py --write

The times are those of timings.csv.gz, which time_plans.py adds to. The fit lowers what matters, the
time lost by choosing the lowest estimate, while it holds the estimates near the times and the
constants near today's. Needs g++ and scipy.
"""

import argparse
import csv
import ctypes
import gzip
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csc_matrix, hstack

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "csrc"))
from menu import generate, rows  # noqa: E402

Floats = NDArray[np.float64]
CONSTANTS = ROOT / "csrc/core/cost_constants.h"
DATA = Path(__file__).with_name("timings.csv.gz")
FIELDS = ("gpu", "dtype", "out", "batch", "m", "n", "k", "a", "b", "c", "condition")
DEFINITION = re.compile(r"(constexpr double (k\w+) = )[^;]*")
DTYPES = {"fp16": 0, "bf16": 1, "fp32": 2, "tf32": 2, "tf32x3": 2, "fp64": 3}
PRECISIONS = {"tf32": 1, "tf32x3": 2}
PEAK_DRAM_BYTES_PER_US = {"NVIDIA H100 80GB HBM3": 3.352e6, "NVIDIA H200": 4.814e6}
SLOWEST_THAT_MATTERS = 2.5
# Of each step: how far a constant may move, and the softness of the choice. A plan whose estimate
# is higher by the softness is chosen 1/e as often.
STEPS = [(0.3, 0.03)] * 3 + [(0.15, 0.02)] * 3 + [(0.05, 0.01)] * 4 + [(0.02, 0.005)] * 4
OUTLIER = 0.08  # an error beyond this counts by its size, not by its square
ERROR_WEIGHT, CHANGE_WEIGHT = 10.0, 1.6e-3


def read_records(paths: list[Path]) -> list[dict[str, Any]]:
    """One for each shape and condition."""
    times: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for path in paths:
        with gzip.open(path, "rt", newline="") as file:
            for *fields, key, us in csv.reader(file):
                times[tuple(fields)][key] = float(us)
    return [
        dict(
            zip(FIELDS, fields, strict=True), plans=[{"key": k, "us": us} for k, us in own.items()]
        )
        for fields, own in times.items()
    ]


class Model:
    """The project's own cost model, compiled with constants that can be set."""

    def __init__(self) -> None:
        header = CONSTANTS.read_text()
        names = [name for _, name in DEFINITION.findall(header)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "core").mkdir()
            Path(folder, "core", CONSTANTS.name).write_text(header.replace("constexpr", "inline"))
            Path(folder, "constants.inc").write_text(",\n".join(f"&cost::{name}" for name in names))
            Path(folder, "table.cpp").write_text(generate.table(rows.MENU, rows.MENU, [90], []))
            sources = [*(ROOT / "csrc/core").rglob("*.cpp"), Path(__file__).with_suffix(".cpp")]
            whole = "".join(f'#include "{path.resolve()}"\n' for path in sources)
            Path(folder, "whole.cpp").write_text(whole + '#include "table.cpp"\n')
            flags = ["-std=c++17", "-O2", "-march=native", "-fno-math-errno", "-shared", "-fPIC"]
            command = ["g++", *flags, "-I.", f"-I{ROOT / 'csrc'}", "whole.cpp", "-o", "model.so"]
            subprocess.run(command, cwd=folder, check=True)
            self.native = ctypes.CDLL(f"{folder}/model.so")
        self.native.constant.restype = ctypes.POINTER(ctypes.c_double)
        self.native.key_of_plan.restype = ctypes.c_char_p
        self.native.is_avoided.restype = ctypes.c_bool
        self.cells = {name: self.native.constant(i) for i, name in enumerate(names)}

    def __getitem__(self, name: str) -> float:
        return float(np.log(self.cells[name][0]))

    def __setitem__(self, name: str, logarithm: float) -> None:
        self.cells[name][0] = np.exp(logarithm)

    def keep_plans(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        """Those of the record's plans that selection would weigh today."""
        self.native.use_card(ctypes.c_double(PEAK_DRAM_BYTES_PER_US[record["gpu"]]))
        count = self.native.list_plans(
            *(ctypes.c_int64(int(record[extent])) for extent in ("batch", "m", "n", "k")),
            DTYPES[record["dtype"]], DTYPES[record["out"]], PRECISIONS.get(record["dtype"], 0),
            record["a"] == "col", record["b"] == "col", record["c"] == "full",
        )  # fmt: skip
        places = {self.native.key_of_plan(index).decode(): index for index in range(count)}
        limit = SLOWEST_THAT_MATTERS * min(plan["us"] for plan in record["plans"])
        kept = []
        for plan in record["plans"]:
            index = places.get(plan["key"])
            if index is not None and not self.native.is_avoided(index) and plan["us"] < limit + 2:
                self.native.keep(index)
                kept.append(plan)
        return kept

    def estimate(self, indices: NDArray[np.int64]) -> Floats:
        times = np.empty(len(indices))
        self.native.estimate(indices.ctypes, ctypes.c_int64(len(indices)), times.ctypes)
        return np.log(times)

    def write(self) -> None:
        def definition(match: re.Match[str]) -> str:
            return f"{match[1]}{float(f'{np.exp(self[match[2]]):.3g}'):g}"

        CONSTANTS.write_text(DEFINITION.sub(definition, CONSTANTS.read_text()))


class Fit:
    """Times and constants are logarithms."""

    def __init__(self, model: Model, records: list[dict[str, Any]], only: str = "") -> None:
        """`only` is a regex for the constants that may move."""
        kept = [(record, model.keep_plans(record)) for record in records]
        self.model, self.records = model, [record for record, plans in kept if plans]
        self.plans = [plan for _, plans in kept for plan in plans]
        self.shape = np.repeat(np.arange(len(self.records)), [len(p) for _, p in kept if p])
        self.starts = np.searchsorted(self.shape, np.arange(len(self.records)))
        self.times = np.log([plan["us"] for plan in self.plans])
        self.loss = self.times - np.minimum.reduceat(self.times, self.starts)[self.shape]
        nearness = (0.2 + np.exp(-4 * self.loss)) ** 2
        self.shares = nearness / self._total(nearness)
        self.everything = np.arange(len(self.plans))
        self.reach = self._reach(only)
        self.first = np.array([model[name] for name in self.reach])

    def step(self, most: float, softness: float) -> None:
        """Moves each constant by up to `most`, taking the model for linear over that range."""
        values = np.array([self.model[name] for name in self.reach])
        estimates = self.model.estimate(self.everything)
        slopes = self.slopes(estimates)

        def objective(moves: Floats) -> tuple[float, Floats]:
            badness, gradient = self.badness(estimates + slopes @ moves, softness)
            change = values + moves - self.first
            return (
                badness + CHANGE_WEIGHT * float(change @ change),
                slopes.T @ gradient + 2 * CHANGE_WEIGHT * change,
            )

        bounds = [(-most, most)] * len(values)
        found = minimize(objective, 0 * values, jac=True, bounds=bounds, options={"maxiter": 150})
        for name, value in zip(self.reach, values + found.x, strict=True):
            self.model[name] = value

    def slopes(self, estimates: Floats) -> Any:
        columns = [
            (self._moved(name, 1e-4, estimates, plans) - estimates) / 1e-4
            for name, plans in self.reach.items()
        ]
        return hstack([csc_matrix(column[:, None]) for column in columns])

    def badness(self, estimates: Floats, softness: float) -> tuple[float, Floats]:
        """The time lost by a softened choice plus the estimates' errors, and its gradient."""
        lowest = np.minimum.reduceat(estimates, self.starts)[self.shape]
        odds = np.exp((lowest - estimates) / softness)
        odds /= self._total(odds)
        lost = np.expm1(self.loss)
        gradient = odds * (self._total(odds * lost) - lost) / softness

        # An error that all plans of a shape share changes no choice, so it counts for less.
        errors = estimates - self.times
        errors -= 0.7 * self._total(self.shares * errors)
        size = np.hypot(errors, OUTLIER)
        pull = ERROR_WEIGHT * self.shares * OUTLIER * errors / size
        gradient += pull - 0.7 * self.shares * self._total(pull)
        each = odds * lost + ERROR_WEIGHT * self.shares * OUTLIER * (size - OUTLIER)
        return float(each.sum()) / len(self.records), gradient / len(self.records)

    def choices(self) -> NDArray[np.int64]:
        order = np.lexsort((self.model.estimate(self.everything), self.shape))
        return order[self.starts]

    def __str__(self) -> str:
        ratios = np.exp(self.loss[self.choices()])
        return f"the chosen plan over the best: {ratios.mean():.4f}, at worst {ratios.max():.2f}"

    def _total(self, values: Floats) -> Floats:
        """For each plan, the sum over the plans of its shape."""
        return np.add.reduceat(values, self.starts)[self.shape]

    def _moved(self, name: str, step: float, estimates: Floats, plans: NDArray[np.int64]) -> Floats:
        value, moved = self.model[name], estimates.copy()
        self.model[name] = value + step
        moved[plans] = self.model.estimate(plans)
        self.model[name] = value
        return moved

    def _reach(self, only: str) -> dict[str, NDArray[np.int64]]:
        """The plans of the kernels that each constant bears on."""
        names = [plan["key"].split()[0] for plan in self.plans]
        kernels = np.unique(names, return_inverse=True)[1]
        before, reach = self.model.estimate(self.everything), {}
        for name in filter(re.compile(only).search, self.model.cells):
            moved = self._moved(name, 0.5, before, self.everything)
            touched = kernels[np.abs(moved - before) > 1e-9]
            if len(touched):
                reach[name] = self.everything[np.isin(kernels, touched)]
        return reach


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="*", default=[DATA])
    parser.add_argument("--steps", type=int, default=len(STEPS), help="the most to take")
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no step after this")
    parser.add_argument("--only", default="", metavar="REGEX", help="the constants to fit")
    parser.add_argument("--write", action="store_true", help="change the source")
    given = parser.parse_args()
    fit = Fit(Model(), read_records(given.files), given.only)
    print(f"{len(fit.records)} shapes and {len(fit.plans)} plans; {fit}")
    deadline = time.monotonic() + given.seconds
    for most, softness in STEPS[: given.steps]:
        if time.monotonic() >= deadline:
            break
        fit.step(most, softness)
        print(f"after steps of up to {most}, {fit}")
    if given.write:
        fit.model.write()


if __name__ == "__main__":
    main()
