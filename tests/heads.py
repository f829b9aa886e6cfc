"""What the tests of the heads' functions share."""

import torch
import torch.nn.functional as F


def inputs_of(rows, width, vocabulary, device, dtype=torch.bfloat16, spread=1, ignored=-100):
    x, bias = torch.randn(rows, width), torch.randn(vocabulary) * min(spread, 1)
    weight = torch.randn(vocabulary, width) * spread / width**0.5
    target = torch.randint(vocabulary, (rows,))
    target[3::7] = ignored
    return [
        x.to(device, dtype),
        weight.to(device, dtype),
        target.to(device),
        bias.to(device, dtype),
    ]


def logits_of(x, weight, bias=None, logit_scale=1, softcap=None, temperature=1):
    """By torch's product in the inputs' dtype, and then in float32 at least."""
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32)) * logit_scale
    return (softcap * (logits / softcap).tanh() if softcap else logits) / temperature
