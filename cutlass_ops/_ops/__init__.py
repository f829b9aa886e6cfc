"""The products, each with its function and its fake kernel."""

# They define ops that the layers call by name.
from . import blocks, gate, grouped_gemm, rows, scaled_gemm  # noqa: F401
