"""The cost model against its committed timings."""

import csv
import gzip
import re
import subprocess
import sys

import pytest

from cutlass_ops._bench import cases
from cutlass_ops._measure.case import spell_shape
from support import ROOT


def test_the_timings_hold_none_of_the_benchmarks_shapes():
    with gzip.open(ROOT / "tools/timings.csv.gz", "rt") as file:
        timed = {spell_shape(*map(int, row[3:7])) for row in csv.reader(file)}
    assert len(timed) > 400
    assert not timed & {case.shape for case in [*cases.suite(), *cases.sweep_cases()]}


def test_the_committed_prices_choose_plans_near_the_best():
    pytest.importorskip("scipy")
    command = [sys.executable, ROOT / "tools/fit_costs.py", "--steps", "0"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    plans, mean = re.search(r"(\d+) plans; .*best: ([\d.]+),", output).groups()
    assert int(plans) > 7000
    assert float(mean) < 1.03
