"""Which threadblock, warp and instruction shapes CUTLASS computes right, with no compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from . import _tiles
from ._measure.case import spell_dtype as _spell_dtype
from ._tiles.config import spell as _spell

__all__ = ["Tile", "check", "legal"]


@dataclass(frozen=True, kw_only=True)
class Tile(Mapping[str, Any]):
    """A legal kernel. It is also a mapping of the arguments of `check`, as in `check(**tile)`."""

    arch: int
    dtype: torch.dtype
    threadblock: tuple[int, int, int]
    warp: tuple[int, int, int] | None
    instruction: tuple[int, int, int]
    stages: int | None
    alignment: int
    output_alignment: int
    a: str
    b: str
    cluster: tuple[int, int, int]
    schedule: str | None
    output_dtype: torch.dtype

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Any:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


def check(
    *,
    arch: int,
    dtype: torch.dtype,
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
    output_dtype: torch.dtype | None = None,
) -> list[str]:
    """The rules that a kernel breaks, the last with a nearby legal shape. Empty means legal.

    The result is row-major, and sums are float32, or float64 for float64.

    Args:
        arch: As in 80 for sm80. With 90 and no warp shape, the kernel is a 3.x one.
        threadblock: (M, N, K), as are `warp` and `instruction`.
        instruction: (1, 1, 1) is SIMT. Defaults to the tensor cores', and for float32 to SIMT.
        stages: Defaults to 3 on tensor cores from sm80 on, to all that fit for 3.x, and else to 2.
        alignment: In elements, of a and b. Defaults to the widest, as does `output_alignment`.
        a: "row" or "col", as is `b`.
        cluster: Blocks along (M, N), for 3.x.
        schedule: "pingpong" or "cooperative", for 3.x. Defaults to the latter where M allows it.
        output_dtype: Defaults to `dtype`.
    """
    config = _config(**locals())
    reasons = _tiles.broken_rules(config)
    if reasons and (nearest := _tiles.nearest_legal(config)):
        reasons[-1] += f". A nearby legal shape: {_changes(config, nearest)}"
    return reasons


def legal(
    *,
    arch: int,
    dtype: torch.dtype,
    threadblock: Sequence[int] | None = None,
    warp: Sequence[int] | None = None,
    **options: Any,
) -> list[Tile]:
    """The legal shapes of up to 256 a side and 16 warps, with the other arguments of `check`.

    A given `threadblock` or `warp` leaves only the shapes that have it.
    """
    some = (128, 128, 32)
    is_3x = _tiles.is_3x(arch, _spell_dtype(dtype), warp, options.get("instruction"))
    any_warp = None if is_3x else warp or some
    like = _config(
        arch=arch, dtype=dtype, threadblock=threadblock or some, warp=any_warp, **options
    )
    dtypes: dict[str, Any] = {"dtype": dtype, "output_dtype": getattr(torch, like.output_dtype)}
    schedules = [like.schedule]
    if not like.warp and not options.get("schedule"):
        schedules = ["pingpong", "cooperative"]
    return [
        Tile(**vars(config) | dtypes)
        for schedule in schedules
        for config in _tiles.legal_configs(replace(like, schedule=schedule), bool(threadblock))
        if warp is None or config.warp == like.warp
    ]


def _config(**arguments: Any) -> _tiles.Config:
    for name in ("dtype", "output_dtype"):
        if arguments.get(name) is not None:
            arguments[name] = _spell_dtype(arguments[name])
    return _tiles.complete(**arguments)


def _changes(config: _tiles.Config, other: _tiles.Config) -> str:
    always = ("threadblock", "warp") if other.warp else ("threadblock",)
    return ", ".join(
        _spell_argument(name.replace("_", " "), value)
        for name, value in vars(other).items()
        if name in always or value != getattr(config, name)
        if other.warp or name != "instruction"
    )


def _spell_argument(name: str, value: object) -> str:
    if value is None:
        return f"{name} unset"
    return f"{name} {_spell(value) if isinstance(value, tuple) else value}"
