"""Loads the compiled module, once sure that it was built for this torch."""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

_NAME = f"{__package__}._C"
_REBUILD = "pip install --force-reinstall --no-deps ."


def _build_record() -> dict[str, str | None]:
    spec = importlib.util.find_spec(_NAME)
    if spec is None or spec.origin is None:
        raise ImportError(f"cutlass_ops is not compiled. In its source folder, run: {_REBUILD}")
    record: dict[str, str | None] = json.loads(
        Path(spec.origin).with_name("_build.json").read_text()
    )
    if record["torch"] != str(torch.__version__):
        raise ImportError(
            f"cutlass_ops was built with torch {record['torch']}, but this is torch "
            f"{torch.__version__}. In its source folder, rebuild with: {_REBUILD}"
        )
    return record


BUILD = _build_record()
native: Any = importlib.import_module(_NAME)
