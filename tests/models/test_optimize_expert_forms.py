"""`optimize` on experts with biases, other layouts and other gates, with adapters, and in FP8."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tiny_families import tiny
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrize

from cutlass_ops import configure, optimize
from cutlass_ops._bench.accuracy import fp8_tolerance
from cutlass_ops._models import expert_forms
from cutlass_ops._patterns import fp8_gain
from optimized import assert_alike, expects_bypass, trained
from support import needs_hopper, ops_run_by, relative_error

peft = pytest.importorskip("peft")
pytest.importorskip("transformers.integrations.moe")
pytestmark = expects_bypass

SETTINGS = {"nemotron_h": {"layers_block_type": ["moe", "full_attention"]}}
FORMS = "gpt_oss", "deepseek_v4", "nemotron_h", "minimax_m3_vl_text"
OURS, FP8 = "_Experts", "cutlass_ops::_in_blocks"


@pytest.fixture(autouse=True)
def _no_compiled_code_is_left():
    torch.compiler.reset()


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
    return torch.compile(layer, fullgraph=True, **{"backend": "aot_eager"} | options)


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
    run = torch.compile(ours, backend="aot_eager")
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


def llama4():
    return beside(part_of(model_of("llama4_text"), "Moe"))


@pytest.mark.parametrize("top", [1, 3])
@pytest.mark.parametrize("compiles", [False, True])
def test_llama_4_runs_only_the_chosen_experts(top, compiles):
    stock, ours, report = llama4()
    run, x = compiled(ours) if compiles else ours, torch.randn(2, 5, 32)
    run(x)
    stock.router.top_k = ours.router.top_k = top
    assert_same_step(ours, stock, x, run=run)
    assert report.changed == {"": "experts", "shared_expert": "gated_mlp"} and not report.skipped
    assert report.calls[""] == report.calls["shared_expert"] == (2, {}, 0)
    ran = ops_run_by(lambda: step(ours, x, run=run))
    assert not ran["aten::repeat"] and (compiles or ran[OURS] == 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert [own.dtype for own in run(x)] == [own.dtype for own in stock(x)]


def dense_router(self, x):
    return (logits := F.linear(x, self.weight)).sigmoid(), logits


LLAMA_CHANGES = {
    "hook, or are": lambda own, patch: own.experts.register_forward_hook(lambda *it: 2 * it[2]),
    "wrapped": lambda own, patch: setattr(own, "experts", Doubled(own.experts)),
    "router is changed": lambda own, patch: patch(type(own.router), "forward", dense_router),
    "or hooked": lambda own, patch: own.router.register_forward_hook(
        lambda *it: (it[2][0] + 0.5, it[2][1])
    ),
    "a function that it calls": lambda own, patch: patch(F, "sigmoid", torch.tanh),
    "activation": lambda own, patch: setattr(own.experts, "act_fn", torch.nn.Tanh()),
}


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.base_layer = inner

    def forward(self, x):
        return 2 * self.base_layer(x)


# By default Dynamo misses a hook that comes later, on any model.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("reason", LLAMA_CHANGES)
def test_llama_4_runs_its_own_code_after_a_change(reason, compiles, monkeypatch):
    stock, ours, report = llama4()
    run, x = compiled(ours) if compiles else ours, torch.randn(2, 5, 32)
    step(ours, x, run=run)
    for own in (stock, ours):
        LLAMA_CHANGES[reason](own, monkeypatch.setattr)
    assert_same_step(ours, stock, x, run=run)
    assert report.calls[""].fused == 1 and reason in report.skipped[""]


def test_llama_4_fuses_beside_hooks_that_cannot_change_the_choice():
    stock, model, report = beside(model_of("llama4_text"))
    for own in (stock, model):
        layer = part_of(own, "Moe")
        layer.router.register_forward_pre_hook(lambda _, given: -given[0])
        layer.shared_expert.register_forward_hook(lambda *given: 3 * given[2])
    assert_alike(model, stock, output_hidden_states=True, output_router_logits=True)
    assert report.calls["model.layers.0.feed_forward"] == (1, {}, 0)


@pytest.fixture
def small_fp8(monkeypatch, device):
    """From 20 tokens on, which have two slots each among four experts."""
    if device == "cuda":
        needs_hopper()
    monkeypatch.setattr(fp8_gain, "LEAST_USES_OF_EXPERTS", 64)
    monkeypatch.setattr(fp8_gain, "LEAST_SLOTS", 10)
    layer = experts_of("mixtral", hidden_size=128, intermediate_size=128)
    triple = beside(layer.to(device, torch.bfloat16), fp8=True)
    return *triple, lambda tokens: routed(tokens, 128, torch.bfloat16, device)


def test_fp8_takes_the_calls_with_enough_tokens(small_fp8):
    stock, ours, report, inputs = small_fp8
    assert report.changed == {"": "experts in FP8"}
    assert calls_of(FP8, ours, *inputs(20)) and not calls_of(FP8, ours, *inputs(19))
    given = inputs(200)
    for found, expected in zip(step(ours, *given), step(stock, *given), strict=True):
        assert relative_error(found, expected.double()) < fp8_tolerance(6)
    with configure(batch_invariant=True), torch.no_grad():
        assert torch.equal(ours(*(own[:1] for own in given)), ours(*given)[:1])
    assert calls_of(FP8, copy.deepcopy(ours), *given)
    ran = ops_run_by(lambda: torch.func.grad(lambda x: ours(x, *given[1:]).sum())(given[0]))
    assert not ran[FP8] and not report.calls[""].unfused
    report.undo()
    assert not calls_of(FP8, ours, *given)


@pytest.mark.parametrize("trains", [False, True])
def test_fp8_with_a_dynamic_number_of_tokens(trains, small_fp8):
    _, ours, _, inputs = small_fp8
    run = compiled(ours, backend=(counter := CompileCounterWithBackend("aot_eager")), dynamic=True)
    with torch.set_grad_enabled(trains):
        for tokens in (5, 50):
            run(*(given := inputs(tokens)))
            assert bool(ops_run_by(lambda: run(*given))[FP8]) == trains
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("family", "width", "reason"),
    [
        ("mixtral", 48, "too small"),
        ("mixtral", 192, "multiples of 128"),
        ("gpt_oss", 128, "interl"),
    ],
)
def test_the_report_tells_why_experts_are_not_in_fp8(family, width, reason, monkeypatch):
    monkeypatch.setattr(fp8_gain, "LEAST_USES_OF_EXPERTS", 64)
    monkeypatch.setattr(fp8_gain, "LEAST_SLOTS", 1)
    _, ours, report = beside(experts_of(family, hidden_size=128, intermediate_size=width), fp8=True)
    assert report.changed[""].startswith("experts (not in FP8") and reason in report.changed[""]
    assert not calls_of(FP8, ours, *routed(9, 128))
