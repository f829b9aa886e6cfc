"""Makes 8-bit values and their scales. The steps in ATen give the same bits as the kernels."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import native
from . import prologue, registry
from .call import ops
from .prologue import FLOATS

Scaling = Literal["tensor", "row", "1x128", "128x128"]
_SCALINGS = get_args(Scaling)
BLOCK = 128
STEP = 16
"""The kernels take rows of a multiple of so many values."""
_LONG_ROW = 1 << 14
_MOST_SHARED_RANGE = 1024
"""Of the strips in a square that is not marked. See csrc/kernels/passes/quantize.h."""
_LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, torch.int8: 127}


def quantize(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    scaling: Scaling = "row",
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Contiguous 8-bit values `q` and their float32 `scale`, with `x` near `q * scale`.

    Each scale maps the largest magnitude that shares it to the largest value of `dtype`. The
    results have no derivative.

    Args:
        x: Shape (..., K), of a float dtype.
        dtype: `torch.float8_e4m3fn`, `torch.float8_e5m2` or `torch.int8`.
        scaling: What shares a scale: the whole "tensor", a "row" of K values, "1x128" values of a
            row, or a "128x128" square of a matrix.
        scale: For "tensor", one float32 value to use instead. What then does not fit saturates.
    """
    if prologue.has_proxy(x, scale):
        both = prologue.recorded(quantize, x, dtype, scaling=scaling, scale=scale)
        return both[0], both[1]
    prologue.check_tensors("quantize", {"scale": scale}, x=x)
    if x.dtype not in (*FLOATS, torch.float64):
        raise TypeError(f"quantize: x must be float16, bfloat16, float32 or float64, not {x.dtype}")
    if dtype not in _LARGEST:
        raise ValueError(f"quantize: dtype must be one of {list(_LARGEST)}, not {dtype!r}")
    if scaling not in _SCALINGS:
        raise ValueError(f"quantize: scaling must be one of {_SCALINGS}, not {scaling!r}")
    if x.dim() == 0 or (scaling == "128x128" and x.dim() != 2):
        raise RuntimeError(f"quantize: {scaling!r} scales do not suit x of shape {list(x.shape)}")
    if scale is not None:
        if scaling != "tensor" or scale.numel() != 1 or scale.dtype != torch.float32:
            raise ValueError("quantize: a given scale is one float32 value, with scaling='tensor'")
        scale = scale.detach()
    values, scales = ops._quantized.default(prologue.rows_of(x.detach()), dtype, scaling, scale)
    if x.dim() == 2:
        return values, scales
    outer = [1] * (x.dim() - 1) if scaling == "tensor" else x.shape[:-1]
    return values.view(x.shape), scales.view(*outer, scales.size(1))


