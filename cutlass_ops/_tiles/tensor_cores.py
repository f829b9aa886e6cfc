"""2.x rules for a tensor core operand: its way into shared memory, and from there to each warp.

See default_mma_core_sm70.h to _sm80.h, pitch_linear_thread_map.h and mma_tensor_op_tile_iterator.h.
"""

from collections.abc import Iterator

from .config import VECTOR_BYTES, Config, Operand, either

_SWIZZLE_BYTES = 128
_MOST_LOADS = 64
"""A thread keeps a predicate bit for each load of a tile, in four words."""


def rules(config: Config, operand: Operand) -> Iterator[str]:
    if config.size == 8:
        yield from _float64(config, operand)
    elif config.is_volta:
        yield from _volta(config, operand)
    elif operand.along_k:
        yield from _crosswise(config, operand)
    else:
        yield from _congruous(config, operand)


def load_count_rules(config: Config, operand: Operand) -> Iterator[str]:
    loads = operand.extent * config.threadblock[2] // config.alignment // (32 * config.warps)
    if loads > _MOST_LOADS:
        yield (
            f"each thread would make {loads} loads of {operand.name} for a tile, and has "
            f"predicates for {_MOST_LOADS}: raise the alignment or the number of warps"
        )


def _crosswise(config: Config, operand: Operand) -> Iterator[str]:
    tile_k, vector = config.threadblock[2], VECTOR_BYTES // config.size
    allowed_ks = [2 * vector, 4 * vector, 8 * vector]
    if tile_k not in allowed_ks:
        yield (
            f"{operand} is swizzled over rows of up to {_SWIZZLE_BYTES} bytes, so the "
            f"threadblock's K must be {either(allowed_ks)}, not {tile_k}"
        )
        return
    yield from _raked(config, operand, tile_k, 32 * vector // tile_k)
    rows = 32 * vector // config.instruction[2]
    whole = operand.warp_extent % rows == 0 or operand.warp_extent in (8, 16)
    shares_swizzle = tile_k == 2 * vector and operand.warp_extent % 16 != 0
    if not whole or shares_swizzle:
        yield (
            f"ldmatrix reads {operand} {rows} stored rows at a time, which does not tile a "
            f"warp's {operand.axis} of {operand.warp_extent}"
        )


def _congruous(config: Config, operand: Operand) -> Iterator[str]:
    row_length, extent, own = _SWIZZLE_BYTES // config.size, operand.extent, operand.warp_extent
    narrow = [16, 32] if config.size == 2 else []
    if extent % row_length and extent not in narrow:
        allowed = either([*narrow, f"a multiple of {row_length}"])
        yield (
            f"{operand} is swizzled over rows of {_SWIZZLE_BYTES} bytes, so the threadblock's "
            f"{operand.axis} must be {allowed}, not {extent}"
        )
        return
    width = min(extent, row_length)
    yield from _raked(config, operand, width, 32 * VECTOR_BYTES // (width * config.size))
    if own % width and own != row_length // 2:
        yield (
            f"a warp can start only at a whole or half swizzled row of {operand}, so its "
            f"{operand.axis} must be {row_length // 2} or a multiple of {row_length} (or the whole "
            f"threadblock's), not {own}"
        )
    elif config.size == 2 and own % (columns := 256 // config.instruction[2]):
        yield (
            f"ldmatrix reads {columns} values of {operand.axis} at a time from {operand}, so the "
            f"warp's {operand.axis} ({own}) must be a multiple of that"
        )


def _volta(config: Config, operand: Operand) -> Iterator[str]:
    if not operand.along_k:
        yield from _raked(config, operand, 64, 4)
    elif config.threadblock[2] not in (32, 64):
        yield f"sm70 lays out {operand} for a K of 32 or 64, not {config.threadblock[2]}"
    else:
        yield from _raked(config, operand, 32, 8)


def _float64(config: Config, operand: Operand) -> Iterator[str]:
    tile_k = config.threadblock[2]
    if operand.warp_extent % 16:
        yield (
            f"a warp reads float64 in blocks of 16, so its {operand.axis} "
            f"({operand.warp_extent}) must be a multiple of 16"
        )
    elif config.warps < 2:
        yield "float64 tensor core kernels need two warps or more"
    elif not operand.along_k:
        if tile_k % (2 * config.warps) or config.warps % 2:
            yield (
                f"warps take turns at pairs of stored rows of {operand}, so their number "
                f"({config.warps}) must be even and divide half the threadblock's K ({tile_k})"
            )
    elif tile_k % 16:
        yield f"float64 lays out {operand} for a K in multiples of 16, not {tile_k}"
    elif operand.extent not in (4 * config.warps, 8 * config.warps) and operand.extent % (
        16 * config.warps
    ):
        yield (
            f"each of the {config.warps} warps must load 4, 8 or a multiple of 16 stored rows of "
            f"{operand}, and the threadblock's {operand.axis} is {operand.extent}"
        )


def _raked(config: Config, operand: Operand, width: int, height: int) -> Iterator[str]:
    """A warp loads `height` rows of `width` values. Warps divide the rows, then their length."""
    tile_k, warps = config.threadblock[2], config.warps
    length, rows = operand.length_and_rows(tile_k)
    across, down = length // width, rows // height
    subtile = f"{height} stored rows of {width} values"
    if length % width or rows % height:
        yield (
            f"a warp loads {operand} in subtiles of {subtile}, which do not tile the threadblock's "
            f"{rows} stored rows of {length}"
        )
    elif down % warps if down >= warps else warps % down or across % (warps // down):
        yield (
            f"the threadblock's tile of {operand} is {down} by {across} subtiles of {subtile}, "
            f"which {warps} warps cannot share evenly"
        )
