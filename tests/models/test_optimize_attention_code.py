"""Attention that is written by hand may count on strides, write in place and keep state."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hand_written import HEAD, Block, Mixer, of_halves

from cutlass_ops import optimize
from optimized import expects_bypass
from support import ops_run_by

pytestmark = expects_bypass


class Attention(Mixer):
    """`between` takes it with q, k and v, each of shape (batch, length, heads, width)."""

    def __init__(self, between):
        super().__init__(64, of_halves)
        self.between, self.factor, self.kept = between, 1.0, [torch.ones(())]

    def forward(self, x, start=0):
        batch, length, _ = x.shape
        q, k, v = (own(x).view(batch, length, -1, HEAD) for own in (self.wq, self.wk, self.wv))
        return self.wo(self.between(self, q, k, v).reshape(batch, length, -1))

    def rotated(self, x):
        return of_halves(x, self.cos[: x.size(1), None], self.sin[: x.size(1), None])

    def change(self, x, factor):
        vars(self)["factor"] = factor
        self.register_buffer("cos", self.cos.flip(0))
        self.kept[0] = self.kept[0] + 1
        return x


def attended(q, k, v):
    return F.scaled_dot_product_attention(
        *(own.transpose(1, 2) for own in (q, k, v)), enable_gqa=True
    ).transpose(1, 2)


def views_after_a_pointwise_step(self, q, k, v):
    q = self.rotated(q).transpose(1, 2).contiguous() * 0.5
    return attended(q.view(-1, HEAD).view(q.shape).transpose(1, 2), self.rotated(k), v)


def copies_into_a_part(self, q, k, v):
    q[..., :4].copy_(k[..., :4])
    return attended(q, self.rotated(k), v)


def assigns_to_a_part(self, q, k, v):
    k[..., :4] = 0
    return attended(self.rotated(q), k, v)


def writes_through_an_alias(self, q, k, v):
    v = F.dropout(input=v, p=0.0).swapaxes(1, 2)
    v *= 2
    return attended(self.rotated(q), self.rotated(k), v.swapaxes(1, 2))


def leaves_v_unused(self, q, k, v):
    return attended(self.rotated(q), k, k)


def has_one_position(self, q, k, v):
    q = of_halves(self.q_norm(q.transpose(1, 2)), self.cos[3], self.sin[3])
    return attended(q.transpose(1, 2), k, v)


def masks_by_hand(self, q, k, v):
    length = q.size(1)
    scores = self.rotated(q).transpose(1, 2) @ self.rotated(k).permute(0, 2, 3, 1)
    hidden = ~(torch.ones(length, length).tril() == 1)
    return (scores.masked_fill(hidden, -1e9).softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)


def reads_a_new_buffer(self, q, k, v):
    return attended(self.rotated(self.change(q, 1.0)), k, v)


def reads_a_changed_list(self, q, k, v):
    return attended(self.change(q, 1.0) * self.kept[0], k, v)


def gradients(model, length=6):
    model.zero_grad()
    x = torch.randn(2, length, 64, generator=torch.Generator().manual_seed(2))
    (y := model(x)).square().sum().backward()
    return [y, *(own.grad for own in model.parameters())]


def block_with(between):
    stock = Block()
    stock.mixer = Attention(between)
    model = copy.deepcopy(stock)
    return stock, model, optimize(model)


FUSED = [
    views_after_a_pointwise_step,
    copies_into_a_part,
    writes_through_an_alias,
    leaves_v_unused,
    has_one_position,
    masks_by_hand,
]


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "between", [*FUSED, assigns_to_a_part, reads_a_new_buffer, reads_a_changed_list]
)
def test_it_gives_the_stock_results(between, compiles):
    torch.compiler.reset()
    stock, model, _ = block_with(between)
    if compiles:
        model.compile(backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(gradients(model), gradients(stock), atol=1e-4, rtol=1e-4)
    assert (
        between not in FUSED or ops_run_by(lambda: gradients(model))["cutlass_ops::_heads_forward"]
    )


def test_a_setting_that_is_changed_and_restored_is_never_read_stale():
    def between(self, q, k, v):
        q = self.change(q, 3.0) * self.factor
        return attended(self.change(q, 1.0), k, v)

    with pytest.raises(RuntimeError, match="changes what its code reads"):
        gradients(block_with(between)[1])


def test_a_position_that_counts_up_is_traced_only_a_few_times():
    model = Block()
    report = optimize(model)
    with torch.no_grad():
        for start in range(50):
            model(torch.randn(1, 1, 64), start)
    assert report.calls[""].fused <= 4
    gradients(model)
    assert not report.skipped


def test_a_sum_lies_as_its_residual_does():
    stock = Block()
    model = copy.deepcopy(stock)
    optimize(model)
    x = torch.randn(6, 2, 64).transpose(0, 1)
    assert model(x).stride() == stock(x).stride()


def test_vmap():
    stock = Block()
    model = copy.deepcopy(stock)
    optimize(model)
    x = torch.randn(3, 2, 6, 64)
    torch.testing.assert_close(torch.vmap(model)(x), torch.vmap(stock)(x), atol=1e-4, rtol=1e-4)
