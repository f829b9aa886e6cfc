"""Reads the files that users give."""

from pathlib import Path


def read_at_most(path: Path, mebibytes: int, kind: str) -> bytes:
    """Asks for no size first, since a pipe or a device has none."""
    with path.open("rb") as file:
        data = file.read((mebibytes << 20) + 1)
    if len(data) > mebibytes << 20:
        raise ValueError(f"{path} is too large: a {kind} file may hold up to {mebibytes} MiB")
    return data
