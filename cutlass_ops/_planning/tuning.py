"""Makes `gemm` and the layers follow a tuning file."""

import os
import threading
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .._native import BUILD, native
from . import tuning_file
from .menu import kernels, nearest

_lock = threading.Lock()
_loaded: dict[int, dict[tuple[Any, ...], tuning_file.Entry]] = {}


def load_tuning(path: str | os.PathLike[str]) -> int:
    """From now on, `gemm` runs the plans of a file that `tune` wrote. Returns how many it took.

    They add to those loaded before. A kernel that this build lacks gives its entries to the nearest
    one. Entries for another GPU, or with no such stand-in, are skipped with one warning. A damaged
    file raises ValueError, and changes nothing.
    """
    entries = tuning_file.read_entries(Path(path))
    gpus, built = _gpu_names(), [row for row in kernels() if row.built]
    stand_ins = {name: nearest(name, built) for name in {entry["kernel"] for entry in entries}}
    skipped: Counter[str] = Counter()
    with _lock:
        for entry in entries:
            row = stand_ins[entry["kernel"]]
            slots = [slot for slot, name in gpus.items() if name == entry["gpu"]]
            if not slots:
                skipped[f"for another GPU ({entry['gpu']})"] += 1
            elif row is None:
                skipped["for a kernel that is like none of this build"] += 1
            else:
                for slot in slots:
                    _loaded.setdefault(slot, {})[tuning_file.key_of(entry)] = entry | {
                        "kernel": row.name
                    }
        native.set_tuning({slot: list(own.values()) for slot, own in _loaded.items()})
    if skipped:
        reasons = ", ".join(f"{count} {reason}" for reason, count in skipped.items())
        warnings.warn(
            f"{path}: skipped {skipped.total()} of {len(entries)} entries: {reasons}. "
            "Run tune again for those shapes.",
            stacklevel=2,
        )
    return len(entries) - skipped.total()


def unload_tuning() -> None:
    """Returns every shape to the cost model's choice."""
    with _lock:
        _loaded.clear()
        native.set_tuning({})


def _gpu_names() -> dict[int, str]:
    count = torch.cuda.device_count() if BUILD["cuda"] else 0
    return {index: torch.cuda.get_device_name(index) for index in range(count)}
