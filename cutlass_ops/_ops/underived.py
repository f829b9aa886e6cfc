"""Makes a backward pass fail at the result of `scaled_gemm`, so that no gradient is lost."""

from typing import Any

import torch
from torch import Tensor

from . import prologue, registry
from .call import ops


def underived(result: Tensor, *inputs: Tensor | None) -> Tensor:
    """`result` came from the detached `inputs`."""
    if not result.is_floating_point() or not prologue.needs_graph(*inputs):
        return result
    # Dynamo takes no tensor twice, and so each gets a view.
    wanted = [own.view_as(own) for own in inputs if own is not None and own.requires_grad]
    linked: Tensor = _Underived.apply(result, *wanted)
    return linked


class _Underived(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.forms = [(own.shape, own.dtype) for own in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # In an op, since compiling traces a backward pass that may never run.
        never = ops._refusal.default(grads[0])
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.forms)


def _refusal(grad: Tensor) -> Tensor:
    raise RuntimeError(
        "scaled_gemm has no derivative, but an argument of it requires grad. To train in FP8, use "
        "linear(fp8=True). To leave that gradient out, detach the argument."
    )


@registry.fake_of("_refusal", _refusal)
def _fake_refusal(grad: Tensor) -> Tensor:
    return grad.new_empty(())
