"""Divides the GPU's time in a step by the kind of work."""

import re
from collections.abc import Callable, Iterable

import torch
from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity

KINDS = "products", "attention", "optimizer", "rest"
# The first that matches a kernel's name. Inductor names its own after their neighbours too.
_PATTERNS = {
    "rest": r"^triton_(?!tem)|cutlass_ops::.*\b(quantize_\w+<|sum<|merge_tile_sums<|balance\(|"
    r"norm_(for|back)ward<|rotate_heads<|add_partials\(|sweep_adapters<|place_matrices\(|"
    r"expand_masked<|drop_values<|dequantize_codes<|(count|place)_slots\(|dot_rows<|gate_runs<|"
    r"diverge_rows<|clear_rows\()",
    "attention": r"flash_(fwd|bwd)|fmha|_sdpa_|cudnn",
    "optimizer": r"multi_tensor_apply",
    "products": r"cutlass|nvjet|gemm|gemv|cublas|splitKreduce|triton_tem|_grouped_|moe_.*_proj",
}

Span = tuple[str, float, float]
"""A kernel's name, start and end, in microseconds."""


def kernels_of(step: Callable[[], object]) -> list[Span]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = (own for own in profile.events() if own.device_type == DeviceType.CUDA)
    return [(own.name, own.time_range.start, own.time_range.end) for own in events]


def kind_of(kernel: str) -> str:
    return next((kind for kind, own in _PATTERNS.items() if re.search(own, kernel)), "rest")


def milliseconds_by_kind(spans: Iterable[Span]) -> dict[str, float]:
    """A kernel that starts early waits for the one before it, so it counts from that one's end."""
    times, busy_until = dict.fromkeys(KINDS, 0.0), float("-inf")
    for name, start, end in sorted(spans, key=lambda span: span[1]):
        times[kind_of(name)] += max(0, end - max(start, busy_until)) / 1000
        busy_until = max(busy_until, end)
    return times
