"""Muon's Newton-Schulz step, which makes a gradient nearly orthogonal.

Two of each iteration's three products are a matrix times its own transpose.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from cutlass_ops import gemm, gram

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = (4096, 14336) if DEVICE == "cuda" else (64, 224)
# Of the polynomial that each iteration applies to the singular values, as in torch.optim.Muon.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 5


def with_gram(x: Tensor) -> Tensor:
    square = gram(x)
    # It is exactly symmetric, so its own square is a Gram matrix too.
    return gemm(gram(square, square, QUINTIC, CUBIC), x, x, beta=LINEAR)


def with_torch(x: Tensor) -> Tensor:
    square = x @ x.T
    return torch.addmm(x, square.addmm(square, square, alpha=QUINTIC, beta=CUBIC), x, beta=LINEAR)


def orthogonalized(gradient: Tensor, iteration: Callable[[Tensor], Tensor]) -> Tensor:
    if gradient.size(0) > gradient.size(1):
        return orthogonalized(gradient.T, iteration).T
    x: Tensor = (gradient / gradient.norm().clamp(min=1e-7)).bfloat16()
    for _ in range(ITERATIONS):
        x = iteration(x)
    return x


def main() -> None:
    torch.manual_seed(0)
    gradient = torch.randn(SHAPE, device=DEVICE)
    print("A gradient of {}x{}, on".format(*SHAPE), DEVICE)
    for iteration in (with_torch, with_gram):
        x = orthogonalized(gradient, iteration).float()
        values = torch.linalg.eigvalsh(x @ x.T).sqrt()
        timer = Timer(
            "run(*given)", globals={"run": orthogonalized, "given": (gradient, iteration)}
        )
        print(
            f"{iteration.__name__:<11} {1000 * timer.timeit(30).mean:6.2f} ms, "
            f"singular values from {values.min():.2f} to {values.max():.2f}"
        )


if __name__ == "__main__":
    main()
