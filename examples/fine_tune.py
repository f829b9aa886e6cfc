"""Fine-tunes a small language model with and without `optimize()`, and with another seed.

It needs transformers, peft for `--lora` and, for the default model, a GPU. The default text is
Python's own manual.
"""

import argparse
import copy
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import cutlass_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VALIDATE_EVERY = 10


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        loss: Tensor = model(tokens, labels=tokens, use_cache=False).loss
    return loss


def train(model: Any, rows: Tensor, seed: int, given: argparse.Namespace) -> list[float]:
    """Gives the losses on held-out rows. The seed chooses the batches, and dropout's masks."""
    held_out, rows = rows[: given.batch], rows[given.batch :]
    optimizer = torch.optim.AdamW(model.parameters(), given.lr, fused=True)
    torch.manual_seed(seed)
    losses = []
    for step, batch in enumerate(torch.randint(len(rows), (given.steps, given.batch)), 1):
        loss_of(model.train(), rows[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % VALIDATE_EVERY == 0:
            with torch.no_grad():
                losses.append(float(loss_of(model.eval(), held_out)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--lr", type=float, help="3e-5 by default, or 3e-4 with --lora")
    parser.add_argument("--lora", type=int, metavar="RANK", help="trains adapters, with dropout")
    given = parser.parse_args()
    given.lr = given.lr or (3e-4 if given.lora else 3e-5)
    if given.steps < VALIDATE_EVERY or min(given.batch, given.length - 1) < 1:
        parser.error(f"it takes {VALIDATE_EVERY} steps, 1 row and 2 tokens at least")

    text = given.text.read_text("utf-8-sig") if given.text else "\n".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
    if len(tokens) < (least := 2 * given.batch * given.length):
        parser.error(f"the text has {len(tokens)} tokens, and two batches take {least}")
    rows = tokens.unfold(0, given.length, given.length)
    stock: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if given.lora is not None:
        import peft

        config = peft.LoraConfig(
            r=given.lora, lora_alpha=given.lora, lora_dropout=0.05, target_modules="all-linear"
        )
        stock = peft.get_peft_model(stock, config)
    optimized = copy.deepcopy(stock.to(DEVICE))
    print(cutlass_ops.optimize(optimized))

    runs = [(copy.deepcopy(stock), 0), (optimized, 0), (stock, 1)]
    first, ours, reseeded = (train(model, rows, seed, given) for model, seed in runs)
    print("\n step     stock  optimized  another seed")
    for count, losses in enumerate(zip(first, ours, reseeded, strict=True), 1):
        print("{:>5}  {:>8.4f}  {:>9.4f}  {:>12.4f}".format(count * VALIDATE_EVERY, *losses))
    for name, other in (("optimized", ours), ("another seed", reseeded)):
        gap = statistics.fmean(abs(x - y) for x, y in zip(first, other, strict=True))
        print(f"Mean difference from stock, {name}: {gap:.6f}")


if __name__ == "__main__":
    main()
