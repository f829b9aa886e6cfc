"""An optimized head's logits cost nothing until they are read, and are then the stock ones."""

import copy
import io
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cutlass_ops
from cutlass_ops import optimize
from optimized import batch, computes_logits, expects_bypass, pair
from support import never_waiting, ops_run_by, relative_error

WORDS = 101


class Model(nn.Module):
    def __init__(self, layer=nn.Linear, width=16):
        super().__init__()
        self.table, self.project = nn.Embedding(WORDS, width), layer(width, WORDS)

    def forward(self, tokens):
        return self.project(self.table(tokens))


def models(device="cpu", **options):
    stock = Model(**options).to(device)
    model = copy.deepcopy(stock)
    return stock, model, optimize(model), torch.randint(50, (3, 7), device=device)


def results(model, tokens, loss_of):
    loss = loss_of(model(tokens), tokens.masked_fill(tokens % 4 == 0, -100))
    weights = torch.linspace(0.5, 2, loss.numel(), device=loss.device).view_as(loss)
    return loss, *torch.autograd.grad(loss, model.parameters(), weights.to(loss.dtype))


def usual(z, y, **options):
    return F.cross_entropy(z.flatten(0, -2), y.flatten(), **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Through(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return grad


class StraightThrough(Through):
    @staticmethod
    def forward(ctx, z):
        return 2 * z


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return torch.from_numpy(z.detach().cpu().numpy() ** 2).to(z.device)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def hooked(z, hook):
    z.register_hook(hook)
    return z


def zero_some(grad):
    grad.view(-1)[::2] = 0


def copied_then_written(z, y):
    twin, view = z * 2, z[:, 1:]
    view.add_(torch.arange(WORDS, device=z.device))
    return usual(twin, y) + usual(z, y) + usual(view, y[:, 1:])


def written_after_the_loss(z, y):
    loss = usual(z, y)
    return loss + z.mul_(3).sum() / 100


FUSED = {
    "usual": usual,
    "module": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1)(z.view(-1, WORDS), y.view(-1)),
    "class weights": lambda z, y: usual(z, y, weight=torch.linspace(1, 2, WORDS, device=z.device)),
    "each token": lambda z, y: usual(z.double(), y, reduction="none"),
    "sum": lambda z, y: usual(z, y.abs(), reduction="sum", ignore_index=100),
    "scaled": lambda z, y: usual(z * -3 / 2, y),
    "capped": lambda z, y: usual((z * 4 / 1.5).tanh() * 1.5 / 2, y),
    "shifted": lambda z, y: usual(z[..., :-1, :].contiguous(), y[:, 1:]),
    "last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, 0].abs()),
    "fewer words": lambda z, y: usual(z[:, ::2, 3:90][..., :60], y[:, ::2]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: F.cross_entropy(z.permute(1, 2, 0)[1:], y.T[1:]),
    "constant bias": lambda z, y: usual(z + torch.linspace(0, 3, WORDS).to(z)[None], y),
    "nll": lambda z, y: F.nll_loss(F.log_softmax(z, -1).view(-1, WORDS), y.view(-1)),
    "passed on": lambda z, y: usual(Through.apply(z), y),
    "watched": lambda z, y: usual(hooked(z, lambda grad: None), y),
}
UNFUSED = {
    "no cross-entropy": lambda z, y: z.square().mean(),
    "soft labels": lambda z, y: F.cross_entropy(z[0], torch.eye(7, WORDS, device=z.device)),
    "over tokens": lambda z, y: F.cross_entropy(z, y.new_ones(3, WORDS)),
    "nll alone": lambda z, y: F.nll_loss(z[0], y[0].abs()),
    "rounded": lambda z, y: usual(z.half().float(), y),
    "wider bias": lambda z, y: usual(
        z + torch.full([WORDS], 1e9, dtype=torch.float64).to(z.device), y
    ),
    "new data": lambda z, y: usual((setattr(z, "data", z.data.clamp(-1, 1)), z)[1], y),
    "masked": lambda z, y: F.cross_entropy(z[y > 0], y[y > 0]),
    "z-loss": lambda z, y: usual(z, y) + z.logsumexp(-1).square().mean(),
    "twice": lambda z, y: usual(z, y) + usual(z * 2, y),
    "reversed": lambda z, y: usual(Reversed.apply(z), y),
    "straight through": lambda z, y: usual(StraightThrough.apply(z), y),
    "custom function": lambda z, y: usual(Squared.apply(z), y),
    "changing hook": lambda z, y: usual(hooked(z, lambda grad: grad * 2), y),
    "writing hook": lambda z, y: usual(hooked(z, zero_some), y),
    "written": copied_then_written,
    "written later": written_after_the_loss,
    "reshaped in place": lambda z, y: usual(z.unsqueeze_(0), y),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_cross_entropy_is_fused(device, name):
    stock, model, report, tokens = models(device)
    found = []
    assert not computes_logits(lambda: found.extend(results(model, tokens, FUSED[name])))
    torch.testing.assert_close(found, results(stock, tokens, FUSED[name]), atol=1e-5, rtol=1e-4)
    assert report.calls["project"] == (1, {}, 0)


@expects_bypass
@pytest.mark.parametrize("name", UNFUSED)
def test_any_other_use_has_the_stock_values_and_gradients(device, name):
    stock, model, report, tokens = models(device)
    ours, theirs = (results(own, tokens, UNFUSED[name]) for own in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert report.calls["project"].fused == 0 and "project" in report.skipped


@pytest.mark.parametrize("name", ["usual", "capped", "fewer words", "constant bias", "nll"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_accurate(device, name, autocast, dtype):
    stock, model, report, tokens = models(device, width=64)
    exact = results(stock, tokens, FUSED[name])
    with torch.autocast(device, dtype, autocast):
        ours, theirs = (
            results(own if autocast else own.to(dtype), tokens, FUSED[name])
            for own in (model, stock)
        )
    assert [own.dtype for own in ours] == [own.dtype for own in theirs]
    for own, other, truth in zip(ours, theirs, exact, strict=True):
        assert (
            relative_error(own, truth) < 2 * relative_error(other, truth) + torch.finfo(dtype).eps
        )
    assert report.calls["project"].fused == 1


@expects_bypass
def test_a_detached_cross_entropy_sends_no_gradient():
    stock, model, _, tokens = models()
    assert not usual(model(tokens).detach(), tokens).requires_grad
    with torch.no_grad():
        torch.testing.assert_close(usual(model(tokens), tokens), usual(stock(tokens), tokens))


@expects_bypass
def test_the_gradient_of_the_logits_themselves():
    stock, model, _, tokens = models()
    found = []
    for own in (stock, model):
        logits, seen = own(tokens), []
        loss = usual(logits, tokens)
        logits.retain_grad()
        logits.register_hook(seen.append)
        (asked,) = torch.autograd.grad(loss, logits, retain_graph=True)
        assert own.project.weight.grad is None
        loss.backward()
        own.project.weight.data.zero_()
        found.append([asked, logits.grad, *seen, own.project.weight.grad])
    torch.testing.assert_close(*found)


@expects_bypass
def test_backward_twice_second_derivatives_and_transforms():
    stock, model, _, tokens = models()
    found = []
    for own in (stock, model):
        loss, weights = usual(own(tokens), tokens), list(own.parameters())
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        again = torch.autograd.grad(loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(it.square().sum() for it in again), weights)
        pure = torch.func.grad(
            lambda state, own=own: usual(torch.func.functional_call(own, state, tokens), tokens)
        )
        found.append([first, again, second, pure(dict(own.named_parameters()))])
    torch.testing.assert_close(*found)
    (loss := usual(model(tokens), tokens)).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def offloaded(run):
    with torch.autograd.graph.save_on_cpu():
        return run()


@pytest.mark.parametrize(
    ("around", "name"), [(partial(checkpoint, use_reentrant=False), "capped"), (offloaded, "usual")]
)
def test_hooks_on_saved_tensors(around, name):
    stock, model, _, tokens = models()
    assert not computes_logits(
        lambda: around(lambda: FUSED[name](model(tokens), tokens)).backward()
    )
    FUSED[name](stock(tokens), tokens).backward()
    torch.testing.assert_close(model.table.weight.grad, stock.table.weight.grad)


def saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(logits):
    with torch.inference_mode():
        return logits[:, -1].float().flatten()


@expects_bypass
@pytest.mark.parametrize(
    "read",
    [
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.from_numpy(z.detach().numpy()),
        lambda z: torch.from_dlpack(z.detach()),
        lambda z: torch.tensor(float(z[0, 0, 0].detach()) + z[1, 1, 1].item()),
        lambda z: torch.tensor([z.data_ptr() > 0, repr(z.detach()).startswith("tensor([[[")]),
        lambda z: torch.cat([z, z]).argmax(-1),
        lambda z: copy.deepcopy(z.detach()),
        lambda z: (z.data.mul_(2), z)[1] + 0,
        lambda z: torch.compile(lambda z: z.view(-1).sin(), backend="aot_eager")(z),
        lambda z: torch.compile(lambda z: z[1].sin(), backend="aot_eager", fullgraph=True)(z),
        lambda z: torch.compile(lambda z: z.view(-1), backend="aot_eager")(z[1:]),
        lambda z: torch.compile(lambda z: z.mul_(2), backend="aot_eager", dynamic=True)(z) + z,
        lambda z: (setattr(own := torch.zeros(3), "data", z.detach()), own)[1],
        lambda z: z.share_memory_(),
        saved,
        in_inference_mode,
    ],
)
def test_each_way_to_read_them(read):
    torch.compiler.reset()
    stock, model, _, tokens = models()
    torch.testing.assert_close(read(model(tokens)), read(stock(tokens)))


@expects_bypass
@pytest.mark.parametrize("update", ["fused optimizer", "in place", "data"])
@pytest.mark.parametrize("autocast", [False, True])
def test_they_are_never_stale(device, update, autocast):
    stock, model, _, tokens = models(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.5, fused=True)
    kept, expected, weight = [], [], model.project.weight
    for _ in range(4):
        stock.load_state_dict(model.state_dict())
        with torch.autocast(device, torch.bfloat16, autocast):
            expected.append(stock(tokens).detach())
            kept.append(model(tokens))
            loss = usual(kept[-1], tokens)
        if update == "fused optimizer":
            loss.backward()
            optimizer.step()
        else:
            (weight.data if update == "data" else weight.detach()).add_(1)
    assert not any(own.was_read() for own in kept)
    torch.testing.assert_close(kept, expected)


def test_code_that_takes_their_address_gets_an_error():
    _, model, _, tokens = models()
    (buffer := torch.zeros(3)).data = model(tokens)
    with pytest.raises(RuntimeError, match="loss=False"):
        buffer.sum()


@pytest.mark.parametrize("name", ["usual", "shifted"])
def test_the_copy_of_the_weight_goes_with_the_logits(name):
    _, model, _, tokens = models()
    logits = model(tokens)
    memory = weakref.ref(logits._origin.now.weight.untyped_storage())
    loss = FUSED[name](logits, tokens)
    del logits
    assert memory() is None and loss.grad_fn


@expects_bypass
def test_many_calls_with_few_tokens_do_not_each_copy_the_weight():
    _, model, _, tokens = models()
    kept = [model(tokens[:, place]) for place in range(7)]
    assert sum(type(own) is not torch.Tensor for own in kept) == 2


@pytest.mark.parametrize("name", ["capped", "nll"])
def test_a_forward_pass_alone_leaves_nothing_behind(name):
    _, model, _, tokens = models()
    memory = weakref.ref(model.table.weight.untyped_storage())
    FUSED[name](model(tokens), tokens)
    del model
    assert memory() is None


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_the_outputs_of_transformers_are_whole(family):
    stock, model, report = pair(family)
    ours, theirs = (own(**batch(), output_hidden_states=True) for own in (model, stock))
    torch.testing.assert_close(ours[1], theirs.logits)
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states)
    assert list(ours.keys()) == list(theirs.keys()) and report.calls["lm_head"].fused == 1
    grads = [
        torch.autograd.grad(output.logits.sin().sum(), own.model.embed_tokens.weight)
        for output, own in ((ours, model), (theirs, stock))
    ]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert type(model.eval()(**batch()).logits) is torch.Tensor


def test_accelerate_widens_them_without_a_read():
    operations = pytest.importorskip("accelerate.utils.operations")
    _, model, _ = pair()
    forward = operations.convert_outputs_to_fp32(
        torch.autocast("cpu", torch.bfloat16)(model.forward)
    )
    outputs = []
    assert not computes_logits(
        lambda: (outputs.append(forward(**batch())), outputs[0].loss.backward())
    )
    assert outputs[0].logits.dtype == torch.float32


def test_a_label_outside_the_vocabulary_is_torchs_error():
    _, model, _, tokens = models()
    with pytest.raises(IndexError, match="out of bounds"):
        usual(model(tokens), tokens + WORDS)
    with pytest.warns(match="unusual arguments"), pytest.raises(ValueError, match="batch_size"):
        usual(model(tokens), tokens[1:])


def test_a_head_that_is_one_of_our_layers():
    stock, model, report, tokens = models(layer=cutlass_ops.nn.Linear)
    torch.testing.assert_close(results(model, tokens, usual), results(stock, tokens, usual))
    assert report.calls["project"].fused == 1


@pytest.mark.gpu
def test_a_step_never_waits_and_is_captured():
    stock, model, _, tokens = models("cuda", width=64)
    stock.bfloat16(), model.bfloat16()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        with never_waiting():
            ran = ops_run_by(lambda: results(model, tokens, FUSED["shifted"]))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            found = results(model, tokens, FUSED["shifted"])
    tokens.add_(1)
    graph.replay()
    assert ran["cutlass_ops::_logit_terms"] == 1
    torch.testing.assert_close(
        found, results(stock, tokens, FUSED["shifted"]), atol=0.01, rtol=0.03
    )
