"""What a menu row is, and all that follows from one."""

import re
from dataclasses import dataclass
from math import prod
from pathlib import Path

from .epilogues import EPILOGUES, Epilogue

Shape = tuple[int, int, int]

_DTYPES = re.findall(
    r'X\((\w+), "(\w+)", (\d+),', (Path(__file__).parents[1] / "core/dtypes.h").read_text()
)
TORCH_NAMES = {dtype: name for dtype, name, _ in _DTYPES}
ELEMENT_BYTES = {dtype: int(size) for dtype, _, size in _DTYPES}
HOPPER_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES = 768
_MOST_STAGES = 16
_DTYPE_OF_MATH = {"tf32": "f32", "tf32x3": "f32", "fp8": "e4m3", "int8": "i8"}
_SUBTILE_BYTES = 2048
_STAGED_BYTES = 48 * 1024
_USUAL_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)
_FUSING_TILES = ((128, 192), (128, 128), (64, 128))
_MOST_SEGMENTS = 3


@dataclass(frozen=True)
class Family:
    """Kernels that share a launcher, whose `header` is in csrc/kernels."""

    namespace: str
    header: str


WGMMA = Family("sm90", "sm90/gemm.cuh")
STOCK = Family("stock", "stock/gemm.cuh")
CUTLASS_2X = Family("cutlass2x", "cutlass2x/gemm.cuh")
SLICED = Family("sliced", "sliced/gemm.cuh")
SHALLOW = Family("shallow", "shallow/gemm.cuh")
FAMILIES = {
    "pingpong": WGMMA,
    "cooperative": WGMMA,
    "streamk": WGMMA,
    "stock": STOCK,
    "mma": CUTLASS_2X,
    "simt": CUTLASS_2X,
    "simt3x": Family("simt3x", "simt3x/gemm.cuh"),
    "sliced": SLICED,
    "dmma": SLICED,
    "shallow": SHALLOW,
    "streaming": Family("streaming", "small/streaming.cuh"),
    "packed": Family("packed", "small/packed.cuh"),
    "direct": Family("direct", "small/direct.cuh"),
    "plain": Family("plain", "plain/gemm.cuh"),
}
"""By kind. Each kind also has a function in csrc/core/families, for selection."""


