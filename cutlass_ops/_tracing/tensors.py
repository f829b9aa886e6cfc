"""The stand-ins for tensors, for sizes that follow the tokens, and for what only a run can tell."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, fx

from .recorder import is_traced_op

if TYPE_CHECKING:
    from .tracer import Tracer

_BINARY = "add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "and", "or"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_METADATA = "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested"


class Recorded:
    """The value of a node."""

    def __init__(self, tracer: "Tracer", node: fx.Node, **others: Any) -> None:
        vars(self).update(tracer=tracer, node=node, **others)

    if TYPE_CHECKING:
        tracer: "Tracer"
        node: fx.Node

    def _refuse(self, *others: Any) -> NoReturn:
        self.tracer.refuse("it branches on a tensor's values or on its number of tokens")

    __bool__ = __int__ = __float__ = __index__ = __len__ = __contains__ = _refuse
    __hash__ = __str__ = __format__ = _refuse

    def __iter__(self) -> Iterator[Any]:
        self._refuse()

    def __setattr__(self, *others: Any) -> NoReturn:
        self.tracer.refuse("it has side effects")

    __setitem__ = __setattr__

    def apply(self, name: str, *operands: Any) -> Any:
        self.tracer.require_unpatched(f"__{'r' * (operands[0] is not self)}{name}__")
        return self.tracer.result_of(getattr(operator, f"__{name}__"), operands, {})

    def compare(self, name: str, other: Any) -> Any:
        return self.apply(name, self, other)

    def __invert__(self) -> Any:
        return self.apply("invert", self)

    def __neg__(self) -> Any:
        return self.apply("neg", self)

    def _method(self, name: str) -> Callable[..., Any]:
        if not callable(getattr(Tensor, name, None)) or not (
            is_traced_op(name) or self.tracer.leaves_calls
        ):
            self.tracer.refuse(f"it uses Tensor.{name}")
        self.tracer.require_unpatched(name)
        return lambda *given, **named: self.tracer.result_of(name, (self, *given), named)


def _add_operator(name: str) -> None:
    setattr(Recorded, f"__{name}__", lambda self, other: self.apply(name, self, other))
    setattr(Recorded, f"__r{name}__", lambda self, other: self.apply(name, other, self))
    setattr(Recorded, f"__i{name}__", lambda self, other: self.apply(f"i{name}", self, other))


for _name in _BINARY:
    _add_operator(_name)
for _name in _COMPARISONS:
    setattr(Recorded, f"__{_name}__", lambda self, other, name=_name: self.compare(name, other))


class Extent(Recorded):
    """A size that follows the number of tokens."""

    if TYPE_CHECKING:
        expression: str
        """In the guards."""
        shift: int
        """A number that was added to it. No example may then have it as a size."""

    def apply(self, name: str, *operands: Any) -> Any:
        name = name.removeprefix("i")
        numbers = [own for own in operands if type(own) is int]
        extents = [own for own in operands if type(own) is Extent and not own.shift]
        sign = {"mul": "*", "add": "+" * len(numbers)}.get(name)
        if not sign or len(numbers) + len(extents) != 2:
            self.tracer.refuse("it computes with its number of tokens")
        recorder, function = self.tracer.recorder, getattr(operator, name)
        nodes = [getattr(own, "node", own) for own in operands]
        node = recorder.add(function, nodes, {}, recorder.run(function, nodes, {}))
        expression = f"({f' {sign} '.join(map(_expression_of, operands))})"
        return Extent(self.tracer, node, expression=expression, shift=sum(numbers) * (sign == "+"))

    def compare(self, name: str, other: Any) -> bool:
        if type(other) not in (int, Extent):
            self._refuse()
        return self.tracer.guards.holds(
            f"{self.expression} {_COMPARISONS[name]} {_expression_of(other)}"
        )


def _expression_of(size: Any) -> str:
    return size.expression if type(size) is Extent else str(size)


class Symbol(Recorded):
    """A tensor."""

    variable: str | None = None
    """Its name in the guards, if it is an input."""

    def example(self) -> Tensor:
        """An argument gets one only now, so that one which is just passed on may have any shape."""
        if "example_value" not in self.node.meta:
            self.tracer.inputs.describe(self)
        example: Tensor = self.node.meta["example_value"]
        return example

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA or name in ("dim", "is_floating_point", "element_size"):
            return getattr(self.example(), name)
        if name == "shape":
            return tuple(map(self._size, self.example().shape))
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        if name in ("T", "real", "imag"):
            return self.tracer.result_of(getattr, (self, name), {})
        if self.variable and (name == "requires_grad" or not hasattr(Tensor, name)):
            return self.tracer.attribute(self.variable, self.node.meta["label"], name)
        return self._method(name)

    def _size(self, size: int) -> Any:
        tracer = self.tracer
        axes, rest = tracer.recorder.factors(size)
        if not axes:
            return size
        extents = [tracer.inputs.extent(axis) for axis in axes]
        return reduce(operator.mul, extents if rest == 1 else [*extents, rest])

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and len(index) == 2 and index[0] is ... and index[1] is None:
            return self.unsqueeze(-1)
        self.tracer.require_unpatched("__getitem__")
        return self.tracer.result_of(operator.getitem, (self, index), {})


class Unknown(Recorded):
    """The result of a call that runs as it is. The code may pass it on, but not look at it."""

    leading: tuple[int, ...] | None = None
    """Its extents but the last, where a reshape has settled them."""

    def __getattr__(self, name: str) -> Any:
        return self._method(name)

    def _method(self, name: str) -> Callable[..., Any]:
        if name in ("size", "dim", "numel"):
            self.tracer.refuse(f"it reads the {name} of a result that is not traced")
        return super()._method(name)

    def __getitem__(self, index: Any) -> Any:
        return self.tracer.result_of(operator.getitem, (self, index), {})

    def __iter__(self) -> Iterator[Any]:
        """Only `a, b = ...` says how many values there will be."""
        frame = sys._getframe(1)
        instructions = dis.get_instructions(frame.f_code)
        current = next((own for own in instructions if own.offset == frame.f_lasti), None)
        if current is None or current.opname != "UNPACK_SEQUENCE":
            self._refuse()
        values = Unknown(
            self.tracer, self.tracer.recorder.add(_unpacked, (self.node, current.argval), {})
        )
        return iter([values[place] for place in range(current.argval)])


def _unpacked(values: Any, count: int) -> tuple[Any, ...]:
    found = tuple(values)
    if len(found) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(found)}")
    return found
