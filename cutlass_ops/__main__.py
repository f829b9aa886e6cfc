"""The command line: `python -m cutlass_ops`."""

import argparse
import sys
from collections.abc import Sequence

from ._bench import command as bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cutlass_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "time gemm against torch, and check each result"
    bench.add_arguments(commands.add_parser("bench", help=summary, description=summary))
    return bench.run(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
