"""Prints the nvcc flags for CUTLASS and BlockGemm: nvcc $(python -m cutlass_ops flags) my.cu"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .._native import native
from .common import add_json, integer, say, say_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=integer(10, 999),
        nargs="+",
        help="as in 80 or 90 (default: the visible GPUs or, with none, 80 and 90)",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    archs = arguments.arch or [10 * major + minor for major, minor in capabilities] or [80, 90]
    flags = compiler_flags(archs)
    if arguments.json:
        say_json(flags)
        return 0
    if any(" " in flag for flag in flags):
        say("flags: the shell will split a path that has spaces; use --json", sys.stderr)
    say(" ".join(flags))
    return 0


def compiler_flags(archs: Sequence[int]) -> list[str]:
    cutlass = Path(native.__file__).with_name("_cutlass")
    if not (cutlass / "cutlass/cutlass.h").is_file():
        raise RuntimeError("this build has no CUTLASS headers; reinstall where pip can fetch them")
    flags = ["-std=c++17", "--expt-relaxed-constexpr"]
    flags += [f"-I{Path(__file__).resolve().parents[1] / 'include'}", f"-I{cutlass}"]
    # wgmma needs sm_90a, and a device-side assert makes ptxas serialize it.
    names = [f"{arch}a" if arch == 90 else str(arch) for arch in sorted(set(archs))]
    flags += [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    portable = [name for name in names if name.isdigit()][-1:]
    return [*flags, *(f"-gencode=arch=compute_{n},code=compute_{n}" for n in portable), "-DNDEBUG"]
