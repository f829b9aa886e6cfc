"""Spells what a small module computes, so that it can be told from others with the same names."""

import copy
from typing import Any

import torch
from torch import fx
from torch.nn import Module


class Skip(Exception):
    """A module is left as it is, for the reason in the message."""


class _ShallowTracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.modes: set[tuple[bool, int]] = set()
        """Of autograd and autocast, which a graph does not show."""

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        self.modes.add((torch.is_grad_enabled(), torch.autocast_increment_nesting()))
        torch.autocast_decrement_nesting()
        return super().create_node(*arguments, **options)


def has_replaced_forward(module: Module) -> bool:
    """Unpickling leaves a module the `forward` of its class as an attribute, which is no change."""
    return getattr(module.forward, "__func__", None) is not type(module).forward


def settings_of(module: Module) -> tuple[tuple[str, Any], ...]:
    """The attributes that a trace takes for constants. A layer's number would only split caches."""
    return tuple(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None)
        if not name.startswith("_") and name not in ("training", "layer_idx")
    )


def expression_of(module: Module) -> str:
    """Of the input `x`, as in "fc(relu(x))". A child with no parameters is spelled out too."""
    training, evaluating = (_traced(module, mode) for mode in (True, False))
    if training != evaluating:
        raise Skip("it computes something else in training than in evaluation")
    return training.replace("{}", "x")


def _nodes_of(module: Module, training: bool) -> list[fx.Node]:
    if has_replaced_forward(module):
        raise Skip("the forward of one of its children has been replaced")
    if list(module.buffers(recurse=False)):
        raise Skip("it has buffers")
    tracer = _ShallowTracer()
    try:
        # Its forward may set attributes, or add to containers.
        twin = copy.copy(module)
        twin.training = training
        before = dict(vars(twin))
        containers = {key: own for key, own in before.items() if isinstance(own, list | dict | set)}
        vars(twin).update({key: copy.copy(own) for key, own in containers.items()})
        with torch.enable_grad():
            nodes = list(tracer.trace(twin).nodes)
    except Exception as error:
        raise Skip(f"its forward cannot be traced ({type(error).__name__})") from None
    is_as_before = all(
        len(own) == len(containers[key]) if key in containers else own is before.get(key)
        for key, own in vars(twin).items()
    )
    if [node.op for node in nodes].count("placeholder") != 1:
        raise Skip("it takes more than one argument")
    if not (is_as_before and all(node.users for node in nodes[:-1])):
        raise Skip("its forward has side effects")
    if len(tracer.modes) > 1:
        raise Skip("its forward switches autograd or autocast")
    return nodes


def _traced(module: Module, training: bool) -> str:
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

    return spell(_nodes_of(module, training)[-1].args[0])
