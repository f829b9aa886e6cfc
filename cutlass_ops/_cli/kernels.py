"""Lists the menu."""

import argparse
from dataclasses import asdict

import torch

from .._measure.case import DTYPES
from .._measure.shapes import dtype_named
from .._planning.menu import kernels
from .common import add_json, say_json, say_table

_COLUMNS = ("name", "dtype", "layouts", "tile", "stages", "alignment", "fuses", "built")
_NARROW = dict.fromkeys(
    ("fp8", "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"), torch.float8_e4m3fn
)
_NARROW["int8"] = torch.int8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="only names that hold each word")
    parser.add_argument("--dtype", help="only kernels for this dtype")
    parser.add_argument("--arch", type=int, help="only kernels of this architecture, as in 80")
    parser.add_argument("--built", action="store_true", help="only kernels of this build")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    name = (arguments.dtype or "").lower().removeprefix("torch.")
    dtype = (_NARROW.get(name) or DTYPES[dtype_named(name)]) if name else None
    rows = [
        asdict(kernel)
        for kernel in kernels()
        if all(word.lower() in kernel.name for word in arguments.words)
        if dtype in (None, kernel.dtype) and arguments.arch in (None, kernel.arch)
        if kernel.built or not arguments.built
    ]
    if arguments.json:
        say_json(rows)
    else:
        say_table(_COLUMNS, ([row[name] for name in _COLUMNS] for row in rows))
    return 0
