"""A pickled `symbolic_trace` graph may import these two from here."""

from ._ops.linear import linear  # noqa: F401
from ._ops.mlp import mlp  # noqa: F401
