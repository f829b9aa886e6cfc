"""Finds CUTLASS's headers: in the submodule, or else in NVIDIA's package of the same release."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT, BuildError, say

_NAME, _VERSION = "nvidia-cutlass", "4.2.0.0"
PACKAGE = f"{_NAME}=={_VERSION}"
_SUBMODULE = ROOT / "third_party/cutlass/include"
_IN_PACKAGE = "cutlass_library/source/include"


def in_submodule() -> bool:
    return _holds_cutlass(_SUBMODULE)


def locate() -> Path:
    if in_submodule():
        return _SUBMODULE
    for installed in importlib.metadata.distributions(name=_NAME):
        if installed.version == _VERSION:
            return Path(str(installed.locate_file(_IN_PACKAGE)))
    return _download()


def ship(target: Path, required: bool) -> str | None:
    """Copies the headers into the package, for users' own kernels. Returns their version."""
    try:
        source = locate()
    except BuildError:
        if required:
            raise
        say("going on without CUTLASS's headers, which only `python -m cutlass_ops flags` needs")
        return None
    shutil.copytree(source, target, dirs_exist_ok=True)
    shutil.copy(ROOT / "third_party/CUTLASS-LICENSE.txt", target / "LICENSE.txt")
    return _VERSION.removesuffix(".0")


def _download() -> Path:
    """For builds without isolation, where pip installs no build requirements."""
    folder = ROOT / "build" / f"{_NAME}-{_VERSION}"
    if not _holds_cutlass(folder / _IN_PACKAGE):
        say(f"third_party/cutlass is empty, so the headers come from {PACKAGE}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        if subprocess.run([*pip, "--upgrade", "--target", str(folder), PACKAGE]).returncode:
            raise BuildError(
                f"CUTLASS's headers are missing. Run `pip install --no-deps {PACKAGE}` or "
                "`git submodule update --init --checkout`, then build again."
            )
    return folder / _IN_PACKAGE


def _holds_cutlass(folder: Path) -> bool:
    return (folder / "cutlass/cutlass.h").is_file()
