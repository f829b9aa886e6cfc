"""What the commands share: shapes in, and tables or JSON out."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

from .._measure.case import Case
from .._measure.layer_case import KINDS
from .._measure.shapes import cases_from
from .._ops.activations import ACTIVATIONS


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def integer(least: int, most: int) -> Callable[[str], int]:
    """The type of a flag."""

    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, not {text}")
        return int(text)

    return whole_number


def add_shapes(parser: argparse.ArgumentParser, required: bool = True) -> None:
    add = parser.add_argument
    add(
        "shapes",
        nargs="+" if required else "*",
        metavar="SHAPE",
        help="MxNxK, BATCHxMxNxK, or a CSV file with the columns M, N and K, and optionally batch, "
        "dtype, out, a, b and c",
    )
    add("--dtype", help="fp16, bf16 (the default), fp32, tf32, tf32x3 or fp64")
    add("--out", metavar="DTYPE", help="fp32 gives a float32 result from 16-bit operands")
    for name in "ab":
        add(f"--{name}", metavar="ORDER", help=f"how {name} lies: row (the default) or col")
    add("--c", action="store_const", const="full", help="add a whole matrix c")


def add_layer_product(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kind", choices=KINDS, default="plain", help="of product; with groups, BATCH counts them")
    add("--activation", choices=ACTIVATIONS, help="a layer's product, with a bias and b as col")
    add("--backward", action="store_true", help="the product that takes its derivative instead")


def cases_of(arguments: argparse.Namespace) -> list[Case]:
    given = {name: getattr(arguments, name) for name in ("dtype", "out", "a", "b", "c")}
    defaults = {name: value for name, value in given.items() if value}
    product = {
        name: own
        for name, own in vars(arguments).items()
        if name in ("kind", "activation", "backward")
    }
    return cases_from(arguments.shapes, defaults, **product)


def say(text: str, stream: TextIO | None = None) -> None:
    """Carries on when the reader has gone, as `head` does, so that files are still written."""
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=1, default=_cell))


def say_table(heading: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    lines = [list(heading), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ("x" if isinstance(value[0], int) else " ").join(map(str, value))
    return "-" if value is None else str(value).removeprefix("torch.")
