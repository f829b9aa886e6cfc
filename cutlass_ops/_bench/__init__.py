"""The benchmark behind `python -m cutlass_ops bench`."""
