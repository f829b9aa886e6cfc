"""Reads and writes tuning files. docs/tuning.md gives the format."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

from .._files import read_at_most
from .._ops.activations import ACTIVATIONS
from .._ops.call import Precision

Entry = dict[str, Any]

FORMAT, VERSION = "cutlass_ops tuning", 1
MOST_MEBIBYTES = 64
"""Room for about 200,000 entries."""
MOST_COUNT = 2**31 - 1


def _is_count(value: object, least: int = 1) -> bool:
    return type(value) is int and least <= value <= MOST_COUNT


def _counts(length: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and len(value) == length and all(map(_is_count, value))


def _one_of(*choices: str) -> tuple[Callable[[Any], bool], str]:
    return (lambda value: value in choices), "one of " + ", ".join(choices)


_TEXT = (lambda value: type(value) is str), "a string"
_FLAG = (lambda value: type(value) is bool), "true or false"
_COUNT = _is_count, "a positive integer"
_DTYPE = _one_of("float16", "bfloat16", "float32", "float64")
_FORM = _one_of("row", "col", "row-unaligned", "col-unaligned", "strided")
# Each in the order of its tuple in the compiled module.
PROBLEM = {
    "dtype": _DTYPE,
    "out_dtype": _DTYPE,
    "precision": _one_of(*get_args(Precision)),
    "batch": ((lambda value: type(value) is int and 0 < value < 2**63), "a positive integer"),
    "m": _COUNT,
    "n": _COUNT,
    "k": _COUNT,
    "a": _FORM,
    "b": _FORM,
    "c": _FLAG,
    "activation": _one_of(*ACTIVATIONS),
    "backward": _FLAG,
}
PLAN = {
    "kernel": _TEXT,
    "swap": _FLAG,
    "tile": (_counts(3), "three positive integers"),
    "matrices": _COUNT,
    "cluster": (_counts(2), "two positive integers"),
    "split_k": _COUNT,
    "stream_k": ((lambda value: _is_count(value, 0)), "an integer from 0"),
    "fused": _FLAG,
}
REACH = {
    "m_range": (
        (lambda value: _counts(2)(value) and value[0] <= value[1]),
        "two positive integers, the least first",
    ),
    "torch_wins": _FLAG,
}
_UNFUSED: Entry = {"activation": "", "backward": False, "fused": False}
_EXACT: Entry = {"m_range": None, "torch_wins": False}
# Each list of entries, with the fields that go without saying in it. A reader that knows only the
# first list keeps the others, and does not take their plans for those of plain products.
_LISTS: dict[str, Entry] = {
    "entries": _UNFUSED | _EXACT,
    "fused_entries": _EXACT,
    "range_entries": _UNFUSED,
}


def read(path: Path) -> dict[str, Any]:
    """The whole document, with any fields that this release does not know."""
    data = read_at_most(path, MOST_MEBIBYTES, "tuning")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{path} is not a tuning file: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if not _is_count(version):
        raise ValueError(f"{path} is damaged: its version is {version!r}")
    if document["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this cutlass_ops reads up to {VERSION}. "
            "Upgrade cutlass_ops."
        )
    for title, implied in _LISTS.items():
        entries = document.get(title, None if title == "entries" else [])
        if not isinstance(entries, list):
            raise ValueError(f"{path} is damaged: it has no list of {title}")
        fields = _without(implied, {"gpu": _TEXT, **PROBLEM, **REACH, **PLAN})
        for number, entry in enumerate(entries, 1):
            for name, (accepts, wanted) in fields.items():
                if not isinstance(entry, dict) or not accepts(entry.get(name)):
                    place = f"{title.replace('entries', 'entry')} {number}".replace("_", " ")
                    raise ValueError(f"{path} is damaged: in {place}, {name} must be {wanted}")
    return document


def read_entries(path: Path) -> list[Entry]:
    """Those of every list, each with all the fields."""
    document = read(path)
    return [
        entry | implied for title, implied in _LISTS.items() for entry in document.get(title, [])
    ]


def add(path: Path, entries: list[Entry]) -> None:
    """Keeps all that the file holds, but for entries of the same GPU and problem."""
    with _locked(path.resolve().parent):
        empty: dict[str, Any] = {"format": FORMAT, "version": VERSION, "entries": []}
        document = read(path) if path.exists() else empty
        for entry in entries:
            title = "fused_entries" if entry.get("activation") else "entries"
            title = "range_entries" if entry.get("m_range") else title
            document.setdefault(title, []).append(_without(_LISTS[title], entry))
        lists = [_spelled(title, document.pop(title)) for title in _LISTS if title in document]
        text = ", ".join([json.dumps(document)[:-1], *lists]) + "}\n"
        if len(text) > MOST_MEBIBYTES << 20:
            raise ValueError(f"{path} is full, at {MOST_MEBIBYTES} MiB. Tune into another file.")
        _replace(path.resolve(), text)


def _without(names: Entry, fields: Entry) -> Entry:
    return {name: value for name, value in fields.items() if name not in names}


def _spelled(title: str, entries: list[Entry]) -> str:
    """With one line for each GPU and problem, which holds its latest entry."""
    key = itemgetter("gpu", *_without(_LISTS[title], PROBLEM))
    lines = ",\n".join(map(json.dumps, {key(entry): entry for entry in entries}.values()))
    return f'"{title}": [\n{lines}\n]'


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Against other processes that tune, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whenever the writer stops."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
