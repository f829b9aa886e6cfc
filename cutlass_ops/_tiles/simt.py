"""2.x rules for an operand on CUDA cores. See default_mma_core_simt.h and _sm80.h."""

from collections.abc import Iterator

from .config import VECTOR_BYTES, Config, Operand


def lanes(config: Config) -> dict[str, int]:
    """How a warp's threads are arranged."""
    m, n, _ = config.warp_shape
    down = 8 if m > n and config.stages == 2 else 4
    return {"M": down, "N": 32 // down}


def padding(config: Config, operand: Operand) -> int:
    """Of each row in shared memory, against bank conflicts when an operand is transposed."""
    tile_k = config.threadblock[2]
    if not operand.along_k:
        return 0
    return 32 // tile_k * 4 // config.size if config.stages == 2 else tile_k // 32


def rules(config: Config, operand: Operand) -> Iterator[str]:
    tile_k, threads = config.threadblock[2], 32 * config.warps
    length, rows = operand.length_and_rows(tile_k)
    if threads >= length:
        covers = threads % length == 0 and rows % (threads // length) == 0
    else:
        covers = length % threads == 0 and not operand.along_k
    if not covers:
        yield (
            f"{threads} threads, an element each, cannot cover the threadblock's {rows} stored "
            f"rows of {length} values of {operand} in whole passes"
        )

    side = lanes(config)[operand.axis]
    own = operand.warp_extent // side
    run = min(own, VECTOR_BYTES // config.size)
    if operand.warp_extent % side or own % run:
        yield (
            f"{side} threads share the warp's {operand.axis} ({operand.warp_extent}), and each "
            f"must get whole vectors of up to {VECTOR_BYTES // config.size} values"
        )
    elif padding(config, operand) % run:
        yield (
            f"with a threadblock K of {tile_k}, {operand} is padded by {padding(config, operand)}, "
            f"which misaligns a thread's vectors of {run} values"
        )
