"""Compiles the kernels with ninja, apart from torch, so that ccache serves every torch alike."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from menu import check, generate, specs
from menu.epilogues import EPILOGUES
from menu.row import Row
from menu.rows import MENU

from . import ROOT, BuildError, headers, say
from .targets import HOPPER, Targets
from .toolkit import Toolkit

COMMANDS = "compile_commands.json"
_JOB_BYTES = 4 << 30
_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",  # a device-side assert makes ptxas serialize wgmma
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-O2,-fvisibility=hidden,-fno-strict-aliasing",
    "-Xfatbin=-compress-all",
    "-I.",
    "-Icsrc",
    "-Iinclude",
    "-Icutlass",
]
# If ptxas serializes wgmma, the kernel works at a fraction of its speed.
_RULES = """\
rule nvcc
  command = $nvcc $flags $arch -MD -MF $out.d -c $in -o $out >$out.log 2>&1; status=$$?; $
    cat $out.log; test $$status = 0 && ! grep -q 'wgmma.* serialized' $out.log
  depfile = $out.d
  description = $in
"""


def chosen_rows(pattern: str, targets: Targets) -> list[Row]:
    rows = [row for row in MENU if targets.serving(row)]
    if not pattern and targets == Targets((HOPPER,), ptx=()):
        return [row for row in rows if not row.spare]
    try:
        rows = [row for row in rows if pattern == "all" or re.search(pattern, row.name)]
    except re.error as error:
        raise BuildError(f"CUTLASS_OPS_KERNELS is not a regular expression: {error}") from None
    if not rows:
        raise BuildError(f"CUTLASS_OPS_KERNELS={pattern!r} matches no kernel for these GPUs")
    return rows


def build(rows: Sequence[Row], targets: Targets, toolkit: Toolkit, folder: Path) -> list[Path]:
    """Returns the object files."""
    if faults := check.faults(rows):
        raise BuildError("\n  ".join(["these rows of csrc/menu/rows.py are not legal:", *faults]))
    toolkit.check_nvcc(targets.flags_for(targets.archs[:1]))
    # Every path on a command line is relative, so that ccache also hits in another clone.
    _link(folder / "csrc", ROOT / "csrc")
    _link(folder / "include", ROOT / "cutlass_ops/include")
    _link(folder / "cutlass", headers.locate())

    for name, epilogue in EPILOGUES.items():
        write_if_changed(folder / f"spec/{name}.cuh", specs.header(epilogue))
    sources = {}
    for name, batch in generate.batches(rows).items():
        write_if_changed(folder / f"{name}.cu", generate.instantiations(batch))
        sources[f"{name}.cu"] = targets.flags(batch[0])
    for path in sorted((ROOT / "csrc/kernels").rglob("*.cu")):
        sources[str(path.relative_to(ROOT))] = targets.flags_for(targets.archs)

    nvcc = [*filter(None, [shutil.which("ccache")]), *toolkit.command]
    objects = {source: Path(source).stem + ".o" for source in sources}
    script = f"nvcc = {shlex.join(nvcc)}\nflags = {shlex.join(_FLAGS)}\n{_RULES}"
    for source, flags in sources.items():
        script += f"build {objects[source]}: nvcc {source}\n  arch = {shlex.join(flags)}\n"
    write_if_changed(folder / "build.ninja", script)
    commands = [
        {
            "directory": str(folder),
            "file": name,
            "arguments": [*toolkit.command, *_FLAGS, *flags, "-c", name],
        }
        for name, flags in sources.items()
    ]
    write_if_changed(folder / COMMANDS, json.dumps(commands, indent=1))

    jobs = job_count()
    archs = ", ".join(f"sm_{arch}" for arch in targets.archs)
    say(f"compiling {len(rows)} kernels for {archs} in {len(sources)} files, {jobs} at a time")
    _run_ninja(folder, jobs)
    return [folder / name for name in objects.values()]


def job_count() -> int:
    if jobs := os.environ.get("MAX_JOBS"):
        if not re.fullmatch("0*[1-9][0-9]{0,5}", jobs):
            raise BuildError(f"MAX_JOBS must be a number from 1 to 999999, not {jobs!r}")
        return int(jobs)
    return max(1, min(len(os.sched_getaffinity(0)), _free_bytes() // _JOB_BYTES))


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _run_ninja(folder: Path, jobs: int) -> None:
    if not shutil.which("ninja"):
        raise BuildError("ninja is not on PATH. Run `pip install ninja`.")
    # ccache's depend mode needs no preprocessor run, which nvcc refuses for several targets.
    # It also takes -gencode for a debug flag, and would then tie each object to this folder.
    ccache = {"CCACHE_DEPEND": "1", "CCACHE_NOHASHDIR": "1"}
    environment = os.environ | ccache | {"NINJA_STATUS": "[%f/%t, %es] "}
    if subprocess.run(["ninja", "-C", str(folder), f"-j{jobs}"], env=environment).returncode:
        raise BuildError("a kernel did not compile; the compiler's message is above")


def _free_bytes() -> int:
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable:"]) * 1024
    # In a container, /proc/meminfo describes the host.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            free = min(free, int(text))
    return free


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target, target_is_directory=True)
