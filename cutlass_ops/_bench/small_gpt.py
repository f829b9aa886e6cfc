"""GPT-2 as people write it by hand, at the sizes of nanoGPT's default."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, LENGTH, _WIDTH, _HEADS, _LAYERS = 50304, 1024, 768, 12, 12


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.out = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(_WIDTH, 4 * _WIDTH, bias=False),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH, bias=False),
            nn.Dropout(0.0),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (own.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for own in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.norms[1](x))
        return result


class SmallGpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, _WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, _WIDTH))
        self.blocks = nn.Sequential(*(_Block() for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH, bias=False)
        self.head = nn.Linear(_WIDTH, WORDS, bias=False)
        self.words.weight = self.head.weight

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.norm(self.blocks(self.words(input_ids) + self.places)))
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}
