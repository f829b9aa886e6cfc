"""Teaches torch's transforms and tools about the ops."""

from . import vmap  # noqa: F401
from .deferred import import_after

# These take seconds to import, and many programs use none of them.
import_after("torch._inductor.decomposition", f"{__name__}.inductor")
import_after("torch._inductor.decomposition", f"{__name__}.compile_cache")
import_after("torch._inductor.runtime.benchmarking", f"{__name__}.inductor_timing")
import_after("torch.utils.flop_counter", f"{__name__}.flops")
import_after("torch.distributed.tensor", f"{__name__}.sharding")
