"""Shows the plan for each shape, and why. Needs no GPU."""

import argparse
from dataclasses import asdict

from .._planning.explain import explain
from .._planning.tuning import load_tuning
from .common import add_json, add_layer_product, add_shapes, cases_of, say, say_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shapes(parser)
    add_layer_product(parser)
    add = parser.add_argument
    add("--arch", type=int, help="as in 80 for an A100 (default: this GPU, or else an H100)")
    add("--kernel", metavar="NAME", help="force a kernel")
    add("--split-k", type=int, metavar="N", help="force the number of K slices")
    add("--tuning", metavar="FILE", help="load a tuning file first")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    cases = cases_of(arguments)
    if arguments.tuning and arguments.arch:
        raise ValueError("--tuning applies to a real GPU, so it cannot go with --arch")
    if arguments.tuning:
        load_tuning(arguments.tuning)
    forced = {"arch": arguments.arch, "kernel": arguments.kernel, "split_k": arguments.split_k}
    explained = []
    for case in cases:
        with case.precision():
            explained.append((case, explain(**case.arguments("meta") | forced)))
    if arguments.json:
        say_json([{"problem": asdict(case), **asdict(plan)} for case, plan in explained])
    else:
        say("\n\n".join(f"problem    {case}\n{plan}" for case, plan in explained))
    return 0
