"""The commands of `python -m cutlass_ops`."""
