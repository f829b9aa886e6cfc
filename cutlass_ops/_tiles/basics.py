"""2.x rules about the arguments themselves, and about what a block may take of an SM."""

from collections.abc import Iterator

from .config import (
    ELEMENT_BYTES,
    SHARED_KB,
    SIMT,
    VECTOR_BYTES,
    Config,
    either,
    instructions,
    spell,
)

_REGISTERS_PER_SM = 65536


def option_rules(config: Config) -> Iterator[str]:
    """Those that no change of shape would mend."""
    kernel = f"sm{config.arch} {config.dtype}"
    known = instructions(config.arch, config.dtype)
    if config.instruction not in known:
        yield (
            f"the instruction of {kernel} is {either([spell(shape) for shape in known])}, "
            f"not {spell(config.instruction)}"
        )
        return
    if config.cluster != (1, 1, 1) or config.schedule:
        yield "only 3.x kernels, for sm90 with no warp shape, have a cluster or a schedule"

    stages, simt = config.stages or 2, config.instruction == SIMT
    if config.arch < 80 and stages != 2:
        yield f"sm{config.arch} has no asynchronous copies, so it takes 2 stages, not {stages}"
    elif stages < (least := 2 if simt or config.size == 2 else 3):
        yield f"{kernel} with this instruction needs {least} stages or more, not {stages}"
    elif stages > 2 and config.alignment * config.size < 4:
        yield "more than 2 stages need asynchronous copies, which move 4 bytes or more at a time"

    scalar = simt or config.size == 8
    loads = _powers_of_two(1 if scalar else VECTOR_BYTES // config.size)
    if config.alignment not in loads:
        yield f"this kernel takes an alignment of {either(loads)}, not {config.alignment}"
    stores = _powers_of_two(
        1 if simt else max(4, VECTOR_BYTES // ELEMENT_BYTES[config.output_dtype])
    )
    if config.output_alignment not in stores:
        yield (
            f"this kernel takes an output alignment of {either(stores)}, "
            f"not {config.output_alignment}"
        )


def division_rules(config: Config) -> Iterator[str]:
    """Every later rule relies on these."""
    tile, warp = config.threadblock, config.warp_shape
    # Volta's warps interleave four 16x16 products.
    unit = (32, 32, 4) if config.is_volta else config.instruction
    for axis, outer, inner, step in zip("MNK", tile, warp, unit, strict=True):
        if outer % inner:
            yield f"the threadblock's {axis} ({outer}) must be a multiple of the warp's ({inner})"
        if axis != "K" and inner % step:
            yield f"the warp's {axis} ({inner}) must be a multiple of {step} for this instruction"
    if warp[2] % (2 * unit[2]):
        yield (
            f"the main loop takes instructions in pairs, so the warp's K ({warp[2]}) must be a "
            f"multiple of {2 * unit[2]}"
        )
    can_slice = config.instruction != SIMT and not config.is_volta and config.size < 8
    if tile[2] > warp[2] and not can_slice:
        yield (
            "the iterators of SIMT, sm70 and float64 kernels cannot slice K, so the warp's K "
            f"({warp[2]}) must equal the threadblock's ({tile[2]})"
        )
    if config.is_volta and max(warp[:2]) > 64:
        yield f"an sm70 warp's M and N are each 32 or 64, not {max(warp[:2])}"
    if config.warps > 32:
        yield f"a block has at most 32 warps, and these shapes make {config.warps}"


def shared_memory_rules(config: Config, needed: int) -> Iterator[str]:
    if needed > 1024 * (limit := SHARED_KB[config.arch]):
        yield (
            f"the kernel needs {needed / 1024:.0f} KB of shared memory, and a block of "
            f"sm{config.arch} may have {limit} KB"
        )


def register_rules(config: Config) -> Iterator[str]:
    """CUTLASS sets no launch bounds, so a large block compiles and then does not launch."""
    threads = 32 * config.warps
    allowed = _REGISTERS_PER_SM // (-(-threads // 128) * 128) // 8 * 8
    if allowed < 255 and (needed := registers(config)) > allowed:
        yield (
            f"a block of {threads} threads leaves each {allowed} registers, and this warp shape "
            f"may take {min(needed, 255)}"
        )


def registers(config: Config) -> int:
    """An estimate from above: sums, two steps of operands, copies in flight and addresses."""
    m, n, _ = config.warp_shape
    if config.instruction == SIMT:
        operands = (m // 4 + n // 4) * config.sum_size // 4
    else:
        step_k = config.instruction[2] * (2 if config.is_volta else 1)
        operands = (m + n) * step_k * config.size // 128
    staged = config.stage_bytes // (32 * config.warps) // min(4, config.alignment * config.size)
    return m * n * config.sum_size // 128 + 2 * operands + staged + 56


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]
