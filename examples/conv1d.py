"""A 1-D convolution as one small GEMM: 64 filters of 6 taps over 128 samples is 64x123x6."""

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops


def conv1d(signals: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """For signals of shape (batch, samples) and filters of shape (count, taps)."""
    # The windows are a view whose columns overlap. gemm reads such strides as they are.
    windows = signals.unfold(-1, filters.size(1), 1).mT
    return cutlass_ops.gemm(filters, windows, bias[:, None])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    signals, filters, bias = (
        torch.randn(shape, device=device, dtype=torch.float16)
        for shape in [(1, 128), (64, 6), (64,)]
    )
    result = conv1d(signals, filters, bias)
    expected = F.conv1d(signals.double()[:, None], filters.double()[:, None], bias.double())
    torch.testing.assert_close(result, expected.half())
    print(f"The result, of shape {tuple(result.shape)}, matches F.conv1d.\n")
    print(cutlass_ops.explain(filters, signals.unfold(-1, 6, 1).mT, bias[:, None]))


if __name__ == "__main__":
    main()
