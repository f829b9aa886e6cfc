"""Times the plans of each shape on this GPU, and saves the winners."""

import argparse
from dataclasses import asdict
from pathlib import Path

from .._planning.tune import tune_each
from .common import add_json, add_layer_product, add_shapes, cases_of, say, say_json, say_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)
    add_layer_product(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tuning.json"),
        metavar="FILE",
        help="the file to create or add to (default: tuning.json)",
    )
    parser.add_argument(
        "--budget-s",
        type=float,
        metavar="SECONDS",
        help="about how long to take; the slowest shapes go first (default: no limit)",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    cases = cases_of(arguments)
    results = tune_each(cases, arguments.output, True, arguments.budget_s)
    if arguments.json:
        say_json([asdict(result) for _, result in results])
        return 0
    say_table(
        ["shape", "dtype", "before us", "tuned us", "plan"],
        (
            [case.shape, case.dtype, f"{result.before_us:.1f}", f"{result.us:.1f}", result.plan]
            for case, result in results
        ),
    )
    say(f"\nTo use these plans: cutlass_ops.load_tuning({str(arguments.output)!r})")
    return 0
