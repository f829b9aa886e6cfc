"""Accumulates a weight gradient over micro-batches in a float32 buffer, with `out=`.

Each product adds its float32 sums straight to the buffer: nothing is rounded to bfloat16 on the
way, and there is no separate addition.
"""

import torch

import cutlass_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MICRO_BATCHES, TOKENS, INPUTS, OUTPUTS = 32, 512, 256, 384


def main() -> None:
    torch.manual_seed(0)
    exact = torch.zeros(OUTPUTS, INPUTS, dtype=torch.float64, device=DEVICE)
    fused, rounded = torch.zeros_like(exact).float(), torch.zeros_like(exact).float()
    for _ in range(MICRO_BATCHES):
        x = torch.randn(TOKENS, INPUTS, dtype=torch.bfloat16, device=DEVICE)
        grad = torch.randn(TOKENS, OUTPUTS, dtype=torch.bfloat16, device=DEVICE)

        cutlass_ops.gemm(grad.T, x, fused, out=fused)

        rounded += grad.T @ x
        exact += grad.T.double() @ x.double()
    for name, buffer in [("gemm with out=", fused), ("buffer += grad.T @ x", rounded)]:
        print(f"{name:<22} largest error {(buffer - exact).abs().max():.1e}")


if __name__ == "__main__":
    main()
