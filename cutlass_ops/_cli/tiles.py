"""Checks a tile shape or, without a threadblock, lists the legal ones. Needs no GPU."""

import argparse
import re
from typing import Any

from .. import _tiles, tiles
from .._measure.case import DTYPES, spell_dtype
from .._measure.shapes import dtype_named, is_shape
from .common import add_json, say, say_json, say_table

_OPTIONS = (
    "threadblock", "warp", "instruction", "cluster", "stages", "alignment", "output_alignment",
    "a", "b", "schedule",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", type=int, default=80, help="70, 75, 80, 90 and so on (default: 80)")
    add("--dtype", default="fp16", help="fp16 (the default), bf16, fp32, tf32 or fp64")
    add("--out", metavar="DTYPE", help="fp32 gives a float32 result from 16-bit operands")
    add("--threadblock", type=_shape, metavar="MxNxK")
    add("--warp", type=_shape, metavar="MxNxK", help="without it, 2.x lists those that fit")
    add("--instruction", type=_shape, metavar="MxNxK", help="1x1x1 is SIMT")
    add("--cluster", type=_shape, metavar="MxN", help="for 3.x, which is --arch 90 with no --warp")
    add("--schedule", choices=["pingpong", "cooperative"], help="for 3.x")
    add("--stages", type=int)
    add("--alignment", type=int, help="of a and b, in elements (default: the widest)")
    add("--output-alignment", type=int, help="of the result (default: the widest)")
    add("--a", choices=["row", "col"], help="(default: row)")
    add("--b", choices=["row", "col"], help="(default: col)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    """A shape that is not legal ends with status 1."""
    given: dict[str, Any] = {name: getattr(arguments, name) for name in _OPTIONS}
    given = {name: value for name, value in given.items() if value is not None}
    dtype = dtype_named(arguments.dtype)
    given |= {"arch": arguments.arch, "dtype": DTYPES[dtype]}
    if arguments.out:
        given["output_dtype"] = DTYPES[dtype_named(arguments.out)]
    element = spell_dtype(DTYPES[dtype])
    is_3x = _tiles.is_3x(arguments.arch, element, arguments.warp, arguments.instruction)
    if dtype.startswith("tf32") and not is_3x:
        given.setdefault("instruction", (16, 8, 8))

    if arguments.threadblock and (arguments.warp or is_3x):
        reasons = tiles.check(**given)
        if arguments.json:
            say_json({"legal": not reasons, "reasons": reasons})
        else:
            say("\n- ".join(["Not legal:", *reasons]) if reasons else "Legal.")
        return 1 if reasons else 0

    found = tiles.legal(**given)
    if arguments.json:
        say_json([dict(tile) for tile in found])
    elif found:
        columns = ["threadblock", "schedule" if is_3x else "warp", "instruction", "stages"]
        say_table(columns, ([tile[name] for name in columns] for tile in found))
    else:
        say("No shape is legal with these options. Give a --threadblock and a --warp to see why.")
    return 0 if found else 1


def _shape(text: str) -> tuple[int, ...]:
    if not is_shape(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 128x128x32")
    return tuple(map(int, re.findall(r"[\d_]+", text)))