@dataclass(frozen=True)
class Row:
    """One kernel."""

    arch: int
    """The oldest GPU that runs it. Rows for 90 run on Hopper alone."""
    math: str
    """A dtype of `gemm`; tf32 or tf32x3 for float32 on tensor cores; int8; or fp8, in any mix."""
    kind: str
    """A key of FAMILIES."""
    layouts: str = ""
    """The memory orders of a and b, as in "rc" for row and column. Empty takes every order."""
    tile: Shape = (1, 1, 1)
    """Streaming and packed rows choose a tile at run time; this is a thread's or warp's part."""
    warp: Shape | None = None
    stage_count: int = 2
    """Pipeline stages. Our wgmma rows ignore it and take all that fit."""
    blocks_per_sm: int = 1
    narrowest: int | None = None
    """Our wgmma rows also serve the tiles that are narrower along N, down to this."""
    variant: str = ""
    """A key of EPILOGUES, for a ping-pong row that is there for that epilogue."""
    spare: bool = False
    """No public call chooses it on Hopper, so a build for Hopper alone leaves it out."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def uses_wgmma(self) -> bool:
        return self.family in (WGMMA, STOCK)

    @property
    def dtype(self) -> str:
        return _DTYPE_OF_MATH.get(self.math, self.math)

    @property
    def is_scaled(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 1

    @property
    def name(self) -> str:
        parts = [f"sm{self.arch}", self.math, self.kind]
        if self.kind != "direct":
            parts.append(_spell(self.tile))
        if self.warp:
            parts.append("w" + _spell(self.warp))
        return "_".join(filter(None, [*parts, self.layouts, self.variant]))

    @property
    def alignment(self) -> int:
        """In elements, of the pointers and strides of a and b."""
        mma = self.kind == "mma" and self.dtype != "f64"
        # Small sliced tiles also load by elements, since a repack would outlast their problems.
        large = self.family is SLICED and self.tile[0] * self.tile[1] > 64 * 64
        vectorized = self.uses_wgmma or mma or large
        return 16 // ELEMENT_BYTES[self.dtype] if vectorized else 1

    @property
    def epilogue(self) -> Epilogue:
        """The one that it has besides "linear". A layer is rc forward, and rr backward."""
        fuses = self.kind == "pingpong" and self._is_16_bit and self.tile[:2] in _FUSING_TILES
        of_layers = {"rc": "activate", "rr": "dactivate"} if fuses else {}
        return EPILOGUES[self.variant or of_layers.get(self.layouts, "linear")]

    @property
    def grouped(self) -> str:
        """The groups that a Hopper row serves. They cannot lie along a contiguous dimension, but
        FP8 rows serve those in K too, by whole blocks."""
        if self.math == "fp8":
            return "in_m"
        if self.kind not in ("pingpong", "cooperative") or not self._is_16_bit:
            return "no"
        return {"rc": "in_m", "rr": "in_m", "cr": "in_k"}.get(self.layouts, "no")

    @property
    def gathers(self) -> bool:
        """Whether a list can name the rows of a. A larger tile leaves too few registers."""
        takes_groups = bool(self.variant) and self.epilogue.takes_groups
        return takes_groups and self.tile[0] * self.tile[1] <= 128 * 128

    @property
    def most_segments(self) -> int:
        """Each has its own TMA descriptors, which lengthen a launch. So only a layer's large tiles
        take several."""
        least_tile = 128 * (128 if self.kind == "pingpong" else 192)
        is_large = self.family is WGMMA and self.tile[0] * self.tile[1] >= least_tile
        takes = is_large and self._is_16_bit and self.layouts[0] == "r" and not self.variant
        return _MOST_SEGMENTS if takes else 1

    @property
    def takes_low_rank(self) -> bool:
        """Whether a further product of a short K can join its sums, as an adapter's does."""
        return self.epilogue.takes_low_rank if self.variant else self.most_segments > 1

    @property
    def widths(self) -> range:
        """Along N, of the tiles that it serves."""
        n = self.tile[1]
        # A row-major b comes in boxes, which are slow to load if their rows are short.
        step = min(32, n // 2) if self.layouts[1:] == "r" else 16 if self.is_scaled else 8
        step *= n // self.instruction[1] if self.family is WGMMA else 1
        return range(n - (n - (self.narrowest or n)) // step * step, n + 1, step)

    @property
    def most_joined(self) -> int:
        """How many slices of K a cluster can add up, in its stages."""
        sums = self.tile[0] * self.tile[1] // (1 if self.kind == "pingpong" else 2)
        if self.kind not in ("pingpong", "cooperative") or self.variant or self.math == "int8":
            return 1
        return 1 + self.stage_room // (4 * sums)

    @property
    def has_rare_width(self) -> bool:
        """Whether it needs a wgmma that CUTLASS leaves out by default."""
        shares = (width * self.instruction[1] // self.tile[1] for width in self.widths)
        return self.family is WGMMA and not set(shares) <= set(_USUAL_WIDTHS)

    @property
    def instruction(self) -> Shape:
        if self.uses_wgmma:
            # Two warp groups stand side by side where their strips of 64 rows would not pair up.
            side_by_side = self.kind != "pingpong" and self.tile[0] % 128 != 0
            return (64, self.tile[1] // (1 + side_by_side), 32 // ELEMENT_BYTES[self.dtype])
        if self.kind != "mma":
            return (1, 1, 1)
        if self.dtype == "f64":
            return (16, 8, 4) if self.arch == 90 else (8, 8, 4)
        if self.arch == 70:
            return (8, 8, 4)
        return (16, 8, 8) if self.arch == 75 or self.dtype == "f32" else (16, 8, 16)

    @property
    def share(self) -> Shape:
        """The part of a tile that reads shared memory together: a warp's, or one wgmma."""
        m, n, k = self.tile
        if self.kind == "simt3x":
            return (m // 4, n // 2, k)
        return self.instruction if self.uses_wgmma else self.warp or self.tile

    @property
    def threads(self) -> int:
        """Of a row that has a warp shape."""
        return 32 * prod(self.tile) // prod(self.warp or self.tile)

    @property
    def stages(self) -> int:
        if self.family is not WGMMA:
            return self.stage_count
        return self.stage_room // self._stage_bytes

    @property
    def stage_room(self) -> int:
        """The bytes that a wgmma kernel divides into stages."""
        return self._hopper_room(self.staging_bytes) if self.family is WGMMA else 0

    @property
    def staging_bytes(self) -> int:
        """Those in which it stages the result."""
        return self.ring * self._ring_step if self.family is WGMMA else 0

    @property
    def ring(self) -> int:
        """How many subtiles of the result each warp of a wgmma kernel can stage."""
        if self.kind != "pingpong":
            return 2
        # Inputs are fetched two subtiles ahead, or three if that costs no stage.
        inputs, outputs = self.epilogue.staged_inputs, self.epilogue.staged_outputs
        least, most = max(2, 2 * inputs + outputs), max(4, 3 * inputs + outputs)
        spare = self._hopper_room(least * self._ring_step) % self._stage_bytes
        return min(most, least + spare // self._ring_step)

    @property
    def staged_scales(self) -> tuple[int, int]:
        """The most stages that an FP8 row can have, and the floats of each one's block scales."""
        if self.math != "fp8":
            return 0, 0
        m, n, k = self.tile
        stages = HOPPER_SHARED_BYTES // ((m + self.widths.start) * k)
        return min(stages, _MOST_STAGES), m + (n if n <= k else 4)

    @property
    def shared_bytes(self) -> int:
        """An upper bound, which the instantiation asserts."""
        if self.uses_wgmma:
            return HOPPER_SHARED_BYTES
        if not self.layouts:
            return 0 if self.kind == "direct" else _STAGED_BYTES
        if self.family is SHALLOW:
            m, n, k = self.tile
            return ELEMENT_BYTES[self.dtype] * (m * n + (m + n) * (k + 8))
        if self.family is SLICED:
            (m, n, k), size = self.tile, ELEMENT_BYTES[self.dtype]
            is_padded = not (self.kind == "dmma" and self.dtype == "f64")
            stage = sum(
                side * k + is_padded * (side * 4 if along_k else k * 32 // size)
                for side, along_k in ((m, self.layouts[0] == "r"), (n, self.layouts[1] == "c"))
            )
            return size * max(self.stages * stage, k // (self.warp or self.tile)[2] * m * (n + 4))
        padding = 0 if self.kind == "mma" else 2 * 8 * self.tile[2] * ELEMENT_BYTES[self.dtype]
        return self.stages * (self._stage_bytes + padding)

    @property
    def _is_16_bit(self) -> bool:
        return ELEMENT_BYTES[self.dtype] == 2

    @property
    def _stage_bytes(self) -> int:
        m, n, k = self.tile
        return (m + n) * k * ELEMENT_BYTES[self.dtype]

    @property
    def _ring_step(self) -> int:
        return _SUBTILE_BYTES * (4 if self.kind == "pingpong" else 8)

    def _hopper_room(self, taken: int) -> int:
        low_parts = 2 * self._stage_bytes if self.math == "tf32x3" else 0
        scales = 4 * max(prod(self.staged_scales), 2 * self.tile[1] * self.is_scaled)
        others = _BARRIER_BYTES + scales + low_parts + taken
        return (HOPPER_SHARED_BYTES - others) // 1024 * 1024


def _spell(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
