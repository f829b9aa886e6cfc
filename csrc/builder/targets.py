"""Decides which GPUs to compile for, and what that means for each row."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from menu.row import SLICED, Row

from . import BuildError, say

HOPPER = 90
_OLDEST = 70
_DEFAULT = "7.5 8.0 9.0+PTX"
_NAMED = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


@dataclass(frozen=True)
class Targets:
    archs: tuple[int, ...]
    ptx: tuple[int, ...]
    """Those that also keep their PTX, which newer GPUs compile when they load it."""

    def __str__(self) -> str:
        return " ".join(f"{arch / 10}{'+PTX' * (arch in self.ptx)}" for arch in self.archs)

    def serving(self, row: Row) -> list[int]:
        if row.arch == HOPPER:
            return [arch for arch in self.archs if arch == HOPPER]
        return [arch for arch in self.archs if arch >= row.arch]

    def flags(self, row: Row) -> list[str]:
        if row.uses_wgmma:
            # Compiled for plain sm_90, such a kernel returns without writing its result.
            return ["-gencode=arch=compute_90a,code=sm_90a", "-DCUTLASS_ENABLE_GDC_FOR_SM90"]
        archs = self.serving(row)
        # Our own kernels copy asynchronously from sm80 on, which older PTX cannot express.
        if not row.layouts or row.family is SLICED or row.arch == HOPPER:
            return self.flags_for(archs)
        # Most of a CUTLASS kernel's compile time goes into its PTX, so all targets share one.
        codes = [f"sm_{arch}" for arch in archs]
        if set(self.ptx) & set(archs):
            codes.append(f"compute_{archs[0]}")
        return [f"-gencode=arch=compute_{archs[0]},code={code}" for code in codes]

    def flags_for(self, archs: Sequence[int]) -> list[str]:
        codes = [(arch, "sm") for arch in archs]
        codes += [(arch, "compute") for arch in archs if arch in self.ptx]
        return [f"-gencode=arch=compute_{arch},code={kind}_{arch}" for arch, kind in codes]


def choose(arch_list: str, visible: Sequence[int], supported: Collection[int]) -> Targets:
    """From TORCH_CUDA_ARCH_LIST, or else the visible GPUs, or else the default list."""
    if arch_list.strip() in ("", "native"):
        # A GPU newer than the toolkit runs the PTX of the newest target that the toolkit has.
        newest = max(supported)
        spelled = (f"{min(arch, newest) / 10}{'+PTX' * (arch > newest)}" for arch in visible)
        arch_list = " ".join(spelled) or _DEFAULT
    words = " ".join(map(_numbers_of, re.split(r"[;,\s]+", arch_list))).split()

    archs, ptx = set(), set()
    for word in words:
        match = re.fullmatch(r"([0-9]{1,3})\.([0-9])[af]?(\+PTX)*", word)
        if not match:
            raise BuildError(
                f"{word!r} in TORCH_CUDA_ARCH_LIST is not of the form 9.0, 8.0+PTX or Hopper"
            )
        arch = int(match[1] + match[2])
        if arch < _OLDEST:
            say(f"skipping sm_{arch}: the oldest supported GPU is sm_{_OLDEST}")
        elif arch not in supported:
            advice = "; it needs nvcc 12" if arch < min(supported) else ""
            say(f"skipping sm_{arch}: this nvcc has no such target{advice}")
        else:
            archs.add(arch)
            if match[3]:
                ptx.add(arch)
    if not archs:
        raise BuildError(f"none of the targets {arch_list!r} can be built")
    return Targets(tuple(sorted(archs)), tuple(sorted(ptx)))


def _numbers_of(word: str) -> str:
    name = word.removesuffix("+PTX")
    return _NAMED.get(name, name) + word[len(name) :]
