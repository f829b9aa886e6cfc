"""The setuptools extension and the command that builds it."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from menu import generate
from menu.rows import MENU

from . import ROOT, headers, kernels, say, targets, toolkit

_NAME = "cutlass_ops._C"
_GENERATED = Path("build/generated")
_KERNELS = ROOT / "build/kernels"
_PATTERN = os.environ.get("CUTLASS_OPS_KERNELS", "")
_CUDA = None if _PATTERN == "none" else torch.version.cuda


def extension() -> Extension:
    """What is known without a toolkit, which an sdist or a look at the metadata does not need."""
    return Extension(_NAME, _glob("core/**/*.cpp"))


class Build(cpp_extension.BuildExtension):
    """Generates the menu, compiles its kernels, and links them with the binding."""

    build_temp: str

    def run(self) -> None:
        os.environ["MAX_JOBS"] = str(kernels.job_count())
        os.environ.update(toolkit.host_compiler_variables(ROOT / "build"))
        super().run()
        package = Path(self.get_ext_fullpath(_NAME)).parent
        shipped = headers.ship(package / "_cutlass", required=bool(_CUDA))
        record = {"torch": str(torch.__version__), "cutlass": shipped, **self._record}
        (package / "_build.json").write_text(json.dumps(record))

    def build_extensions(self) -> None:
        (placeholder,) = self.extensions
        # In place, since setuptools has already noted its own fields on this object.
        vars(placeholder).update(vars(self._with_kernels(_CUDA) if _CUDA else self._cpu_only()))
        # Each torch needs its own objects, and setuptools would not notice the change.
        self.build_temp = os.path.join(self.build_temp, f"torch-{torch.__version__}")
        self.force = True
        super().build_extensions()
        self._write_commands()

    def _write_commands(self) -> None:
        """For editors. The binding's folder may be temporary, but its paths are absolute."""
        if not self.use_ninja:
            return
        listed = subprocess.check_output(["ninja", "-C", self.build_temp, "-t", "compdb"])
        commands = [entry | {"directory": str(ROOT)} for entry in json.loads(listed)]
        if _CUDA:
            commands += json.loads((_KERNELS / kernels.COMMANDS).read_text())
        kernels.write_if_changed(ROOT / "build" / kernels.COMMANDS, json.dumps(commands, indent=1))

    def _cpu_only(self) -> Extension:
        why = "CUTLASS_OPS_KERNELS=none" if torch.version.cuda else "this torch has no CUDA"
        say(f"building for the CPU only, with no kernels: {why}")
        self._record: dict[str, str | None] = {"cuda": None, "targets": None}
        table = _generated("table.cpp", generate.table(MENU, [], [], []))
        built: Extension = cpp_extension.CppExtension(
            _NAME, [*_binding("cpu/no_cuda.cpp"), *extension().sources, table], **_host_options()
        )
        return built

    def _with_kernels(self, torch_cuda: str) -> Extension:
        cuda = toolkit.find(torch_cuda)
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        visible = [10 * major + minor for major, minor in capabilities]
        chosen = targets.choose(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), visible, cuda.archs)
        self._record = {"cuda": cuda.version, "targets": str(chosen)}
        rows = kernels.chosen_rows(_PATTERN, chosen)
        cuda.check_host_compiler(shlex.split(cpp_extension.get_cxx_compiler()))
        objects = kernels.build(rows, chosen, cuda, _KERNELS)

        table = generate.table(MENU, rows, chosen.archs, chosen.ptx)
        sources = [
            *_binding("cuda/*.cpp"),
            *extension().sources,
            *_glob("kernels/**/*.cpp"),
            _generated("table.cpp", table),
            _generated("launchers.cpp", generate.launchers(MENU, rows)),
        ]
        # Not a CUDAExtension, which guesses the toolkit's folders from the path of nvcc.
        built: Extension = cpp_extension.CppExtension(
            _NAME,
            sources,
            extra_objects=[*map(str, objects), str(cuda.runtime)],
            libraries=["c10_cuda", "torch_cuda"],
            **_host_options(*cuda.include_folders),
        )
        return built


def _host_options(*include_folders: Path) -> dict[str, list[str]]:
    return {
        "include_dirs": [str(folder) for folder in (ROOT / "csrc", *include_folders)],
        "extra_compile_args": ["-O2", "-g0", "-fvisibility=hidden"],
        # libtorch_cuda exports CUTLASS symbols of its own, which must never stand in for ours.
        "extra_link_args": [
            f"-Wl,--version-script={ROOT / 'csrc/binding/exports.map'}",
            "-Wl,--as-needed",
        ],
    }


def _binding(backend: str) -> list[str]:
    """A few files that include the others, since most of the time goes into torch's headers."""
    units = {name: [f"{name}/*.cpp"] for name in ("python", "routing")}
    units["ops"] = ["ops/*.cpp", "layers/*.cpp"]
    units["call"] = ["call/*.cpp", "cpu/gemm.cpp", backend]
    sources = []
    for name, patterns in units.items():
        paths = (Path(path) for own in patterns for path in _glob(f"binding/{own}"))
        text = "".join(f'#include "{path.relative_to("csrc")}"\n' for path in paths)
        sources.append(_generated(f"binding_{name}.cpp", text))
    return sources


def _glob(pattern: str) -> list[str]:
    return [str(path.relative_to(ROOT)) for path in sorted((ROOT / "csrc").glob(pattern))]


def _generated(name: str, text: str) -> str:
    kernels.write_if_changed(ROOT / _GENERATED / name, text)
    return str(_GENERATED / name)
