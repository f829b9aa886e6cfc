"""Runs ops on fake tensors, and adds them to a graph in the form that Dynamo's have."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

PRIMES = {
    1: (1000003,),
    2: (1000003, 1000033),
    3: (10007, 10009, 10037),
    4: (1009, 1013, 1019, 1021),
}
"""The input's leading extents during a trace, by their count. A later extent's factors then show
where it is from. They are as large as a tensor's size allows, since no width may share them."""

HAS_OTHER_STRIDES = "cutlass_ops_has_other_strides"
"""In an input's meta, if it is not contiguous as its example is."""

SPLITS = {"chunk", "split", "tensor_split", "unbind"}
_AXIS_PLACES = {**dict.fromkeys(SPLITS, 2), "unbind": 1, "cat": 1, "concat": 1, "squeeze": 1}
"""Among the arguments of the ops that are followed only along an axis of fixed size."""
# Whatever the leading extents are, these ops only keep, move, merge or drop them.
_OPS = _AXIS_PLACES.keys() | {
    *("linear", "addmm", "matmul", "mm", "t", "layer_norm", "rms_norm", "dropout"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"),
    *("view", "reshape", "flatten", "unflatten", "mean", "sum", "softplus", "leaky_relu"),
    *("gelu", "silu", "mish", "relu", "multiply", "divide", "true_divide", "square"),
    *("tensor", "unsqueeze", "transpose", "permute", "stack", "expand", "view_as", "reshape_as"),
    *("view_as_complex", "view_as_real", "repeat", "repeat_interleave"),
    *("arange", "outer", "einsum", "polar", "ones_like", "embedding"),
}
_RESHAPES_IN_PLACE = "t_", "transpose_", "squeeze_", "unsqueeze_"


@cache
def is_traced_op(name: str) -> bool:
    if name in _RESHAPES_IN_PLACE:
        return False
    name = name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, own) for own in packet.overloads()] if packet else []
    return name in _OPS or any(torch.Tag.pointwise in own.tags for own in overloads)


@contextmanager
def unobserved() -> Iterator[None]:
    """For ops that are not the program's own: no mode, profile or log should show them."""
    # Fake tensors log each error that they raise, as when a guessed width is wrong.
    logger, drop = logging.getLogger(FakeTensorMode.__module__), logging.Filter("nothing")
    is_profiled = torch._C._autograd._profiler_enabled()
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableFuncTorch())
        logger.addFilter(drop)
        stack.callback(logger.removeFilter, drop)
        if is_profiled:
            torch._C._autograd._enable_record_function(False)
            stack.callback(torch._C._autograd._enable_record_function, True)
        yield


def is_fixed(size: Any) -> bool:
    """In an example of either tracer's: whether it is the same for any number of tokens."""
    return type(size) is int and all(size % prime for own in PRIMES.values() for prime in own)


def name_of_target(target: Any) -> str:
    """`target` is a function, or the name of a method."""
    return target if isinstance(target, str) else str(target.__name__)


class Recorder:
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.graph, self.refuse = fx.Graph(), refuse
        self.mode = FakeTensorMode()
        self.casts_nothing = False
        """Inside a block that switches autocast off."""
        self.primes: tuple[int, ...] = ()

    def placeholder(self, label: str) -> fx.Node:
        node = self.graph.placeholder("".join(c if c.isalnum() else "_" for c in f"{label}_"))
        node.target, node.meta["label"] = node.name, label
        return node

    def add(self, target: Any, arguments: Any, options: Any, example: Any = None) -> fx.Node:
        """With no example, nothing is known of its result."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, tuple(arguments), dict(options))
        if example is not None:
            node.meta["example_value"] = example
        return node

    def run(self, target: Any, arguments: Any, options: Any) -> Any:
        """On the examples of the nodes among the arguments."""
        given, named = fx.map_arg((arguments, options), lambda own: own.meta["example_value"])
        function = getattr(Tensor, target) if isinstance(target, str) else target
        self._check_is_general(name_of_target(target), given, named)
        with self.mode:
            value = function(*given, **named)
            if self.casts_nothing and isinstance(value, Tensor):
                # The graph has no such block, so it must make no difference.
                with torch._C._DisableAutocast():
                    if function(*given, **named).dtype != value.dtype:
                        self.refuse("it switches autocast off")
        return value

    def empty(self, shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
        with self.mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def factors(self, size: int) -> tuple[list[int], int]:
        """The leading axes whose extents multiply to a size, and the number that is left."""
        axes = [axis for axis, prime in enumerate(self.primes) if size and size % prime == 0]
        rest = size // math.prod(self.primes[axis] for axis in axes)
        if axes and any(rest % prime == 0 for prime in self.primes):
            self.refuse("it multiplies tokens by tokens")
        return axes, rest

    def varies(self, size: Any) -> bool:
        return type(size) is int and any(size and size % prime == 0 for prime in self.primes)

    def _check_is_general(self, name: str, given: Any, named: Any) -> None:
        """That the op's example stands for any number of tokens."""
        if name == "arange" and len(given) + len(named.keys() & {"start", "end", "step"}) > 1:
            if any(map(self.varies, (*given, *named.values()))):
                self.refuse("it computes with its number of tokens")
        elif name in _AXIS_PLACES:
            place, first = _AXIS_PLACES[name], given[0]
            default = tuple(range(first.dim())) if name == "squeeze" else 0
            axes = (
                given[place] if len(given) > place else named.get("dim", named.get("axis", default))
            )
            for tensor in first if isinstance(first, list | tuple) else [first]:
                for axis in axes if isinstance(axes, list | tuple) else [axes]:
                    if self.varies(tensor.size(axis)):
                        self.refuse(
                            "it splits its tokens"
                            if name in SPLITS
                            else f"it uses {name} on its tokens"
                        )
