"""The stand-ins for everything but tensors and constants: modules, configs, lists, functions."""

from collections import OrderedDict
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from .tracer import Tracer

CONTAINERS = list, dict, OrderedDict, set, frozenset


class Source(NamedTuple):
    tracer: "Tracer"
    variable: str
    """Its name in the guards."""
    label: str
    """Its name in messages."""
    value: Any


class StandIn:
    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "source", source)

    def __getattribute__(self, name: str) -> Any:
        tracer, variable, label, _ = source_of(self)
        return tracer.attribute(variable, label, name)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return source_of(self).tracer.call(source_of(self), arguments, options)

    def __bool__(self) -> bool:
        tracer, variable, _, value = source_of(self)
        if hasattr(type(value), "__bool__"):
            return bool(_special(self, "__bool__", ""))
        return len(self) > 0 if hasattr(type(value), "__len__") else tracer.guards.holds(variable)

    def __len__(self) -> Any:
        return _special(self, "__len__", "len({})")

    def __iter__(self) -> Any:
        return iter(_special(self, "__iter__", "tuple({})"))

    def __contains__(self, key: Any) -> Any:
        return _special(self, "__contains__", "{1} in {0}", key)

    def __getitem__(self, key: Any) -> Any:
        return _special(self, "__getitem__", "{}[{}]", key)

    def __eq__(self, other: object) -> Any:
        if _kind(self).__eq__ is not object.__eq__:
            _refuse(self, f"it compares {source_of(self).label}")
        return self is other

    def __hash__(self) -> int:
        if _kind(self).__hash__ is not object.__hash__:
            _refuse(self, f"it hashes {source_of(self).label}")
        return id(self)

    def __repr__(self) -> NoReturn:
        _refuse(self, f"it prints {source_of(self).label}")

    def __setattr__(self, *others: Any) -> NoReturn:
        _refuse(self, "it has side effects")

    __delattr__ = __setitem__ = __delitem__ = __setattr__


def source_of(stand_in: StandIn) -> Source:
    source: Source = object.__getattribute__(stand_in, "source")
    return source


def _kind(stand_in: StandIn) -> Any:
    return type(source_of(stand_in).value)


def _refuse(stand_in: StandIn, reason: str) -> NoReturn:
    source_of(stand_in).tracer.refuse(reason)


def _special(stand_in: StandIn, name: str, template: str, *arguments: Any) -> Any:
    """A built-in container is read by the expression. Any other object's method is traced."""
    tracer, variable, label, value = source_of(stand_in)
    if type(value) in CONTAINERS:
        tracer.check_unwritten(value, label)
        return tracer.read(template.format(variable, *map(tracer.spelled, arguments)), label)
    if not isinstance(getattr(type(value), name, None), FunctionType):
        tracer.refuse(f"it calls {name} of {label}")
    return tracer.read(f"type({variable}).{name}", label)(stand_in, *arguments)
