"""The tile checker, against what stock CUTLASS kernels did on an H100 (tools/survey_tiles.py)."""

import csv
import re
from pathlib import Path

import pytest
import torch

from cutlass_ops import tiles

BASE = {"arch": 80, "dtype": torch.float16, "threadblock": (128, 128, 32), "warp": (64, 64, 32)}


def parsed(name, cell):
    if cell == "unset":
        return None
    if name.endswith("dtype"):
        return getattr(torch, cell)
    if re.fullmatch(r"\d+(x\d+)+", cell):
        return tuple(map(int, cell.split("x")))
    return int(cell) if cell.isdigit() else cell


@pytest.fixture(scope="module")
def surveyed():
    with Path(__file__).with_name("tile_verdicts.csv").open() as file:
        rows = [
            {name: parsed(name, cell) for name, cell in row.items() if cell}
            for row in csv.DictReader(file)
        ]
    found = []
    for row in rows:
        row.pop("registers", None)
        right = row.pop("verdict") == "right"
        found.append((row, right, tiles.check(**row)))
    return found


def test_the_survey_is_wide(surveyed):
    assert len(surveyed) >= 150
    assert sum(not right for _, right, _ in surveyed) >= len(surveyed) / 3
    assert {row["arch"] for row, right, _ in surveyed if right} == {70, 75, 80, 90}


def test_no_bad_shape_is_called_legal(surveyed):
    assert [row for row, right, reasons in surveyed if not right and not reasons] == []


def test_nearly_every_good_shape_is(surveyed):
    good = [reasons for _, right, reasons in surveyed if right]
    assert sum(not reasons for reasons in good) >= 0.95 * len(good)


def test_each_nearby_shape_is_legal(surveyed):
    for row, _, reasons in surveyed:
        if reasons:
            changes = reasons[-1].partition("A nearby legal shape: ")[2].split(", ")
            nearby = {
                name.replace(" ", "_"): parsed(name, value)
                for name, _, value in (c.rpartition(" ") for c in changes)
            }
            own = {
                name: value for name, value in row.items() if name != "instruction" or "warp" in row
            }
            assert tiles.check(**own | nearby) == [], (row, reasons)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"warp": (48, 64, 32)}, "M (128) must be a multiple of the warp's (48)"),
        ({"warp": (64, 64, 16)}, "instructions in pairs"),
        ({"stages": 11}, "176 KB of shared memory"),
        ({"alignment": 1}, "asynchronous copies"),
        ({"arch": 75, "stages": 3}, "takes 2 stages"),
        ({"arch": 75, "instruction": (16, 8, 16)}, "is 16x8x8 or 1x1x1, not 16x8x16"),
        ({"threadblock": (128, 128, 32), "warp": (32, 128, 32)}, "scrambles the result"),
        ({"cluster": (2, 1)}, "only 3.x kernels"),
        ({"arch": 90, "warp": None, "threadblock": (96, 128, 64)}, "M (96) in multiples of 64"),
        ({"arch": 90, "warp": None, "cluster": (3, 1)}, "powers of two"),
    ],
)
def test_a_reason_names_the_rule(change, words):
    assert tiles.check(**BASE) == []
    assert words in " ".join(tiles.check(**BASE | change))


@pytest.mark.parametrize(
    ("arch", "dtype", "known"),
    [
        (70, torch.float16, ((128, 128, 32), (64, 64, 32))),
        (75, torch.float16, ((128, 256, 32), (64, 64, 32))),
        (80, torch.bfloat16, ((128, 256, 64), (64, 64, 64))),
        (80, torch.float32, ((128, 128, 8), (32, 64, 8))),
        (80, torch.float64, ((64, 64, 16), (32, 32, 16))),
        (90, torch.float16, ((128, 256, 64), None)),
    ],
)
def test_the_list_has_cutlasss_defaults_and_only_legal_shapes(arch, dtype, known):
    listed = tiles.legal(arch=arch, dtype=dtype)
    assert known in [(tile.threadblock, tile.warp) for tile in listed]
    assert not any(tiles.check(**tile) for tile in listed)


def test_the_list_keeps_to_a_given_shape():
    listed = tiles.legal(arch=80, dtype=torch.float16, threadblock=(64, 64, 32), b="row", stages=4)
    assert {(tile.threadblock, tile.b, tile.stages) for tile in listed} == {
        ((64, 64, 32), "row", 4)
    }
    assert tiles.legal(arch=80, dtype=torch.float16, threadblock=(384, 64, 32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": 61}, "arch must be 70, .*not 61"),
        ({"dtype": torch.int8}, "dtype must be .*not 'int8'"),
        ({"threadblock": (128, 0, 32)}, "three positive integers"),
        ({"warp": "64x64x32"}, "three positive integers"),
        ({"warp": None}, "needs a warp shape"),
        ({"stages": 0}, "stages must be a positive integer"),
        ({"a": "n"}, "'row' or 'col'"),
    ],
)
def test_arguments_that_describe_no_kernel(change, message):
    with pytest.raises(ValueError, match=message):
        tiles.check(**BASE | change)
