"""The command line: `python -m cutlass_ops`."""

import argparse
import sys
from collections.abc import Sequence

from ._cli import bench, explain, flags, info, kernels, tiles, tune

_COMMANDS = (info, kernels, explain, tiles, tune, bench, flags)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m cutlass_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, RuntimeError, OSError) as error:
        message = str(error).removeprefix(f"{arguments.command}: ")
        raise SystemExit(f"{arguments.command}: {message}") from None
    except KeyboardInterrupt:
        return 130
    return status


if __name__ == "__main__":
    sys.exit(main())
