"""Prints what a bug report needs."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from .. import __version__, kernels
from .._native import BUILD, native
from .common import add_json, say, say_json

add_arguments = add_json


def run(arguments: argparse.Namespace) -> int:
    menu = kernels()
    facts: dict[str, Any] = {
        "cutlass_ops": __version__,
        "location": str(Path(native.__file__).parent),
        "kernels": f"{sum(kernel.built for kernel in menu)} built of {len(menu)}",
        "built for": BUILD["targets"] or "the CPU only",
        "built with nvcc": BUILD["cuda"],
        "CUTLASS": BUILD["cutlass"],
        "torch": str(torch.__version__),
        "torch's CUDA": torch.version.cuda,
        "float32 precision": torch.backends.cuda.matmul.fp32_precision,
        "Python": sys.version.split()[0],
        "system": platform.platform(),
        "driver": _driver(),
        "GPUs": [_gpu(index) for index in range(torch.cuda.device_count())],
        "environment": [
            f"{name}={value}"
            for name, value in sorted(os.environ.items())
            if name.startswith(
                ("CUDA_", "CUTLASS_OPS_", "NVIDIA_TF32_", "TORCH_CUDA_", "PYTORCH_CUDA_")
            )
        ],
    }
    if arguments.json:
        say_json({name.lower().replace("'s", "").replace(" ", "_"): v for name, v in facts.items()})
        return 0
    for name, value in facts.items():
        lines = (value if isinstance(value, list) else [value]) or [None]
        for number, line in enumerate(lines):
            say(f"{'' if number else name:19}{line or 'none'}")
    return 0


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}: sm{gpu.major}{gpu.minor}, {size}"


def _driver() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None
