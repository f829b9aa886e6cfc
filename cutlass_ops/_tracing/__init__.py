"""Traces a module's Python into a graph, with guards on everything that the code read.

The code never holds a real object, only stand-ins that record each read. So it cannot depend on
anything that the guards lack, and it cannot change anything. What a stand-in does not understand
ends the trace, or in a transformer's block only the call that it is in: see `opaque`.
"""
