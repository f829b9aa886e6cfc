"""The setuptools build backend, asking only for the build requirements that are missing."""

import importlib.util
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from . import headers

TORCH = "torch>=2.11"


def find_users_torch() -> bool:
    """Makes the torch of the target environment importable inside pip's isolated build.

    A second torch installed for the build could be another version, with another ABI.
    """
    packages = sysconfig.get_path("platlib")
    if importlib.util.find_spec("torch") is None and packages not in sys.path:
        sys.path.append(packages)
    return importlib.util.find_spec("torch") is not None


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    missing = [] if find_users_torch() else [TORCH]
    return missing if headers.in_submodule() else [*missing, headers.PACKAGE]


get_requires_for_build_editable = get_requires_for_build_wheel
