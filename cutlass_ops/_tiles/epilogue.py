"""2.x rules for the way out. See output_tile_thread_map.h."""

from collections.abc import Iterator

from . import simt
from .config import ELEMENT_BYTES, SIMT, Config, either

_PREFERRED_BYTES = 256


def rules(config: Config) -> Iterator[str]:
    """Each pass stages some groups of rows, which the warps along N and K share out."""
    groups, rows = _pass(config)
    sharers = config.warp_counts[1] * config.warp_counts[2]
    if groups * rows % sharers:
        allowed = [count for count in range(1, 33) if groups * rows % count == 0]
        yield (
            f"the epilogue deals {groups * rows} rows at a time to the warps along N and K, so "
            f"they must number {either(allowed)}, not {sharers}"
        )
        return

    # TileIteratorTensorOpMixed picks a warp's swizzle once, unless its N is 64.
    mixed = rows == 8 and (config.output_dtype, config.output_alignment) == ("float16", 8)
    if mixed and config.warp_shape[1] not in (8, 16, 32, 64):
        yield (
            "with an output alignment of 8, the epilogue scrambles the result unless the warp's N "
            f"is 8, 16, 32 or 64, not {config.warp_shape[1]}"
        )

    own_rows = rows // max(1, sharers // groups)
    columns, run = config.threadblock[1], config.output_alignment
    preferred = min(32, _PREFERRED_BYTES // (run * ELEMENT_BYTES[config.output_dtype]))
    width = max(32 // own_rows, min(preferred, columns // run))
    if 32 % width or columns % (width * run):
        width = 1 << (width - 1).bit_length()
        yield (
            f"with an output alignment of {run}, a warp of the epilogue writes {width * run} "
            f"columns at a time, which does not divide the threadblock's N ({columns})"
        )


def shared_bytes(config: Config) -> int:
    groups, rows = _pass(config)
    down, _, warps_k = config.warp_counts
    # Some tensor core epilogues stage two passes at once.
    passes = 2 if rows == 8 and warps_k == 1 else 1
    return passes * down * warps_k * groups * rows * (config.threadblock[1] + 17) * config.sum_size


def _pass(config: Config) -> tuple[int, int]:
    if config.instruction == SIMT:
        return simt.lanes(config)["M"], 1
    return (4, 4) if config.is_volta else (1, 8)
