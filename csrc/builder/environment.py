"""Finds the torch that the package will run with, from inside pip's isolated build."""

import importlib.util
import site
import sys


def find_users_torch() -> bool:
    """Makes it importable. A second torch, installed for the build, could have another ABI."""
    if importlib.util.find_spec("torch") is None:
        for folder in _hidden_folders():
            site.addsitedir(folder)
    return importlib.util.find_spec("torch") is not None


def _hidden_folders() -> list[str]:
    """In Python's own order: the virtual environment's, the user's, the system's."""
    folders = site.getsitepackages([sys.prefix]) if sys.prefix != sys.base_prefix else []
    if sys.base_prefix in site.PREFIXES:
        folders += [site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])]
    return folders
