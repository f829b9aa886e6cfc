"""The choice of torch, GPUs and rows to compile for."""

import ast
import inspect
import os
import re
import subprocess
import sys
import venv
from dataclasses import replace

import pytest
from torch.utils import cpp_extension

from builder import BuildError, environment, kernels, targets, toolkit
from menu import check, generate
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


def test_every_name_that_torch_knows_means_the_same():
    source = inspect.getsource(cpp_extension._get_cuda_arch_flags)
    names = re.findall(r"\('([A-Z][\w+]+)', '([\d.;+PTX]+)'\)", source)
    (numbers,) = re.findall(r"supported_arches = (\[.*?\])", source, re.DOTALL)
    assert len(names) >= 14
    for name, meant in [*names, *((n, n.rstrip("af")) for n in ast.literal_eval(numbers))]:
        ours, theirs = (targets.choose(f"{word};7.5", [], range(200)) for word in (name, meant))
        assert ours == theirs


@pytest.mark.parametrize("kind", ["sliced", "streaming", "packed"])
def test_kernels_with_asynchronous_copies_are_compiled_for_each_target(kind):
    row = next(row for row in MENU if row.kind == kind and row.arch == 70)
    flags = targets.choose("", [], NVCC_13).flags(row)
    assert {f"-gencode=arch=compute_{n},code=sm_{n}" for n in (75, 80, 90)} <= set(flags)
    assert "-gencode=arch=compute_90,code=compute_90" in flags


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


def test_a_build_for_hopper_alone_leaves_out_the_spare_rows():
    hopper = targets.choose("9.0", [], NVCC_13)
    rows, everything = (kernels.chosen_rows(pattern, hopper) for pattern in ("", "all"))
    assert set(everything) - set(rows) == {row for row in MENU if row.spare} and everything == list(
        MENU
    )
    kept = {(row.arch, row.math, row.kind) for row in rows}
    assert {(arch, "f16", "mma") for arch in (70, 75, 80)} | {
        (90, "f16", "cooperative"),
        (70, "f64", "simt3x"),
    } <= kept
    assert [row.kind for row in kernels.chosen_rows("stock", hopper)] == ["stock"]
    for others in ("9.0+PTX", "8.0 9.0"):
        assert kernels.chosen_rows("", targets.choose(others, [], NVCC_13)) == everything


def test_jobs_follow_free_memory(monkeypatch):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(kernels, "_free_bytes", lambda: 13 << 30)
    assert kernels.job_count() == 3
    monkeypatch.setenv("MAX_JOBS", "7")
    assert kernels.job_count() == 7
    for bad in ("0", "-1", "\N{SUPERSCRIPT TWO}", "9" * 20):
        monkeypatch.setenv("MAX_JOBS", bad)
        with pytest.raises(BuildError, match="MAX_JOBS must be"):
            kernels.job_count()


@pytest.mark.parametrize("index", range(0, len(MENU), 7))
def test_adding_or_changing_a_row_recompiles_one_file(index):
    def sources(rows):
        return {
            (name, generate.instantiations(own)) for name, own in generate.batches(rows).items()
        }

    row, before, after = MENU[index], MENU[:index], MENU[index + 1 :]
    changed = replace(row, blocks_per_sm=row.blocks_per_sm + 1)
    assert len(sources(MENU) - sources([*before, *after])) == 1
    assert len(sources([*before, changed, *after]) - sources(MENU)) == 1


def test_the_rows_of_a_file_share_their_header_and_flags():
    chosen = targets.choose("", [], NVCC_13)
    for rows in generate.batches(MENU).values():
        assert len({(row.family, *chosen.flags(row)) for row in rows}) == 1


def test_every_row_is_legal():
    assert check.faults(MENU) == []


def test_an_illegal_row_stops_the_build_before_any_compiling(tmp_path):
    row = Row(80, "f16", "mma", "rr", (64, 32, 64), warp=(32, 16, 64), stage_count=4)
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
    variables |= {"PYTHONPATH": str(ROOT / "csrc")}
    assert subprocess.check_output(command, env=os.environ | variables, text=True).strip() == str(
        found
    )


