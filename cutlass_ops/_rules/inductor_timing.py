"""Lets Inductor time torch's own kernels while routing is on.

It pads and autotunes by those times, and caches its choices for processes that do not route.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch._inductor import utils
from torch._inductor.runtime.benchmarking import benchmarker

from .._native import native


@contextmanager
def _left_to_torch() -> Iterator[None]:
    before = native.set_timed_by_inductor(True)
    try:
        yield
    finally:
        native.set_timed_by_inductor(before)


_TIMERS = [(benchmarker, name) for name in dir(benchmarker) if name.startswith("benchmark_gpu")]
for _owner, _name in [*_TIMERS, (utils, "_do_bench_using_profiling")]:
    setattr(_owner, _name, _left_to_torch()(getattr(_owner, _name)))
