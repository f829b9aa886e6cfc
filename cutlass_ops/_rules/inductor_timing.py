"""Lets Inductor time torch's own kernels while routing is on.

It pads and autotunes by those times, and caches its choices for processes that do not route.
"""

from torch._inductor import utils
from torch._inductor.runtime.benchmarking import benchmarker

from .._routing import timed_by

_TIMERS = [(benchmarker, name) for name in dir(benchmarker) if name.startswith("benchmark_gpu")]
for _owner, _name in [*_TIMERS, (utils, "_do_bench_using_profiling")]:
    setattr(_owner, _name, timed_by("inductor")(getattr(_owner, _name)))
