"""Finds the torch that the package will run with, from inside an isolated build."""

import importlib.metadata
import importlib.util
import re
import site
import sys

from . import BuildError, uv

_OLDEST = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*_OLDEST)


def find_users_torch() -> bool:
    """Makes it importable. A second torch, installed for the build, could have another ABI."""
    if importlib.util.find_spec("torch") is None:
        for folder in uv.target_folders() if uv.runs_this_build() else _hidden_folders():
            site.addsitedir(folder)
    return importlib.util.find_spec("torch") is not None


def exact_torch() -> str:
    """The requirement of a wheel, whose compiled module suits no other version."""
    version = importlib.metadata.version("torch")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise BuildError(f"this is torch {version}. Run `pip install '{ANY_TORCH}'` first.")
    return f"torch=={version}"


def _hidden_folders() -> list[str]:
    """From pip, in Python's own order: the virtual environment's, the user's, the system's."""
    folders = site.getsitepackages([sys.prefix]) if sys.prefix != sys.base_prefix else []
    if sys.base_prefix in site.PREFIXES:
        folders += [site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])]
    return folders
