"""Compiles sampled tile shapes with stock CUTLASS, runs them on an H100, and records each verdict.

python tools/survey_tiles.py compile build/survey --count 200 --seed 1    # needs no GPU
python tools/survey_tiles.py run build/survey tests/tools/tile_verdicts.csv     # adds to the file
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from cutlass_ops._cli.flags import compiler_flags
from cutlass_ops._tiles import Config, broken_rules, complete
from cutlass_ops._tiles.config import SIMT, instructions, spell

TYPES = {
    "float16": "cutlass::half_t",
    "bfloat16": "cutlass::bfloat16_t",
    "float32": "float",
    "float64": "double",
}
SIDES = (8, 16, 16, 24, 32, 32, 32, 32, 48, 64, 64, 64, 64, 96, 128, 128)
DEPTHS = (4, 8, 8, 16, 16, 32, 32, 32, 48, 64, 64, 128)
# Each family's arch and dtypes, and whether it runs on CUDA cores.
FAMILIES = [
    (70, ["float16"], False),
    (75, ["float16"], False),
    (80, ["float16", "float16", "bfloat16"], False),
    (80, ["float16", "float32"], False),
    (80, ["float64"], False),
    (90, ["float64"], False),
    (75, ["float32", "float32", "float64", "float16"], True),
    (80, ["float32", "float32", "float64", "bfloat16"], True),
]


def draw_2x(rng: random.Random, arch: int, dtypes: list[str], simt: bool) -> Config:
    dtype = rng.choice(dtypes)
    tensor = [shape for shape in instructions(arch, dtype) if shape != SIMT]
    warp = (rng.choice(SIDES), rng.choice(SIDES), rng.choice(DEPTHS))
    counts = (*rng.choices((1, 1, 2, 2, 2, 3, 4, 4, 8), k=2), rng.choice((1, 1, 1, 1, 2, 2, 4)))
    scalar = simt or dtype == "float64"
    return complete(
        arch=arch,
        dtype=dtype,
        output_dtype="float32" if dtype.endswith("16") and rng.random() < 0.3 else dtype,
        threadblock=[extent * count for extent, count in zip(warp, counts, strict=True)],
        warp=warp,
        instruction=SIMT if simt else rng.choice(tensor + tensor[:1]),
        stages=rng.choice((2, 3, 3, 4, 5) if arch >= 80 else (2,) * 100 + (3,)),
        alignment=rng.choice((1,) * 100 + (2,) if scalar else (None, None, None, 1, 2, 4)),
        output_alignment=rng.choice((1,) * 100 + (2,) if simt else (None, None, 1, 2, 4)),
        a=rng.choice(("row", "col")),
        b=rng.choice(("row", "col")),
    )


def draw_3x(rng: random.Random) -> Config:
    return complete(
        arch=90,
        dtype=rng.choice(("float16", "bfloat16", "float32")),
        threadblock=(
            rng.choice((32, 64, 64, 96, 128, 128, 192, 256)),
            rng.choice((8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)),
            rng.choice(DEPTHS[1:]),
        ),
        cluster=rng.choice([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2)]),
        schedule=rng.choice(("pingpong", "cooperative")),
        stages=rng.choice((None, None, None, 2, 4, 6)),
        a=rng.choice(("row", "col")),
        b=rng.choice(("row", "col", "col")),
    )


def sample(count: int, hopper_count: int, seed: int) -> Iterator[Config]:
    """Two in five break exactly one rule, which is where the rules are most likely wrong."""
    rng = random.Random(seed)
    for index in range(count + hopper_count):
        family = FAMILIES[index % len(FAMILIES)]
        while True:
            config = draw_2x(rng, *family) if index < count else draw_3x(rng)
            if max(config.threadblock) <= 256 and len(broken_rules(config)) == (index % 5 < 2):
                yield config
                break


def call_of(index: int, config: Config) -> str:
    def shape(extents: Any) -> str:
        return "GemmShape<{}, {}, {}>".format(*extents)

    given = [TYPES[config.dtype], TYPES[config.output_dtype], config.a.title(), config.b.title()]
    if config.warp:
        given += [f"cutlass::arch::Sm{config.arch}"]
        given += map(shape, (config.threadblock, config.warp, config.instruction))
        given += map(str, (config.stages, config.alignment, config.output_alignment))
    else:
        given += [f"cutlass::gemm::KernelTmaWarpSpecialized{str(config.schedule).title()}"]
        given += map(shape, (config.threadblock, config.cluster))
        given += map(str, (config.stages or 0, config.alignment))
    function = "survey_2x" if config.warp else "survey_3x"
    return f"  if (first <= {index}) {function}<{', '.join(given)}>({index});"


def compile_batch(folder: Path, configs: dict[int, Config]) -> dict[str, list[int]]:
    """Drops the shapes that the compiler blames until the rest build. Returns what holds which."""
    source = folder / f"batch{min(configs)}.cu"
    program = source.with_suffix("")
    hopper = not next(iter(configs.values())).warp
    flags = [*compiler_flags([90]), f"-I{Path(__file__).parent}", *["-DSURVEY_HOPPER"] * hopper]
    lines = ['#include "survey_tiles.cuh"', "int main(int, char** argv) {"]
    lines.append("  const int first = std::atoi(argv[1]);")
    first_line = len(lines) + 1
    source.write_text("\n".join([*lines, *(call_of(*item) for item in configs.items()), "}\n"]))
    command = ["nvcc", *flags, "-w", str(source), "-o", str(program)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return {program.name: list(configs)}

    blamed = {int(line) for line in re.findall(rf"line (\d+) of \S*{source.name}", result.stderr)}
    rest = [item for line, item in enumerate(configs.items(), first_line) if line not in blamed]
    if len(rest) < len(configs) or len(configs) == 1:
        source.with_suffix(f".{len(configs)}.log").write_text(result.stderr)
        parts = [rest] if len(configs) > 1 else []
    else:
        parts = [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    built = [compile_batch(folder, dict(part)) for part in parts if part]
    return {name: held for programs in built for name, held in programs.items()}


def compile_all(folder: Path, configs: list[Config]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A batch with no bad shape compiles at the first try, so like goes with like.
    configs.sort(key=lambda config: (bool(config.warp), bool(broken_rules(config))))
    batches: list[dict[int, Config]] = []
    for is_2x, size in ((False, 2), (True, 8)):
        own = [item for item in enumerate(configs) if bool(item[1].warp) == is_2x]
        batches += [dict(own[start : start + size]) for start in range(0, len(own), size)]
    programs: dict[str, list[int]] = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for number, built in enumerate(pool.map(partial(compile_batch, folder), batches), 1):
            programs |= built
            print(f"compiled {number} of {len(batches)} batches", end="\r", flush=True)
    record = {"configs": [vars(config) for config in configs], "programs": programs}
    (folder / "survey.json").write_text(json.dumps(record))


def run_program(path: Path, held: list[int]) -> dict[int, tuple[str, str]]:
    """Each shape's verdict and registers. A crash ends the process, so it starts again."""
    found: dict[int, tuple[str, str]] = {}
    for index in held:
        if index not in found:
            output = subprocess.run([path, str(index)], capture_output=True, text=True).stdout
            for number, verdict, registers in re.findall(r"verdict (\d+) (\S+) (\d+)", output):
                found[int(number)] = verdict, registers
            found.setdefault(index, ("crashes", ""))
    return found


def run_all(folder: Path, table: Path) -> None:
    record = json.loads((folder / "survey.json").read_text())
    paths = [folder.resolve() / name for name in record["programs"]]
    verdicts: dict[int, tuple[str, str]] = {}
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(run_program, paths, record["programs"].values()):
            verdicts |= found
    with table.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if file.tell() == 0:
            writer.writerow([*record["configs"][0], "verdict", "registers"])
        for index, config in enumerate(record["configs"]):
            cells = [spell(cell) if isinstance(cell, list) else cell for cell in config.values()]
            writer.writerow([*cells, *verdicts.get(index, ("does-not-compile", ""))])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["compile", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", type=Path, nargs="?", default=Path("tile_verdicts.csv"))
    parser.add_argument("--count", type=int, default=200, help="of 2.x shapes (default: 200)")
    parser.add_argument("--hopper", type=int, default=20, help="of 3.x shapes (default: 20)")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.step == "compile":
        compile_all(given.folder, list(sample(given.count, given.hopper, given.seed)))
    else:
        run_all(given.folder, given.table)


if __name__ == "__main__":
    main()
