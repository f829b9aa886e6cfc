"""The menu: every kernel that the library can hold."""

from typing import Any

from .row import Row, Shape

HALVES = "f16 bf16"
ALL = "rc rr cr cc"
# Swapping a and b turns cc into rr, so rows whose speed matters less go without it.
MOST = "rc rr cr"


def _rows(arch: int, maths: str, kind: str, layouts: str, tile: Shape, **more: Any) -> list[Row]:
    return [
        Row(arch, math, kind, layout, tile, **more)
        for math in maths.split()
        for layout in layouts.split() or [""]
    ]


# fmt: off
MENU: tuple[Row, ...] = (
    # Hopper. Ping-pong hides a tile's epilogue behind the next tile's main loop.
    *_rows(90, HALVES, "pingpong", ALL, (128, 192, 64), cluster=(2, 1), efficiency=0.610),
    *_rows(90, HALVES, "pingpong", ALL, (128, 128, 64), cluster=(2, 1), efficiency=0.832),
    *_rows(90, HALVES, "cooperative", ALL, (128, 256, 64), cluster=(2, 1), efficiency=0.560),
    *_rows(90, HALVES, "cooperative", ALL, (128, 192, 64), cluster=(2, 1), efficiency=1.320),
    *_rows(90, HALVES, "cooperative", ALL, (128, 128, 64), efficiency=0.523),
    *_rows(90, HALVES, "streamk", ALL, (128, 256, 64), cluster=(2, 1), efficiency=0.560),
    *_rows(90, HALVES, "pingpong", ALL, (64, 128, 64), efficiency=0.425),
    *_rows(90, HALVES, "pingpong", "rc rr", (128, 160, 64), cluster=(2, 1), efficiency=0.695),
    *_rows(90, HALVES, "pingpong", ALL, (128, 64, 64), cluster=(2, 1), efficiency=0.916),
    *_rows(90, HALVES, "pingpong", ALL, (64, 64, 64), efficiency=0.234),
    *_rows(90, HALVES, "pingpong", ALL, (64, 32, 128), efficiency=0.298),
    *_rows(90, HALVES, "pingpong", ALL, (64, 16, 128), efficiency=0.980),
    # TF32 wgmma reads only K-major operands from shared memory; cc passes a through registers.
    *_rows(90, "tf32", "pingpong", "rc", (128, 192, 32), cluster=(2, 1), efficiency=1.160),
    *_rows(90, "tf32", "cooperative", "rc cc", (128, 256, 32), cluster=(2, 1), efficiency=1.420),
    *_rows(90, "tf32", "streamk", "rc cc", (128, 256, 32), cluster=(2, 1), efficiency=1.200),
    *_rows(90, "tf32", "cooperative", "rc cc", (128, 128, 32), efficiency=0.670),
    *_rows(90, "tf32", "pingpong", "rc cc", (64, 128, 32), efficiency=0.646),
    *_rows(90, "tf32", "pingpong", "rc cc", (64, 16, 64), efficiency=0.870),
    *_rows(90, "tf32", "pingpong", "rc cc", (64, 64, 32), efficiency=0.390),
    *_rows(90, "f64", "dmma", ALL, (128, 128, 16), warp=(64, 32, 16), depth=5, efficiency=1.420),
    *_rows(90, "f64", "dmma", ALL, (64, 64, 16), warp=(32, 32, 16), depth=3, blocks_per_sm=3, efficiency=0.852),
    *_rows(90, "f64", "dmma", MOST, (32, 32, 32), warp=(32, 32, 8), depth=4, blocks_per_sm=3, efficiency=0.516),
    *_rows(90, "f64", "dmma", MOST, (16, 16, 64), warp=(16, 16, 16), depth=4, blocks_per_sm=3, efficiency=0.382),
    *_rows(90, "f32", "dmma", MOST, (128, 64, 32), warp=(64, 32, 32), depth=3, blocks_per_sm=2, efficiency=1.070),
    *_rows(90, "f32", "dmma", MOST, (64, 64, 32), warp=(32, 32, 32), depth=3, blocks_per_sm=4, efficiency=0.805),
    *_rows(90, "f32", "dmma", MOST, (32, 32, 64), warp=(32, 32, 16), depth=3, blocks_per_sm=4, efficiency=0.577),
    *_rows(90, "f32", "dmma", MOST, (16, 16, 128), warp=(16, 16, 32), depth=3, blocks_per_sm=4, efficiency=0.437),
    *_rows(90, "f64", "mma", ALL, (64, 64, 16), warp=(32, 32, 16), depth=4, blocks_per_sm=3, efficiency=0.764),

    # Ampere and every later GPU, within the 99 KB of shared memory of sm86 and sm89.
    *_rows(80, HALVES, "mma", MOST, (128, 128, 32), warp=(64, 64, 32), depth=4, blocks_per_sm=2, efficiency=0.9),
    *_rows(80, HALVES, "mma", MOST, (64, 64, 64), warp=(32, 32, 64), depth=4, blocks_per_sm=3, efficiency=0.55),
    *_rows(80, HALVES, "mma", MOST, (128, 64, 64), warp=(64, 64, 32), depth=3, blocks_per_sm=2, efficiency=0.6),
    *_rows(80, "tf32", "mma", MOST, (128, 128, 16), warp=(64, 64, 16), depth=4, blocks_per_sm=2, efficiency=0.8),
    *_rows(80, "tf32x3", "mma", MOST, (128, 128, 32), warp=(64, 32, 32), depth=3, efficiency=1.050),
    *_rows(80, "tf32", "mma", MOST, (64, 64, 32), warp=(32, 32, 32), depth=4, blocks_per_sm=3, efficiency=0.55),
    *_rows(80, "f64", "mma", MOST, (64, 64, 16), warp=(32, 32, 16), depth=4, blocks_per_sm=3, efficiency=0.9),
    *_rows(80, "f32", "simt", ALL, (256, 128, 8), warp=(64, 64, 8), depth=4, efficiency=0.980),

    *_rows(75, "f16", "mma", MOST, (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2, efficiency=0.8),
    *_rows(70, "f16", "mma", MOST, (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2, efficiency=0.8),
    *_rows(70, "f32", "simt", ALL, (128, 128, 8), warp=(32, 64, 8), blocks_per_sm=2, efficiency=0.670),
    *_rows(70, "f64", "simt3x", ALL, (64, 64, 8), blocks_per_sm=2, efficiency=0.6),

    # Shapes that no GemmUniversal tile fits.
    *_rows(70, "f32", "sliced", MOST, (64, 64, 16), warp=(32, 64, 8), depth=4, blocks_per_sm=2, efficiency=0.600),
    *_rows(70, "f32", "sliced", MOST, (32, 64, 32), warp=(32, 64, 8), depth=4, blocks_per_sm=2, efficiency=0.732),
    *_rows(80, HALVES, "streaming", "", (16, 16, 16), blocks_per_sm=3),
    *_rows(80, HALVES, "streaming", "", (32, 32, 16), blocks_per_sm=2),
    *_rows(70, "f16 bf16 f32", "streaming", "", (4, 4, 1), blocks_per_sm=3),
    *_rows(70, "f64", "streaming", "", (4, 4, 1), blocks_per_sm=2),
    *_rows(80, HALVES, "packed", "", (16, 16, 16), blocks_per_sm=8),
    *_rows(80, HALVES, "packed", "", (32, 32, 16), blocks_per_sm=5),
    *_rows(70, "f16 bf16 f32", "packed", "", (4, 4, 1), blocks_per_sm=8),
    *_rows(70, "f64", "packed", "", (4, 4, 1), blocks_per_sm=5),
    *_rows(70, "f16 bf16 f32 f64", "direct", "", (1, 1, 1)),
)
# fmt: on

RETIRED: tuple[str, ...] = ()
"""Names that have left the menu. Forcing one runs the automatic choice, with one warning."""
