"""The template arguments of one kernel, and their defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

Shape = tuple[int, int, int]

SIMT = (1, 1, 1)
VECTOR_BYTES = 16
_MOST_COUNT = 2**31 - 1
"""CUTLASS's template arguments are ints."""
ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
SHARED_KB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Operand(NamedTuple):
    """a with its axis M, or b with its axis N."""

    name: str
    axis: str
    extent: int
    warp_extent: int
    along_k: bool
    """Whether K is its contiguous direction."""

    def length_and_rows(self, tile_k: int) -> tuple[int, int]:
        """Of its tile as stored, where the rows of a column-major operand are its columns."""
        return (tile_k, self.extent) if self.along_k else (self.extent, tile_k)

    def __str__(self) -> str:
        return f"a {'row' if self.along_k == (self.name == 'a') else 'column'}-major {self.name}"


@dataclass(frozen=True, kw_only=True)
class Config:
    arch: int
    dtype: str
    output_dtype: str
    threadblock: Shape
    warp: Shape | None
    """None for a 3.x kernel."""
    instruction: Shape
    stages: int | None
    """None lets a 3.x kernel take all that fit."""
    alignment: int
    output_alignment: int
    a: str
    b: str
    cluster: Shape
    schedule: str | None

    @property
    def size(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def sum_size(self) -> int:
        return max(4, self.size)

    @property
    def warp_shape(self) -> Shape:
        return self.warp or self.threadblock

    @property
    def warp_counts(self) -> Shape:
        (m, n, k), (warp_m, warp_n, warp_k) = self.threadblock, self.warp_shape
        return m // warp_m, n // warp_n, k // warp_k

    @property
    def warps(self) -> int:
        return prod(self.warp_counts)

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return (
            Operand("a", "M", self.threadblock[0], self.warp_shape[0], self.a == "row"),
            Operand("b", "N", self.threadblock[1], self.warp_shape[1], self.b == "col"),
        )

    @property
    def stage_bytes(self) -> int:
        m, n, k = self.threadblock
        return (m + n) * k * self.size

    @property
    def is_volta(self) -> bool:
        return self.instruction == (8, 8, 4) and self.size == 2


def instructions(arch: int, dtype: str) -> list[Shape]:
    """Those of the 2.x API, the default first."""
    if dtype == "float64":
        return [(16, 8, 4)] * (arch == 90) + [(8, 8, 4)] * (arch >= 80) + [SIMT]
    if dtype == "float32":
        return [SIMT] + [(16, 8, 8), (16, 8, 4)] * (arch >= 80)
    if arch >= 80:
        return [(16, 8, 16), (16, 8, 8), SIMT]
    return [(16, 8, 8) if arch == 75 else (8, 8, 4)] * (dtype == "float16") + [SIMT]


def is_3x(arch: int, dtype: str, warp: object, instruction: Sequence[int] | None) -> bool:
    """A given instruction decides: wgmma's M is 64. Without one, the lack of a warp shape does."""
    if instruction is None:
        return arch == 90 and warp is None and dtype != "float64"
    return arch == 90 and _shape("instruction", instruction)[0] == 64


def complete(
    *,
    arch: int,
    dtype: str,
    threadblock: Sequence[int],
    warp: Sequence[int] | None = None,
    instruction: Sequence[int] | None = None,
    stages: int | None = None,
    alignment: int | None = None,
    output_alignment: int | None = None,
    a: str = "row",
    b: str = "col",
    cluster: Sequence[int] | None = None,
    schedule: str | None = None,
    output_dtype: str | None = None,
) -> Config:
    """Fills in defaults. Raises ValueError for arguments that describe no kernel at all."""
    _one_of("arch", arch, list(SHARED_KB))
    _one_of("dtype", dtype, list(ELEMENT_BYTES))
    output_dtype = output_dtype or dtype
    _one_of("output_dtype", output_dtype, [dtype, *["float32"] * (ELEMENT_BYTES[dtype] == 2)])
    _one_of("a", a, ["row", "col"])
    _one_of("b", b, ["row", "col"])
    _one_of("schedule", schedule, [None, "pingpong", "cooperative"])
    counts = {"stages": stages, "alignment": alignment, "output_alignment": output_alignment}
    for name, count in counts.items():
        if count is not None and not _is_count(count):
            raise ValueError(
                f"{name} must be a positive integer up to {_MOST_COUNT}, not {count!r}"
            )

    tile = _shape("threadblock", threadblock)
    step = None if instruction is None else _shape("instruction", instruction)
    vector = VECTOR_BYTES // ELEMENT_BYTES[dtype]
    if is_3x(arch, dtype, warp, step):
        warp, step = None, step or (64, tile[1], 2 * vector)
        schedule = schedule or ("pingpong" if tile[0] % 128 else "cooperative")
    elif warp is None:
        raise ValueError("a 2.x kernel needs a warp shape, as in warp=(64, 64, 32)")
    else:
        step = step or instructions(arch, dtype)[0]
        stages = stages or (3 if arch >= 80 and step != SIMT else 2)
    scalar = step == SIMT or dtype == "float64"
    return Config(
        arch=arch,
        dtype=dtype,
        output_dtype=output_dtype,
        threadblock=tile,
        warp=None if warp is None else _shape("warp", warp),
        instruction=step,
        stages=stages,
        alignment=alignment or (1 if scalar else vector),
        output_alignment=output_alignment
        or (1 if scalar else VECTOR_BYTES // ELEMENT_BYTES[output_dtype]),
        a=a,
        b=b,
        cluster=(1, 1, 1) if cluster is None else _shape("cluster", cluster, may_omit_k=True),
        schedule=schedule,
    )


def spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 < value <= _MOST_COUNT


def _shape(name: str, value: Sequence[int], may_omit_k: bool = False) -> Shape:
    extents = list(value) if isinstance(value, Sequence) else []
    if may_omit_k and len(extents) == 2:
        extents.append(1)
    if len(extents) != 3 or not all(map(_is_count, extents)):
        raise ValueError(
            f"{name} must be three positive integers (M, N, K) up to {_MOST_COUNT}, not {value!r}"
        )
    return extents[0], extents[1], extents[2]


def _one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {either([repr(c) for c in choices])}, not {value!r}")
