"""Which weights and which calls gain by FP8, whose quantizing must be paid for first."""

from torch import Tensor
from torch.autograd import forward_ad

from .._configure import BATCH_INVARIANT
from .._ops import prologue

LEAST_USES, LEAST_USES_OF_EXPERTS = 768, 512
"""Of K * N / (K + N): the products that a layer computes for each value that it quantizes."""
LEAST_TOKENS = 1024
"""With fewer, a forward pass spends more on quantizing the weight than FP8 saves."""
LEAST_ADAPTED_TOKENS = 2048
"""A frozen weight has only two products, and its adapters' term takes a pass of its own."""
LEAST_SLOTS = 768
"""For each expert."""


def weight_gains(n: int, k: int, of_experts: bool = False) -> bool:
    return k * n >= (LEAST_USES_OF_EXPERTS if of_experts else LEAST_USES) * (k + n)


def layer_gains(x: Tensor, is_adapted: bool, trains: bool) -> bool:
    if not prologue.is_static(x.numel()) or (trains and not is_adapted):
        return True
    least = LEAST_ADAPTED_TOKENS if is_adapted else LEAST_TOKENS
    return x.numel() >= least * x.size(-1) or BATCH_INVARIANT.value


def layer_surely_gains(x: Tensor, *others: Tensor | None) -> bool:
    """Whether one with no adapters will multiply x in FP8, whatever its weights are."""
    # In forward mode, a weight may have a tangent.
    if forward_ad._current_level >= 0 or prologue.is_transformed_or_wrapped(x, *others):
        return False
    trains = prologue.needs_graph(x, *others)
    return trains or (prologue.is_static(x.numel()) and layer_gains(x, False, False))


def experts_gain(slots: int, count: int, *tensors: Tensor | None) -> bool:
    if prologue.is_transformed_or_wrapped(*tensors):
        return False
    if BATCH_INVARIANT.value:
        return True
    if not prologue.is_static(slots):
        return prologue.needs_graph(*tensors)
    return slots >= LEAST_SLOTS * count
