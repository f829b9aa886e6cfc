"""Trains one small language model in bfloat16 and in FP8, from the same weights and batches.

The default sizes need a GPU. The default text is the source of Python's standard library.
"""

import argparse
import math
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutlass_ops import experts
from cutlass_ops.nn import GatedMLP, Linear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEAD_WIDTH, POINTS, HELD_OUT_BATCHES = 64, 10, 8


class Mixture(nn.Module):
    """Each token takes two experts."""

    def __init__(self, count: int, width: int, hidden: int, fp8: bool) -> None:
        super().__init__()
        self.router, self.fp8 = nn.Linear(width, count, bias=False), fp8
        self.gate_up, self.down = (
            nn.Parameter(torch.randn(count, outputs, inputs) / (3 * inputs) ** 0.5)
            for outputs, inputs in ((2 * hidden, width), (width, hidden))
        )

    def forward(self, x: Tensor) -> Tensor:
        scores, ids = self.router(x).topk(2)
        return experts(x, self.gate_up, self.down, ids, scores.softmax(-1), fp8=self.fp8)


class Block(nn.Module):
    def __init__(self, width: int, count: int, fp8: bool) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.attend = Linear(width, 3 * width, bias=False, fp8=fp8)
        self.mix = Linear(width, width, bias=False, fp8=fp8)
        self.mlp = (
            Mixture(count, width, width, fp8) if count else GatedMLP(width, 3 * width, fp8=fp8)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(self.norms[0](x)).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
        queries, keys, values = heads.chunk(3, 1)
        seen = F.scaled_dot_product_attention(turned(queries), turned(keys), values, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(self.norms[1](x)))


def turned(heads: Tensor) -> Tensor:
    """Rotary positions."""
    rates = torch.logspace(0, -3, HEAD_WIDTH // 2, device=DEVICE)
    angles = torch.arange(heads.size(2), device=DEVICE)[:, None] * rates
    pairs = torch.view_as_complex(heads.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * (1j * angles).exp()).flatten(3).to(heads.dtype)


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16):
        return F.cross_entropy(
            model(rows[:, :-1].long()).flatten(0, 1), rows[:, 1:].flatten().long()
        )


def train(rows: Tensor, fp8: bool, given: argparse.Namespace) -> dict[int, float]:
    """Gives the loss on held-out rows after some of the steps. A token is a byte."""
    torch.manual_seed(given.seed)
    width, steps = given.width, given.steps
    blocks = [Block(width, given.experts, fp8) for _ in range(given.layers)]
    model = nn.Sequential(
        nn.Embedding(256, width), *blocks, nn.RMSNorm(width), nn.Linear(width, 256)
    )
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-3, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: min(10 * (done + 1) / steps, math.cos(math.pi / 2 * done / steps) ** 2),
    )
    shuffled, count = rows[torch.randperm(len(rows))], HELD_OUT_BATCHES * given.batch
    held_out, rows = shuffled[:count], shuffled[count:]
    losses = {}
    for step in range(1, steps + 1):
        loss_of(model, rows[torch.randint(len(rows), (given.batch,), device=DEVICE)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (steps - step) % (steps // POINTS) == 0:
            with torch.no_grad():
                losses[step] = float(loss_of(model, held_out))
    return losses


def draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ("o-", "x--"), strict=True):
        axes.plot(list(losses), list(losses.values()), style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss, nats a byte")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file")
    parser.add_argument("--chart", type=Path, help="draw the curves here; needs matplotlib")
    parser.add_argument("--experts", type=int, default=0, help="in place of each MLP: 2 or more")
    sizes = {"steps": 1000, "layers": 4, "width": 512, "batch": 32, "length": 256, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    given = parser.parse_args()
    if (
        given.steps < POINTS
        or given.width % HEAD_WIDTH
        or min(given.width, given.batch, given.length) < 1
    ):
        parser.error(f"it takes {POINTS} steps, sizes over 0, and a width in steps of {HEAD_WIDTH}")

    if given.experts < 0 or given.experts == 1:
        parser.error("a mixture takes 2 experts or more")

    library = Path(sysconfig.get_path("stdlib"))
    sources = [*library.glob("*.py"), *library.glob("*/*.py")]
    paths = (
        [given.text]
        if given.text
        else [
            own
            for own in sources
            if "test" not in own.parent.name and "packages" not in own.parent.name
        ]
    )
    text = b"".join(path.read_bytes() for path in sorted(paths))
    if len(text) < (least := 2 * HELD_OUT_BATCHES * given.batch * (given.length + 1)):
        parser.error(f"the text has {len(text)} bytes, and these sizes take {least}")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(DEVICE)
    rows = tokens.unfold(0, given.length + 1, given.length)

    wide, narrow = (train(rows, fp8, given) for fp8 in (False, True))
    print(f"{len(text) / 1e6:.1f} MB of text\n step  bfloat16       FP8")
    for step in wide:
        print(f"{step:>5}  {wide[step]:>8.4f}  {narrow[step]:>8.4f}")
    print(f"FP8 ends at {narrow[given.steps] / wide[given.steps] - 1:+.2%} of bfloat16's loss")
    if given.chart:
        draw({"bfloat16": wide, "FP8": narrow}, given.chart)


if __name__ == "__main__":
    main()
