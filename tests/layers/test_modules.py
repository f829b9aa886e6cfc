"""The modules under the tools that wrap, hook or trace a torch.nn.Linear."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations, prune, spectral_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cutlass_ops import linear, nn
from support import STORED, assert_exact, needs_torchscript, ops_run_by, relative_error


class TorchMLP(torch.nn.Module):
    def __init__(self, like):
        super().__init__()
        self.fc1, self.fc2 = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.load_state_dict(like.state_dict())

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(x)))


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_lora(model, *names, **options):
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def replace_forward(layer):
    forward = layer.forward
    layer.forward = lambda x: forward(x) + 1


CHANGES = {
    "lora": lambda m: with_lora(m, "fc1", "fc2"),
    "lora on one": lambda m: with_lora(m, "fc2"),
    "dora": lambda m: with_lora(m, "fc1", use_dora=True),
    "spectral_norm": lambda m: spectral_norm(m.fc1),
    "weight_norm": lambda m: parametrizations.weight_norm(m.fc2),
    "prune": lambda m: prune.l1_unstructured(m.fc1, "weight", 0.5),
    "subclass": lambda m: setattr(m, "fc2", Doubled(16, 8)),
    "container": lambda m: setattr(m, "fc1", torch.nn.Sequential(m.fc1, torch.nn.Tanh())),
    "own forward": lambda m: replace_forward(m.fc1),
    "pre-hook": lambda m: m.fc2.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "hook": lambda m: m.fc1.register_forward_hook(lambda _, x, y: -y),
    "backward hook": lambda m: m.fc2.register_full_backward_hook(lambda _, x, y: (3 * x[0],)),
    "backward pre-hook": lambda m: m.fc1.register_full_backward_pre_hook(lambda _, y: (-y[0],)),
}


def results_of(model, x, call=None):
    y = (model if call is None else call)(x)
    return y, torch.autograd.grad(
        y.square().sum(), [p for p in model.parameters() if p.requires_grad]
    )


@pytest.mark.parametrize("change", CHANGES)
def test_an_mlp_runs_the_forward_of_a_child_that_is_not_plain(device, change):
    ours = nn.MLP(8, 16)
    models = ours, TorchMLP(ours)
    x = torch.randn(5, 8, device=device, dtype=torch.float64, requires_grad=True)
    ours.to(x)(x)
    for model in models:
        torch.manual_seed(1)
        CHANGES[change](model.to(x))
    torch.testing.assert_close(*(results_of(model.to(x), x) for model in models))


def test_a_compiled_mlp_trains_its_adapters():
    torch.compiler.reset()
    model, x = with_lora(nn.MLP(8, 16), "fc1", "fc2"), torch.randn(5, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_exact(results_of(model, x, compiled), results_of(model, x))


def test_a_hook_on_every_module_sees_an_mlps_children():
    model, seen = nn.MLP(8, 16), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(torch.randn(5, 8))
    assert seen == [model.fc1, model.fc2, model]


def test_counting_flops_in_half_of_a_checkpoint_changes_no_gradient():
    model, x = nn.MLP(8, 8), torch.randn(8, 8)
    loss = checkpoint(model, x, use_reentrant=False).square().sum()
    with FlopCounterMode(display=False):
        loss.backward()
    assert_exact(tuple(p.grad for p in model.parameters()), results_of(model, x)[1])


def test_plain_children_stay_fused():
    model, x = nn.MLP(8, 16), torch.randn(5, 8)
    model.fc1.register_forward_hook(print).remove()
    model.fc2 = torch.nn.Linear(16, 8)
    assert "cutlass_ops::dactivate" in ops_run_by(lambda: results_of(model, x))


def test_a_childs_own_activation_runs():
    model, x = nn.MLP(8, 16), torch.randn(5, 8)
    expected = model(x).relu()
    model.fc2.activation = "relu"
    torch.testing.assert_close(model(x), expected)


def adapted(config, activation="relu"):
    model = peft.get_peft_model(
        torch.nn.Sequential(nn.Linear(32, 64, activation=activation)), config
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["0"]),
        peft.HRAConfig(target_modules=["0"]),
        peft.LoHaConfig(target_modules=["0"]),
        peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
    ],
    ids=["lora", "hra", "loha", "ia3"],
)
def test_peft_refuses_a_layer_with_an_activation_and_adapts_one_without(config):
    with pytest.raises((ValueError, TypeError), match="not supported"):
        adapted(config)
    model, x = adapted(config, None), torch.randn(5, 32)
    before = model(x)
    torch.testing.assert_close(model.merge_and_unload()(x), before)


def test_lora_of_the_weight_acts_before_the_activation():
    model = adapted(peft.LoraConfig(target_modules=[], target_parameters=["0.weight"]))
    before = model(x := torch.randn(5, 32))
    assert before.min() == 0
    torch.testing.assert_close(model.merge_and_unload()(x), before)


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, Negated])
def test_only_a_layer_with_no_activation_passes_for_torchs(kind):
    layer, x = kind(8, 8), torch.randn(5, 8)
    for activation in (None, "relu", None):
        layer.activation = activation
        fresh = type(layer)(8, 8, activation=activation)
        fresh.load_state_dict(layer.state_dict())
        copies = copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        for own in (layer, fresh, *copies):
            assert isinstance(own, kind) and isinstance(own, torch.nn.Linear) == (not activation)
            assert_exact(own(x), layer(x))


def test_a_layer_that_stays_torchs_refuses_an_activation():
    layer = parametrizations.weight_norm(nn.Linear(8, 8))
    with pytest.raises(TypeError, match="would drop its activation"):
        layer.activation = "relu"
    assert layer.activation is None


@pytest.mark.parametrize("is_set_later", [False, True])
def test_torchs_encoder_layer_keeps_an_activation_in_inference(is_set_later):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval()
    layer.linear1 = nn.Linear(16, 32, activation=None if is_set_later else "gelu")
    layer.linear1.activation = "gelu"
    x = torch.randn(2, 5, 16)
    with_gradients = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(copy.deepcopy(layer)(x), with_gradients)


def test_torchs_attention_refuses_an_activation():
    attention = torch.nn.MultiheadAttention(16, 2)
    with pytest.raises(TypeError, match="would drop the activation"):
        attention.out_proj = nn.Linear(16, 16, activation="relu")
    attention.out_proj = nn.Linear(16, 16)


def test_torchaos_float8_conversion_keeps_an_activation():
    float8 = pytest.importorskip("torchao.float8")
    model = torch.nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, activation="relu"))
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    assert type(model[0]).__name__ == "Float8Linear" and model(torch.randn(16, 32)).min() == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(32, 64),
        lambda: nn.Linear(32, 64, activation="gelu"),
        lambda: nn.MLP(32, 64),
        lambda: nn.GatedMLP(32, 64, fp8=True),
    ],
    ids=["plain", "activated", "mlp", "gated"],
)
def test_weights_that_torchao_has_quantized(make, compiled):
    ao = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Sequential(make()), torch.randn(5, 32)
    exact = copy.deepcopy(model)
    # By default it would switch TF32 on for the whole process.
    config = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    ao.quantize_(model, config, lambda own, _: isinstance(own, nn.Linear))
    for own in exact.modules():
        own.fp8 = False
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert 0 < relative_error(run(x), exact(x)) < 0.03


def test_modules_that_a_release_pickled_open_whole():
    model, x, expected = torch.load(STORED / "modules.pt", weights_only=False)
    torch.testing.assert_close(model(x), expected)
    assert [isinstance(own, torch.nn.Linear) for own in model[:3]] == [True, False, True]
    assert ops_run_by(lambda: model(x))["cutlass_ops::gate"] == 1


def test_adapters_of_an_mlp_merge():
    model, x = with_lora(nn.MLP(8, 16), "fc1", "fc2"), torch.randn(5, 8)
    before = model(x)
    torch.testing.assert_close(model.merge_and_unload()(x), before)


LAYERS = {
    "plain": lambda: nn.Linear(8, 16),
    "activated": lambda: nn.Linear(8, 16, bias=False, activation="gelu"),
    "mlp": lambda: nn.MLP(8, 16),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


@each_layer
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_nested_inputs(device, layer, layout, heads):
    model = LAYERS[layer]().to(device, torch.float64)
    parts = [torch.randn(n, *heads, 8, device=device).double().requires_grad_() for n in (3, 0, 5)]

    def with_gradients(results):
        loss = sum(result.square().sum() for result in results)
        return results, torch.autograd.grad(loss, [*parts, *model.parameters()])

    y = model(torch.nested.as_nested_tensor(parts, layout=layout))
    assert y.is_nested and y.layout == layout
    torch.testing.assert_close(with_gradients(y.unbind()), with_gradients(tuple(map(model, parts))))


def test_a_jagged_result_has_its_inputs_structure():
    model = nn.MLP(8, 16)
    x = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=torch.jagged)
    holes = torch.nested.narrow(
        torch.randn(2, 6, 8), 1, torch.tensor([1, 2]), torch.tensor([3, 2]), layout=torch.jagged
    )
    for given in (x, x.transpose(1, 2), holes):
        expected = tuple(part + model(part) for part in given.unbind())
        torch.testing.assert_close((given + model(given)).unbind(), expected)
    assert model(x)._maybe_max_seqlen == 5
    with pytest.raises(RuntimeError, match="features cannot be jagged"):
        model(x.transpose(1, 3))


@each_layer
def test_a_compiled_layer_takes_jagged_inputs(layer):
    torch.compiler.reset()
    model = LAYERS[layer]()
    x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 5)], layout=torch.jagged)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_exact(*(results_of(model, x, lambda x, f=f: f(x).values()) for f in (compiled, model)))


@each_layer
def test_symbolic_trace(layer):
    model = torch.nn.Sequential(LAYERS[layer](), torch.nn.Tanh())
    traced, x = torch.fx.symbolic_trace(model), torch.randn(2, 5, 8)
    assert_exact(results_of(model, x, traced), results_of(model, x))
    assert_exact(pickle.loads(pickle.dumps(traced))(x[0]), model(x[0]))


def test_symbolic_trace_with_only_the_bias_traced():
    x, weight, bias = torch.randn(5, 8), torch.randn(4, 8), torch.randn(4)
    traced = torch.fx.symbolic_trace(lambda own: linear(x, weight, own))
    assert_exact(traced(bias), linear(x, weight, bias))


def test_a_pickled_graph_names_no_private_module():
    model = torch.nn.Sequential(nn.MLP(8, 16), nn.Linear(8, 4, activation="silu"))
    assert b"cutlass_ops._" not in pickle.dumps(torch.fx.symbolic_trace(model))


@each_layer
@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_by_name(layer):
    with pytest.raises(RuntimeError, match="does not support TorchScript"):
        torch.jit.script(torch.nn.Sequential(LAYERS[layer]()))
