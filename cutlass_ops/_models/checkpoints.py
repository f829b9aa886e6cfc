"""Makes a checkpoint's second pass take the way that its first took.

The two must save the same tensors, and a hook or a mode that came or went between them would change
what is fused.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import checkpoint

from .._native import native

Choice = TypeVar("Choice")
_RECORD = "_cutlass_ops_choices"


def checkpoint_hook() -> Any:
    """The hook that packs saved tensors, if a checkpoint without reentry has set it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack: Any = hooks and inspect.unwrap(hooks[0])
    is_ours = getattr(pack, "__globals__", None) is vars(checkpoint) and pack.__closure__
    return pack if is_ours else None


def lasting_among(inputs: Sequence[Any], known: Container[int]) -> list[int]:
    """The places of the parameters that stay alive in any case. `known` has ids."""
    return [
        place
        for place, own in enumerate(inputs)
        if type(own) is torch.nn.Parameter and (own.requires_grad or id(own) in known)
    ]


def run_holding(run: Callable[..., Any], inputs: Sequence[Any], lasting: Sequence[int]) -> Any:
    """Those inputs need not be computed again, so they go past a checkpoint's hooks."""
    native.begin_holding([inputs[place] for place in lasting])
    try:
        return run(*inputs)
    finally:
        native.end_holding()


def chosen_once(pack: Any, site: object, choose: Callable[[], Choice]) -> Choice:
    # Both passes' hooks refer to the checkpoint's frame.
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        record = vars(cells["frame"].cell_contents).setdefault(_RECORD, defaultdict(list))
        record[site].append(choice := choose())
        return choice
    if "target_frame_ref" in cells:
        record = getattr(cells["target_frame_ref"].cell_contents(), _RECORD, {})
        left = vars(pack).setdefault(_RECORD, {}).setdefault(site, iter(record.get(site, ())))
        earlier: Choice | None = next(left, None)
        if earlier is not None:
            return earlier
    return choose()
