"""The checks that the functions of a head share."""

from typing import Any, Literal, get_args

from torch import Tensor

from .._ops import prologue

Reduction = Literal["mean", "sum", "none"]
# The limits are literals, since torch.compile would trace a global float as an input.
_FRACTION = (lambda own: 0 <= own <= 1), "from 0 to 1"
_FINITE = (lambda own: abs(own) < 1e38), "finite"
_POSITIVE = (lambda own: 0 < own < 1e38), "finite and over 0"
_RULES: dict[str, tuple[Any, str]] = {
    "reduction": (lambda own: own in get_args(Reduction), "'mean', 'sum' or 'none'"),
    "label_smoothing": _FRACTION,
    "beta": _FRACTION,
    "logit_scale": _FINITE,
    "z_loss": _FINITE,
    "temperature": _POSITIVE,
    "softcap": _POSITIVE,
    "chunk_size": (lambda own: not isinstance(own, float) and own >= 1, "an integer from 1 on"),
}
_OPTIONAL = "softcap", "chunk_size"


def check_options(function: str, **options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{function}: its options are numbers. To learn a scale, scale x")
        option = name.removeprefix("teacher_")
        (holds, rule), is_optional = _RULES[option], option in _OPTIONAL
        if not (is_optional if value is None else holds(value)):
            rule = f"None, or {rule}" if is_optional else rule
            raise ValueError(f"{function}: {name} must be {rule}, not {value!r}")


def check_head(
    function: str, x: Tensor, weight: Tensor, bias: Tensor | None, owner: str = ""
) -> None:
    prologue.check_shapes(function, x.shape, weight, bias, f"{owner}weight", f"{owner}bias")
    if weight.size(0) == 0:
        raise RuntimeError(f"{function}: {owner}weight has no rows, so the vocabulary is empty")


def cast_head(
    function: str, x: Tensor, weight: Tensor, bias: Tensor | None, owner: str = ""
) -> Any:
    """The rows of x, the weight and the bias, as autocast has them multiplied."""
    x, weight, bias = prologue.autocast(prologue.rows_of(x), weight, bias)
    if x.dtype != weight.dtype or not x.is_floating_point():
        raise RuntimeError(
            f"{function}: {owner}x is {x.dtype} and {owner}weight is {weight.dtype}, "
            "but they need one floating-point dtype, or autocast"
        )
    return x, weight, bias


def check_tokens(function: str, name: str, shape: Any, x: Tensor) -> None:
    if shape != x.shape[:-1]:
        raise RuntimeError(
            f"{function}: {name} has shape {list(shape)}, but x of shape {list(x.shape)} "
            f"needs {list(x.shape[:-1])}"
        )


def checked_labels(
    function: str, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, ignore_index: int
) -> Tensor:
    """As one row of int64."""
    if ignore_index is None:
        raise TypeError(f"{function}: ignore_index must be an integer, not None")
    prologue.check_tensors(function, {"bias": bias}, x=x, weight=weight, target=target)
    check_head(function, x, weight, bias)
    if not prologue.holds_indices(target):
        raise RuntimeError(f"{function}: target must hold class indices, not {target.dtype}")
    check_tokens(function, "target", target.shape, x)
    return target.long() if target.dim() == 1 else target.reshape(-1).long()