@pytest.mark.parametrize("named_by", ["--python", "VIRTUAL_ENV", "UV_PYTHON", ".venv"])
def test_a_build_by_uv_finds_the_torch_of_the_environment_that_it_installs_into(tmp_path, named_by):
    env = tmp_path / (".venv" if named_by == ".venv" else "env")
    venv.create(env, symlinks=True)
    (env / f"lib/python3.{sys.version_info.minor}/site-packages/torch.py").write_text("mine = 1")
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (tmp_path / "backend.py").write_text(
        f"import sys; sys.path.append({str(ROOT / 'csrc')!r})\n"
        "from builder.environment import find_users_torch\n"
        "sys.exit(f'found {find_users_torch() and __import__(\"torch\").__file__}')"
    )
    variables = {"PATH": os.environ["PATH"], "UV_CACHE_DIR": str(tmp_path / "cache")}
    variables |= {named_by: str(env)} if named_by.isupper() else {}
    command = [pytest.importorskip("uv").find_uv_bin(), "pip", "install", "--offline", "."]
    command += [named_by, env] if named_by == "--python" else []
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert f"found {env}/lib" in done.stderr


@pytest.mark.parametrize("version", ["2.11.0", "2.14.1+cpu"])
def test_a_wheel_requires_the_torch_that_built_it(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    assert environment.exact_torch() == f"torch=={version}"


def test_an_old_torch_stops_the_build(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.9.1")
    with pytest.raises(BuildError, match=r"torch 2\.9\.1.*torch>=2\.11"):
        environment.exact_torch()


LAYOUTS = {
    "conda-forge": ("bin", "targets/x86_64-linux/include", "targets/x86_64-linux/lib"),
    "debian": ("lib/nvidia-cuda-toolkit/bin", None, "lib/x86_64-linux-gnu"),
    "pypi": ("bin", "include", "lib64"),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """An nvcc that describes a toolkit as that distributor's does, and compiles nothing."""

    def lay_out(distributor):
        home = tmp_path / "a toolkit"
        here, include, library = (name and home / name for name in LAYOUTS[distributor])
        here.mkdir(parents=True)
        lines = [f"#$ _HERE_={here}", f'#$ LIBRARIES= "-L{library}/stubs" "-L{library}"']
        lines += [f'#$ INCLUDES="-I{include}"'] if include else []
        answer = "\n".join([*lines, "release 13.0", "compute_90"])
        (here / "nvcc").write_text(
            f"#!/bin/sh\ncase $* in *probe.cu*) echo no cuda.h >&2; exit 1;; esac\necho '{answer}'"
        )
        (here / "nvcc").chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(here.parent))
        return include, home / "lib" if distributor == "pypi" else library

    return lay_out


@pytest.mark.parametrize("distributor", LAYOUTS)
def test_a_toolkits_folders_are_those_that_its_nvcc_names(lay_out, distributor):
    include, library = lay_out(distributor)
    found = toolkit.find("13.0")
    with pytest.raises(BuildError, match=r"has no libcudart\.so\.13 in"):
        found.check_host_compiler(["c++"])
    library.mkdir(parents=True)
    (library / "libcudart.so.13").touch()
    assert found.runtime == library / "libcudart.so.13"
    assert found.include_folders == ((include,) if include else ())


def test_an_incomplete_toolkit_stops_the_build_before_any_kernel(lay_out, tmp_path):
    lay_out("conda-forge")
    with pytest.raises(BuildError, match=r"(?s)toolkit is incomplete.*no cuda\.h"):
        kernels.build(MENU[:1], targets.choose("9.0", [], NVCC_13), toolkit.find("13"), tmp_path)
    assert not (tmp_path / "build.ninja").exists()


def test_the_backend_path_can_hide_no_installed_package():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    (folder,) = project["build-system"]["backend-path"]
    names = {path.stem for path in (ROOT / folder).iterdir()} - {"__pycache__"}
    assert names == {"cutlass_ops_backend"}


def test_a_host_compiler_of_several_words_becomes_one_program(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "g++")
    assert toolkit.host_compiler_variables(tmp_path) == {}
    monkeypatch.setenv("CXX", "echo g++")
    program = toolkit.host_compiler_variables(tmp_path)["CXX"]
    assert subprocess.check_output([program, "a b"], text=True) == "g++ a b\n"
