"""Libraries that only some modes need."""

import importlib
from typing import Any


def needed(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SystemExit(f"bench: this needs {package}. Run `pip install {package}`.") from None
