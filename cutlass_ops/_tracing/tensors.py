"""The stand-ins for tensors, which record ops in a graph."""

import logging
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

if TYPE_CHECKING:
    from .tracer import Tracer

PRIMES = {
    1: (1000003,),
    2: (1000003, 1000033),
    3: (10007, 10009, 10037),
    4: (1009, 1013, 1019, 1021),
}
"""The input's leading extents during a trace, by their count. A later extent's factors then show
where it is from. They are as large as a tensor's size allows, since no width may share them."""

# Whatever the leading extents are, these ops only keep, merge or drop them.
SPLITS = {"chunk", "split", "tensor_split"}
_OPS = SPLITS | {
    *("linear", "addmm", "matmul", "mm", "t", "layer_norm", "rms_norm", "dropout"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"),
    *("view", "reshape", "flatten", "unflatten", "mean", "sum", "softplus", "leaky_relu"),
    *("gelu", "silu", "mish", "relu", "multiply", "divide", "true_divide", "square"),
    *("tensor", "unsqueeze"),
}
_BINARY = "add", "sub", "mul", "truediv", "floordiv", "pow", "matmul"
_METADATA = "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested"


@cache
def is_traced_op(name: str) -> bool:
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
        logger.addFilter(drop)
        stack.callback(logger.removeFilter, drop)
        if is_profiled:
            torch._C._autograd._enable_record_function(False)
            stack.callback(torch._C._autograd._enable_record_function, True)
        yield


class Recorder:
    """Runs ops on fake tensors, and adds them to a graph in the form that Dynamo's have."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.graph, self.refuse = fx.Graph(), refuse
        self.mode = FakeTensorMode()
        self.casts_nothing = False
        """Inside a block that switches autocast off."""
        self._primes: tuple[int, ...] = ()
        self._first: fx.Node | None = None
        """The first input with leading extents."""

    def input(
        self, name: str, shape: Any, dtype: torch.dtype, device: Any, varies: bool
    ) -> fx.Node:
        if not varies and any(
            size and size % prime == 0 for size in shape for prime in self._primes
        ):
            self.refuse(f"{name} has a shape that the tracer reserves")
        node = self.graph.placeholder("".join(c if c.isalnum() else "_" for c in f"{name}_"))
        node.target, node.meta["label"] = node.name, name
        with self.mode:
            node.meta["example_value"] = torch.empty(shape, dtype=dtype, device=device)
        if varies and self._first is None:
            self._first, self._primes = node, shape[:-1]
        return node

    def record(self, target: Any, arguments: Any, options: Any) -> fx.Node:
        """`target` is a function, or the name of a method."""
        arguments, options = fx.node.map_aggregate((arguments, options), self._argument)
        given, named = fx.map_arg((arguments, options), lambda own: own.meta["example_value"])
        is_method = isinstance(target, str)
        function = getattr(Tensor, target) if is_method else target
        with self.mode:
            value = function(*given, **named)
            if self.casts_nothing and isinstance(value, Tensor):
                # The graph has no such block, so it must make no difference.
                with torch._C._DisableAutocast():
                    if function(*given, **named).dtype != value.dtype:
                        self.refuse("it switches autocast off")
        kind = "call_method" if is_method else "call_function"
        node = self.graph.create_node(kind, target, tuple(arguments), dict(options))
        node.meta["example_value"] = value
        if (target if is_method else target.__name__) in SPLITS:
            self._check_keeps_rows(given[0], value[0])
        return node

    def size(self, value: int) -> Any:
        factors = [axis for axis, prime in enumerate(self._primes) if value and value % prime == 0]
        if not factors:
            return value
        rest = value // math.prod(self._primes[axis] for axis in factors)
        if any(rest % prime == 0 for prime in self._primes):
            self.refuse("it multiplies tokens by tokens")
        extents = [Extent(self, self.record("size", (self._first, axis), {})) for axis in factors]
        return reduce(operator.mul, extents if rest == 1 else [*extents, rest])

    def _check_keeps_rows(self, whole: Tensor, part: Tensor) -> None:
        if part.shape[:-1] != whole.shape[:-1] or part.size(-1) == whole.size(-1):
            self.refuse("it splits its tokens")

    def _argument(self, value: Any) -> Any:
        if type(value) in (Symbol, Extent):
            return value.node
        if type(value) not in _ARGUMENTS:
            self.refuse("it passes an object to torch")
        return value


_ARGUMENTS = {fx.Node, bool, int, float, str, type(None), type(...), torch.dtype, torch.device}


class _Recorded:
    recorder: Recorder
    node: fx.Node

    def _refuse(self, *others: Any) -> NoReturn:
        self.recorder.refuse("it branches on a tensor's values or on its number of tokens")

    __bool__ = __int__ = __float__ = __index__ = __len__ = __iter__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = __str__ = __format__ = _refuse

    def apply(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def __neg__(self) -> Any:
        return self.apply("neg", self)


def _add_operator(name: str) -> None:
    setattr(_Recorded, f"__{name}__", lambda self, other: self.apply(name, self, other))
    setattr(_Recorded, f"__r{name}__", lambda self, other: self.apply(name, other, self))
    setattr(_Recorded, f"__i{name}__", lambda self, other: self.apply(f"i{name}", self, other))


for _name in _BINARY:
    _add_operator(_name)


class Extent(_Recorded):
    """A size that follows the number of tokens. Code may compute with it, but not branch on it."""

    def __init__(self, recorder: Recorder, node: fx.Node) -> None:
        self.recorder, self.node = recorder, node

    def apply(self, name: str, *operands: Any) -> Any:
        if name not in ("mul", "imul") or any(type(own) not in (int, Extent) for own in operands):
            self.recorder.refuse("it computes with its number of tokens")
        return Extent(self.recorder, self.recorder.record(operator.mul, operands, {}))


class Symbol(_Recorded):
    def __init__(self, tracer: "Tracer", node: fx.Node, variable: str | None = None) -> None:
        """`variable` names it in the guards, if it is an input."""
        vars(self).update(tracer=tracer, recorder=tracer.recorder, node=node, variable=variable)

    if TYPE_CHECKING:
        tracer: "Tracer"
        variable: str | None

    def __getattr__(self, name: str) -> Any:
        fake = self.node.meta["example_value"]
        if name in _METADATA:
            return getattr(fake, name)
        if name == "shape":
            return tuple(map(self.recorder.size, fake.shape))
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        if name in ("dim", "is_floating_point", "element_size"):
            return getattr(fake, name)
        if name == "T":
            return self.tracer.result_of(getattr, (self, name), {})
        if self.variable and (name == "requires_grad" or not hasattr(Tensor, name)):
            return self.tracer.attribute(self.variable, self.node.meta["label"], name)
        if not is_traced_op(name):
            self.recorder.refuse(f"it uses Tensor.{name}")
        self.tracer.require_unpatched(name)
        return lambda *given, **named: self.tracer.result_of(name, (self, *given), named)

    def __setattr__(self, name: str, value: Any) -> None:
        self.recorder.refuse("it has side effects")

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 2 and index[0] is ... and index[1] is None:
            return self.unsqueeze(-1)
        last = index[-1] if type(index) is tuple and index else None
        if type(last) is not slice or any(type(own) is Extent for own in (last.start, last.stop)):
            self.recorder.refuse("it indexes a tensor")
        if index[:-1] not in ((...,), (slice(None),) * (self.ndim - 1)):
            self.recorder.refuse("it slices its tokens")
        return self.apply("getitem", self, index)

    def apply(self, name: str, *operands: Any) -> Any:
        self.tracer.require_unpatched(f"__{'r' * (operands[0] is not self)}{name}__")
        return self.tracer.result_of(getattr(operator, name), operands, {})
