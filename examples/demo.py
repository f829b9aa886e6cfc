"""Times `gemm` against torch, and a step after `optimize` against eager and compiled torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils.benchmark import Timer

import cutlass_ops

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SHRINK = 1 if ON_GPU else 16
BACKEND = "inductor" if ON_GPU else "eager"
PRODUCTS = {
    "A large layer": (8192, 4096, 4096),
    "With a short K": (16384, 3072, 768),
    "GPT-2's head": (8192, 50257, 768),
}


def milliseconds(work: Callable[[], object]) -> float:
    timer = Timer("work()", globals={"work": work})
    timer.timeit(2)
    return 1000 * timer.blocked_autorange(min_run_time=0.5).mean


def show(name: str, theirs: float, ours: float) -> None:
    print(f"{name:<36}{theirs:>10.2f}{ours:>10.2f}{theirs / ours:>8.2f}")


def time_products() -> None:
    for name, sizes in PRODUCTS.items():
        m, n, k = (size // SHRINK for size in sizes)
        a, weight, c = (torch.randn(s, device=DEVICE, dtype=DTYPE) for s in [(m, k), (n, k), (n,)])
        theirs = milliseconds(partial(torch.addmm, c, a, weight.T))
        show(
            f"{name}, {m}x{n}x{k}", theirs, milliseconds(partial(cutlass_ops.gemm, a, weight.T, c))
        )


def time_model() -> None:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=128256 // SHRINK,
        hidden_size=2048 // SHRINK,
        intermediate_size=8192 // SHRINK,
        num_attention_heads=16,
        num_hidden_layers=2,
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        tokens = torch.randint(config.vocab_size, (4, 1024 // SHRINK))

    def step(forward: Callable[..., Any] = model) -> torch.Tensor:
        model.zero_grad()
        loss: torch.Tensor = forward(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    print("\nA small Llama, forward and backward. torch.compile takes a while first.", flush=True)
    stock_loss, eager_ms = step(), milliseconds(step)
    compiled_ms = milliseconds(partial(step, torch.compile(model, backend=BACKEND)))
    report = cutlass_ops.optimize(model)
    ours_ms = milliseconds(step)
    show("optimize(model) against eager", eager_ms, ours_ms)
    show("optimize(model) against compiled", compiled_ms, ours_ms)
    print(f"\nIts loss is {stock_loss:.4f}, and after optimize(model) {step():.4f}.\n{report}")


def main() -> None:
    if ON_GPU:
        print(f"On {torch.cuda.get_device_name()}, in bfloat16.")
    else:
        print("There is no GPU, so both sides run torch's CPU kernels, on smaller shapes,")
        print("and torch.compile only traces. The ratios say nothing of a GPU's.")
    torch.manual_seed(0)
    print(f"\n{'gemm against addmm':<36}{'torch ms':>10}{'ours ms':>10}{'ratio':>8}")
    time_products()
    time_model()


if __name__ == "__main__":
    main()
