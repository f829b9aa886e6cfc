"""Finds what the fused layers compute in a graph, and puts them in its place.

The graphs come from `_tracing` or from Dynamo. Both record torch's Python functions, and give each
node an `example_value`. The marks around an optimized module's nodes tell where to look.
"""
