"""Times plans of random shapes on this GPU, each alone, and adds them to the cost model's data.

    python tools/time_plans.py --count 100 --seed 1

Of each shape it takes the fastest plans, the likeliest, and the best of other kernels. The
benchmark's shapes are left out. fit_costs.py reads the file.
"""

import argparse
import csv
import gzip
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from cutlass_ops._bench import cases
from cutlass_ops._case import Case
from cutlass_ops._planning.search import MOST_INPUTS, Entrant, Search
from cutlass_ops._timing import GRAPH_US

DATA = Path(__file__).with_name("timings.csv.gz")
SHAPE = ("dtype", "out", "batch", "m", "n", "k", "a", "b", "c")
FASTEST, LIKELIEST, OTHER_KERNELS, FINALISTS = 9, 6, 8, 3
SINGLE_RUNS_SECONDS, SLOWEST_TRIED = 0.06, 2.5


def batch_cases(count: int, seed: int) -> Iterator[Case]:
    """The products of layers on few rows, where the edges of tiles matter most."""
    rng = random.Random(seed)
    for case in cases.layer_cases(3 * count, seed)[::3]:
        widths = (rng.choice((1, 1, 2, 3)) * width for width in (case.n, case.k))
        n, k = (min(max(width, 1024), 16384) for width in widths)
        rows = round(12 * 220 ** rng.random())
        yield replace(case, m=rows, n=n, k=k, b=rng.choice(("col", "col", "row")))


DRAWS = {"batches": batch_cases, "layers": cases.layer_cases, "random": cases.random_cases}


def plan_key(plan: dict[str, Any]) -> str:
    numbers = [plan["swap"], *plan["tile"], plan["matrices"], *plan["cluster"]]
    numbers += [plan["split_k"], plan["stream_k"], len(plan["repack"])]
    return " ".join([plan["kernel"], *(str(int(number)) for number in numbers)])


def places_among_their_kernels(entrants: list[Entrant]) -> dict[Entrant, int]:
    seen: Counter[tuple[str, bool]] = Counter()
    places = {}
    for entrant in entrants:
        seen[own := (entrant.fields["kernel"], entrant.fields["swap"])] += 1
        places[entrant] = seen[own]
    return places


def timed_plans(case: Case, sustained: bool) -> Iterator[tuple[str, str, float]]:
    """Each plan's condition, key and microseconds."""
    search = Search(case.rotation(MOST_INPUTS), case.options)
    likeliest = search.entrants[:LIKELIEST]
    limit = SLOWEST_TRIED * likeliest[0].fields["estimated_us"]
    tried = [e for e in search.entrants if e.fields["estimated_us"] <= limit]
    places = places_among_their_kernels(tried)
    search.entrants = sorted(tried, key=lambda e: e.fields["estimated_us"] * places[e] ** 0.15)
    search.keep_plans_for(SINGLE_RUNS_SECONDS)
    ranked = search.by_single_runs()
    others = [e for e, place in places_among_their_kernels(ranked).items() if place == 1]
    search.screen(list(dict.fromkeys(likeliest + ranked[:FASTEST] + others[:OTHER_KERNELS])))
    yield from (("burst", plan_key(e.fields), e.us) for e in search.ranking() if e.us)
    if sustained and search.condition == "sustained":
        search.final(FINALISTS, GRAPH_US, quick=True)
        for entrant in search.ranking():
            if entrant.final_us:
                yield "sustained", plan_key(entrant.fields), entrant.final_us


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--draws", nargs="+", choices=list(DRAWS), default=list(DRAWS))
    parser.add_argument("--count", type=int, default=100, help="shapes of each draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sustained", action="store_true", help="also, for large shapes")
    parser.add_argument("--output", type=Path, default=DATA)
    given = parser.parse_args()
    benchmark = {case.shape for case in [*cases.suite(), *cases.sweep_cases()]}
    drawn = zip(*(DRAWS[name](given.count, given.seed) for name in given.draws), strict=True)
    for case in (case for turn in drawn for case in turn if case.shape not in benchmark):
        shape = [torch.cuda.get_device_name(), *(asdict(case)[name] for name in SHAPE)]
        with case.precision():
            rows = [[*shape, *own, f"{us:.4g}"] for *own, us in timed_plans(case, given.sustained)]
        with gzip.open(given.output, "at", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
