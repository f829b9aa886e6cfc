"""A float32 weight's gradient is never rounded, and joins `.grad` wherever nothing can tell."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from cutlass_ops import experts, gated_mlp, linear, linear_cross_entropy, optimize
from optimized import batch
from support import ops_run_by, relative_error, tiny_model

ops = torch.ops.cutlass_ops
ADDS = "cutlass_ops::_add_product"
WIDTH = 64


def routed(x, gate_up, down):
    ids = torch.arange(len(x), device=x.device)[:, None] % 2
    return experts(x, gate_up, down, ids, torch.ones(ids.shape, device=x.device))


def loss(x, weight, **options):
    return linear_cross_entropy(x, weight, torch.arange(len(x), device=x.device) % WIDTH, **options)


SQUARE = WIDTH, WIDTH
LAYERS = {
    "linear": (linear, [SQUARE, (WIDTH,)]),
    "transposed": (lambda x, weight: linear(x, weight.T, activation="gelu"), [SQUARE]),
    "gated_mlp": (gated_mlp, [SQUARE] * 3),
    "halves": (
        lambda x, both, down: gated_mlp(x, *both.chunk(2), down),
        [(2 * WIDTH, WIDTH), SQUARE],
    ),
    "projections": (lambda x, *weights: ops._projections(x, weights, [None] * 3), [SQUARE] * 3),
    "loss": (loss, [SQUARE]),
    "chunked loss": (lambda *own: loss(*own, chunk_size=128), [SQUARE]),
    "experts": (routed, [(2, 2 * WIDTH, WIDTH), (2, *SQUARE)]),
}


def prepared(name, device):
    function, shapes = LAYERS[name]
    weights = [torch.randn(own, device=device).div(8).requires_grad_() for own in shapes]
    x = torch.randn(300, WIDTH, device=device)

    def run():
        with torch.autocast(device, torch.bfloat16):
            return function(x, *weights).float().square().sum()

    return run, weights


def is_rounded(grad):
    return torch.equal(grad, grad.bfloat16().float())


@pytest.mark.parametrize("name", LAYERS)
def test_never_rounded_and_summed_over_micro_batches(device, name):
    run, weights = prepared(name, device)
    once = torch.autograd.grad(run(), weights)
    assert not any(map(is_rounded, once))
    for factor in (1, 2, 4):
        (run() * factor).backward()
    assert all(
        relative_error(own.grad, 7 * grad) < 1e-6 for own, grad in zip(weights, once, strict=True)
    )


def adds_of_autograd(function):
    """Those to a `.grad`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    adds = [own for own in profile.events() if own.name == "aten::add_" and own.cpu_parent]
    return sum("AccumulateGrad" in own.cpu_parent.name for own in adds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "op", "products"),
    [
        ("gated_mlp", ADDS, 3),
        ("projections", ADDS, 1),
        ("loss", "cutlass_ops::_bounded_product", 1),
    ],
)
def test_the_product_adds_to_grad(name, op, products):
    run, weights = prepared(name, "cuda")
    run().backward()
    grads, versions = [own.grad for own in weights], [own.grad._version for own in weights]
    assert adds_of_autograd(run().backward) == 0 and ops_run_by(run().backward)[op] == products
    for own, grad, version in zip(weights, grads, versions, strict=True):
        assert own.grad is grad and grad._version > version


