"""Spells what a small module computes, so that it can be told from others with the same names."""

import copy
from typing import Any

from torch import fx
from torch.nn import Module


class Skip(Exception):
    """A module is left as it is, for the reason in the message."""


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True


def expression_of(module: Module) -> str:
    """Of the input `x`, as in "fc(relu(x))". A child with no parameters is spelled out too."""
    training, evaluating = (_traced(module, mode) for mode in (True, False))
    if training != evaluating:
        raise Skip("it computes something else in training than in evaluation")
    return training.replace("{}", "x")


def _traced(module: Module, training: bool) -> str:
    if "forward" in module.__dict__:
        raise Skip("the forward of one of its children has been replaced")
    try:
        # Its forward may set attributes.
        twin = copy.copy(module)
        twin.training = training
        nodes = list(_ShallowTracer().trace(twin).nodes)
    except Exception as error:
        raise Skip(f"its forward cannot be traced ({type(error).__name__})") from None
    if [node.op for node in nodes].count("placeholder") != 1:
        raise Skip("it takes more than one argument")
    if not all(node.users for node in nodes[:-1]):
        raise Skip("its forward has side effects")

    def spell(value: Any) -> str:
        if not isinstance(value, fx.Node):
            return repr(value)
        name = value.target if isinstance(value.target, str) else value.target.__name__
        if value.op in ("placeholder", "get_attr"):
            return "{}" if value.op == "placeholder" else name
        options = (f"{key}={spell(own)}" for key, own in value.kwargs.items() if key != "inplace")
        arguments = ", ".join([*map(spell, value.args), *options])
        if value.op == "call_module" and not list(module.get_submodule(name).parameters()):
            return _traced(module.get_submodule(name), training).replace("{}", arguments)
        return f"{name}({arguments})"

    return spell(nodes[-1].args[0])
