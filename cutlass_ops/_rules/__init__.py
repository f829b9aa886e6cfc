"""Teaches torch's transforms and tools about the ops."""

from . import vmap  # noqa: F401
from .deferred import import_after

# These take seconds to import, and many programs use none of them.
import_after("torch._inductor.decomposition", "inductor", "compile_cache")
import_after("torch._inductor.runtime.benchmarking", "inductor_timing")
import_after("torch.utils.flop_counter", "flops")
import_after("torch.distributed.tensor", "sharding")
