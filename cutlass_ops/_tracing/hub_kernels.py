"""Sees through the wrappers that the package `kernels` puts on transformers' attention.

They keep a context variable, by which a module may swap RoPE for a kernel from the hub. A module
that has swapped nothing computes what its wrapped `forward` does.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._plain import has_hooks
from .objects import Source

if TYPE_CHECKING:
    from .tracer import Tracer

_ACTIVE = "_ACTIVE_KERNEL_FUNCS"


def is_wrapper(function: Any) -> bool:
    scope = getattr(function, "__globals__", {})
    is_theirs = scope.get("__name__", "").startswith("kernels.") and _ACTIVE in scope
    return is_theirs and function.__code__.co_name in ("new_forward", "get")


def follow(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    _, variable, label, function = source
    guards, owner = tracer.guards, tracer.spelled(arguments[0])
    guards.require(f"{variable} is {guards.constant(function)}")
    if function.__code__.co_name == "get":
        return tracer.read(f"{variable}({owner})", label)
    active = guards.constant(function.__globals__[_ACTIVE])
    if not guards.holds(f"{active}.get() is None and {guards.constant(_swaps_nothing)}({owner})"):
        tracer.refuse("it may use kernels from the hub")
    return tracer.read(f"{variable}.__wrapped__", label)(*arguments, **options)


def _swaps_nothing(module: Any) -> bool:
    return not any(
        "forward" in vars(own) or has_hooks(own) for own in module._kernel_funcs.values()
    )
