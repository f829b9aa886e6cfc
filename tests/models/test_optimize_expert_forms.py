"""`optimize` on experts with biases, other layouts and other gates, and with adapters."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiny_experts import (
    OURS,
    assert_same_step,
    beside,
    calls_of,
    compiled,
    experts_of,
    model_of,
    part_of,
    routed,
    step,
)
from torch.nn.utils import parametrize

from cutlass_ops import optimize
from cutlass_ops._models import expert_forms
from optimized import assert_alike, expects_bypass, trained
from support import needs_hopper, ops_run_by, relative_error

peft = pytest.importorskip("peft")
pytest.importorskip("transformers.integrations.moe")
pytestmark = expects_bypass

FORMS = "gpt_oss", "deepseek_v4", "nemotron_h", "minimax_m3_vl_text"


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", FORMS)
def test_a_form_under_each_implementation(family, implementation):
    stock, ours, report = beside(experts_of(family, implementation))
    assert_same_step(ours, stock, *routed())
    assert report.calls[""] == (1, {}, 0)
    narrow = routed(dtype=torch.bfloat16)
    assert ours.bfloat16()(*narrow).dtype == stock.bfloat16()(*narrow).dtype


def adapted(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "adapts"),
    [*((own, False) for own in (*FORMS[:3], "llama4_text")), ("gpt_oss", True), ("mixtral", True)],
)
def test_in_bfloat16(family, adapts, device):
    if device == "cuda":
        needs_hopper()
    model = model_of(family)
    if family == "llama4_text":
        # Every token takes every expert, so that no rounding changes the routing.
        layer = part_of(model, "Moe")
        layer.router.top_k, inputs = 4, routed(200, device=device)[:1]
    else:
        layer = part_of(adapted(model), "ParamWrapper") if adapts else part_of(model)
        inputs = routed(200, device=device)
    stock, ours, _ = beside(layer.to(device, torch.bfloat16))
    inputs = inputs[0].bfloat16(), *inputs[1:]
    exact = step(copy.deepcopy(stock).float(), inputs[0].float(), *inputs[1:])
    errors = [
        sum(map(relative_error, step(own, *inputs), (it.double() for it in exact)))
        for own in (ours, stock)
    ]
    assert errors[0] < 1.5 * errors[1] and calls_of(OURS, ours, *inputs) == 1


def test_the_registered_implementation_takes_the_forms_too():
    stock = experts_of("gpt_oss")
    ours = copy.deepcopy(stock)
    optimize(ours).undo()
    ours.config._experts_implementation = "cutlass_ops"
    run, inputs = compiled(ours), routed()
    for limit in (0.75, 0.25):
        ours.limit = stock.limit = limit
        assert_same_step(ours, stock, *inputs)
        assert_same_step(ours, stock, *inputs, run=run)
    assert calls_of(OURS, ours, *inputs) == 1


def test_keywords_are_those_of_the_implementation():
    x, ids, weights = routed()
    own = {"routing_weights": weights, "router_indices": ids}
    usual = {"top_k_weights": weights, "top_k_index": ids}
    for implementation, right, wrong in (("eager", own, usual), ("grouped_mm", usual, own)):
        stock, ours, report = beside(experts_of("gpt_oss", implementation))
        torch.testing.assert_close(ours(x, **right), stock(x, **right))
        with pytest.raises(TypeError):
            ours(x, **wrong)
        assert report.calls[""].fused == 1


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_a_slot_of_another_rank_adds_no_bias(implementation):
    stock, ours, report = beside(experts_of("gpt_oss", implementation))
    stock._is_expert_parallel = ours._is_expert_parallel = True
    x, ids, weights = routed()
    ids[::2, 1], weights[::2, 1] = 4, 0
    torch.testing.assert_close(ours(x, ids, weights), stock(x, ids, weights))
    assert report.calls[""].fused == 1


@pytest.mark.parametrize(
    "change", [{"_apply_gate": lambda h: halves(h, ups=1)}, {"has_gate": False}]
)
def test_a_forward_of_its_own_ignores_what_only_the_interface_reads(change):
    stock, ours, _ = beside(experts_of("mixtral", "eager"))
    for own in (stock, ours):
        own.up_proj = torch.nn.Parameter(own.down_proj.detach().mT.clone(), requires_grad=False)
        vars(own).update(change)
    assert_same_step(ours, stock, *routed())


def halves(h, gates=None, ups=0, activation=F.silu):
    gate, up = h.chunk(2, -1)
    return activation(gate.clamp(*gates) if gates else gate) * (up + ups)


def two(function):
    return lambda h: function(*h.chunk(2, -1))


KNOWN = {
    "a clamp after SiLU": two(lambda g, u: F.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    "a clamp after GELU": two(lambda g, u: F.gelu(g).clamp_max(0.25) * u),
    "clamps in steps": two(lambda g, u: F.relu(g.clip(max=1)) * u.clamp_min(-1).clamp_max(1)),
    "no bound": two(lambda g, u: F.silu(g.clamp(max=math.inf)) * u.clamp(-math.inf, math.inf)),
    "alpha by division": two(lambda g, u: g * torch.sigmoid(g / 4) * (u - 0.5)),
    "a squared gate": two(lambda g, u: F.relu(g) ** 2 * u),
    "interleaved": lambda h: F.gelu(h[:, 0::2]) * h[:, 1::2],
    "slices at its width": lambda h: F.silu(h[..., :48]) * h[..., 48:],
}
UNKNOWN = {
    "a gate's lower bound": lambda h: halves(h, gates=(-30, 7)),
    "uneven bounds": two(lambda g, u: F.silu(g) * u.clamp(-1000, 1001)),
    "one bound of up": two(lambda g, u: F.silu(g) * u.clamp(max=1e6)),
    "a clamp of one factor": two(lambda g, u: g.clamp(max=7) * torch.sigmoid(g) * u),
    "a clamp of one use": two(lambda g, u: g * torch.sigmoid(g.clamp(max=40)) * u),
    "a clamp after the offset": two(lambda g, u: F.silu(g) * (u + 1).clamp(-7, 7)),
    "a clamp of the product": two(lambda g, u: (F.silu(g) * u).clamp(max=1e35)),
    "up first": two(lambda u, g: F.silu(g) * u),
    "odd columns first": lambda h: F.silu(h[:, 1::2]) * h[:, ::2],
    "mixed layouts": lambda h: F.silu(h[:, :48]) * h[:, 1::2],
    "a soft cap": two(lambda g, u: F.silu(g) * torch.tanh(u / 50) * 50),
}


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_a_gate_is_known_by_what_it_computes(name):
    stock = experts_of("mixtral")
    stock._apply_gate = (KNOWN | UNKNOWN)[name]
    stock, ours, report = beside(stock)
    assert_same_step(ours, stock, *routed())
    if name in KNOWN:
        assert report.calls[""].fused == 1
    else:
        assert "its gate or its activation is not known" in report.skipped[""]


class DenseMLP(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.first, self.last, self.gate = torch.nn.Linear(8, 96), torch.nn.Linear(48, 8), gate

    def forward(self, x):
        return self.last(self.gate(self.first(x)))


def test_a_dense_mlp_takes_none_of_them():
    assert optimize(DenseMLP(halves)).changed == {"": "gated_mlp"}
    others = [lambda h: halves(h, gates=(None, 1e35)), lambda h: halves(h, ups=1)]
    others += [lambda h: F.silu(h[..., ::2]) * h[..., 1::2], KNOWN["a squared gate"]]
    assert not any(optimize(DenseMLP(own)).changed for own in others)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize(
    ("family", "name", "values"),
    [
        ("gpt_oss", "limit", [0.5, 0.25, 1.5]),
        ("gpt_oss", "alpha", [1.0, 3.0, 0.5]),
        ("gpt_oss", "has_bias", [False]),
        ("deepseek_v4", "limit", [1, 2]),
        ("nemotron_h", "act_fn", [torch.nn.GELU()]),
    ],
)
def test_a_later_change_is_obeyed(family, name, values, backend):
    stock, ours, report = beside(experts_of(family))
    run, inputs = compiled(ours, backend=backend) if backend else ours, routed()
    for value in (getattr(stock, name), *values):
        for own in (stock, ours):
            setattr(own, name, value)
        assert_same_step(ours, stock, *inputs, run=run)
    assert report.calls[""] == (1 + len(values), {}, 0)


def test_a_change_of_the_weights_is_noticed():
    stock, ours, report = beside(experts_of("gpt_oss", "batched_mm"))
    ours(*(inputs := routed()))
    for own in (stock, ours):
        own.down_proj_bias.data = own.down_proj_bias.data.double()
    torch.testing.assert_close(ours(*inputs), stock(*inputs))
    assert report.calls[""] == (1, {"its weights differ in dtype or device": 1}, 0)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_lora_on_the_experts_weights(family, is_first, monkeypatch):
    stock, model = adapted(model_of(family)), model_of(family)
    report = optimize(model := adapted(model)) if is_first else optimize(model)
    model = model if is_first else adapted(model)
    assert_alike(model, stock)
    # Each call has a class of its own, which must not cost a trace.
    monkeypatch.setattr(expert_forms, "trace", None)
    assert ops_run_by(lambda: trained(model))[OURS] == 2
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_alike(model, stock)
    monkeypatch.undo()
    tokens = torch.arange(3, 11)[None]
    with model.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)
    sites = [name for name, function in report.changed.items() if function == "experts"]
    assert len(sites) == 2 and not any(report.calls[name].unfused for name in sites)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_lora_under_compile(family):
    model = adapted(model_of(family))
    stock, ours, _ = beside(part_of(model, "Moe" if "llama" in family else "ParamWrapper"))
    run = compiled(ours, fullgraph=False)
    for _ in range(2):
        assert_same_step(ours, stock, *routed()[: 1 if "llama" in family else 3], run=run)


def test_a_parametrized_weight_is_read_once():
    stock, ours, report = beside(experts_of("gpt_oss"))
    reads = []
    for own in (stock, ours):
        parametrize.register_parametrization(own, "gate_up_proj", torch.nn.Tanh())
    ours.parametrizations.gate_up_proj.register_forward_hook(lambda *_: reads.append(1))
    for count in (1, 2):
        assert_same_step(ours, stock, *routed())
        assert len(reads) == report.calls[""].fused == count
