"""Trains one small model twice, with `gemm` and with `torch.addmm`, on a side stream."""

import contextlib
import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import cutlass_ops

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
Parameters = list[tuple[Tensor, Tensor]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, WIDTHS = (4096, (256, 1024, 1024, 10)) if DEVICE == "cuda" else (256, (32, 128, 128, 10))
STEPS, REPORT_EVERY = 200, 25


def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return cutlass_ops.gemm(x, weight.T, bias)


def theirs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight.T)


def forward(layer: Layer, parameters: Parameters, x: Tensor) -> Tensor:
    for weight, bias in parameters[:-1]:
        x = layer(x, weight, bias).relu()
    return layer(x, *parameters[-1])


def train(layer: Layer) -> list[float]:
    """Learns the labels that a random linear teacher gives. Returns the loss at each step."""
    torch.manual_seed(0)
    randn = functools.partial(torch.randn, device=DEVICE)
    teacher = randn(WIDTHS[0], WIDTHS[-1])
    parameters = [
        (randn(outputs, inputs) / inputs**0.5, torch.zeros(outputs, device=DEVICE))
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]
    optimizer = torch.optim.Adam([t.requires_grad_() for pair in parameters for t in pair], lr=2e-3)
    losses = []
    for _ in range(STEPS):
        x = randn(BATCH, WIDTHS[0])
        labels = (x @ teacher).argmax(1)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = torch.nn.functional.cross_entropy(forward(layer, parameters, x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


def kernels_of_a_step() -> list[str]:
    """The plans of each layer's three products, for operands laid out as in training."""
    empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)
    lines: list[str] = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        x, weight, grad = empty(BATCH, inputs), empty(outputs, inputs), empty(BATCH, outputs)
        products = {"forward": cutlass_ops.explain(x, weight.T, empty(outputs))}
        if lines:
            products["input gradient"] = cutlass_ops.explain(grad, weight)
        products["weight gradient"] = cutlass_ops.explain(grad.T, x)
        lines += [
            f"{inputs:>5} -> {outputs:<5} {name:<16} {plan.kernel}"
            for name, plan in products.items()
        ]
    return lines


def main() -> None:
    on_gpu = DEVICE == "cuda"
    if on_gpu:
        print(
            f"Training on {torch.cuda.get_device_name()}, on a side stream, in bfloat16 autocast."
        )
    else:
        print("There is no GPU, so this trains on the CPU, where gemm goes through ATen.")
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        losses = list(zip(train(ours), train(theirs), strict=True))

    print("\n step  loss with gemm  with torch.addmm")
    for step in [*range(0, STEPS, REPORT_EVERY), STEPS - 1]:
        print(f"{step + 1:>5}  {losses[step][0]:>14.4f}  {losses[step][1]:>16.4f}")
    if on_gpu:
        print("\nThe kernels that ran:", *kernels_of_a_step(), sep="\n")


if __name__ == "__main__":
    main()
