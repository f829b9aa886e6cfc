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
    *_rows(90, HALVES, "pingpong", ALL, (128, 192, 64), narrowest=136),
    *_rows(90, HALVES, "pingpong", ALL, (128, 128, 64), narrowest=32),
    *_rows(90, HALVES, "cooperative", ALL, (128, 256, 64), narrowest=136),
    *_rows(90, HALVES, "cooperative", ALL, (128, 128, 64), narrowest=16),
    *_rows(90, HALVES, "streamk", MOST, (128, 256, 64)),
    *_rows(90, HALVES, "pingpong", ALL, (64, 128, 64), narrowest=40),
    *_rows(90, HALVES, "pingpong", ALL, (64, 32, 128), narrowest=8),
    *_rows(90, HALVES, "pingpong", ALL, (64, 192, 64), narrowest=136),
    *_rows(90, HALVES, "cooperative", ALL, (192, 192, 64), narrowest=96),
    *_rows(90, HALVES, "cooperative", ALL, (256, 192, 64), narrowest=72),
    # Each half of a gate's tile is a whole subtile wide.
    *_rows(90, HALVES, "pingpong", "rc", (192, 128, 64), variant="gate"),
    *_rows(90, HALVES, "pingpong", "rc", (128, 128, 64), variant="gate"),
    *_rows(90, HALVES, "pingpong", "rc", (64, 128, 64), variant="gate"),
    *_rows(90, HALVES, "pingpong", "rr", (128, 192, 64), variant="dgate"),
    *_rows(90, HALVES, "pingpong", "rr", (128, 128, 64), variant="dgate"),
    *_rows(90, HALVES, "pingpong", "rc", (128, 192, 64), variant="exp"),
    *_rows(90, HALVES, "pingpong", "rc", (128, 128, 64), variant="exp"),
    # One width, so that a row's sums have one order.
    *_rows(90, HALVES, "pingpong", "rc", (128, 192, 64), variant="exp_statistics"),
    *_rows(90, HALVES, "pingpong", "rc", (128, 192, 64), variant="dentropy"),
    *_rows(90, HALVES, "pingpong", "rc", (128, 192, 64), variant="add_norm", spare=True),
    *_rows(90, HALVES, "pingpong", "rc", (128, 128, 64), variant="add_norm", spare=True),
    *_rows(90, HALVES, "pingpong", "rr", (128, 192, 64), variant="add_dactivate"),
    *_rows(90, HALVES, "pingpong", "rr", (128, 192, 64), variant="add_dgate"),
    # 8-bit wgmma reads only K-major operands. FP8 needs a second warp group to hide its adding.
    *_rows(90, "fp8 int8", "cooperative", "rc", (128, 256, 128)),
    *_rows(90, "fp8 int8", "cooperative", "rc", (128, 128, 128), narrowest=16),
    *_rows(90, "fp8 int8", "pingpong", "rc", (64, 64, 128), narrowest=16),
    # CUTLASS's own kernel throughout, as the baseline for ours. It runs only when forced.
    *_rows(90, "bf16", "stock", "rc", (128, 256, 64), stage_count=4, spare=True),
    *_rows(90, HALVES, "shallow", MOST, (64, 128, 64), warp=(32, 64, 64), stage_count=1, blocks_per_sm=4),
    *_rows(90, HALVES, "shallow", MOST, (64, 128, 16), warp=(32, 64, 16), stage_count=1, blocks_per_sm=4),
    *_rows(90, HALVES, "shallow", MOST, (64, 64, 64), warp=(16, 64, 64), stage_count=1, blocks_per_sm=5),
    *_rows(90, HALVES, "shallow", MOST, (64, 64, 16), warp=(16, 64, 16), stage_count=1, blocks_per_sm=6),
    # TF32 wgmma reads only K-major operands from shared memory; cc passes a through registers.
    *_rows(90, "tf32", "pingpong", "rc", (128, 192, 32), narrowest=136),
    *_rows(90, "tf32", "cooperative", "rc cc", (128, 256, 32), narrowest=136),
    *_rows(90, "tf32", "streamk", "rc cc", (128, 256, 32)),
    *_rows(90, "tf32", "cooperative", "rc cc", (128, 128, 32), narrowest=16),
    *_rows(90, "tf32", "pingpong", "rc cc", (64, 128, 32), narrowest=24),
    *_rows(90, "tf32", "pingpong", "rc cc", (64, 16, 64), narrowest=8),
    *_rows(90, "tf32x3", "cooperative", "rc", (128, 128, 32)),
    *_rows(90, "f64", "dmma", ALL, (128, 64, 16), warp=(64, 32, 16), stage_count=3, blocks_per_sm=2),
    *_rows(90, "f64", "dmma", ALL, (32, 64, 16), warp=(16, 32, 16), stage_count=3, blocks_per_sm=4),
    *_rows(90, "f64", "dmma", ALL, (64, 64, 16), warp=(32, 32, 16), stage_count=3, blocks_per_sm=3),
    *_rows(90, "f64", "dmma", MOST, (32, 32, 32), warp=(32, 32, 8), stage_count=4, blocks_per_sm=3),
    *_rows(90, "f64", "dmma", MOST, (16, 16, 64), warp=(16, 16, 16), stage_count=4, blocks_per_sm=3),
    *_rows(90, "f64", "dmma", ALL, (64, 16, 16), warp=(16, 16, 16), stage_count=3, blocks_per_sm=6),
    *_rows(90, "f32", "dmma", MOST, (128, 64, 32), warp=(64, 32, 32), stage_count=3, blocks_per_sm=2),
    *_rows(90, "f32", "dmma", MOST, (64, 64, 32), warp=(32, 32, 32), stage_count=3, blocks_per_sm=3),
    *_rows(90, "f32", "dmma", MOST, (32, 32, 64), warp=(32, 32, 16), stage_count=3, blocks_per_sm=3),
    *_rows(90, "f32", "dmma", MOST, (16, 16, 128), warp=(16, 16, 32), stage_count=3, blocks_per_sm=4),
    *_rows(90, "f32", "dmma", ALL, (64, 16, 16), warp=(16, 16, 16), stage_count=3, blocks_per_sm=8),
    *_rows(90, "f64", "mma", ALL, (64, 64, 16), warp=(32, 32, 16), stage_count=4, blocks_per_sm=3, spare=True),

    # Ampere and every later GPU, within the 99 KB of shared memory of sm86 and sm89.
    *_rows(80, HALVES, "mma", MOST, (128, 128, 32), warp=(64, 64, 32), stage_count=4, blocks_per_sm=2, spare=True),
    *_rows(80, HALVES, "mma", MOST, (256, 128, 32), warp=(64, 64, 32), stage_count=4, spare=True),
    *_rows(80, HALVES, "mma", MOST, (128, 64, 32), warp=(64, 32, 32), stage_count=4, blocks_per_sm=3, spare=True),
    *_rows(80, HALVES, "mma", MOST, (64, 64, 64), warp=(32, 32, 64), stage_count=4, blocks_per_sm=3),
    *_rows(80, HALVES, "mma", MOST, (128, 64, 64), warp=(64, 64, 32), stage_count=3, blocks_per_sm=2, spare=True),
    *_rows(80, "tf32", "mma", MOST, (128, 128, 16), warp=(64, 64, 16), stage_count=4, blocks_per_sm=2),
    *_rows(80, "tf32x3", "mma", MOST, (128, 128, 32), warp=(64, 32, 32), stage_count=3),
    *_rows(80, "tf32", "mma", MOST, (64, 64, 32), warp=(32, 32, 32), stage_count=4, blocks_per_sm=3),
    *_rows(80, "f64", "mma", MOST, (64, 64, 16), warp=(32, 32, 16), stage_count=4, blocks_per_sm=3, spare=True),
    *_rows(80, "f32", "simt", ALL, (256, 128, 8), warp=(64, 64, 8), stage_count=4),

    *_rows(75, "f16", "mma", "rc", (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2),
    *_rows(75, "f16", "mma", "rr cr", (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2, spare=True),
    *_rows(70, "f16", "mma", "rc", (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2),
    *_rows(70, "f16", "mma", "rr cr", (128, 128, 32), warp=(64, 64, 32), blocks_per_sm=2, spare=True),
    *_rows(70, "f32", "simt", ALL, (128, 128, 8), warp=(32, 64, 8), blocks_per_sm=2),
    *_rows(70, "f64", "simt3x", ALL, (64, 64, 8), blocks_per_sm=2),

    # Shapes that no GemmUniversal tile fits.
    *_rows(70, "f32", "sliced", MOST, (64, 64, 16), warp=(32, 64, 8), stage_count=4, blocks_per_sm=2),
    *_rows(70, "f32", "sliced", MOST, (32, 64, 32), warp=(32, 64, 8), stage_count=4, blocks_per_sm=2),
    *_rows(80, HALVES, "streaming", "", (16, 16, 16), blocks_per_sm=3),
    *_rows(80, HALVES, "streaming", "", (32, 32, 16), blocks_per_sm=2),
    *_rows(70, "f16 bf16 f32", "streaming", "", (4, 4, 1), blocks_per_sm=3),
    *_rows(70, "f64", "streaming", "", (4, 4, 1), blocks_per_sm=2),
    *_rows(80, HALVES, "packed", "", (16, 16, 16), blocks_per_sm=8),
    *_rows(80, HALVES, "packed", "", (32, 32, 16), blocks_per_sm=5),
    *_rows(70, "f16 bf16 f32", "packed", "", (4, 4, 1), blocks_per_sm=8),
    *_rows(70, "f64", "packed", "", (4, 4, 1), blocks_per_sm=5),
    *_rows(70, "f16 bf16 f32 f64", "direct", "", (1, 1, 1)),

    # Groups, where the Hopper kernel does not serve them.
    *_rows(70, "f16 bf16 f32 f64", "plain", "", (64, 64, 16), blocks_per_sm=2),
)
# fmt: on
