"""Makes ops of Python functions."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import prologue
from .call import ops

Result = TypeVar("Result")
_library = torch.library.Library("cutlass_ops", "FRAGMENT")


def recorded_whole(name: str, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, which compiling and exporting see as one composite op that autograd then runs.

    Dynamo's own tracing of an autograd function loses a gradient when two arguments are one tensor,
    and all gradients in a strict export.
    """
    _define(name, function, "CompositeImplicitAutograd")
    op = getattr(ops, name).default

    def run(*arguments: Any) -> Result:
        is_traced = torch.compiler.is_compiling() and not prologue.is_transformed()
        result: Result = (op if is_traced else function)(*arguments)
        return result

    return run


def fake_of(name: str, function: Callable[..., Any]) -> Any:
    """Makes `function` an op that tracing does not enter, with the decorated fake kernel."""
    _define(name, function, "CompositeExplicitAutograd")
    return torch.library.register_fake(f"cutlass_ops::{name}", lib=_library)


def _define(name: str, function: Callable[..., Any], key: str) -> None:
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, function, key)


def ops_to_save() -> list[Any]:
    """The ops in which `gemm` and the layers multiply, for a selective checkpointing policy."""
    names = "gemm", "_gemm", "_product", "_gram", "_grouped", "_scaled_gemm"
    others = "_logit_terms", "_chunked_loss"
    return [getattr(ops, name).default for name in (*names, *others)]
