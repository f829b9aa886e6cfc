"""Reads shapes as people write them: as `64x123x6`, or in a CSV file."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path

from .case import Case, spell_shape
from .files import read_at_most
from .layer_case import LayerCase, fields_of, usual_orders

_SHAPE = re.compile(r"\s*[\d_]+(\s*[x\N{MULTIPLICATION SIGN}*]\s*[\d_]+)+\s*", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_EXTENTS = ("batch", "M", "N", "K")
_MOST_EXTENT = 2**31 - 1
_MOST_MEBIBYTES = 8
_MOST_TITLE_ROWS = 10_000
_DTYPES = {
    "fp16": ("f16", "float16", "half"),
    "bf16": ("bfloat16",),
    "fp32": ("f32", "float32", "float"),
    "tf32": (),
    "tf32x3": (),
    "fp64": ("f64", "float64", "double"),
}
_ORDERS = {"row": ("r", "rowmajor"), "col": ("c", "column", "colmajor", "columnmajor")}
_CS = {"none": ("no", "false", "0"), "full": ("yes", "true", "1")}
_COLUMNS = {
    **dict.fromkeys(("m", "n", "k", "shape", "name", "group", "c"), ()),
    "batch": ("batches", "batchsize"),
    "dtype": ("type", "datatype"),
    "out": ("outdtype", "outputdtype"),
    "a": ("alayout", "layouta"),
    "b": ("blayout", "layoutb"),
}
DEFAULTS = {"dtype": "bf16", "a": "row", "b": "row", "c": "none"}


def cases_from(
    sources: Iterable[str | Path],
    defaults: Mapping[str, str],
    kind: str = "plain",
    activation: str | None = None,
    backward: bool = False,
) -> list[Case]:
    """Each source is a shape or a file. `defaults` fills the columns that it lacks."""
    if fields := fields_of(kind, activation, backward):
        plain = cases_from(sources, {**usual_orders(fields), **defaults})
        return [LayerCase(**vars(case) | fields) for case in plain]
    cases = []
    for source in sources:
        if isinstance(source, str) and is_shape(source):
            cases.append(_case({**DEFAULTS, **defaults, "shape": source}))
        elif Path(source).exists() and not Path(source).is_dir():
            data = read_at_most(Path(source), _MOST_MEBIBYTES, "shapes")
            cases += read_table(data, str(source), defaults)
        else:
            raise ValueError(f"{source} is neither a shape such as 64x123x6 nor a file")
    return cases


def is_shape(text: str) -> bool:
    return _SHAPE.fullmatch(text) is not None


def dtype_named(text: str) -> str:
    return _choice("dtype", text.lower().removeprefix("torch."), _DTYPES)


def read_table(data: bytes, file_name: str, defaults: Mapping[str, str]) -> list[Case]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file_name} is not UTF-8 text, from byte {error.start} on. Save it as UTF-8, which "
            'spreadsheets call "CSV UTF-8".'
        ) from None
    rows, header = _after_header(text, file_name)
    if rows and any(map(_TOTAL.fullmatch, rows[-1][1])):
        rows.pop()
    cases = []
    for line, cells in rows:
        try:
            if any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            given = {key: cell for key, cell in zip(header, cells, strict=False) if key and cell}
            cases.append(_case({**DEFAULTS, **defaults, **given}))
        except ValueError as error:
            raise ValueError(f"{file_name}, line {line}: {error}") from None
    if not cases:
        raise ValueError(f"{file_name} has a header and no shapes")
    return cases


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each line is read alone, so that a stray quote cannot swallow the lines after it."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.isspace():
            continue
        line = line.strip("\n").replace("\0", "")[: csv.field_size_limit()]
        cells = [
            cell.strip()
            for row in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            for cell in row
        ]
        is_comment = line.startswith("# ") or (line.startswith("#") and len(cells) == 1)
        if any(cells) and not is_comment:
            yield number, cells


def _after_header(text: str, file_name: str) -> tuple[list[tuple[int, list[str]]], list[str]]:
    """The header is the first row that names the extents, by the delimiter that finds most."""
    found: list[tuple[list[tuple[int, list[str]]], list[str], int]] = []
    for delimiter in ",;\t":
        rows = _rows(text, delimiter)
        for line, cells in islice(rows, _MOST_TITLE_ROWS):
            header = [_named(cell, _COLUMNS) or "" for cell in cells]
            if {"m", "n", "k"} <= set(header) or "shape" in header:
                found.append((list(rows), header, line))
    if not found:
        raise ValueError(f"{file_name} has no header row with the columns M, N and K, or shape")
    body, header, line = max(found, key=lambda table: sum(map(bool, table[1])))
    for key in filter(None, header):
        if header.count(key) > 1:
            raise ValueError(f"{file_name}, line {line}: the column {key} is there twice")
    return body, header


def _case(cells: Mapping[str, str]) -> Case:
    batch, m, n, k = _extents(cells)
    dtype = dtype_named(cells["dtype"])
    own = "fp32" if dtype.startswith("tf32") else dtype
    out = dtype_named(cells.get("out", own))
    if out != own and (out, dtype[-2:]) != ("fp32", "16"):
        raise ValueError(f"{dtype} operands cannot give a result of {out}")
    a, b = (_choice(name, cells[name], _ORDERS) for name in "ab")
    name = cells.get("name") or spell_shape(batch, m, n, k)
    c = _choice("c", cells["c"], _CS)
    return Case(cells.get("group", "given"), name, dtype, out, batch, m, n, k, a, b, c)


def _extents(cells: Mapping[str, str]) -> list[int]:
    """Batch, M, N and K, from their own columns or from `shape`. Where both speak, they agree."""
    given = {name: cells[name.lower()] for name in _EXTENTS if name.lower() in cells}
    shape = cells.get("shape", "")
    parts = re.findall(r"[\d_]+", shape) if is_shape(shape) else []
    if len(parts) in (3, 4):
        for name, part in zip(_EXTENTS[-len(parts) :], parts, strict=True):
            if _extent(name, given.setdefault(name, part)) != _extent(name, part):
                raise ValueError(
                    f"the columns {name} and shape conflict: {name} is {given[name]}, "
                    f"but it is {part} in {shape!r}"
                )
    # Beside M, N and K, any other text under that heading is a label.
    elif shape and not given.keys() - {"batch"}:
        raise ValueError(f"{shape!r} is not of the form MxNxK or BATCHxMxNxK")
    return [_extent(name, given.get(name, "1" if name == "batch" else "")) for name in _EXTENTS]


def _extent(name: str, text: str) -> int:
    # Spreadsheets add a zero fraction, group the thousands, or use an exponent.
    value: int | Decimal = 0
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(
            f"{name} is {text!r}, which may be a fraction or thousands; write it plainly"
        )
    if match := re.fullmatch(r"([1-9]\d{0,2}(?:[,.'_\s]\d{3})+|\d{1,20})(?:[.,]0{1,2})?", text):
        value = int(re.sub(r"\D", "", match[1]))
    elif match := re.fullmatch(r"\d(?:[.,](\d+))?[eE]\+?(\d{1,2})", text):
        if len(match[1] or "") < int(match[2]):
            raise ValueError(f"{name} is {text!r}, which may be rounded; write all its digits")
        value = Decimal(text.replace(",", "."))
    if not 0 < value <= _MOST_EXTENT or value != int(value):
        found = f"not {text!r}" if text else "and is missing"
        raise ValueError(f"{name} must be a whole number from 1 to {_MOST_EXTENT}, {found}")
    return int(value)


def _named(text: str, choices: Mapping[str, tuple[str, ...]]) -> str | None:
    word = re.sub(r"[\s_-]", "", text.lower())
    return next((name for name, others in choices.items() if word in (name, *others)), None)


def _choice(what: str, text: str, choices: Mapping[str, tuple[str, ...]]) -> str:
    if name := _named(text, choices):
        return name
    raise ValueError(f"{what} must be one of {', '.join(choices)}, not {text!r}")
