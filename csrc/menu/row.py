"""What a menu row is, and all that follows from one."""

from dataclasses import dataclass

Shape = tuple[int, int, int]

ELEMENT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
HOPPER_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 1024
_PATCH_BYTES = 2048
_STAGED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Family:
    """Kernels that share a launcher."""

    header: str
    namespace: str
    rows_per_file: int
    """Parsing CUTLASS costs as much as several kernels, so they share files."""


WGMMA = Family("kernels/sm90/gemm.cuh", "sm90", 8)
V2 = Family("kernels/v2/gemm.cuh", "v2", 8)
FAMILIES = {
    "pingpong": WGMMA,
    "cooperative": WGMMA,
    "streamk": WGMMA,
    "mma": V2,
    "simt": V2,
    "simt3x": Family("kernels/simt3x.cuh", "simt3x", 4),
    "sliced": Family("kernels/small/sliced.cuh", "sliced", 8),
    "streaming": Family("kernels/small/streaming.cuh", "streaming", 8),
    "packed": Family("kernels/small/packed.cuh", "packed", 8),
    "direct": Family("kernels/small/direct.cuh", "direct", 4),
}


@dataclass(frozen=True)
class Row:
    """One kernel."""

    arch: int
    """The oldest GPU that runs it. Rows for 90 run on Hopper alone."""
    math: str
    """A dtype, or tf32 or tf32x3 for float32 on tensor cores."""
    kind: str
    """A key of FAMILIES."""
    layouts: str = ""
    """The memory orders of a and b, as in "rc" for row and column. Empty takes every order."""
    tile: Shape = (1, 1, 1)
    """Streaming and packed rows choose their tile at run time; this is a thread's or warp's part."""
    warp: Shape | None = None
    cluster: tuple[int, int] = (1, 1)
    depth: int = 2
    """Pipeline stages. wgmma rows ignore it and take all that fit."""
    blocks_per_sm: int = 1
    efficiency: float = 1.0
    """The share of its instruction's peak rate that the main loop reaches."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def dtype(self) -> str:
        return "f32" if self.math.startswith("tf32") else self.math

    @property
    def name(self) -> str:
        parts = [f"sm{self.arch}", self.math, self.kind]
        if self.kind != "direct":
            parts.append(_spell(self.tile))
        if self.warp:
            parts.append("w" + _spell(self.warp))
        if self.cluster != (1, 1):
            parts.append("c" + _spell(self.cluster))
        return "_".join(filter(None, [*parts, self.layouts]))

    @property
    def alignment(self) -> int:
        """In elements, of the pointers and strides of a and b."""
        mma = self.kind == "mma" and self.dtype != "f64"
        vectorized = self.family is WGMMA or mma or self.kind == "sliced"
        return 16 // ELEMENT_BYTES[self.dtype] if vectorized else 1

    @property
    def instruction(self) -> Shape:
        if self.family is WGMMA:
            return (64, self.tile[1], 32 // ELEMENT_BYTES[self.dtype])
        if self.kind != "mma":
            return (1, 1, 1)
        if self.dtype == "f64":
            return (16, 8, 4) if self.arch == 90 else (8, 8, 4)
        if self.arch == 70:
            return (8, 8, 4)
        return (16, 8, 8) if self.arch == 75 or self.dtype == "f32" else (16, 8, 16)

    @property
    def stages(self) -> int:
        if self.family is not WGMMA:
            return self.depth
        return self._hopper_room(2 * self._ring_step) // self._stage_bytes

    @property
    def ring(self) -> int:
        """How many patches of the result each warp of a wgmma kernel can stage."""
        return min(4, self._hopper_room(self.stages * self._stage_bytes) // self._ring_step)

    @property
    def shared_bytes(self) -> int:
        """An upper bound, which the instantiation asserts."""
        if self.family is WGMMA:
            return _BARRIER_BYTES + self.stages * self._stage_bytes + self.ring * self._ring_step
        if not self.layouts:
            return 0 if self.kind == "direct" else _STAGED_BYTES
        if self.kind == "sliced":
            m, n, k = self.tile
            stage = sum(max(side * (k + 4), k * (side + 4)) for side in (m, n))
            return 4 * max(self.stages * stage, 256 * 64 // n * (n + 4))
        padding = 0 if self.kind == "mma" else 2 * 8 * self.tile[2] * ELEMENT_BYTES[self.dtype]
        return self.stages * (self._stage_bytes + padding)

    @property
    def _stage_bytes(self) -> int:
        m, n, k = self.tile
        return (m + n) * k * ELEMENT_BYTES[self.dtype]

    @property
    def _ring_step(self) -> int:
        return _PATCH_BYTES * (4 if self.kind == "pingpong" else 8)

    @staticmethod
    def _hopper_room(taken: int) -> int:
        return HOPPER_SHARED_BYTES - _BARRIER_BYTES - taken


def _spell(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
