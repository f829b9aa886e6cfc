"""Finds a CUDA toolkit that suits torch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import BuildError

_FIRST_ON_PYPI = 13
"""The packages of earlier toolkits have no nvcc."""
_DEVICE_HEADERS = ("cuda.h", "cuda_bf16.h", "cuda/atomic", "cuda/std/type_traits")
_HOST_HEADERS = ("Python.h", "cuda.h", "cuda_runtime.h")


@dataclass(frozen=True)
class Toolkit:
    """Its folders are those that nvcc itself uses, since each distributor has its own layout."""

    nvcc: Path
    version: str
    archs: frozenset[int]
    include_folders: tuple[Path, ...]
    """Debian's has none: its headers are the system's."""
    library_folders: tuple[Path, ...]

    @property
    def command(self) -> list[str]:
        return _command(self.nvcc)

    @property
    def runtime(self) -> Path:
        """libcudart by its versioned name, the only one that NVIDIA's PyPI packages have."""
        name = f"libcudart.so.{_major(self.version)}"
        for folder in self.library_folders:
            if (folder / name).exists():
                return folder / name
        folders = ", ".join(map(str, self.library_folders))
        raise BuildError(f"the toolkit of {self.nvcc} has no {name} in {folders}")

    def check_nvcc(self, flags: Sequence[str]) -> None:
        _try_to_build([*self.command, "-std=c++17", *flags, "-c"], "probe.cu", _DEVICE_HEADERS)

    def check_host_compiler(self, compiler: Sequence[str]) -> None:
        """The binding comes after the kernels, so its needs would otherwise show only then."""
        folders = [*self.include_folders, sysconfig.get_path("include")]
        flags = [*(f"-I{folder}" for folder in folders), "-shared", "-fPIC", str(self.runtime)]
        _try_to_build([*compiler, *flags], "probe.cpp", _HOST_HEADERS)


def requirement(torch_cuda: str) -> str:
    """The PyPI packages that hold a compiler for a torch built with this CUDA."""
    return f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={torch_cuda}.*"


def find(torch_cuda: str) -> Toolkit:
    """The first toolkit of torch's major CUDA version; the two must share a runtime."""
    mismatched = ""
    for nvcc in _candidates(torch_cuda):
        if nvcc.is_file():
            toolkit = _inspect(nvcc)
            if _major(toolkit.version) == _major(torch_cuda):
                return toolkit
            mismatched = f" ({nvcc} is version {toolkit.version})"
    on_pypi = _major(torch_cuda) >= _FIRST_ON_PYPI
    from_pypi = f", or run `pip install '{requirement(torch_cuda)}'`" if on_pypi else ""
    raise BuildError(
        f"this torch needs nvcc {_major(torch_cuda)}.x and none was found{mismatched}. Install "
        f"that CUDA toolkit and set CUDA_HOME{from_pypi}. "
        "For a build that runs on the CPU alone, set CUTLASS_OPS_KERNELS=none."
    )


def host_compiler_variables(folder: Path) -> dict[str, str]:
    """Makes a CXX of several words, such as "ccache g++", one program, as newer torch takes it."""
    command = os.environ.get("CXX", "")
    if len(shlex.split(command)) < 2:
        return {}
    script = folder / "c++"
    folder.mkdir(parents=True, exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    # Or torch would put a second ccache before it.
    return {"CXX": str(script), "TORCH_NO_COMPILER_WRAPPER": "1"}


def _candidates(torch_cuda: str) -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "bin/nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")
    for folder in sys.path:
        yield Path(folder, f"nvidia/cu{_major(torch_cuda)}/bin/nvcc")


def _inspect(nvcc: Path) -> Toolkit:
    def ask(pattern: str, *arguments: str) -> list[str]:
        result = subprocess.run([*_command(nvcc), *arguments], capture_output=True, text=True)
        found = re.findall(pattern, result.stdout + result.stderr)
        if not found:
            raise BuildError(f"`{nvcc} {' '.join(arguments)}` failed: {result.stderr.strip()}")
        return found

    settings = ask(r"(?m)^#\$ \w+=.*", "--dryrun", "-x", "cu", "-c", os.devnull)
    values = dict(line.removeprefix("#$ ").split("=", 1) for line in settings)

    def folders(prefix: str, *names: str) -> list[Path]:
        words = shlex.split(" ".join(values.get(name, "") for name in names))
        return [Path(word.removeprefix(prefix)).resolve() for word in words if word != "-isystem"]

    # nvcc is often a wrapper script, so its own path says nothing about the toolkit's.
    here = Path(values["_HERE_"]).resolve()
    return Toolkit(
        nvcc=here / "nvcc",
        version=ask(r"release (\d+\.\d+)", "--version")[0],
        archs=frozenset(map(int, ask(r"compute_(\d+)", "--list-gpu-arch"))),
        include_folders=tuple(folders("-I", "INCLUDES", "SYSTEM_INCLUDES")),
        # PyPI's nvcc names a lib64, but the packages fill lib.
        library_folders=(*folders("-L", "LIBRARIES"), here.parent / "lib"),
    )


def _command(nvcc: Path) -> list[str]:
    compiler = os.environ.get("CUDAHOSTCXX")
    return [str(nvcc), *([f"-ccbin={compiler}"] if compiler else [])]


def _try_to_build(command: Sequence[str], name: str, headers: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text("".join(f"#include <{header}>\n" for header in headers))
        # Through the shell, which also has words for a compiler that is missing.
        line = shlex.join([*command, f"{folder}/{name}", "-o", f"{folder}/probe"])
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(
            f"the compiler or the CUDA toolkit is incomplete: it cannot build a file that only "
            f"includes {', '.join(headers)}.\n{line}\n{done.stderr.strip()}"
        )


def _major(version: str) -> int:
    return int(version.split(".")[0])


if __name__ == "__main__":
    # For the Makefile: prints what pip must install, if no toolkit suits torch and PyPI has one.
    import torch

    if torch.version.cuda and _major(torch.version.cuda) >= _FIRST_ON_PYPI:
        try:
            find(torch.version.cuda)
        except BuildError:
            print(requirement(torch.version.cuda))
