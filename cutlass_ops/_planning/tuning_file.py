"""Reads and writes tuning files. docs/tuning.md gives the format."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from .._measure.files import read_at_most
from .._ops.activations import ACTIVATIONS
from .._ops.call import Precision

Entry = dict[str, Any]

FORMAT, VERSION = "cutlass_ops tuning", 2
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
_DTYPE = _one_of("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "int8", "int32")
_FORM = _one_of("row", "col", "row-unaligned", "col-unaligned", "strided")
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
    "epilogue": _TEXT,
    "activation": _one_of(*ACTIVATIONS, "tanh"),
    "groups": _one_of("m", "k"),
    "segments": _TEXT,
    "a_scale": _TEXT,
    "b_scale": _TEXT,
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
_DEFAULTS: Entry = {
    "epilogue": "linear",
    **dict.fromkeys(("activation", "groups", "segments", "a_scale", "b_scale"), ""),
    "fused": False,
    "m_range": None,
    "torch_wins": False,
}
"""Of the fields that an entry may leave out."""
_LISTS_OF_VERSION_1 = {
    "entries": (),
    "fused_entries": ("activation", "backward", "fused"),
    "range_entries": ("m_range", "torch_wins"),
}
"""With the fields that each has besides those of a plain product."""


def read(path: Path) -> dict[str, Any]:
    """All of it, in the present version, with any fields that this release does not know."""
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
    if version == 1:
        return _from_version_1(document, path)
    for place, entry in _entries_in(document, "entries", path):
        _check(
            entry,
            [name for name in _DEFAULTS if entry.get(name, _DEFAULTS[name]) != _DEFAULTS[name]],
            place,
        )
    return document


def _from_version_1(document: dict[str, Any], path: Path) -> dict[str, Any]:
    entries = []
    for title, fields in _LISTS_OF_VERSION_1.items():
        for place, entry in _entries_in({title: [] if fields else None} | document, title, path):
            _check(entry, fields, place)
            own = {
                name: value
                for name, value in entry.items()
                if name in fields or name not in _DEFAULTS
            }
            if "backward" in fields:
                own["epilogue"] = "dactivate" if own.pop("backward") else "activate"
            entries.append(own)
        document.pop(title, None)
    return document | {"version": VERSION, "entries": entries}


def _entries_in(document: dict[str, Any], title: str, path: Path) -> Iterator[tuple[str, Entry]]:
    """Each after the start of a message about it."""
    if not isinstance(document.get(title), list):
        raise ValueError(f"{path} is damaged: it has no list of {title}")
    for number, entry in enumerate(document[title], 1):
        place = f"{title.replace('entries', 'entry')} {number}".replace("_", " ")
        yield f"{path} is damaged: in {place}", entry if isinstance(entry, dict) else {}


def _check(entry: Entry, optional: Sequence[str], place: str) -> None:
    """The fields that it must have, and those of the `optional` ones."""
    rules = {"gpu": _TEXT, **PROBLEM, **REACH, **PLAN}
    for name in [*(own for own in rules if own not in _DEFAULTS), *optional]:
        accepts, wanted = rules.get(name, _FLAG)
        if not accepts(entry.get(name)):
            raise ValueError(f"{place}, {name} must be {wanted}")


def read_entries(path: Path) -> list[Entry]:
    """Each with all the fields."""
    return [_DEFAULTS | entry for entry in read(path)["entries"]]


def key_of(entry: Entry) -> tuple[Any, ...]:
    """A later entry with the same one replaces it."""
    whole = _DEFAULTS | entry
    return *(whole[name] for name in ("gpu", *PROBLEM)), bool(whole["m_range"])


def add(path: Path, entries: list[Entry]) -> None:
    """Keeps all that the file holds, but for entries of the same GPU and problem."""
    with _locked(path.resolve().parent):
        document: dict[str, Any] = (
            read(path) if path.exists() else {"format": FORMAT, "version": VERSION}
        )
        terse = [
            {name: own for name, own in entry.items() if (name, own) not in _DEFAULTS.items()}
            for entry in entries
        ]
        latest = {key_of(entry): entry for entry in [*document.pop("entries", []), *terse]}
        lines = ",\n".join(map(json.dumps, latest.values()))
        text = f'{json.dumps(document)[:-1]}, "entries": [\n{lines}\n]}}\n'
        if len(text) > MOST_MEBIBYTES << 20:
            raise ValueError(f"{path} is full, at {MOST_MEBIBYTES} MiB. Tune into another file.")
        _replace(path.resolve(), text)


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
