"""Turns what routing has counted into products to tune, each for a range of M."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._measure.case import DTYPES, spell_dtype
from .._measure.layer_case import LayerCase
from .._routing import Route
from . import tuning_file

_REACH = 8
"""An entry serves an M that is up to one part in so many away from its own."""
_VECTOR_BYTES = 16
_NAMES = {spell_dtype(dtype): name for name, dtype in reversed(DTYPES.items())}


@dataclass(frozen=True, kw_only=True)
class RoutedCase(LayerCase):
    """A product that a model ran. `a` and `b` are forms, as in a tuning file."""

    problem: dict[str, Any]
    """As a tuning file spells it."""
    calls: int
    """Of every M in its range."""
    m_range: tuple[int, int]

    def matrix(self, rows: int, cols: int, order: str, dtype: str, device: str) -> Tensor:
        if order.startswith("col"):
            return self.matrix(cols, rows, order.replace("col", "row"), dtype, device).mT
        if order == "strided":
            return super().matrix(rows, 2 * cols, "row", dtype, device)[..., ::2]
        padding = -cols % (_VECTOR_BYTES // DTYPES[dtype].itemsize)
        if order == "row":
            return super().matrix(rows, cols + padding, "row", dtype, device)[..., :cols]
        if padding and rows > 1:
            return super().matrix(rows, cols, "row", dtype, device)
        return super().matrix(rows, cols + 1, "row", dtype, device)[..., 1:]


def cases_of(routes: Iterable[Route]) -> Iterator[RoutedCase]:
    """Products that differ only by a little in M become one, with the M that had most calls."""
    alike: dict[tuple[Any, ...], Counter[int]] = defaultdict(Counter)
    for route in routes:
        for key, count in route._problems:
            problem = dict(key)
            m = problem.pop("m")
            alike[tuple(problem.items())][m] += count
    for fields, calls in alike.items():
        rest = sorted(calls)
        while rest:
            near = [rest.pop()]
            while rest and rest[-1] >= near[0] - near[0] // _REACH:
                near.append(rest.pop())
            m = max(near, key=calls.__getitem__)
            m_range = min(near[-1], m - m // _REACH), max(near[0], m + m // _REACH)
            yield _case(dict(fields), m, sum(calls[own] for own in near), m_range)


def _case(problem: dict[str, Any], m: int, calls: int, m_range: tuple[int, int]) -> RoutedCase:
    precision = problem["precision"]
    return RoutedCase(
        group="routed",
        name="",
        dtype=_NAMES[problem["dtype"]] if precision == "ieee" else precision,
        out=_NAMES[problem["out_dtype"]],
        m=m,
        c="full" if problem["c"] else "none",
        scales=(problem["a_scale"], problem["b_scale"]) if problem["a_scale"] else (),
        problem=problem | {"m": m},
        calls=calls,
        m_range=(m_range[0], min(m_range[1], tuning_file.MOST_COUNT)),
        **{name: problem[name] for name in ("batch", "n", "k", "a", "b", "groups")},
    )
