"""Teaches torch's transforms and tools about the ops."""

from . import vmap  # noqa: F401
from .deferred import import_after

# Both take seconds to import, and most programs use neither.
import_after("torch.utils.flop_counter", f"{__name__}.flops")
import_after("torch.distributed.tensor", f"{__name__}.sharding")
