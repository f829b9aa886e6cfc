"""Holds each row that is a CUTLASS kernel to the rules of `cutlass_ops.tiles`."""

import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from .row import CUTLASS_2X, TORCH_NAMES, WGMMA, Row


def faults(rows: Iterable[Row]) -> list[str]:
    return [f"{row.name}: {rule}" for row in rows for rule in broken_rules(row)]


def broken_rules(row: Row) -> list[str]:
    if row.family not in (CUTLASS_2X, WGMMA) or row.is_scaled:
        return []
    a, b = ({"r": "row", "c": "col"}[order] for order in row.layouts)
    given: dict[str, Any] = {"threadblock": row.tile, "instruction": row.instruction}
    if row.family is CUTLASS_2X:
        # The epilogue stages wide sums, four at a time where it can.
        run = 1 if row.kind == "simt" or row.dtype == "f64" else 4
        wide = "float64" if row.dtype == "f64" else "float32"
        given |= {"warp": row.warp or row.tile, "output_alignment": run, "output_dtype": wide}
    elif row.instruction[1] < row.tile[1]:
        # Two warp groups side by side each run the math of a ping-pong tile.
        given["threadblock"] = (row.tile[0], row.instruction[1], row.tile[2])
    else:
        given["schedule"] = "pingpong" if row.kind == "pingpong" else "cooperative"
    # CUTLASS's register-fed main loop of TF32 takes the room for its stages, not their number.
    by_room = row.family is WGMMA and (row.dtype, a) == ("f32", "col")
    options = {
        "stages": None if by_room else max(row.stages, 1),
        "alignment": row.alignment,
        "a": a,
        "b": b,
    }
    config = _rules().complete(arch=row.arch, dtype=TORCH_NAMES[row.dtype], **given, **options)
    return list(_rules().broken_rules(config))


@cache
def _rules() -> Any:
    """Loaded by path, since the package around them cannot be imported before it is built."""
    path = Path(__file__).resolve().parents[2] / "cutlass_ops/_tiles/__init__.py"
    spec = importlib.util.spec_from_file_location("_cutlass_ops_tiles", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
