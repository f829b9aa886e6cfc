"""What `tune` can be given, and the operands on which it times each."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._measure.case import Case, random_values, rotation_length
from .._measure.shapes import cases_from
from .._routing import Route
from .arguments import Arguments, planned_call, segments_of
from .search import MOST_INPUTS, Search

Subject = Case | Arguments


def subjects_in(
    given: Any, defaults: dict[str, str], kind: str, options: Arguments
) -> Iterator[Subject | Route]:
    """`defaults` and `kind` are for shapes, and `options` for tensors too."""
    product = kind, options["activation"], options["backward"]
    if isinstance(given, str | os.PathLike):
        yield from cases_from([os.fspath(given)], defaults, *product)
    elif isinstance(given, Route):
        if given.kernel and not given._problems:
            warnings.warn(
                f"tune skips {given}: it takes only what routed() lists, and no large "
                "symmetric product",
                stacklevel=2,
            )
        yield given
    elif isinstance(given, Mapping):
        if kind != "plain" or given.keys() & {"kernel", "split_k", "arch"}:
            raise ValueError("tune: tensors take no kind, and no kernel, split_k or arch")
        arguments = options | dict(given)
        if 0 in (*planned_call(**arguments).result_shape(), segments_of(given["a"])[0].size(-1)):
            raise ValueError("tune: an empty product has no plans")
        yield arguments
    elif isinstance(given, Tensor) or not isinstance(given, Iterable):
        raise TypeError(
            f"tune: a {type(given).__name__} is not a shape, a file, a route or a pair of tensors"
        )
    else:
        items = list(given)
        if items and all(isinstance(item, int) for item in items):
            items = ["x".join(map(str, items))]
        elif len(items) in (2, 3) and all(isinstance(item, Tensor) for item in items[:2]):
            items = [dict(zip("abc", items, strict=False))]
        for item in items:
            yield from subjects_in(item, defaults, kind, options)


def precision_of(subject: Subject) -> AbstractContextManager[None]:
    return subject.precision() if isinstance(subject, Case) else nullcontext()


def search_of(subject: Subject) -> Search:
    def fresh() -> Arguments:
        if isinstance(subject, Case):
            return subject.arguments()
        copy: Arguments = tree_map_only(Tensor, _like, subject)
        return copy | {name: _indices(subject, name) for name in ("offsets", "target")}

    first = fresh()
    size = sum(own.nbytes for own in tree_leaves(first) if isinstance(own, Tensor))
    return Search([first, *(fresh() for _ in range(rotation_length(size, MOST_INPUTS) - 1))])


def _indices(arguments: Arguments, name: str) -> Tensor | None:
    """Their values matter."""
    given: Tensor | None = arguments.get(name)
    if given is not None and given.is_meta:
        raise ValueError(f"tune: {name} must have values, so it cannot be a meta tensor")
    return given if given is None else given.to("cuda")


def _like(tensor: Tensor) -> Tensor:
    """Random values on the current GPU, with the same strides and alignment."""
    size = tensor.element_size()
    offset = (tensor.storage_offset() if tensor.is_meta else tensor.data_ptr() // size) % 64
    span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = random_values([int(offset + span + 1)], tensor.dtype, "cuda")
    return memory.as_strided(tensor.shape, tensor.stride(), offset)
