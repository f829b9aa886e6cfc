"""The cross-entropy of deferred logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from .._layers.cross_entropy import inputs_of
from .._layers.gradients import Destination
from .._layers.head_passes import Inputs, Settings
from .._ops import prologue
from .._plain import is_plain_tensor
from .call import Operands
from .gradient import Gradient, Shortcut
from .steps import Recipe
from .tensor import Values

_NAMES = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction"


def fused_loss(function: Any, arguments: Any, options: dict[str, Any]) -> Tensor | None:
    """In place of `F.cross_entropy`, or of `F.nll_loss` after a log_softmax. Otherwise None."""
    name = function.__name__
    if name not in ("cross_entropy", "nll_loss") or function.__globals__ is not vars(F):
        return None
    given = dict(zip(_NAMES, arguments, strict=False)) | options
    logits, target = given.pop("input"), given.pop("target")
    if not hasattr(logits, "_recipe") or logits.was_read():
        return None
    call, recipe, dtype = logits._origin.call, logits._recipe, logits.dtype
    if fault := _fault_of(name, logits, target, given):
        call.count(fault)
        return None
    if logits._origin.seal:
        logits._origin.seal.check(may_wait=False)
    if torch.is_autocast_enabled(logits.device.type):
        dtype = prologue.wide(logits)
    scale, cap = recipe.scale * (recipe.outer or 1), abs(recipe.outer or 0)
    objective = [float(own) for own in (given.get("label_smoothing", 0), scale, cap, 0)]
    settings = Settings("loss", given["reduction"], objective, None, None, call.by_torch)
    stock = partial(_stock_loss, function, target, given, dtype)
    wanted = call.wanted if prologue.needs_graph(logits) else (False,) * 3
    others = logits._origin.now, given, settings, wanted, stock
    loss: Tensor = _Loss.apply(logits._for_backward(), target, *others)
    call.count("")
    return (loss.view(target.shape) if settings.reduction == "none" else loss).to(dtype)


def _fault_of(name: str, logits: Any, target: Any, given: dict[str, Any]) -> str:
    """Whatever is an error goes to torch too, which has the message."""
    recipe, shape = logits._recipe, logits.shape
    if not (is_plain_tensor(target) and target.dtype == torch.int64):
        return "its labels are not class indices"
    if recipe.axis != 1 or (name == "nll_loss" and not recipe.is_normalized):
        return "its loss is not a cross-entropy over the head's outputs"
    smoothing = given.get("label_smoothing", 0)
    is_usual = (
        given["size_average"] is given["reduce"] is None
        and given["reduction"] in ("mean", "sum", "none")
        and type(given["ignore_index"]) is int
        and type(smoothing) in (int, float)
        and 0 <= smoothing <= 1
        and (target.shape, target.device) == ((shape[0], *shape[2:]), logits.device)
        and _suits(given["weight"], logits)
        and target.numel() > 0
        and not prologue.is_transformed(logits)
    )
    return "" if is_usual else "its loss has unusual arguments"


def _suits(class_weight: Any, logits: Tensor) -> bool:
    if class_weight is None:
        return True
    is_cast = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
    return (
        is_plain_tensor(class_weight)
        and (class_weight.shape, class_weight.device) == (logits.shape[1:2], logits.device)
        and class_weight.dtype in (logits.dtype, torch.float32 if is_cast else None)
        and not class_weight.requires_grad
    )


def _stock_loss(
    function: Any, target: Tensor, given: dict[str, Any], dtype: torch.dtype, logits: Tensor
) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableAutocast():
        loss: Tensor = function(logits.to(dtype), target, **given)
    return loss.flatten() if loss.dim() else loss


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Any,
        target: Tensor,
        operands: Operands,
        given: dict[str, Any],
        settings: Settings,
        wanted: tuple[bool, ...],
        stock: Callable[[Tensor], Tensor],
    ) -> Tensor:
        with torch._C._DisableAutocast():
            inputs = inputs_of(
                *_selected(operands, logits._recipe), target.flatten(), given["weight"],
                given["ignore_index"], given.get("label_smoothing", 0),
            )  # fmt: skip
            loss, _, ctx.keeps, kept = settings.forward(inputs, wanted)
        ctx.count = len(rest := inputs.flat()[len(operands) :])
        ctx.save_for_backward(target, *logits._origin.now, *rest, *kept)
        # Not as a saved tensor, since a hook that moves those to the CPU would read it.
        ctx.logits, ctx.call = [logits], logits._origin.call
        ctx.settings, ctx.stock = settings, stock
        return loss

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, x, weight, bias, *saved = ctx.saved_tensors
        (logits,), settings, keeps, stock = ctx.logits, ctx.settings, ctx.keeps, ctx.stock
        rest, kept = saved[: ctx.count], saved[ctx.count :]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.logits.clear()
        if torch.is_grad_enabled():
            return _stock_gradient(stock, logits, grad, create_graph=True), *[None] * 6
        recipe, call, values = logits._recipe, ctx.call, logits._lazy

        def fused(wanted: Sequence[bool], to: Destination) -> list[Tensor | None]:
            inputs = Inputs.of([*_selected(Operands(x, weight, bias), recipe), *rest])
            to = to if len(recipe.columns) == len(weight) else Destination(to.dtype)
            found = settings.backward(inputs, keeps, kept, grad, wanted, to)
            return _of_whole(found, recipe, x.shape, len(weight))

        def whole(reader: str) -> Tensor:
            leaf = values.read(reader).detach().requires_grad_()
            with torch.enable_grad():
                return _stock_gradient(stock, leaf, grad)

        form, shortcut = logits._form.new_empty(logits.shape), Shortcut(call, call.dtype, fused)
        result = Gradient(form, logits.device, Values(whole, form), shortcut, recipe.derivatives)
        return result, *[None] * 6


def _selected(operands: Operands, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows and the classes that the loss takes."""
    x, weight, bias = operands
    x, columns = prologue.rows_of(x), slice(recipe.columns.start, recipe.columns.stop)
    if recipe.shift is not None:
        bias = recipe.shift if bias is None else bias + recipe.shift
    if recipe.rows is not None:
        x = x.index_select(0, recipe.rows.flatten())
    if len(recipe.columns) == len(weight):
        return x, weight, bias
    return x, weight[columns], bias if bias is None else bias[columns]


def _stock_gradient(
    stock: Callable[[Tensor], Tensor], logits: Tensor, grad: Tensor, create_graph: bool = False
) -> Tensor:
    # A view, so that the hooks of the logits do not run a second time.
    logits = logits.view_as(logits)
    return torch.autograd.grad(stock(logits), logits, grad, create_graph=create_graph)[0]


def _of_whole(found: Any, recipe: Recipe, shape: torch.Size, classes: int) -> list[Tensor | None]:
    """From the gradients of the rows and the classes that the loss took."""
    of_x, *others = found
    if of_x is not None and recipe.rows is not None:
        zeros = of_x.new_zeros(shape[:-1].numel(), shape[-1])
        of_x = zeros.index_copy_(0, recipe.rows.flatten(), of_x)
    for place, own in enumerate(others):
        if own is not None and len(own) != classes:
            others[place] = own.new_zeros(classes, *own.shape[1:])
            others[place][recipe.columns.start : recipe.columns.stop] = own
    return [of_x if of_x is None else of_x.view(shape), *others]
