"""3.x rules for TMA and wgmma kernels. See sm90_gmma_builder.inl and copy_traits_sm90_tma.hpp."""

from collections.abc import Iterator
from math import gcd, prod

from .basics import shared_memory_rules
from .config import VECTOR_BYTES, Config, Operand, spell

_BARRIER_BYTES = 1024
_MOST_SUMS = 208
_MOST_BOX_EXTENT = 256


def option_rules(config: Config) -> Iterator[str]:
    if config.size == 8:
        yield "wgmma has no float64; give a warp shape and the instruction 16x8x4 for a 2.x kernel"
    elif config.instruction[2] * config.size != 32:
        yield f"a wgmma of {config.dtype} has a K of {32 // config.size}"
    if config.alignment * config.size % VECTOR_BYTES:
        yield f"TMA needs an alignment of {VECTOR_BYTES // config.size}, not {config.alignment}"
    if config.size == 4 and config.b != "col":
        yield "wgmma cannot transpose float32 in shared memory, so b must be column-major"
    if config.size == 4 and config.a == "col" and config.stages:
        yield "for a column-major a of float32, the builder takes no number of stages"
    if config.stages == 1:
        yield "a warp-specialized pipeline needs 2 stages or more"
    down, across, cluster_k = config.cluster
    if cluster_k != 1 or prod(config.cluster) > 8 or down & (down - 1) or across & (across - 1):
        yield (
            "a portable cluster has up to 8 blocks, in powers of two along M and N alone, "
            f"not {spell(config.cluster)}"
        )


def rules(config: Config) -> Iterator[str]:
    m, n, k = config.threadblock
    groups = 2 if config.schedule == "cooperative" else 1
    units = (64 * groups, 8, 32 // config.size)
    unfit = [
        f"{config.schedule} wgmma needs the threadblock's {axis} ({extent}) in multiples of {unit}"
        for axis, extent, unit in zip("MNK", config.threadblock, units, strict=True)
        if extent % unit
    ]
    yield from unfit
    if unfit:
        return
    if max(m, n, k) > _MOST_BOX_EXTENT:
        yield f"TMA moves boxes of up to {_MOST_BOX_EXTENT} along each axis, not {max(m, n, k)}"
    if (sums := m * n // (128 * groups)) > _MOST_SUMS:
        yield (
            f"each thread would hold {sums} sums; over {_MOST_SUMS} they spill from registers, and "
            "the compiler serializes wgmma"
        )
    for operand, sharers in zip(config.operands, config.cluster[1::-1], strict=True):
        yield from _operand_rules(config, operand, sharers)
    needed = (config.stages or 2) * config.stage_bytes + _BARRIER_BYTES
    yield from shared_memory_rules(config, needed)


def _operand_rules(config: Config, operand: Operand, sharers: int) -> Iterator[str]:
    tile_k = config.threadblock[2]
    length, rows = operand.length_and_rows(tile_k)
    row_bytes = gcd(length * config.size, 128)
    box_bytes = row_bytes * rows
    # CuTe slices a stage off the swizzled layout with offsets in elements, not bytes.
    if row_bytes > VECTOR_BYTES and length * rows % (8 * row_bytes):
        yield (
            f"a stage of {operand} has {length * rows} values, and its {row_bytes}-byte swizzle "
            f"needs a multiple of {8 * row_bytes}"
        )
    if config.size == 4 and not operand.along_k and tile_k < 24:
        yield f"{operand} of float32 goes through registers, which needs a K of 24 or more"
    own_rows = rows // sharers
    if sharers > 1 and own_rows % 8 and own_rows & (own_rows - 1):
        yield (
            f"{sharers} blocks of a cluster each load {own_rows} stored rows of {operand}, and "
            "that must be a multiple of 8 or a power of two"
        )
    elif box_bytes % (128 * sharers):
        yield (
            f"{sharers} blocks of a cluster each load a part of a {box_bytes}-byte box of "
            f"{operand}, and a part must be a multiple of 128 bytes"
        )
