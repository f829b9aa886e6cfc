"""Lets a block's trace go on past a call that it cannot follow, such as attention or a cache's.

The graph makes the real call, and the code gets an `Unknown`. That is right as long as the code
only passes it on, and the call does not change what the code reads after it. So the trace ends if
the code could look at it, catch its errors or read what it may well write. Whatever else it reads
after the call, the graph checks again at that point.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn import Module

from .functions import Globals, instructions_of
from .guards import Check
from .objects import Source, StandIn, source_of
from .origin import is_from
from .recorder import name_of_target
from .tensors import Recorded, Unknown

if TYPE_CHECKING:
    from .tracer import Tracer

CALLEE = "cutlass_ops_callee"
"""In a node's meta: "attention" or "cache" for transformers' own, and else "other"."""
REFUSAL = "cutlass_ops_refusal"
"""In the meta of a linear layer's call: why it could not be followed."""
_KEEP_DTYPE = "_unpacked", "getitem", "transpose", "view", "reshape", "contiguous"
_PLAIN_ARGUMENTS = {bool, int, float, str, type(None), type(...), torch.dtype, torch.device}
_PLAIN_ARGUMENTS |= {torch.memory_format, complex}


def kind_of(function: Any) -> str:
    """Those of transformers change nothing that a block reads, and take any strides."""
    if is_from("transformers", function):
        if function.__name__.endswith("attention_forward"):
            return "attention"
        if function.__name__ == "update" and function.__module__.endswith(".cache_utils"):
            return "cache"
    return "other"


def is_transformers_attention(node: Any) -> bool:
    """Whether it is the result of that, in the dtype that it gave."""
    while CALLEE not in node.meta:
        if name_of_target(node.target) not in _KEEP_DTYPE:
            return False
        node = node.args[0]
    return bool(node.meta[CALLEE] == "attention")


def recorded_among(*values: Any) -> Iterator[Any]:
    """By `type`, since `isinstance` would read a stand-in's class through the guards."""
    for own in values:
        if type(own) is slice:
            yield from recorded_among(own.start, own.stop, own.step)
        elif type(own) in (tuple, list, dict):
            yield from recorded_among(*(own.values() if type(own) is dict else own))
        elif issubclass(type(own), Recorded):
            yield own


