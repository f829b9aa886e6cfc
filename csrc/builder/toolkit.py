"""Finds a CUDA toolkit that suits torch."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import BuildError

_FIRST_ON_PYPI = 13
"""The packages of earlier toolkits have no nvcc."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    archs: frozenset[int]

    @property
    def nvcc(self) -> Path:
        return self.home / "bin/nvcc"

    @property
    def runtime(self) -> Path:
        """libcudart by its versioned name, the only one that NVIDIA's PyPI packages have."""
        name = f"libcudart.so.{_major(self.version)}"
        for folder in ("lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"):
            if (self.home / folder / name).exists():
                return self.home / folder / name
        raise BuildError(f"the CUDA toolkit in {self.home} has no {name}")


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
        result = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
        found = re.findall(pattern, result.stdout + result.stderr)
        if not found:
            raise BuildError(f"`{nvcc} {' '.join(arguments)}` failed: {result.stderr.strip()}")
        return found

    # nvcc is often a wrapper script, so its own path says nothing about the toolkit's.
    folder = ask(r"#\$ _HERE_=(.*)", "--dryrun", "-x", "cu", "-c", os.devnull)[0]
    return Toolkit(
        home=Path(folder).resolve().parent,
        version=ask(r"release (\d+\.\d+)", "--version")[0],
        archs=frozenset(map(int, ask(r"compute_(\d+)", "--list-gpu-arch"))),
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
