"""Renames the `kernel` argument, which clashes with a parameter of Inductor's own functions."""

from typing import Any

from torch._inductor.decomposition import fast_random_decomps, register_decomposition

from .._ops.call import ops


@register_decomposition(ops.gemm.default)
def _renamed(*arguments: Any, kernel: str | None = None, **options: Any) -> Any:
    return ops._gemm.default(*arguments, kernel_name=kernel, **options)


# An earlier compilation has left a copy of the table.
fast_random_decomps.cache_clear()
