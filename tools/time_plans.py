"""Times plans of random shapes on this GPU, each alone, and adds them to the cost model's data.

    python tools/time_plans.py --count 100 --seed 1

Of each shape it takes the plans that the model likes best, so rounds of timing and fitting find its
mistakes. The benchmark's shapes are left out. fit_costs.py reads the file.
"""

import argparse
import csv
import gzip
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cutlass_ops._bench import cases
from cutlass_ops._measure.case import Case
from cutlass_ops._measure.timing import GRAPH_US
from cutlass_ops._planning.search import COOLING_SECONDS, Entrant
from cutlass_ops._planning.subjects import search_of

DATA = Path(__file__).with_name("timings.csv.gz")
SHAPE = ("dtype", "out", "batch", "m", "n", "k", "a", "b", "c")
LIKELIEST, OTHERS, FINALISTS = 5, 19, 3
WEIGHED, SLOWEST_TRIED = 500, 1.8


def batch_cases(count: int, seed: int) -> Iterator[Case]:
    """The products of layers on few rows, where the edges of tiles matter most."""
    rng = random.Random(seed)
    for case in cases.layer_cases(3 * count, seed)[::3]:
        widths = (rng.choice((1, 1, 2, 3)) * width for width in (case.n, case.k))
        n, k = (min(max(width, 1024), 16384) for width in widths)
        rows = round(12 * 220 ** rng.random())
        yield replace(case, m=rows, n=n, k=k, b=rng.choice(("col", "col", "row")))


def wave_cases(count: int, seed: int) -> Iterator[Case]:
    """Aligned products that fill the GPU once or twice, for up to a tenth of a millisecond."""
    rng = random.Random(seed)
    for case in cases.layer_cases(count, seed):
        results, n = 2.5e5 * 30 ** rng.random(), 128 * round(4 * 30 ** rng.random())
        step = 64 if case.a == "col" else rng.choice((1, 8, 64))
        m, k = step * math.ceil(results / n / step), 128 * round(4 * 30 ** rng.random())
        yield replace(case, m=m, n=n, k=k)


def awkward_cases(count: int, seed: int) -> Iterator[Case]:
    """Large results whose rows are seldom aligned: as of heads, and of attention's scores."""
    rng = random.Random(seed)
    for index, case in enumerate(cases.layer_cases(count, seed)):
        if index % 2:
            m, n = (rng.randint(40, 400) for _ in range(2))
            batch, k = rng.randint(100, 1500), rng.choice((16, 32, 64, 128))
            yield replace(case, batch=batch, m=m, n=n, k=k, a="row")
        else:
            m, n, k = rng.randint(8, 48) * 128, rng.randint(3000, 20000), rng.randint(4, 32) * 64
            yield replace(case, m=m, n=n, k=k, a="row", b="col")


def head_cases(count: int, seed: int) -> Iterator[Case]:
    """Aligned batches, as attention's heads make them: from one query to whole sequences."""
    rng = random.Random(seed)
    for case in cases.layer_cases(count, seed):
        width = rng.choice((32, 64, 64, 96, 128, 128, 256))
        keys = 16 * round(2 * 128 ** rng.random())
        queries = rng.choice((1, 1, rng.randint(2, 32), min(keys, 64), min(keys, 512)))
        each = queries * keys + (queries + keys) * width
        batch = max(2, round(2e6 * 60 ** rng.random() / each))
        n, k, b = rng.choice(((keys, width, "col"), (keys, width, "row"), (width, keys, "row")))
        yield replace(case, batch=batch, m=queries, n=n, k=k, a="row", b=b)


def model_cases(count: int, seed: int) -> Iterator[Case]:
    """The layers of models with billions of weights, which are larger than the other draws'."""
    rng = random.Random(seed)
    for case in cases.layer_cases(count, seed):
        tokens, width = 1024 * rng.randint(4, 14), 512 * rng.randint(5, 12)
        other = 256 * round(width * rng.choice((1, 1.5, 8 / 3, 3.5)) / 256)
        one, two = rng.sample((width, other), 2)
        m, n, k = (one, two, tokens) if case.group == "wgrad" else (tokens, one, two)
        yield replace(case, m=m, n=n, k=k)


