"""A block's own code may do anything around attention, and still gets what it would have."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hand_written import HEAD, ROTATIONS, Block, not_a_rotation, of_complex
from torch import nn

from cutlass_ops import optimize
from optimized import expects_bypass
from support import ops_run_by

pytestmark = expects_bypass


def twins(stock):
    model = copy.deepcopy(stock)
    return stock, model, optimize(model)


def outcome(model, length=9, *others):
    device = next(model.parameters()).device
    x = (
        torch.randn(2, length, 64, generator=torch.Generator().manual_seed(2))
        .to(device)
        .requires_grad_()
    )
    model.zero_grad()
    y = model(x * 1, *others)
    y.square().mean().backward()
    return [y, x.grad, *(own.grad for own in model.parameters())]


def assert_alike(model, stock, *others):
    torch.testing.assert_close(
        outcome(model, *others), outcome(stock, *others), atol=1e-5, rtol=1e-4
    )


def passes(model):
    ran = ops_run_by(lambda: outcome(model))
    return tuple(
        ran[f"cutlass_ops::{own}"] for own in ("_projections", "_heads_forward", "_norm_forward")
    )


@pytest.mark.parametrize("rotate", ROTATIONS)
@pytest.mark.parametrize("compiles", [False, True])
def test_rope_in_any_spelling(device, rotate, compiles):
    torch.compiler.reset()
    stock, model, report = twins(Block(rotate).to(device))
    if compiles:
        model.compile(fullgraph=True, backend="aot_eager")
    for others in [(9,), (1, 5), (20, 3)][: 1 if compiles else 3]:
        assert_alike(model, stock, *others)
    ran = ops_run_by(lambda: outcome(model))
    # In float32, a GPU has a product and a pass for each of q, k and v.
    assert ran["cutlass_ops::_heads_forward"] == 1 + (device == "cuda" or rotate is of_complex)
    assert not report.skipped and not ran["SubBackward0"] and ran["cutlass_ops::_norm_forward"] == 2


def test_what_is_no_rotation_stays_and_the_rest_fuses():
    stock, model, _ = twins(Block(not_a_rotation))
    assert_alike(model, stock)
    assert passes(model) == (1, 1, 2)
    assert ops_run_by(lambda: outcome(model))["SubBackward0"] == 4


def test_a_guard_on_the_number_of_tokens():
    model = twins(Block())[1]
    outcome(model)
    with pytest.raises(AssertionError):
        outcome(model, 9, 60)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_eps_is_torchs(device, dtype):
    stock, model, _ = twins(Block().to(device, dtype))
    for own in (stock, model):
        own.second.eps = None
        own.mixer.wo.weight.data.zero_()
    x = torch.randn(2, 5, 64, device=device).div(100).to(dtype)
    torch.testing.assert_close(model(x), stock(x), atol=2e-2, rtol=2e-2)


def attended(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)


CALLS = []


def views_and_writes(module, q, k, v):
    CALLS.append([own.stride() for own in (q, k, v)])
    rows = v.transpose(1, 2).view(-1).mul_(2)
    return attended(q, k, rows.view(2, -1, 1, HEAD).transpose(1, 2))


def test_a_function_of_ones_own_runs_once_and_gets_the_stock_strides():
    stock, model, report = twins(Block())
    stock.mixer.attend = model.mixer.attend = views_and_writes
    CALLS.clear()
    assert_alike(model, stock)
    assert len(CALLS) == 2 and CALLS[0][0] == CALLS[1][0]
    assert passes(model) == (1, 1, 2) and not report.skipped


class Keeps(nn.Module):
    def forward(self, x):
        self.penalty = x.square().mean()
        return x.tanh()


class Optional(nn.Module):
    def forward(self, x):
        return x.tanh(), (x if x.sum().item() > 1e9 else None)


class Fails(nn.Module):
    def forward(self, x):
        raise LookupError(x.sum().item())


class ReadsWhatWasKept(Block):
    def forward(self, x):
        y = self.extra(super().forward(x))
        return y + getattr(self.extra, "penalty", 5)


class TestsForNone(Block):
    def forward(self, x):
        y, other = self.extra(super().forward(x))
        return y * 2 if other is not None else y


class TestsAnItemForNone(Block):
    def forward(self, x):
        found = self.extra(super().forward(x))
        return found[0] if found[1] is None else found[0] * 2


class Catches(Block):
    def forward(self, x):
        x = super().forward(x)
        try:
            return self.extra(x)
        except LookupError:
            return x


class AddsInPlace(Block):
    def forward(self, x):
        x += self.mixer(self.first(x))
        y = self.extra(x)
        y += x
        return y


class UsesTheBranchTwice(Block):
    def forward(self, x):
        branch = self.mixer(self.first(x))
        return self.ffn(self.second(x + branch)) + branch


TestsForNone.__test__ = TestsAnItemForNone.__test__ = False


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (ReadsWhatWasKept, Keeps),
        (TestsForNone, Optional),
        (TestsAnItemForNone, Optional),
        (Catches, Fails),
        (UsesTheBranchTwice, nn.Identity),
    ],
)
def test_code_that_looks_at_a_call_which_is_not_traced(kind, extra):
    stock = kind()
    stock.extra = extra()
    stock, model, report = twins(stock)
    for length in (9, 9, 4):
        assert_alike(model, stock, length)
    assert report.calls["mixer"].fused == 3


@pytest.mark.parametrize("attention", [False, True])
def test_a_residual_that_is_added_in_place(attention):
    stock = AddsInPlace().bfloat16()
    stock.extra = nn.Linear(64, 64).bfloat16()
    optimize(model := copy.deepcopy(stock), attention=attention)
    found = []
    for own in (stock, model):
        x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(2)).bfloat16()
        own(x).sum().backward()
        found.append((x.detach(), own.first.weight.grad))
    torch.testing.assert_close(*found, atol=0.2, rtol=0.05)


def switch_off(module):
    vars(module)["wo"] = nn.Identity()


def changes_a_later_layer(module, q, k, v):
    switch_off(module)
    return attended(q, k, v)


def test_a_hidden_change_in_the_middle_of_a_call_is_an_error_once():
    stock, model, report = twins(Block())
    stock.mixer.attend = model.mixer.attend = changes_a_later_layer
    with pytest.raises(RuntimeError, match="changes what its code reads"):
        outcome(model)
    assert_alike(model, stock)
    assert "changes what its code reads" in report.skipped[""]


@pytest.mark.parametrize("child", ["first", "mixer", "mixer.wk", "mixer.q_norm", "mixer.wo", "ffn"])
def test_a_hook_sees_its_values_and_may_change_them(child):
    stock, model, report = twins(Block())
    outcome(model)
    seen = []

    def hook(module, given, result):
        seen.append(result.detach().clone())
        result.mul_(2)

    handles = [own.get_submodule(child).register_forward_hook(hook) for own in (model, stock)]
    assert_alike(model, stock)
    torch.testing.assert_close(*seen, atol=1e-5, rtol=1e-4)
    assert "hook" in report.skipped[""]
    handles[0].remove()
    assert passes(model) == (1, 1, 2) and not report.skipped


def test_a_projection_that_is_wrapped_runs_its_own_code():
    class Rounded(nn.Linear):
        def forward(self, x):
            return super().forward(x) * float(x.detach().abs().max())

    stock = Block()
    stock.mixer.wv = Rounded(64, HEAD)
    stock, model, report = twins(stock)
    assert_alike(model, stock)
    assert passes(model)[0] == 1 and passes(model)[1] > 0 and not report.skipped
