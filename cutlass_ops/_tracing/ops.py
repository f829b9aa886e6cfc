"""Records an op of torch, with all that can be known of its result before it runs."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import opaque
from .recorder import is_traced_op, name_of_target
from .tensors import Extent, Symbol, Unknown

if TYPE_CHECKING:
    from .tracer import Tracer

_KEEP_SHAPE = "contiguous", "to", "type_as", "float", "dropout"
_WRITE_VALUES = "masked_fill_", "copy_", "index_copy_", "fill_", "zero_"


def result_of(
    tracer: "Tracer", target: Any, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    name, operands = (
        name_of_target(target),
        list(opaque.recorded_among(*arguments, *options.values())),
    )
    is_operator = getattr(target, "__module__", "") in ("_operator", "builtins")
    is_followed = is_operator or is_traced_op(name)
    if not is_followed and not (
        operands and tracer.leaves_calls and (name[-1] != "_" or name in _WRITE_VALUES)
    ):
        tracer.refuse(f"it calls torch's {name}")
    given, named = opaque.nodes_of(tracer, (tuple(arguments), dict(options)))
    value = None
    with tracer.attempt() if tracer.leaves_calls else nullcontext():
        if name == "scaled_dot_product_attention":
            value = _attended(tracer, *arguments[:3])
        elif any(type(own) is Unknown for own in operands):
            value = _projected(tracer, given, named, *arguments[:2]) if name == "linear" else None
        elif is_followed:
            value = _example_of(tracer, target, arguments, operands, given, named)
    node = tracer.recorder.add(target, given, named, value)
    if value is None:
        opaque.check_may_run(tracer)
        return Unknown(tracer, node, leading=_leading_after(name, arguments))
    if isinstance(value, Tensor):
        return Symbol(tracer, node)
    if not isinstance(value, tuple | list):
        tracer.refuse("it reads a tensor's type")
    parts = (
        tracer.recorder.add(operator.getitem, (node, i), {}, own) for i, own in enumerate(value)
    )
    return tuple(Symbol(tracer, own) for own in parts)


def _example_of(
    tracer: "Tracer",
    target: Any,
    arguments: Sequence[Any],
    operands: list[Any],
    given: Any,
    named: Any,
) -> Any:
    try:
        if target is operator.getitem:
            return _indexed(tracer, *arguments)
        for own in operands:
            if type(own) is Symbol:
                own.example()
            elif own.shift:
                tracer.refuse("it computes with its number of tokens")
        return tracer.recorder.run(target, given, named)
    except Exception as error:
        # The real sizes may well suit it.
        if tracer.is_block:
            tracer.refuse(f"tracing it raised {error!r:.120}")
        raise


def _attended(tracer: "Tracer", *operands: Any) -> Tensor | None:
    if [type(own) for own in operands] != [Symbol] * 3:
        return None
    q, k, v = (own.example() for own in operands)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and q.size(0) == k.size(0) == v.size(0)
        and q.size(1) >= max(k.size(1), v.size(1))
    ):
        return None
    opaque.check_may_run(tracer)
    casts = torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64
    dtype = torch.get_autocast_dtype(q.device.type) if casts else q.dtype
    shape = q.size(0), q.size(2), q.size(1), v.size(3)
    return tracer.recorder.empty(shape, dtype, q.device).transpose(1, 2)


def _projected(tracer: "Tracer", given: Any, named: Any, x: Any, weight: Any = None) -> Any:
    """A linear layer settles the width, the dtype and the device, or else it raises."""
    others = [*given[1:], *named.values()]
    is_known = all(own is None or "example_value" in own.meta for own in others)
    if type(x) is not Unknown or x.leading is None or type(weight) is not Symbol or not is_known:
        return None
    matrix = weight.example()
    example = tracer.recorder.empty((*x.leading, matrix.size(-1)), matrix.dtype, matrix.device)
    return tracer.recorder.run(torch._C._nn.linear, (example, *given[1:]), named)


def settled(tracer: "Tracer", x: Unknown, width: int, dtype: torch.dtype) -> Symbol:
    """The input of a layer that takes that width, and rounds it to that dtype."""
    assert x.leading is not None and tracer.inputs.tokens is not None
    example = tracer.recorder.empty((*x.leading, width), dtype, tracer.inputs.tokens.device)
    return Symbol(tracer, tracer.recorder.add(_as_input, (x.node, width, dtype), {}, example))


def _as_input(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    if x.size(-1) != width:
        raise RuntimeError(f"a layer of {width} features was given the shape {list(x.shape)}")
    return x if x.dtype == dtype else x.to(dtype)


def _leading_after(name: str, arguments: Sequence[Any]) -> tuple[int, ...] | None:
    if not arguments or type(arguments[0]) is not Unknown:
        return None
    if name in _KEEP_SHAPE:
        return arguments[0].leading
    sizes = (
        arguments[1]
        if len(arguments) == 2 and type(arguments[1]) in (tuple, list)
        else arguments[1:]
    )
    if name not in ("view", "reshape") or len(sizes) < 2:
        return None
    known = [
        own
        for own in sizes[:-1]
        if (type(own) is Extent and not own.shift) or (type(own) is int and own >= 0)
    ]
    found: tuple[Any, ...] = tuple(
        own.node.meta["example_value"] if type(own) is Extent else own for own in known
    )
    return found if len(found) == len(sizes) - 1 else None


def _indexed(tracer: "Tracer", tensor: Symbol, index: Any) -> Tensor:
    """An axis of tokens must stay whole. One of fixed size may give a row for each token."""
    example, recorder = tensor.example(), tracer.recorder
    entries = list(index) if type(index) is tuple else [index]
    axis, plain, lengths = 0, [], {}
    for entry in entries:
        if entry is ...:
            axis += example.dim() - sum(own is not None and own is not ... for own in entries)
        elif entry is not None:
            bounds = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
            if recorder.varies(example.size(axis)) and any(own is not None for own in bounds):
                tracer.refuse("it slices its tokens")
            if type(entry) is Symbol and entry.example().dtype == torch.int64:
                entry = entry.node
            elif type(entry) is slice and type(entry.stop) is Extent:
                lengths[axis] = _length_of(tracer, entry, example.size(axis))
                entry = slice(None)
            elif any(own is not None and type(own) is not int for own in bounds):
                tracer.refuse("it indexes a tensor")
            axis += 1
        plain.append(entry)
    if lengths:
        shape = [lengths.get(axis, size) for axis, size in enumerate(example.shape)]
        example = recorder.empty(shape, example.dtype, example.device)
    found: Tensor = recorder.run(operator.getitem, (example, tuple(plain)), {})
    return found


def _length_of(tracer: "Tracer", rows: slice, size: int) -> int:
    """Of `start : start + tokens`."""
    start: Any = 0 if rows.start is None else rows.start
    if (
        type(start) is not int
        or rows.step is not None
        or not 0 <= start == rows.stop.shift
        or rows.stop > size
    ):
        tracer.refuse("it indexes a tensor")
    return int(rows.stop.node.meta["example_value"] - start)
