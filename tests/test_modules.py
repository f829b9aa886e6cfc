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

from cutlass_ops import linear, mlp, nn
from support import assert_exact, ops_run_by, run_python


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
    assert "cutlass_ops::_backpropagated" in ops_run_by(lambda: results_of(model, x))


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
        peft.LoraConfig(target_modules=["0"], use_dora=True),
        peft.LoHaConfig(target_modules=["0"]),
        peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
    ],
    ids=["lora", "dora", "loha", "ia3"],
)
def test_an_adapter_after_an_activation_trains_but_does_not_merge(config):
    with pytest.warns(UserWarning, match="cannot be merged"):
        model = adapted(config)
    x = torch.randn(5, 32)
    before, grads = results_of(model, x)
    assert all(grad.any() for grad in grads)
    for own in (model, copy.deepcopy(model)):
        for merge in (own.merge_and_unload, own.merge_adapter):
            with pytest.raises(RuntimeError, match=r"not act before the relu.*Nothing was merged"):
                merge()
        assert_exact(own(x), before)


@pytest.mark.filterwarnings("ignore:peft takes")
@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (peft.LoraConfig(target_modules=["0"]), None),
        (peft.LoraConfig(target_modules=[], target_parameters=["0.weight"]), "relu"),
        (peft.OFTConfig(target_modules=["0"], oft_block_size=8), "relu"),
        (peft.IA3Config(target_modules=["0"], feedforward_modules=["0"]), "relu"),
    ],
    ids=["no activation", "lora of the weight", "oft", "ia3 of the input"],
)
def test_an_adapter_before_any_activation_merges(config, activation):
    model, x = adapted(config, activation), torch.randn(5, 32)
    before, twin = model(x), copy.deepcopy(model)
    torch.testing.assert_close(twin.merge_and_unload()(x), before)
    assert_exact(model(x), before)


@pytest.mark.filterwarnings("ignore:peft takes")
def test_a_refused_merge_leaves_every_adapter_in_place():
    layers = torch.nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, activation="silu"))
    model, x = with_lora(layers, "0", "1"), torch.randn(5, 8)
    before = results_of(model, x)
    for merge in (model.merge_and_unload, model.merge_adapter, layers[1].merge):
        with pytest.raises(RuntimeError, match="before the silu"):
            merge()
    assert_exact(results_of(model, x), before)


def test_a_wrapper_that_is_not_pefts_is_left_alone():
    wrapper = torch.nn.Module()
    wrapper.merge = False
    wrapper.base_layer = nn.Linear(8, 8, activation="relu")
    assert wrapper.merge is False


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


def test_a_pickled_graph_that_names_the_private_module_still_opens(monkeypatch, tmp_path):
    model = torch.nn.Sequential(nn.MLP(8, 16), nn.Linear(8, 4, activation="silu"))
    x = torch.randn(5, 8)
    assert b"cutlass_ops._" not in pickle.dumps(torch.fx.symbolic_trace(model))
    for function in (linear, mlp):
        monkeypatch.setattr(function, "__module__", "cutlass_ops._layers")
    stored = pickle.dumps((torch.fx.symbolic_trace(model), x, model(x).detach()))
    assert b"from cutlass_ops._layers import mlp" in stored
    (tmp_path / "graph.pickle").write_bytes(stored)
    run_python(f"""
        import pickle, torch
        graph, x, expected = pickle.load(open({str(tmp_path / "graph.pickle")!r}, "rb"))
        torch.testing.assert_close(graph(x), expected)
    """)


@pytest.mark.parametrize("name", ["_explain\nExplanation", "_menu\nKernel", "_tune\nTuned"])
def test_a_pickled_record_that_names_a_private_module_still_finds_its_class(name):
    assert pickle.loads(f"ccutlass_ops.{name}\n.".encode()).__name__ == name.split()[1]


@each_layer
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_by_name(layer):
    with pytest.raises(RuntimeError, match="does not support TorchScript"):
        torch.jit.script(torch.nn.Sequential(LAYERS[layer]()))
