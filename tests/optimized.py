"""What the tests of `optimize` share: a model beside the same model as it was."""

import copy

import pytest
import torch

from cutlass_ops import optimize
from support import ops_run_by, tiny_model

BYPASS = "cutlass_ops: .* trains without"
expects_bypass = pytest.mark.filterwarnings(f"ignore:{BYPASS.replace(':', '.')}")

EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
DENSE = {
    **{family: {} for family in ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma")},
    **{family: {} for family in ("olmo2", "olmo3", "smollm3")},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gemma3_text": {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 3.0},
}
OTHERS = {
    "gpt2": {},
    "cohere": {},
    "cohere2": {},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "olmoe": EXPERTS | {"num_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen2_moe": EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 8, "kv_lora_rank": 8},
}


def pair(family="llama", device="cpu", **changes):
    stock = tiny_model(family, **(DENSE | OTHERS).get(family, {}) | changes).to(device)
    model = copy.deepcopy(stock)
    return stock, model, optimize(model)


def batch(device="cpu"):
    tokens = torch.randint(3, 101, (4, 12), generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def trained(model, **more):
    model.zero_grad()
    loss = model(**batch(next(model.parameters()).device), **more).loss
    loss.backward()
    return [loss.detach(), *(own.grad for own in model.parameters() if own.requires_grad)]


def assert_alike(model, stock, **more):
    torch.testing.assert_close(trained(model, **more), trained(stock, **more), atol=2e-5, rtol=1e-4)


def fused_calls(model):
    """Of the MLPs, and of the loss."""
    ran = ops_run_by(lambda: trained(model))
    return ran["cutlass_ops::gate"], ran["cutlass_ops::_logit_terms"]


def computes_logits(function, vocabulary=101):
    """Whether torch multiplies by the head's weight, which the fused loss never asks it to."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        function()
    events = (own for own in profile.events() if own.name == "aten::linear" and own.cpu_children)
    return any(own.input_shapes[1][:1] == [vocabulary] for own in events)
