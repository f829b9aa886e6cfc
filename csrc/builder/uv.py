"""Finds the environment that uv installs into, of which it tells a build nothing."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from . import BuildError

_DESCRIBE = "import json, sys; print(json.dumps([sys.implementation.cache_tag, sys.path]))"


def runs_this_build() -> bool:
    # realpath, unlike resolve(), passes over a link that cannot be read.
    return Path(os.path.realpath(_parent("exe"))).name == "uv"


def target_folders() -> list[str]:
    """Where that environment imports from. uv is asked again, as the user asked it."""
    environment = dict(word.split("=", 1) for word in _words("environ") if "=" in word)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", default=environment.get("UV_PYTHON"))
    parser.add_argument("--system", action="store_true")
    given, _ = parser.parse_known_args(_words("cmdline")[1:])

    def output(*command: str | Path) -> str:
        return subprocess.check_output(command, env=environment, cwd=_parent("cwd"), text=True)

    request = [*["--system"] * given.system, *filter(None, [given.python])]
    try:
        found = output(_parent("exe"), "python", "find", "--no-project", "--no-config", *request)
        kind, folders = json.loads(output(found.strip(), "-c", _DESCRIBE).splitlines()[-1])
    except (OSError, ValueError, subprocess.CalledProcessError):
        kind = None
    if kind != sys.implementation.cache_tag:
        raise BuildError(
            "uv builds in an environment of its own, and the one that it installs into was not "
            "found. There, run: uv pip install torch pip 'setuptools>=77' ninja && "
            "uv pip install --no-build-isolation ."
        )
    return [folder for folder in folders if folder and folder not in sys.path]


def _parent(name: str) -> Path:
    return Path("/proc", str(os.getppid()), name)


def _words(name: str) -> list[str]:
    return os.fsdecode(_parent(name).read_bytes()).split("\0")[:-1]
