"""Applies the rules in order, and searches the shapes that keep them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import log2

from . import basics, epilogue, hopper, simt, tensor_cores
from .config import SIMT, Config, Shape, complete

_SIDES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_TILE_KS = (4, 8, 16, 32, 64, 128)
_MOST_STAGES = 64
_WARP_COUNTS = (1, 2, 3, 4, 6, 8)


def broken_rules(config: Config) -> list[str]:
    return list(dict.fromkeys([*_option_rules(config)] or _shape_rules(config)))


def legal_configs(like: Config, own_threadblock: bool) -> list[Config]:
    """Like `like`: the legal shapes of its threadblock, or else all up to 256 a side."""
    return list(_legal(like, list(_shapes(like, own_threadblock))))


def nearest_legal(config: Config) -> Config | None:
    """Keeps as many of the other arguments as it can."""

    def distance(shapes: tuple[Shape, Shape | None]) -> float:
        ours, theirs = config.threadblock + (config.warp or ()), shapes[0] + (shapes[1] or ())
        return sum(abs(log2(own / other)) for own, other in zip(ours, theirs, strict=True))

    shapes = sorted([(config.threadblock, config.warp), *_shapes(config)], key=distance)
    nearest = next((found for like in _relaxed(config) for found in _legal(like, shapes)), None)
    if nearest and config.stages and not nearest.stages:
        # Whoever gave a number of stages is better served by another than by none.
        counts = range(min(max(config.stages, 2), _MOST_STAGES), 1, -1)
        numbered = (replace(nearest, stages=count) for count in counts)
        return next((other for other in numbered if not broken_rules(other)), nearest)
    return nearest


def _option_rules(config: Config) -> Iterator[str]:
    return basics.option_rules(config) if config.warp else hopper.option_rules(config)


def _shape_rules(config: Config) -> Iterator[str]:
    if not config.warp:
        yield from hopper.rules(config)
        return
    yield from (indivisible := list(basics.division_rules(config)))
    if indivisible:
        return
    is_simt = config.instruction == SIMT
    stage = config.stage_bytes
    for operand in config.operands:
        yield from (simt.rules if is_simt else tensor_cores.rules)(config, operand)
        yield from tensor_cores.load_count_rules(config, operand)
        if is_simt:
            stage += simt.padding(config, operand) * config.threadblock[2] * config.size
    yield from epilogue.rules(config)
    needed = max((config.stages or 2) * stage, epilogue.shared_bytes(config))
    yield from basics.shared_memory_rules(config, needed)
    yield from basics.register_rules(config)


def _shapes(like: Config, own_threadblock: bool = False) -> Iterator[tuple[Shape, Shape | None]]:
    own = [like.threadblock] * own_threadblock
    if not like.warp:
        for m, n, k in own or product(range(64, 257, 64), range(8, 257, 8), (*_TILE_KS, 256)):
            yield (m, n, k), None
        return
    step_m, step_n, step_k = like.instruction
    for m, n, k in own or product(_SIDES, _SIDES, _TILE_KS):
        for down, across, warps_k in product(_WARP_COUNTS, _WARP_COUNTS, (1, 2, 4)):
            fits = down * across * warps_k <= 16 and k % (2 * warps_k * step_k) == 0
            if fits and m % (down * max(step_m, 4)) == n % (across * max(step_n, 4)) == 0:
                yield (m, n, k), (m // down, n // across, k // warps_k)


def _legal(like: Config, shapes: list[tuple[Shape, Shape | None]]) -> Iterator[Config]:
    if any(_option_rules(like)):
        return
    for threadblock, warp in shapes:
        step = like.instruction if warp else (64, threadblock[1], like.instruction[2])
        config = replace(like, threadblock=threadblock, warp=warp, instruction=step)
        if not any(_shape_rules(config)):
            yield config


def _relaxed(config: Config) -> Iterator[Config]:
    """`config`, then with one option at its default, then with all."""
    yield config
    names = ("stages", "alignment", "output_alignment", "cluster", "schedule", "instruction")
    for dropped in [*([name] for name in names), names[:-1], names, [*names, "b"]]:
        kept = {name: value for name, value in vars(config).items() if name not in dropped}
        if config.warp or config.size < 8:
            yield complete(**kept)
