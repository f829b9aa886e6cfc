"""A Llama as people write one, with RoPE in several spellings."""

import torch
import torch.nn.functional as F
from torch import nn

HEAD, POSITIONS = 32, 64


def of_halves(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


def backwards(x, cos, sin):
    half = x.shape[3] // 2
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * cos + second * sin, first * (-sin) + second * cos], 3).to(x.dtype)


def of_neighbours(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    even, odd = pairs.unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3).type_as(x)


def of_complex(x, cos, sin):
    values = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    turns = torch.polar(torch.ones_like(cos.float()), torch.atan2(sin, cos).float())
    return torch.view_as_real(values * turns).flatten(3).type_as(x)


def not_a_rotation(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos - first * sin], -1).type_as(x)


ROTATIONS = [of_halves, backwards, of_neighbours, of_complex]


def repeat_kv(x, times):
    batch, heads, length, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, -1, length, width)
    )


class Mixer(nn.Module):
    def __init__(self, width, rotate):
        super().__init__()
        self.rotate, self.attend = rotate, None
        self.wq, self.wk, self.wv = (nn.Linear(width, own * HEAD, bias=False) for own in (2, 1, 1))
        self.wo = nn.Linear(2 * HEAD, width, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD), nn.RMSNorm(HEAD)
        angles = torch.outer(torch.arange(POSITIONS), 100 ** -torch.linspace(0, 1, HEAD // 2))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x, start=0):
        batch, length, _ = x.shape
        assert start + length <= POSITIONS
        q, k, v = (own(x).view(batch, length, -1, HEAD) for own in (self.wq, self.wk, self.wv))
        cos, sin = (own[None, start : start + length, None] for own in (self.cos, self.sin))
        q, k = self.rotate(self.q_norm(q), cos, sin), self.rotate(self.k_norm(k), cos, sin)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.attend is not None:
            y = self.attend(self, q, k, v)
            return self.wo(y.reshape(batch, length, -1))
        y = F.scaled_dot_product_attention(
            q, repeat_kv(k, 2), repeat_kv(v, 2), is_causal=length > 1
        )
        return self.wo(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w1, self.w3 = nn.Linear(width, 96, bias=False), nn.Linear(width, 96, bias=False)
        self.w2 = nn.Linear(96, width, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 5)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(
            x
        ) * self.weight


class Block(nn.Module):
    def __init__(self, rotate=of_halves, width=64):
        super().__init__()
        self.mixer, self.ffn = Mixer(width, rotate), FeedForward(width)
        self.first, self.second = Norm(width), nn.RMSNorm(width, 1e-5)

    def forward(self, x, start=0):
        x = x + self.mixer(self.first(x), start)
        return x + self.ffn(self.second(x))
