"""The setuptools build backend, asking only for the build requirements that are missing.

It has this folder to itself: pip lets anything beside it hide an installed package of that name, as
`csrc/kernels` would hide Hugging Face's `kernels`, which setuptools loads as a plugin.
"""

import sys
from pathlib import Path
from typing import Any

from setuptools.build_meta import (  # noqa: F401
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from builder import headers
from builder.environment import ANY_TORCH, find_users_torch


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    missing = [] if find_users_torch() else [ANY_TORCH]
    return missing if headers.in_submodule() else [*missing, headers.PACKAGE]


get_requires_for_build_editable = get_requires_for_build_wheel
