"""The inputs of a trace's graph, their examples, and the guards on what those show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from .._plain import PLAIN_TENSORS, needs_torch_functions
from .recorder import HAS_OTHER_STRIDES, PRIMES
from .tensors import Extent, Symbol

if TYPE_CHECKING:
    from .tracer import Tracer


class Inputs:
    def __init__(self, tracer: "Tracer", by_shape: bool) -> None:
        self._tracer, self._guards, self._recorder = tracer, tracer.guards, tracer.recorder
        self.by_shape = by_shape
        self.placeholders: dict[str, fx.Node] = {}
        """By the variable that each stands for."""
        self.described: list[fx.Node] = []
        """Those that have an example, in the order in which they got it."""
        self.tokens: Symbol | None = None
        """The first tensor among the arguments."""

    @property
    def variables(self) -> list[str]:
        """In the graph's order."""
        return sorted(self.placeholders, key=self.placeholders.__getitem__)

    def node_for(self, variable: str, label: str) -> fx.Node:
        if variable not in self.placeholders:
            self.placeholders[variable] = self._recorder.placeholder(label)
        return self.placeholders[variable]

    def tensor(self, variable: str, label: str, is_argument: bool) -> Symbol:
        symbol = Symbol(self._tracer, self.node_for(variable, label), variable=variable)
        if is_argument and self._tracer.is_block and self.tokens is not None:
            self._guards.require(f"isinstance({variable}, {self._guards.constant(Tensor)})")
        else:
            self.describe(symbol, is_argument)
        return symbol

    def describe(self, symbol: Symbol, is_argument: bool = True) -> None:
        """Gives an input its example, and guards on all that this shows."""
        guards, label, variable = self._guards, symbol.node.meta["label"], str(symbol.variable)
        if self.by_shape:
            dtype, device = torch.float32, torch.device("cpu")
            is_plain = not guards.holds(f"{guards.constant(needs_torch_functions)}({variable})")
            # ZeRO-3 empties a parameter between its uses.
            shape_of = f"getattr({variable}, 'ds_shape', {variable}.shape)"
        else:
            kinds, strided = map(guards.constant, (PLAIN_TENSORS, torch.strided))
            dense = f"{variable}.layout is {strided} and not {variable}.is_nested"
            is_plain = guards.holds(f"type({variable}) in {kinds} and {dense}")
            shape_of = f"{variable}.shape"
        if not is_plain:
            tensor = guards.read(variable)[1]
            kind = type(tensor).__name__ if tensor.layout == torch.strided else str(tensor.layout)
            self._tracer.refuse(f"{label} is a {kind} tensor")
        if not self.by_shape:
            dtype, device = (
                self._tracer.read(f"{variable}.{own}", "") for own in ("dtype", "device")
            )
        self.autocast_dtype(device)
        if is_argument and self._tracer.is_block and self.tokens is not None:
            shape = self._shape_beside_tokens(variable)
        elif (
            is_argument
            and self.tokens is None
            and dtype in (torch.int64, torch.int32)
            and guards.holds(f"0 < {variable}.ndim <= {len(PRIMES)}")
        ):
            # Ids, of which each is a token.
            shape = self._recorder.primes = PRIMES[self._tracer.read(f"{variable}.ndim", "")]
            self.tokens = symbol
        elif is_argument and guards.holds(f"1 < {variable}.ndim <= {len(PRIMES) + 1}"):
            shape = self._shape_of_tokens(symbol)
        else:
            shape = self._fixed(self._tracer.read(shape_of, ""), label)
        symbol.node.meta["example_value"] = self._recorder.empty(shape, dtype, device)
        self.described.append(symbol.node)

    def _fixed(self, shape: Sequence[int], label: str) -> Sequence[int]:
        if any(map(self._recorder.varies, shape)):
            self._tracer.refuse(f"{label} has a shape that the tracer reserves")
        return shape

    def _shape_of_tokens(self, symbol: Symbol) -> Sequence[int]:
        variable = symbol.variable
        rank, width = (self._tracer.read(f"{variable}.{own}", "") for own in ("ndim", "shape[-1]"))
        if self.tokens is None:
            self.tokens, self._recorder.primes = symbol, PRIMES[rank - 1]
            if self._tracer.is_block and not self._guards.holds(f"{variable}.is_contiguous()"):
                symbol.node.meta[HAS_OTHER_STRIDES] = True
        elif not self._guards.holds(f"{variable}.shape[:-1] == {self.tokens.variable}.shape[:-1]"):
            self._tracer.refuse("its arguments have different tokens")
        return (*PRIMES[rank - 1], width)

    def _shape_beside_tokens(self, variable: str) -> Sequence[int]:
        """Of cos, sin or positions: each axis is one of the tokens', or has a fixed size.

        The guards hold whatever is assumed, so a wrong guess can only make the trace fail.
        """
        primes, tokens = self._recorder.primes, getattr(self.tokens, "variable", "")
        sizes, rank = (
            self._guards.read(f"{variable}.shape")[0],
            self._tracer.read(f"{variable}.ndim", ""),
        )
        has_width = self._guards.holds(f"{variable}.is_floating_point() or {variable}.is_complex()")
        axes = list(range(rank - has_width))
        found: dict[int, int] = {}
        # The sequence comes first, since such a tensor is the likeliest to have that axis.
        for leading in reversed(range(len(primes))):
            nearest = sorted(
                axes, key=lambda own: own != leading + min(0, rank - has_width - len(primes))
            )
            for axis in nearest:
                if self._guards.holds(f"{sizes}[{axis}] == {tokens}.shape[{leading}]"):
                    found[axis], axes = primes[leading], axes[: axes.index(axis)]
                    break
        fixed = {
            axis: self._tracer.read(f"{sizes}[{axis}]", "")
            for axis in range(rank)
            if axis not in found
        }
        self._fixed(list(fixed.values()), "an argument")
        return [(fixed | found)[axis] for axis in range(rank)]

    def extent(self, axis: int) -> Extent:
        """One of the tokens'."""
        assert self.tokens is not None
        node = self._recorder.add("size", (self.tokens.node, axis), {}, self._recorder.primes[axis])
        return Extent(
            self._tracer, node, expression=f"{self.tokens.variable}.shape[{axis}]", shift=0
        )

    def autocast_dtype(self, device: torch.device) -> Any:
        """None if it is off. It decides the dtypes in the graph."""
        is_on, dtype_of = map(
            self._guards.constant, (torch.is_autocast_enabled, torch.get_autocast_dtype)
        )
        is_available = torch.amp.autocast_mode.is_autocast_available(device.type)
        if is_available and self._guards.holds(f"{is_on}({device.type!r})"):
            return self._tracer.read(f"{dtype_of}({device.type!r})", "")
        return None
