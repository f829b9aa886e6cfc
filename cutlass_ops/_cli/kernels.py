"""Lists the menu."""

import argparse
from dataclasses import asdict

from .._case import DTYPES
from .._planning.menu import kernels
from .._shapes import dtype_named
from .common import add_json, say_json, say_table

_COLUMNS = ("name", "dtype", "layouts", "tile", "stages", "alignment", "fuses", "built")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="only names that hold each word")
    parser.add_argument("--dtype", help="only kernels for this dtype")
    parser.add_argument("--arch", type=int, help="only kernels of this architecture, as in 80")
    parser.add_argument("--built", action="store_true", help="only kernels of this build")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    dtype = arguments.dtype and DTYPES[dtype_named(arguments.dtype)]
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
