"""Gives one module a subclass of its class, in which one method goes through the module's site.

A bound method on the module would keep it alive, and would tie its replicas to its weights.
"""

import copy
import copyreg
import inspect
import weakref
from functools import cache
from types import FunctionType
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from . import calls, tracing
from .site import SITE, Site

_STOCK = "_cutlass_ops_stock"


def fault_of(module: Module, method: str) -> str:
    """Why it cannot be given a site, if so."""
    if SITE in vars(module):
        return "it is optimized already"
    if _is_shadowed(module, method):
        return f"another tool has replaced its {method}"
    return "it is parametrized" if is_parametrized(module) else ""


def _is_shadowed(module: Module, method: str) -> bool:
    """Unpickling, or a tool that has taken its wrapper off, leaves the class's own method there."""
    own = vars(module).get(method)
    is_same = getattr(own, "__func__", None) is getattr(type(module), method)
    return own is not None and not (is_same and own.__self__ is module)


def install(module: Module, method: str, site: Site) -> None:
    if not hasattr(module, _STOCK):
        stock: Any = type(module)
        module.__class__ = _subclass(stock, method)
    vars(module).pop(method, None)
    vars(module)[SITE] = site
    site.module, site.method = weakref.ref(module), method


def remove(site: Site) -> None:
    """A class that another tool has put on top stays, and ours then only calls the stock method."""
    site.is_active = False
    module = site.module and site.module()
    if module is not None and vars(module).get(SITE) is site:
        del vars(module)[SITE]
        module.__class__ = vars(type(module)).get(_STOCK, type(module))


@cache
def _subclass(stock: Any, name: str) -> Any:
    def method(self: Module, /, *arguments: Any, **options: Any) -> Any:
        site = getattr(self, SITE)
        if site is not None and site.is_active:
            if tracing.is_traced():
                return tracing.traced(self, stock, name, arguments, options)
            result = calls.fused(self, stock, name, arguments, options)
            if result is not calls.UNFUSED:
                return result
        return getattr(stock, name)(self, *arguments, **options)

    def reduce(self: Module, protocol: int) -> Any:
        """A pickle is that of the stock module, and loads where this package is absent."""
        if _STOCK not in vars(type(self)):
            return stock.__reduce_ex__(self, protocol)
        twin = object.__new__(stock)
        vars(twin).update({key: own for key, own in vars(self).items() if key != SITE})
        create, given, *rest = twin.__reduce_ex__(2)
        # That one insists on the class of the object that is being pickled.
        if create is copyreg.__newobj__:  # type: ignore[attr-defined]
            create, given = copyreg._reconstructor, (stock, object, None)  # type: ignore[attr-defined]
        return create, given, *rest

    def copied(self: Module, memo: dict[int, Any] | None = None) -> Module:
        twin, state = object.__new__(type(self)), stock.__getstate__(self)
        if memo is not None:
            memo[id(self)] = twin
            state = copy.deepcopy(state, memo)
        twin.__setstate__(state)
        return twin

    # Dynamo limits the recompilations of each code object, so each class gets its own.
    own = FunctionType(method.__code__.replace(), globals(), name, None, method.__closure__)
    vars(own)["__signature__"] = inspect.signature(getattr(stock, name))
    own.__doc__ = getattr(stock, name).__doc__
    members = {name: own, "__reduce_ex__": reduce, SITE: None, _STOCK: stock}
    members |= {key: copied for key in ("__copy__", "__deepcopy__") if not hasattr(stock, key)}
    members |= {key: getattr(stock, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(stock)(stock.__name__, (stock,), members)
