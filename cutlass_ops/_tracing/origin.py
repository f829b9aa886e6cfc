"""Tells a library's own functions from patches, which may have taken their names."""

from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any


def is_from(package: str, function: Any) -> bool:
    """With all that it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.partition(".")[0] != package:
        return False
    return not hasattr(function, "__wrapped__") or is_torchs(function.__wrapped__, package)


def is_torchs(function: Any, or_from: str = "torch") -> bool:
    if isinstance(function, MethodDescriptorType | WrapperDescriptorType):
        return function.__objclass__.__module__.startswith("torch")
    if isinstance(function, BuiltinFunctionType):
        return (function.__module__ or "").startswith("torch")
    return is_from("torch", function) or is_from(or_from, function)


def is_linear(function: Any) -> bool:
    """DeepSpeed's ZeRO-3 puts its own in place of `F.linear`, only to save memory."""
    name = getattr(function, "__name__", None)
    if name == "zero3_linear_wrap":
        return is_from("deepspeed", function)
    return name == "linear" and is_torchs(function)