@pytest.mark.parametrize("name", ["gated_mlp", "projections", "loss"])
def test_whatever_could_tell_sees_autograds_own_adding(device, name):
    run, weights = prepared(name, device)
    first, once = weights[0], torch.autograd.grad(run(), weights)

    def holds(count):
        return relative_error(first.grad, count * once[0]) < 1e-6

    run().backward()
    assert all(map(torch.equal, torch.autograd.grad(run(), weights), once)) and holds(1)
    run().backward(inputs=weights[1:] or [first])
    assert holds(1 if weights[1:] else 2)

    result = run()
    for own in weights:
        own.grad = None
    result.backward()
    assert holds(1)

    seen = []
    accumulator = torch.autograd.graph.get_gradient_edge(first).node
    hooks = [
        lambda: accumulator.register_prehook(lambda grads: seen.append(grads[0].clone())),
        lambda: accumulator.register_hook(lambda _, grads: seen.append(grads[0].clone())),
        lambda: first.register_post_accumulate_grad_hook(
            lambda own: seen.append(own.grad - before)
        ),
        lambda: first.register_hook(lambda grad: seen.append(grad.clone())),
    ]
    for count, register in enumerate(hooks, 2):
        before = first.grad.clone()
        with register():
            run().backward()
        assert relative_error(seen.pop(), once[0]) < 1e-5 and holds(count)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_create_graph_makes_a_new_grad(device):
    x, weight = torch.randn(2, WIDTH, WIDTH, device=device).unbind()
    weight.requires_grad_()
    linear(x, weight).square().sum().backward()
    first, before = weight.grad, weight.grad.clone()
    linear(x, weight).square().sum().backward(create_graph=True)
    assert weight.grad.requires_grad and torch.equal(first, before)
    torch.testing.assert_close(weight.grad, 2 * before)


def test_one_weight_in_every_slot(device):
    x, weight = torch.randint(-2, 3, (2, WIDTH, WIDTH), device=device).float().unbind()
    weight.requires_grad_()
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            ops._projections(x, [weight] * 3, [None] * 3).sum().backward()
    assert torch.equal(weight.grad, 9 * x.sum(0).expand(WIDTH, -1))


@pytest.fixture
def process_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def plain(model):
    return model, lambda is_last: None


def under_ddp(model):
    wrapped = DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=True
    )
    return wrapped, lambda is_last: setattr(wrapped, "require_backward_grad_sync", is_last)


def under_fsdp2(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy())
    return model, model.set_requires_gradient_sync


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
@pytest.mark.parametrize("wrap", [plain, under_ddp, under_fsdp2])
def test_micro_batches_of_a_model_with_a_tied_head(wrap, process_group):
    single = tiny_model(
        "qwen3", hidden_size=WIDTH, head_dim=16, tie_word_embeddings=True, use_cache=False
    ).cuda()
    model = copy.deepcopy(single)
    report = optimize(model)
    optimize(single)
    wrapped, set_sync = wrap(model)

    def backward(own, factor):
        with torch.autocast("cuda", torch.bfloat16):
            result = own(**batch("cuda")).loss * factor
        return adds_of_autograd(result.backward)

    backward(single, 1)
    for _ in range(2):
        model.zero_grad()
        for factor in (1, 2, 4):
            set_sync(factor == 4)
            adds = backward(wrapped, factor)
        # The gains and the embedding.
        assert adds == 1 + sum(own.dim() == 1 for own in model.parameters())
        for own, once in zip(model.parameters(), single.parameters(), strict=True):
            grad = own.grad.full_tensor() if wrap is under_fsdp2 else own.grad
            assert not is_rounded(grad) and relative_error(grad, 7 * once.grad) < 1e-5
    assert not report.skipped


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_embedding_adds_only_its_rows(device, tied, dtype):
    model = tiny_model("gemma", vocab_size=20000, tie_word_embeddings=tied, num_hidden_layers=1).to(
        device, dtype
    )
    watched = copy.deepcopy(model)
    report = optimize(model)
    optimize(watched)
    for own in watched.parameters():
        own.register_hook(lambda grad: None)
    # With repeats, and with the padding, whose row gets nothing from the embedding.
    tokens = torch.randint(40, (3, 4, 30), device=device) * 400

    def accumulate(own):
        own.zero_grad()
        for rows in tokens:
            own(rows, labels=rows).loss.backward()
        return own.model.embed_tokens.weight.grad

    ours, autograds = accumulate(model), accumulate(watched)
    assert (
        relative_error(ours, autograds.double()) < 2 * torch.finfo(dtype).eps
        if tied
        else torch.equal(ours, autograds)
    )
    assert report.calls["model.embed_tokens"] == (3, {}, 0)
    in_rows = ops_run_by(lambda: accumulate(model))["aten::searchsorted"]
    assert in_rows == (2 + tied) * (device == "cuda")
    model.model.embed_tokens(tokens[0]).mul_(2).sum().backward()
