"""Tells what a module would fuse, before the model has seen any input."""

import dis
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from .._patterns.rewrite import Kind
from . import tracing
from .programs import Program, program_of
from .shapes import shape_of
from .site import SITE, Group, Site

_MOST_PARAMETERS = 64
"""No MLP has more, so a whole model or a stack of layers is not traced."""
_ATTENDS = (
    r"^\w*(Att(entio)?n|MHA|GQA)|"
    r"\b(scaled_dot_product_attention|flex_attention|flash_attn\w*|\w*rotary\w*|\w*rope\w*)\b"
)
_NAMES = {"mlp": r"MLP|Mlp|FeedForward|FFN|GLU$", "norm": r"RMS_?Norm|RmsNorm"}


class Prober:
    def __init__(self) -> None:
        self._programs: dict[Any, list[Program]] = {}
        self._group = Group()

    def program(self, module: Module, kind: Kind, method: str = "forward") -> Program | None:
        """For the first width of inputs that fuses, or else one that tells why none does."""
        count = _count_inputs(getattr(type(module), method))
        programs = []
        vars(module)[SITE] = Site("", kind, "", self._group)
        try:
            for width in _widths_of(module) if 1 <= count <= 2 else ():
                inputs = [torch.empty(0, 0, width, device="cpu") for _ in range(count)]
                programs.append(self._program(module, (type(module), method, *inputs)))
                if programs[-1].run:
                    return programs[-1]
        finally:
            del vars(module)[SITE]
        return min(programs, key=lambda own: "raised" in own.reason, default=None)

    def _program(self, module: Module, arguments: Any) -> Program:
        known = self._programs.setdefault(type(module), [])
        for program in known:
            if program.check(module, arguments, {}) is not None:
                return program
        known.append(
            program_of(
                tracing.trace_call(module, arguments, {}, by_shape=True), module, arguments, {}
            )
        )
        return known[-1]


def could_be(module: Module, kind: Kind) -> bool:
    shapes = _shapes_in(module)
    matrices = sum(len(own) == 2 for own in shapes)
    if kind == "norm":
        return not matrices and len(shapes) <= 1 and not module._modules
    if kind == "activation":
        return matrices == 1 and bool(module._modules)
    return matrices >= 2 and len(shapes) <= _MOST_PARAMETERS


def could_attend(module: Module) -> bool:
    """By its names alone, since what its code computes shows only with its real arguments."""
    code = _code_of(module)
    names = " ".join([type(module).__name__, *(code.co_names if code else ())])
    layers = [
        own
        for own in module.children()
        if hasattr(own, "in_features")
        or [len(shape) for shape in _shapes_in(own, recurse=False)][:1] == [2]
    ]
    has_layers = any(not isinstance(own, torch.nn.Embedding) for own in layers)
    return has_layers and not _is_torchs(module) and bool(re.search(_ATTENDS, names))


def could_be_block(module: Module) -> bool:
    """One with GPT-2's norms has biases throughout, which leave no room for a residual."""
    norms = [own for own in module.children() if isinstance(own, torch.nn.LayerNorm)]
    return not _is_torchs(module) and all(own.bias is None for own in norms)


def writes_in_place(module: Module) -> bool:
    """Whether its `forward` has `x += ...` or the like, other than to extend a tuple or a list."""
    code = _code_of(module)
    for before, own in pairwise(dis.get_instructions(code) if code else ()):
        is_augmented = own.opname.startswith("INPLACE_") or (
            own.opname == "BINARY_OP" and own.argrepr.endswith("=")
        )
        if own.argval in ("add_", "mul_", "addcmul_") or (
            is_augmented and not before.opname.startswith("BUILD_")
        ):
            return True
    return False


def is_named_as(module: Module, kind: Kind) -> bool:
    return bool(re.search(_NAMES[kind], type(module).__name__))


def looks_like(module: Module, kind: Kind) -> bool:
    """Whether users would expect it to fuse, so that the report should say why it does not."""
    if kind not in _NAMES or isinstance(module, torch.nn.RMSNorm):
        return False
    if is_named_as(module, kind):
        return True
    shapes = [own for child in module.children() for own in _shapes_in(child, recurse=False)]
    matrices = [own for own in shapes if len(own) == 2]
    widens = any(rows > cols and (cols, rows) in matrices for rows, cols in matrices)
    return kind == "mlp" and widens and len(matrices) <= 3


def methods_of(module: Module) -> Iterator[str]:
    """`forward`, and those that it names: BERT's MLP is a method of the whole layer."""
    yield "forward"
    code = _code_of(module)
    for name in code.co_names if code else ():
        method = inspect.getattr_static(type(module), name, None)
        if inspect.isfunction(method) and not hasattr(Module, name):
            yield name


def _code_of(module: Module) -> CodeType | None:
    """Of its `forward`, inside any decorators."""
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _is_torchs(module: Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _count_inputs(function: Any) -> int:
    _, *others = inspect.signature(function).parameters.values()
    return sum(own.default is own.empty and own.kind <= own.POSITIONAL_OR_KEYWORD for own in others)


def _shapes_in(module: Module, recurse: bool = True) -> list[tuple[int, ...]]:
    parameters = module.parameters(recurse)
    return [shape_of(own) for own in parameters if not torch.nn.parameter.is_lazy(own)]


def _widths_of(module: Module) -> list[int]:
    """A norm with no gain takes any."""
    widths = [size for shape in _shapes_in(module) for size in reversed(shape[-2:])]
    return list(dict.fromkeys(widths))[:4] or [8]