def nodes_of(tracer: "Tracer", value: Any, takes_objects: bool = False) -> Any:
    """As a graph has it."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        parts = [nodes_of(tracer, own, takes_objects) for own in value]
        return parts if kind is list else tuple(parts)
    if kind is dict and all(type(key) is str for key in value):
        return {key: nodes_of(tracer, own, takes_objects) for key, own in value.items()}
    if kind is slice:
        return slice(*nodes_of(tracer, (value.start, value.stop, value.step)))
    if issubclass(kind, Recorded):
        return value.node
    if kind is StandIn and takes_objects:
        return tracer.inputs.node_for(source_of(value).variable, source_of(value).label)
    if kind not in _PLAIN_ARGUMENTS:
        tracer.refuse("it passes an object to torch")
    return value


def record_call(
    tracer: "Tracer", source: Source, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Unknown:
    check_may_run(tracer)
    kind = kind_of(source.value)
    values = [*arguments, *options.values()]
    if kind == "other" and _holds_a_copy(values):
        tracer.refuse(f"it passes a list or a dict to {source.label}")
    given, named = nodes_of(tracer, (tuple(arguments), dict(options)), takes_objects=True)
    node = tracer.recorder.add(
        invoke, (tracer.inputs.node_for(source.variable, source.label), *given), named
    )
    node.meta[CALLEE] = kind
    if kind == "other":
        tracer.guards.begin_late()
        callee = source.value
        objects = [source_of(own).value for own in values if type(own) is StandIn]
        modules = [own for own in objects if isinstance(own, Module)]
        others = [own for own in objects if not isinstance(own, Module)]
        others += callee.modules() if isinstance(callee, Module) else [callee]
        names = _stored_by(callee.__code__) if hasattr(callee, "__code__") else set()
        tracer.writes.append(Writes(set(map(id, others)), set(map(id, modules)), names))
    return Unknown(tracer, node)


class Writes(NamedTuple):
    """What one call may well write. Objects go by their ids."""

    objects: set[int]
    modules: set[int]
    """That it was given. Their layers and their settings are likely to stay, but not a buffer."""
    names: set[str]

    def cover(self, owner: Any, name: str) -> bool:
        """With no name, the owner is a container."""
        if id(owner) not in self.objects and id(owner) not in self.modules:
            return name in self.names
        value = getattr(owner, name, None)
        is_setting = type(value) in _PLAIN_ARGUMENTS or isinstance(value, torch.nn.Parameter)
        stays = callable(value) or (id(owner) not in self.objects and is_setting)
        return name in self.names or not stays


class ChangedMidCall(Exception):
    """A call that was not traced has changed what the code reads after it."""


def add_late_checks(tracer: "Tracer") -> None:
    graph = tracer.recorder.graph
    calls = [own for own in graph.nodes if own.meta.get(CALLEE) == "other"]
    for index, call in enumerate(calls):
        check, names = tracer.guards.late_check(index, tracer.inputs.variables)
        with graph.inserting_before(call.next):
            given = [
                tracer.inputs.node_for(own, own)
                for own in ("module", "arguments", "options", *names)
            ]
            graph.call_function(_verifier(check), tuple(given))


def _verifier(check: Check) -> Callable[..., None]:
    def verify(module: Any, arguments: Any, options: Any, *inputs: Any) -> None:
        found = check(module, arguments, options)
        # A method is a new object each time that it is read.
        if found is None or not all(
            own is before or (isinstance(own, MethodType) and own == before)
            for own, before in zip(found, inputs, strict=True)
        ):
            raise ChangedMidCall

    return verify


def invoke(function: Any, /, *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


def _holds_a_copy(values: Any) -> bool:
    """The graph would build a new list for the call, and the code would miss what went into it."""
    return any(
        type(own) in (list, dict) or (type(own) is tuple and _holds_a_copy(own)) for own in values
    )


@cache
def _stored_by(code: CodeType) -> set[str]:
    return {
        own.argval for own in instructions_of(code) if own.opname in ("STORE_ATTR", "DELETE_ATTR")
    }


def check_may_run(tracer: "Tracer") -> None:
    """A graph has no block around a call."""
    if tracer.recorder.casts_nothing:
        tracer.refuse("it switches autocast off")
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(frame.f_globals, Globals) and _handles_errors(frame.f_code):
            tracer.refuse(f"{frame.f_code.co_name} handles errors")
        frame = frame.f_back


@cache
def _handles_errors(code: CodeType) -> bool:
    return any(
        own.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") for own in dis.get_instructions(code)
    )


@contextmanager
def watching_identities(tracer: "Tracer") -> Iterator[None]:
    """No object can tell that it is asked `is None`. So each line that asks is looked at first."""

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if not isinstance(frame.f_globals, Globals):
            return None
        for name in _tested_by(frame.f_code).get(frame.f_lineno, ()) if event == "line" else ():
            values = frame.f_locals.values() if name is None else [frame.f_locals.get(name)]
            if any(type(own) is Unknown for own in recorded_among(*values)):
                tracer.doubts.append(f"{frame.f_code.co_name} tests a result that is not traced")
        return on_line

    before = sys.gettrace()
    sys.settrace(on_line)
    try:
        yield
    finally:
        sys.settrace(before)


@cache
def _tested_by(code: CodeType) -> dict[int, set[str | None]]:
    """For each line, the variables whose identity it tests. None stands for any."""
    tested: dict[int, set[str | None]] = defaultdict(set)
    starts, line = dict(dis.findlinestarts(code)), 0
    before: list[tuple[dis.Instruction, int]] = []
    for own in dis.get_instructions(code):
        line = starts.get(own.offset) or line
        if own.opname == "IS_OP" or (
            own.opname.startswith("POP_JUMP") and own.opname.endswith("NONE")
        ):
            for operand, where in before[-2 if own.opname == "IS_OP" else -1 :]:
                if (
                    operand.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
                    and not own.is_jump_target
                ):
                    tested[where].update(
                        [operand.argval] if isinstance(operand.argval, str) else operand.argval
                    )
                elif operand.opname not in _LOADS_FROM_OUTSIDE or own.is_jump_target:
                    tested[line].add(None)
        if own.opname != "EXTENDED_ARG":
            before.append((own, line))
    return tested


_LOADS_FROM_OUTSIDE = "LOAD_CONST", "LOAD_GLOBAL", "LOAD_ATTR"
