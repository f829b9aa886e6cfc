"""Gives one prompt to a language model's MLP, alone and in batches, and compares its bits."""

import torch

import cutlass_ops

WIDTH, HIDDEN, TOKENS = 4096, 14336, 12
BATCHES = (2, 8, 64, 512)


def changed_values(mlp: torch.nn.Module, prompts: torch.Tensor) -> list[int]:
    alone = mlp(prompts[-1])
    return [int((mlp(prompts[-size:])[-1] != alone).sum()) for size in BATCHES]


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU.")
    torch.manual_seed(0)
    mlp = cutlass_ops.nn.GatedMLP(WIDTH, HIDDEN, device="cuda", dtype=torch.bfloat16)
    prompts = torch.randn(max(BATCHES), TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)

    print(f"How many of a prompt's {TOKENS * WIDTH} outputs change in batches of {BATCHES}")
    for on in (False, True):
        with cutlass_ops.configure(batch_invariant=on):
            print(f"batch_invariant={on}: {changed_values(mlp, prompts)}")


if __name__ == "__main__":
    main()
