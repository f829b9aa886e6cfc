"""Small layers of experts from transformers, and ways to compare a step of two."""

import copy

import torch
from tiny_families import tiny

from cutlass_ops import optimize
from support import ops_run_by

SETTINGS = {"nemotron_h": {"layers_block_type": ["moe", "full_attention"]}}
OURS = "_Experts"


def model_of(family, **changes):
    """Its experts have biases that matter, and values on both sides of their limits."""
    model = tiny(family, **SETTINGS.get(family, {}) | changes)
    for name, weight in model.named_parameters():
        if ".experts." in name or ".router." in name:
            weight.data.normal_(std=weight.size(-1) ** -0.5)
    for module in model.modules():
        for name in vars(module).keys() & {"limit", "swiglu_limit"}:
            setattr(module, name, 0.75)
    return model


def part_of(model, suffix="Experts"):
    return next(own for own in model.modules() if type(own).__name__.endswith(suffix))


def beside(stock, **options):
    ours = copy.deepcopy(stock)
    return stock, ours, optimize(ours, **options)


def experts_of(family, implementation="grouped_mm", **changes):
    model = model_of(family, **changes)
    model.set_experts_implementation(implementation)
    return part_of(model)


def routed(tokens=9, width=32, dtype=torch.float32, device="cpu"):
    weights, ids = torch.randn(tokens, 4, device=device).softmax(1).topk(2)
    return torch.randn(tokens, width, device=device).to(dtype), ids, weights


def step(layer, *inputs, run=None):
    """Its results, and all gradients."""
    inputs = [own.clone().requires_grad_(own.is_floating_point()) for own in inputs]
    results = (layer if run is None else run)(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [own for own in (*inputs, *layer.parameters()) if own.requires_grad]
    loss = sum(own.float().square().sum() for own in results)
    return [*results, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def calls_of(name, layer, *inputs, run=None):
    return ops_run_by(lambda: step(layer, *inputs, run=run))[name]


def assert_same_step(ours, stock, *inputs, run=None):
    found, expected = step(ours, *inputs, run=run), step(stock, *inputs)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def compiled(layer, **options):
    torch.compiler.reset()
    return torch.compile(layer, **{"backend": "aot_eager", "fullgraph": True} | options)