def wide_cases(count: int, seed: int) -> list[Case]:
    """float32 and float64, which are few among the random shapes."""
    return [case for case in cases.random_cases(9 * count, seed) if case.out[-2:] != "16"][:count]


def short_cases(count: int, seed: int) -> list[Case]:
    """16-bit products with a short K, where the most families of kernels compete."""
    drawn = (case for case in cases.random_cases(20 * count, seed) if case.out[-2:] == "16")
    return [case for case in drawn if case.k <= 256 and case.group in ("medium", "shallow")][:count]


def large_cases(dtype: str, count: int, seed: int) -> Iterator[Case]:
    """Of float32 or float64, for up to a millisecond."""
    rng = random.Random(seed)
    for case in cases.layer_cases(count, seed):
        step = rng.choice((2, 64, 128))
        m, n = (step * round(600 * 8 ** rng.random() / step) for _ in range(2))
        k = 16 * math.ceil(3e9 * 10 ** rng.random() / (16 * m * n))
        yield replace(case, dtype=dtype, out=dtype, m=m, n=n, k=k)


def low_rank_cases(count: int, seed: int) -> Iterator[Case]:
    """Large float32 results of a short K, whose stores take most of the time."""
    rng = random.Random(seed)
    for case in cases.layer_cases(count, seed):
        n = 64 * round(2 * 60 ** rng.random())
        m, k = 64 * math.ceil(2e6 * 25 ** rng.random() / (64 * n)), rng.choice((8, 16, 16, 32, 64))
        yield replace(case, dtype="fp32", out="fp32", m=m, n=n, k=k)


DRAWS: dict[str, Callable[[int, int], Iterable[Case]]] = {
    "batches": batch_cases,
    "waves": wave_cases,
    "heads": head_cases,
    "models": model_cases,
    "wide": wide_cases,
    "short": short_cases,
    "float32": partial(large_cases, "fp32"),
    "float64": partial(large_cases, "fp64"),
    "low-rank": low_rank_cases,
    "awkward": awkward_cases,
    "layers": cases.layer_cases,
    "random": cases.random_cases,
}


def plan_key(plan: dict[str, Any]) -> str:
    numbers = [plan["swap"], *plan["tile"], plan["matrices"], *plan["cluster"]]
    numbers += [plan["split_k"], plan["stream_k"], len(plan["repack"]), plan["joined"]]
    return " ".join([plan["kernel"], *(str(int(number)) for number in numbers)])


def sampled(entrants: list[Entrant], rng: random.Random) -> list[Entrant]:
    """The likeliest plans, and then others that are near them, of many kernels. In any order."""
    places: Counter[tuple[str, bool]] = Counter()

    def score(entrant: Entrant) -> float:
        places[own := (entrant.fields["kernel"], entrant.fields["swap"])] += 1
        return float(
            entrant.fields["estimated_us"] * places[own] ** 0.1 * rng.lognormvariate(0, 0.07)
        )

    limit = SLOWEST_TRIED * entrants[0].fields["estimated_us"]
    others = [e for e in entrants[LIKELIEST:WEIGHED] if e.fields["estimated_us"] < limit]
    chosen = entrants[:LIKELIEST] + sorted(others, key=score)[:OTHERS]
    return rng.sample(chosen, len(chosen))


def timed_plans(case: Case, sustained: bool) -> Iterator[tuple[str, str, float]]:
    """Each plan's condition, key and microseconds."""
    search = search_of(case)
    search.screen(sampled(search.entrants, random.Random(case.shape)))
    yield from (("burst", plan_key(e.fields), e.us) for e in search.ranking() if e.us)
    if sustained and search.condition == "sustained":
        search.final(FINALISTS, GRAPH_US, quick=True)
        for entrant in search.ranking():
            if entrant.final_us:
                yield "sustained", plan_key(entrant.fields), entrant.final_us
        time.sleep(COOLING_SECONDS)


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