def _quantized(
    x: Tensor, dtype: torch.dtype, scaling: str, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    values, scales = empty_quantized(x, x.shape, dtype, scaling)
    # The kernel for rows gives each one block, so a few long ones would leave the GPU empty.
    has_long_rows = scaling == "row" and x.is_cuda and x.size(1) >= _LONG_ROW * max(32, x.size(0))
    is_given = scaling == "tensor" or has_long_rows
    if scale is not None:
        scales.copy_(scale.reshape(1, 1))
    elif x.numel() == 0:
        scales.fill_(1)
    elif is_given:
        largest = torch.linalg.vector_norm(x, torch.inf, 1 if has_long_rows else (0, 1), True)
        scales = _scale_for(largest.float(), dtype)

    if not x.is_cuda:
        fill_in_steps(x, values, scales, scaling)
    elif x.numel() > 0:
        source = readable(x)
        # So would the kernel for squares.
        if is_given and source.numel() // scales.numel() % BLOCK == 0:
            source = source.view(-1, BLOCK)
        result = values, scales, scaling == "128x128", 0, 0
        given, in_rows = scales if is_given else None, scaling == "row" and not is_given
        native.quantize([source], None, [result], given, in_rows, (None, None, None, 0))
    return values.contiguous(), scales


@registry.fake_of("_quantized", _quantized)
def _fake_quantized(x: Tensor, dtype: torch.dtype, scaling: str, *given: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape, dtype=dtype), empty_quantized(x, x.shape, dtype, scaling)[1]


def empty_quantized(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, scaling: str, spare_rows: int = 0
) -> tuple[Tensor, Tensor]:
    """Values with padded rows, and scales as the kernels lay them out."""
    rows, cols = shape
    lines, pitch, blocks = rows + spare_rows, _count(cols, STEP) * STEP, _count(cols, BLOCK)
    sizes, strides = {
        "tensor": ((1, 1), (1, 1)),
        "row": ((rows, 1), (1, 1)),
        "1x128": ((rows, blocks), (1, lines)),
        "marked": ((rows, blocks), (1, lines)),
        "128x128": ((_count(rows, BLOCK), blocks), (blocks, 1)),
    }[scaling]
    count = blocks * lines if scaling in ("1x128", "marked") else sizes[0] * sizes[1]
    # To slice would tie a compiled graph to what it finds of these extents.
    return (
        like.new_empty(lines * pitch, dtype=dtype).as_strided((rows, cols), (pitch, 1)),
        like.new_empty(count, dtype=torch.float32).as_strided(sizes, strides),
    )


def _count(extent: int, step: int) -> int:
    return (extent + step - 1) // step


def readable(x: Tensor, takes_pitch: bool = False) -> Tensor:
    x = x if x.dtype in FLOATS else x.float()
    if padding := -x.size(1) % STEP:
        x = F.pad(x, (0, padding))
    has_rows = x.is_contiguous() or (takes_pitch and x.stride(1) == 1 and x.stride(0) % 8 == 0)
    if has_rows and x.data_ptr() % (8 * x.element_size()) == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    # The GPU divides by a number through its reciprocal, and by a tensor exactly.
    scales = largest / torch.full_like(largest, _LARGEST[dtype])
    return scales.clamp_min(torch.finfo(torch.float32).tiny)


def _marked_scales(of_strips: Tensor, dtype: torch.dtype) -> Tensor:
    """From the largest magnitude of each strip, as (squares down, their rows, squares across)."""
    of_squares = of_strips.amax(1, keepdim=True)
    is_apart = (of_strips != 0) & ~(of_strips * _MOST_SHARED_RANGE >= of_squares)
    is_marked = is_apart.any(1, keepdim=True)
    scales = _scale_for(torch.where(is_marked, of_strips, of_squares), dtype)
    scales[:, :1] = scales[:, :1].copysign(0.5 - is_marked.float())
    return scales


def fill_in_steps(x: Tensor, values: Tensor, scales: Tensor, scaling: str) -> None:
    if x.numel() == 0:
        return
    (rows, cols), most = x.shape, _LARGEST[values.dtype]
    sides = {"tensor": (rows, cols), "row": (1, cols), "1x128": (1, BLOCK)}
    down, across = sides.get(scaling, (BLOCK, BLOCK))
    padded = F.pad(x.float(), (0, -cols % across, 0, -rows % down))
    blocks = padded.unflatten(1, (-1, across)).unflatten(0, (-1, down))
    if scaling == "marked":
        factors = _marked_scales(blocks.abs().amax(3), values.dtype)
        scales.copy_(factors.flatten(0, 1)[:rows])
    else:
        if scaling != "tensor":
            scales.copy_(_scale_for(blocks.abs().amax((1, 3)), values.dtype))
        factors = scales[:, None]
    scaled = (blocks * factors.reciprocal()[..., None]).clamp(-most, most)
    # NaN loses its sign, as on the GPU.
    scaled = (
        scaled.nan_to_num(torch.nan) if values.is_floating_point() else scaled.nan_to_num(0).round()
    )
    values.copy_(scaled.reshape(padded.shape)[:rows, :cols])
