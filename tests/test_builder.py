"""The choice of torch, GPUs and rows to compile for."""

import os
import subprocess
import sys
import venv

import pytest

from builder import BuildError, kernels, targets
from menu import check
from menu.row import Row
from menu.rows import MENU
from support import ROOT

NVCC_13 = {75, 80, 86, 89, 90, 100, 120}


@pytest.mark.parametrize(
    ("arch_list", "visible", "archs", "ptx"),
    [
        ("", [], (75, 80, 90), (90,)),
        ("", [90, 90], (90,), ()),
        ("", [130], (120,), (120,)),
        ("8.0+PTX", [90], (80,), (80,)),
        ("8.6;9.0a", [], (86, 90), ()),
        ("Turing Hopper", [], (75, 90), (75, 90)),
    ],
)
def test_targets(arch_list, visible, archs, ptx):
    assert targets.choose(arch_list, visible, NVCC_13) == targets.Targets(archs, ptx)


def test_a_target_that_nvcc_lacks_is_skipped_aloud(capsys):
    chosen = targets.choose("7.0 9.0", [], NVCC_13)
    assert "skipping sm_70" in capsys.readouterr().out
    volta = next(row for row in MENU if row.name.startswith("sm70_f16_mma"))
    assert chosen.serving(volta) == [90]


@pytest.mark.parametrize(
    ("arch_list", "message"), [("sm90", "not of the form"), ("6.1", "none of")]
)
def test_a_bad_arch_list(arch_list, message):
    with pytest.raises(BuildError, match=message):
        targets.choose(arch_list, [], NVCC_13)


def test_wgmma_rows_are_compiled_for_sm_90a_alone():
    chosen = targets.choose("8.0 9.0+PTX 12.0", [], NVCC_13)
    row = next(row for row in MENU if row.kind == "pingpong")
    assert [flag for flag in chosen.flags(row) if "gencode" in flag] == [
        "-gencode=arch=compute_90a,code=sm_90a"
    ]


def test_the_row_filter():
    ampere = targets.choose("8.0", [], NVCC_13)
    assert {row.dtype for row in kernels.chosen_rows("bf16", ampere)} == {"bf16"}
    with pytest.raises(BuildError, match="matches no kernel"):
        kernels.chosen_rows("pingpong", ampere)
    with pytest.raises(BuildError, match="not a regular expression"):
        kernels.chosen_rows("*", ampere)


def test_jobs_follow_free_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(kernels, "_free_bytes", lambda: 13 << 30)
    assert kernels.job_count() == 3
    monkeypatch.setenv("MAX_JOBS", "7")
    assert kernels.job_count() == 7


def test_every_row_is_legal():
    assert check.faults(MENU) == []


def test_an_illegal_row_stops_the_build_before_any_compiling(tmp_path):
    row = Row(80, "f16", "mma", "rr", (64, 32, 64), warp=(32, 16, 64), depth=4)
    with pytest.raises(BuildError, match=f"{row.name}: a warp can start only"):
        kernels.build([row], targets.choose("8.0", [], NVCC_13), None, tmp_path)


@pytest.mark.parametrize(
    ("shares", "holders", "found"),
    [
        (False, ["env", "user"], "env"),
        (False, ["user"], None),
        (True, ["user"], "user"),
        (True, ["env", "user"], "env"),
    ],
)
def test_an_isolated_build_finds_the_torch_that_python_would(tmp_path, shares, holders, found):
    venv.create(tmp_path / "env", system_site_packages=shares, symlinks=True)
    for holder in holders:
        folder = tmp_path / holder / f"lib/python3.{sys.version_info.minor}/site-packages"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "torch.py").write_text(f"holder = {holder!r}")
    # pip hides the user's folder by a variable, and takes the others off the path.
    variables = {"PYTHONUSERBASE": str(tmp_path / "user"), "PYTHONNOUSERSITE": "1"}
    source = (
        "import sys; sys.path = [p for p in sys.path if not p.endswith('-packages')]\n"
        "from builder.environment import find_users_torch\n"
        "print(__import__('torch').holder if find_users_torch() else None)"
    )
    command = [tmp_path / "env/bin/python", "-c", source]
    environment = os.environ | variables | {"PYTHONPATH": str(ROOT / "csrc")}
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(found)
