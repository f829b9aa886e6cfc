"""Which layer `optimize` takes for a model's head."""

import pytest
import torch
import torch.nn.functional as F
from test_deferred_logits import WORDS, usual
from torch import nn

from cutlass_ops import optimize


@pytest.mark.filterwarnings("error:cutlass_ops")
def test_a_last_layer_is_listed_once_it_turns_out_to_be_a_head():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 30)), torch.randn(5, 8)
    report = optimize(model)
    model(x).square().mean().backward()
    assert not report.changed
    F.cross_entropy(model(x), torch.arange(5)).backward()
    assert report.changed == {"2": "linear_cross_entropy"}


def test_a_tied_head_that_is_no_layer_is_reported():
    model = nn.ModuleDict({"table": nn.Embedding(WORDS, 8)})
    assert optimize(model).skipped == {"": "no linear layer is its head"}


@pytest.mark.filterwarnings("error:cutlass_ops")
def test_a_head_in_any_place_and_attention_heads_are_told_apart():
    heads = nn.ModuleList([nn.ModuleDict({"key": nn.Linear(16, 7)})])
    layers = {"generator": nn.Linear(16, WORDS), "table": nn.Embedding(WORDS, 16)}
    model = nn.ModuleDict(
        {**layers, "places": nn.Embedding(7, 16), "heads": heads, "out": nn.Linear(16, 16)}
    )
    report, tokens = optimize(model), torch.randint(WORDS, (3, 7))
    x = model.out(model.table(tokens))
    usual(model.generator(x * heads[0].key(x).sum()), tokens).backward()
    assert report.changed == {"generator": "linear_cross_entropy"}
