"""Finds the row that stands in for a name which has left the menu."""

import re
from collections.abc import Sequence
from math import log2

from .row import Row

_NAME = re.compile(r"sm(\d+)_(\w+?)_([a-z]\w*?)(?:_(\d+x\d+x\d+)\w*?)?(?:_([rc]{2}))?")


def successor(name: str, rows: Sequence[Row]) -> Row:
    """Of the same GPUs and math. It keeps the layouts if it can, then the kind, then the tile."""
    match = _NAME.fullmatch(name)
    assert match, name
    arch, math, kind, tile, layouts = match.groups()
    sides = [int(side) for side in (tile or "1x1x1").split("x")]

    def distance(row: Row) -> tuple[bool, bool, float]:
        apart = sum(abs(log2(own / side)) for own, side in zip(row.tile, sides, strict=True))
        return row.layouts != (layouts or ""), row.kind != kind, apart

    alike = (row for row in rows if (row.arch, row.math, row.variant) == (int(arch), math, ""))
    return min(alike, key=distance)
