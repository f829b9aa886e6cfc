"""`linear`, `gated_mlp`, their modules and `optimize`, with `fp8=True`."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from cutlass_ops import (
    configure,
    gated_mlp,
    kernels,
    linear,
    nn,
    ops_to_save,
    optimize,
    quantize,
    scaled_gemm,
)
from cutlass_ops._bench.accuracy import fp8_tolerance
from support import (
    FUNCTIONS,
    assert_exact,
    each_activation,
    needs_hopper,
    never_waiting,
    ops_run_by,
    relative_error,
    result_and_gradients,
    tiny_model,
)

PRODUCT, QUANTIZE = "cutlass_ops::_scaled_gemm", "cutlass_ops::_in_blocks"
LAYERS = {"linear": partial(linear, fp8=True), "gated": partial(gated_mlp, fp8=True)}
each_layer = pytest.mark.parametrize("name", LAYERS)


def inputs_of(name, device, rows=(2, 75), dtype=torch.bfloat16, width=200, hidden=267):
    first = hidden, width
    shapes = [first, (hidden,)] if name == "linear" else [first, first, (width, hidden)]
    weights = [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]
    return [own.to(device, dtype) for own in (torch.randn(*rows, width), *weights)]


def assert_near(results, expected, products):
    for own, exact in zip(results, expected, strict=True):
        assert relative_error(own, exact) < fp8_tolerance(products)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_linear_follows_the_recipe(device, dtype):
    def product(strips, squares, c=None):
        a, a_scale = quantize(strips, scaling="1x128")
        b, b_scale = quantize(squares, scaling="128x128")
        return scaled_gemm(a, b.T, a_scale, b_scale.T, c, out_dtype=dtype)

    x, weight, bias = inputs = inputs_of("linear", device, (150,), dtype)
    grad = torch.randn(150, 267, device=device, dtype=dtype)
    results = result_and_gradients(LAYERS["linear"], inputs, grad)
    (a, a_scale), (b, b_scale) = (quantize(own.T, scaling="128x128") for own in (grad, x))
    wgrad = scaled_gemm(a, b.T, a_scale, b_scale.T, out_dtype=dtype)
    assert_exact(results[:3], [product(x, weight, bias), product(grad, weight.T), wgrad])
    assert_near(results, result_and_gradients(F.linear, inputs, grad, torch.float64), 1)


@each_activation
def test_activations_and_gates(device, activation):
    function = FUNCTIONS[activation]
    plain = {
        "linear": lambda *inputs: function(F.linear(*inputs)),
        "gated": lambda x, gate, up, down: (function(x @ gate.T) * (x @ up.T)) @ down.T,
    }
    for name, layer in LAYERS.items():
        inputs = inputs_of(name, device)
        grad = torch.randn_like(plain[name](*inputs))
        results = result_and_gradients(partial(layer, activation=activation), inputs, grad)
        exact = result_and_gradients(plain[name], inputs, grad, torch.float64)
        # An input of ReLU that rounding takes across 0 changes its whole gradient.
        count = 1 if activation == "relu" else None
        assert_near(results[:count], exact[:count], 3)


@pytest.mark.parametrize("side", ["input", "gradient"])
def test_an_outlier_spoils_only_its_channel_of_the_weights_gradient(device, side):
    inputs = inputs_of("linear", device, (1000,), width=1024, hidden=1024)
    grad = torch.randn(1000, 1024, device=device, dtype=torch.bfloat16)
    (inputs[0] if side == "input" else grad)[300, 130] = 1e5
    found, exact = (
        result_and_gradients(layer, inputs, grad, dtype)[2]
        for layer, dtype in ((LAYERS["linear"], None), (F.linear, torch.float64))
    )
    across = int(side == "gradient")
    errors = (found - exact).norm(dim=across) / exact.norm(dim=across)
    assert errors.index_fill(0, torch.tensor(130, device=device), 0).max() < fp8_tolerance(1)


def test_no_scale_spans_gate_and_up(device):
    x, gate, up, down = inputs_of("gated", device, hidden=192)
    gate, up = torch.cat([gate, up * 1e5]).chunk(2)
    exact = result_and_gradients(gated_mlp, [x, gate, up, down], None, torch.float64)
    assert_near(result_and_gradients(LAYERS["gated"], [x, gate, up, down]), exact, 3)


@each_layer
def test_zeros_and_no_rows(device, name):
    for place in range(3):
        inputs = inputs_of(name, device)
        grad = torch.ones_like(LAYERS[name](*inputs))
        [*inputs[:2], grad][place].zero_()
        assert all(own.isfinite().all() for own in result_and_gradients(LAYERS[name], inputs, grad))
    result, *grads = result_and_gradients(LAYERS[name], inputs_of(name, device, (0,)))
    assert len(result) == 0 and not any(own.any() for own in grads)


@each_layer
def test_nan_stays_in_its_row(device, name):
    x, *weights = inputs_of(name, device, (150,))
    expected = LAYERS[name](x, *weights)
    x[3, 9], expected[3] = torch.nan, torch.nan
    assert_exact(LAYERS[name](x, *weights), expected)


@each_layer
def test_any_inputs_may_be_frozen(device, name):
    inputs = inputs_of(name, device)
    _, *expected = result_and_gradients(LAYERS[name], inputs)
    for wanted in filter(any, itertools.product((False, True), repeat=len(inputs))):
        given = [own.detach().requires_grad_(on) for own, on in zip(inputs, wanted, strict=True)]
        LAYERS[name](*given).sum().backward()
        assert_exact(
            [own.grad for own in given if own.requires_grad],
            list(itertools.compress(expected, wanted)),
        )


@each_layer
def test_checkpointing_gives_the_same_bits(device, name):
    inputs, selective = (
        inputs_of(name, device),
        partial(create_selective_checkpoint_contexts, ops_to_save()),
    )
    expected = result_and_gradients(LAYERS[name], inputs)
    for options in ({}, {"context_fn": selective}):
        layer = partial(checkpoint, LAYERS[name], use_reentrant=False, **options)
        assert_exact(result_and_gradients(layer, inputs), expected)


@each_layer
def test_autocast_quantizes_float32_weights_directly(device, name):
    inputs = inputs_of(name, device, dtype=torch.float32)
    result, *grads = result_and_gradients(
        torch.autocast(device, torch.bfloat16)(LAYERS[name]), inputs
    )
    assert result.dtype == torch.bfloat16 and {own.dtype for own in grads} == {torch.float32}
    assert_near([result, *grads], result_and_gradients(LAYERS[name], inputs), 1)


@each_layer
def test_compile_and_export(device, name):
    torch.compiler.reset()
    compiled = torch.compile(LAYERS[name], fullgraph=True, dynamic=True)
    for rows in (150, 37):
        inputs = inputs_of(name, device, (rows,))
        expected = result_and_gradients(LAYERS[name], inputs)
        assert_exact(result_and_gradients(compiled, inputs), expected)
    module = (nn.Linear if name == "linear" else nn.GatedMLP)(200, 64, fp8=True).to(inputs[0])
    rows, x = torch.export.Dim("rows", min=2, max=4096), inputs[0].repeat(8, 1)
    exported = torch.export.export(module, (inputs[0],), dynamic_shapes=({0: rows},)).module()
    assert_exact(exported(x), module(x))


@each_layer
def test_four_graphs_serve_every_number_of_rows(name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(LAYERS[name], fullgraph=True, dynamic=True, backend=counter)
    for rows in (20, 32, 130, 256, 5, 96, 1000, 1024):
        inputs = inputs_of(name, "cpu", (rows,))
        expected = result_and_gradients(LAYERS[name], inputs)
        assert_exact(result_and_gradients(compiled, inputs), expected)
    assert counter.frame_count <= 4


@pytest.mark.gpu
@each_layer
def test_a_step_runs_8_bit_kernels_alone_and_in_a_graph(name):
    needs_hopper()
    inputs = inputs_of(name, "cuda", (512,), width=256, hidden=384)
    step = partial(result_and_gradients, LAYERS[name], inputs)
    with never_waiting():
        ran = ops_run_by(step)
    assert ran[PRODUCT] == {"linear": 3, "gated": 7}[name] and "aten::_to_copy" not in ran
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    inputs[0].normal_()
    graph.replay()
    assert_exact(results, step())


@pytest.mark.parametrize(("kind", "products"), [(nn.Linear, 1), (nn.GatedMLP, 2)])
def test_modules_keep_their_state_dict(kind, products):
    plain, narrow, x = kind(64, 96), kind(64, 96, fp8=True), torch.randn(50, 64)
    narrow.load_state_dict(plain.state_dict())
    assert ops_run_by(lambda: narrow(x))[PRODUCT] == products and "fp8=True" in repr(narrow)
    assert_near([narrow(x)], [plain(x)], 2 * products - 1)


def test_a_plain_mlp_keeps_the_fp8_of_its_layers():
    module = nn.MLP(64, 96)
    for layer in module.children():
        layer.fp8 = True
    assert ops_run_by(lambda: module(torch.randn(5, 64)))[PRODUCT] == 2


def test_optimize_takes_large_layers_and_never_the_head(device):
    sizes = {"hidden_size": 1536, "intermediate_size": 1600, "head_dim": 384, "vocab_size": 1700}
    stock = tiny_model("llama", num_hidden_layers=1, initializer_range=0.02, **sizes).to(device)
    if device == "cuda":
        needs_hopper()
    model, tokens = copy.deepcopy(stock), torch.randint(1700, (2, 9), device=device)
    report = optimize(model, fp8=True)
    narrow = {name.split(".")[-1] for name, own in report.changed.items() if "FP8" in own}
    assert narrow == {"gate_proj", "up_proj", "down_proj", *(f"{own}_proj" for own in "qkvo")}
    assert "head" in report.skipped["lm_head"]
    assert (
        "too small"
        in optimize(
            torch.nn.Sequential(torch.nn.Linear(1536, 768), torch.nn.Linear(768, 2)), fp8=True
        ).skipped["0"]
    )
    assert ops_run_by(lambda: model(tokens, labels=tokens).loss.backward())[PRODUCT] == 3 * 4 + 1
    stock(tokens, labels=tokens).loss.backward()
    assert_near([model.lm_head.weight.grad], [stock.lm_head.weight.grad], 5)
    assert model.state_dict().keys() == stock.state_dict().keys()
    report.undo()
    assert_exact(model(tokens).logits, stock(tokens).logits)


@pytest.mark.parametrize("ours", [False, True])
def test_an_mlp_of_converted_layers_stays_fused(ours):
    torch.compiler.reset()
    sizes = {"num_hidden_layers": 1, "hidden_size": 1536, "intermediate_size": 1536}
    mlp = nn.GatedMLP(1536, 1536) if ours else tiny_model("llama", **sizes).model.layers[0].mlp
    x = torch.randn(4, 1536)
    plain, reports = mlp(x), [optimize(mlp), optimize(mlp, fp8=True), optimize(mlp, fp8=True)]
    fused = gated_mlp(x, *mlp.parameters(), fp8=True)
    for module in (
        mlp,
        copy.deepcopy(mlp),
        torch.compile(mlp, fullgraph=True, backend="aot_eager"),
    ):
        assert_exact(module(x), fused)
    assert ops_run_by(lambda: mlp(x))[QUANTIZE] == 4
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        ran = ops_run_by(lambda: mlp(x))
    assert (ran[PRODUCT], ran[QUANTIZE]) == (3, 6)
    reports[1].undo()
    torch.testing.assert_close(mlp(x), plain)


@pytest.mark.gpu
def test_optimize_converts_only_where_fp8_kernels_run():
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    runs = is_hopper and any(row.built and row.arch == 90 for row in kernels())
    report = optimize(torch.nn.Sequential(torch.nn.Linear(2048, 2048).cuda()), fp8=True)
    assert "0" in report.changed if runs else "no FP8 kernels" in report.skipped["0"]


def test_what_a_head_holds_is_skipped():
    with torch.device("meta"):
        names = "body", "classifier", "lm_head"
        layers = {name: torch.nn.Sequential(torch.nn.Linear(2048, 2048)) for name in names}
        report = optimize(torch.nn.ModuleDict(layers), fp8=True)
    assert list(report.changed) == ["body.0"]


def test_a_head_is_known_by_its_vocabulary():
    with torch.device("meta"):
        layers = [torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 5000)]
        report = optimize(torch.nn.Sequential(torch.nn.Embedding(5000, 2048), *layers), fp8=True)
    assert report.changed == {"1": "linear in FP8", "2": "linear_cross_entropy"}
    assert "head" in report.skipped["2"]


def test_fsmts_head_is_skipped():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 2048, "src_vocab_size": 5000, "tgt_vocab_size": 4000}
    config = transformers.FSMTConfig(
        langs=["en", "de"], encoder_layers=1, decoder_layers=1, **sizes
    )
    report = optimize(transformers.FSMTForConditionalGeneration(config), fp8=True)
    assert "head" in report.skipped["model.decoder.output_projection"]


@pytest.mark.parametrize("compiled", [False, True])
def test_few_tokens_with_no_gradient_take_16_bit_products(device, compiled):
    if device == "cuda":
        needs_hopper()
    torch.compiler.reset()
    sizes = {"num_hidden_layers": 1, "hidden_size": 1536, "intermediate_size": 1536}
    mlp = tiny_model("llama", **sizes).model.layers[0].mlp
    model = torch.nn.Sequential(torch.nn.Linear(1536, 1536), mlp).to(device)
    optimize(model, fp8=True)
    run = (
        torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        if compiled
        else model
    )
    few, many = (torch.randn(rows, 1536, device=device) for rows in (8, 1024))
    with torch.no_grad():
        run(few)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert [ops_run_by(partial(run, x))[PRODUCT] for x in (few, many)] == [0, 3]
            with configure(batch_invariant=True):
                assert ops_run_by(partial(run, few))[PRODUCT] == 3


@each_layer
def test_errors_name_their_cause(name):
    x, *weights = inputs_of(name, "cpu")
    with pytest.raises(RuntimeError, match="needs one dtype"):
        LAYERS[name](x.float(), *weights)
    with pytest.raises(RuntimeError, match=r"outside torch\.func"):
        torch.vmap(lambda x: LAYERS[name](x, *weights))(x)
    loss = LAYERS[name](x.requires_grad_(), *weights).square().sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)
