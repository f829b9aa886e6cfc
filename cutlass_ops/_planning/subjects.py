"""What `tune` can be given, and the operands on which it times each."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _shapes
from .._case import Case, Operands, rotation_length
from .._ops.call import call_of
from .._routing import Route
from .search import MOST_INPUTS, Search

Subject = Case | Operands


def subjects_in(
    given: Any, defaults: dict[str, str], options: dict[str, Any]
) -> Iterator[Subject | Route]:
    epilogue = options["activation"], options["backward"]
    if isinstance(given, str | os.PathLike):
        yield from _shapes.cases_from([os.fspath(given)], defaults, *epilogue)
        return
    if isinstance(given, Route):
        if given.kernel and not given._problems:
            warnings.warn(
                f"tune skips {given}: it takes only what routed() lists, and no grouped, 8-bit or "
                "large symmetric product",
                stacklevel=2,
            )
        yield given
        return
    if isinstance(given, Tensor) or not isinstance(given, Iterable):
        raise TypeError(
            f"tune: a {type(given).__name__} is not a shape, a file, a route or a pair of tensors"
        )
    items = list(given)
    if items and all(isinstance(item, int) for item in items):
        yield from _shapes.cases_from(["x".join(map(str, items))], defaults, *epilogue)
    elif len(items) in (2, 3) and all(isinstance(item, Tensor) for item in items[:2]):
        operands = Operands(items[0], items[1], items[2] if len(items) == 3 else None)
        if 0 in (*call_of(*operands, **options).result_shape(), operands.a.size(-1)):
            raise ValueError("tune: an empty product has no plans")
        yield operands
    else:
        for item in items:
            yield from subjects_in(item, defaults, options)


@contextmanager
def search_of(subject: Subject, options: dict[str, Any]) -> Iterator[Search]:
    if isinstance(subject, Case):
        with subject.precision():
            yield Search(subject.rotation(MOST_INPUTS), subject.options)
    else:
        count = rotation_length(subject.a.nbytes + subject.b.nbytes, MOST_INPUTS)
        a, b, c = subject
        copies = [Operands(_like(a), _like(b), c if c is None else _like(c)) for _ in range(count)]
        yield Search(copies, options)


def _like(tensor: Tensor) -> Tensor:
    """Random values on the current GPU, with the same strides and alignment."""
    size = tensor.element_size()
    offset = (tensor.storage_offset() if tensor.is_meta else tensor.data_ptr() // size) % 64
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.randn(offset + span + 1, dtype=tensor.dtype, device="cuda")
    return memory.as_strided(tensor.shape, tensor.stride(), offset)
