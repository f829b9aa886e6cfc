"""The fused layers, beside torch's ops and its peers'."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._layers.cross_entropy import linear_cross_entropy
from .._layers.experts import experts
from .._layers.linear import linear
from .._layers.mlp import gated_mlp, mlp
from .._ops.activations import ACTIVATIONS
from .accuracy import fp8_tolerance
from .extras import needed
from .groups import popularity
from .works import Sides, Work

Layer = Callable[..., Tensor]
_TOKENS, _WIDTH, _HIDDEN = 16384, 768, 3072
_LIGER_CHUNKS = {"chunk_mem_const": 16}
"""Far faster than its default, which holds fewer logits."""


def random_rows(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_weight(outputs: int, inputs: int) -> Tensor:
    return random_rows(outputs, inputs).mul_(inputs**-0.5)


def _training(
    layers: dict[str, Layer], peers: Sequence[str], inputs: list[Tensor], grad: Tensor | None
) -> Sides:
    """Forward and backward."""
    if "compile" in peers:
        torch.compiler.reset()
        layers["compile"] = torch.compile(layers["torch"], dynamic=False)
    leaves = [own.requires_grad_() for own in inputs if own.is_floating_point()]

    def step(layer: Layer) -> Sequence[Tensor]:
        return torch.autograd.grad(layer(*inputs), leaves, grad)

    return {name: partial(step, layer) for name, layer in layers.items()}


def _linear(fused_peer: bool, peers: Sequence[str]) -> Sides:
    x, weight, bias = (
        random_rows(_TOKENS, _WIDTH),
        random_weight(_HIDDEN, _WIDTH),
        random_rows(_HIDDEN),
    )

    def theirs() -> Sequence[Tensor]:
        if fused_peer:
            return [torch._addmm_activation(bias, x, weight.T, use_gelu=True)]
        return [F.gelu(F.linear(x, weight, bias), approximate="tanh")]

    return {"torch": theirs, "ours": lambda: [linear(x, weight, bias, activation="gelu_tanh")]}


def _trained_linear(activation: Any, tokens: int, peers: Sequence[str]) -> Sides:
    layers: dict[str, Layer] = {"torch": F.linear, "ours": partial(linear, activation=activation)}
    if activation:
        layers["torch"] = lambda *inputs: ACTIVATIONS[activation](F.linear(*inputs))
    inputs = [random_rows(tokens, _WIDTH), random_weight(_HIDDEN, _WIDTH), random_rows(_HIDDEN)]
    return _training(layers, peers, inputs, random_rows(tokens, _HIDDEN))


def _mlp(tokens: int, peers: Sequence[str]) -> Sides:
    def theirs(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)

    inputs = [random_rows(tokens, _WIDTH), random_weight(_HIDDEN, _WIDTH), random_rows(_HIDDEN)]
    inputs += [random_weight(_WIDTH, _HIDDEN), random_rows(_WIDTH)]
    return _training({"torch": theirs, "ours": mlp}, peers, inputs, random_rows(tokens, _WIDTH))


def _fp8_linear(tokens: int, width: int, outputs: int, peers: Sequence[str]) -> Sides:
    layers: dict[str, Layer] = {"torch": F.linear, "ours": partial(linear, fp8=True)}
    inputs = [random_rows(tokens, width), random_weight(outputs, width)]
    return _training(layers, peers, inputs, random_rows(tokens, outputs))


def _gated(tokens: int, width: int, hidden: int, peers: Sequence[str], fp8: bool = False) -> Sides:
    def around(gating: Layer) -> Layer:
        return lambda x, gate, up, down: F.linear(gating(F.linear(x, gate), F.linear(x, up)), down)

    layers: dict[str, Layer] = {"torch": around(lambda gate, up: F.silu(gate) * up)}
    layers["ours"] = partial(gated_mlp, fp8=fp8)
    if "liger" in peers:
        swiglu = needed("liger_kernel.ops.swiglu", "liger-kernel")
        layers["liger"] = around(swiglu.LigerSiLUMulFunction.apply)
    weights = [
        random_weight(hidden, width),
        random_weight(hidden, width),
        random_weight(width, hidden),
    ]
    return _training(
        layers, peers, [random_rows(tokens, width), *weights], random_rows(tokens, width)
    )


def _loss(
    tokens: int, width: int, vocabulary: int, peers: Sequence[str], dtype: Any = torch.bfloat16
) -> Sides:
    def theirs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    layers: dict[str, Layer] = {"torch": theirs, "ours": linear_cross_entropy}
    if "liger" in peers:
        module = needed("liger_kernel.ops.fused_linear_cross_entropy", "liger-kernel")
        layers["liger"] = _with_options(module.LigerFusedLinearCrossEntropyFunction, _LIGER_CHUNKS)
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    inputs = [random_rows(tokens, width), random_weight(vocabulary, width)]
    # Without a loss scale, eager's float16 gradients would underflow.
    grad = torch.tensor(float(tokens), device="cuda")
    return _training(layers, peers, [*(own.to(dtype) for own in inputs), target], grad)


def _expert_inputs(tokens: int, count: int, width: int, hidden: int, top: int) -> list[Tensor]:
    weights = [
        torch.nn.Parameter(random_weight(count * outputs, inputs).view(count, outputs, inputs))
        for outputs, inputs in ((2 * hidden, width), (width, hidden))
    ]
    ids = torch.multinomial(popularity(count).cuda().expand(tokens, -1), top)
    return [random_rows(tokens, width), *weights, ids, random_rows(tokens, top).softmax(1)]


def _stock_experts(family: str, name: str, count: int, width: int, hidden: int) -> Any:
    """With no weights yet."""
    home = needed(f"transformers.models.{family}.modeling_{family}", "transformers")
    config = getattr(home, f"{name}Config")(
        num_local_experts=count, hidden_size=width, intermediate_size=hidden
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        return getattr(home, f"{name}Experts")(config)


def _experts(
    tokens: int,
    count: int,
    width: int,
    hidden: int,
    top: int,
    peers: Sequence[str],
    decodes: bool = False,
) -> Sides:
    module = _stock_experts("mixtral", "Mixtral", count, width, hidden)
    inputs = _expert_inputs(tokens, count, width, hidden, top)
    module.gate_up_proj, module.down_proj = inputs[1:3]
    layers: dict[str, Layer] = {"torch": lambda x, _, __, ids, shares: module(x, ids, shares)}
    layers["ours"] = experts
    if decodes:
        return {
            name: torch.no_grad()(lambda own=own: [own(*inputs)]) for name, own in layers.items()
        }
    return _training(layers, peers, inputs, random_rows(tokens, width))


def _gpt_oss_experts(
    tokens: int, count: int, width: int, hidden: int, top: int, peers: Sequence[str]
) -> Sides:
    """They have biases, transposed and interleaved weights, and a clamped gate."""
    module = _stock_experts("gpt_oss", "GptOss", count, width, hidden)
    inputs = _expert_inputs(tokens, count, width, hidden, top)
    inputs[1:3] = (torch.nn.Parameter(own.detach().mT.contiguous()) for own in inputs[1:3])
    inputs += (torch.nn.Parameter(random_rows(count, own)) for own in (2 * hidden, width))
    module.gate_up_proj, module.down_proj = inputs[1:3]
    module.gate_up_proj_bias, module.down_proj_bias = inputs[5:]

    def ours(x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Tensor:
        return experts(
            x, gate_up.mT, down.mT, others[0], others[1], gate_up_bias=others[2],
            down_bias=others[3], interleaved=True, gate_limit=module.limit, up_limit=module.limit,
            alpha=module.alpha, up_offset=1,
        )  # fmt: skip

    layers: dict[str, Layer] = {"torch": lambda x, *others: module(x, *others[2:4]), "ours": ours}
    sides = _training(layers, peers, inputs, random_rows(tokens, width))

    def without_biases(name: str) -> Sequence[Tensor]:
        # torch adds up their gradients in bfloat16, 4% from exact, so they are not compared.
        return sides[name]()[:-2]

    return {name: partial(without_biases, name) for name in sides}


def _fp8_experts(
    tokens: int, count: int, width: int, hidden: int, top: int, peers: Sequence[str]
) -> Sides:
    """Beside our own layer in bfloat16."""
    layers: dict[str, Layer] = {"torch": experts, "ours": partial(experts, fp8=True)}
    inputs = _expert_inputs(tokens, count, width, hidden, top)
    return _training(layers, (), inputs, random_rows(tokens, width))


def _with_options(function: type[torch.autograd.Function], options: dict[str, int]) -> Layer:
    """An autograd function takes no keywords."""
    _, _, _, _, *rest = inspect.signature(function.forward).parameters.values()
    values = [options.get(own.name, own.default) for own in rest]
    return lambda *inputs: function.apply(*inputs, *values)[0]


def _each(
    group: str, sides: Callable[..., Sides], shapes: Sequence[tuple[int, ...]], **options: Any
) -> list[Work]:
    return [Work(group, "x".join(map(str, own)), partial(sides, *own), **options) for own in shapes]


_GATED = [(8192, 4096, 14336), (16384, 2048, 8192), (16384, 1024, 3072), (16384, 896, 4864)]
_HEADS = [(8192, 4096, 128256), (16384, 1024, 151936), (16384, 768, 50257), (8192, 2304, 256000)]
_EXPERTS = [
    (8192, 128, 2048, 768, 8),
    (16384, 64, 2048, 1024, 8),
    (4096, 32, 7168, 2048, 8),
    (8192, 8, 4096, 14336, 2),
]
WORK = [
    Work("models", "linear", partial(_linear, False)),
    Work("models", "linear-vs-fused", partial(_linear, True)),
    Work("models", "mlp", partial(_mlp, _TOKENS)),
    *_each("gated", _gated, _GATED),
    *_each("loss", _loss, _HEADS),
    *_each("fp16-loss", partial(_loss, dtype=torch.float16), [(4096, 8192, 32000)]),
    *_each("experts", _experts, _EXPERTS),
    *_each("gpt-oss-experts", _gpt_oss_experts, [(8192, 32, 2880, 2880, 4)]),
    *_each("fp8-experts", _fp8_experts, _EXPERTS, tolerance=fp8_tolerance(3)),
    *_each("fp8-linear", _fp8_linear, _GATED[:2], tolerance=fp8_tolerance(1)),
    *_each("fp8-gated", partial(_gated, fp8=True), _GATED[:2], tolerance=fp8_tolerance(3)),
]
FEW_TOKENS = [
    Work("layers", "linear", partial(_trained_linear, None, 64)),
    Work("layers", "linear-gelu", partial(_trained_linear, "gelu", 64)),
    Work("layers", "mlp", partial(_mlp, 64)),
    Work("layers", "gated", partial(_gated, 64, 1024, 3072)),
    Work("layers", "loss", partial(_loss, 64, 1024, 32000)),
    Work("layers", "experts", partial(_experts, 64, 16, 1024, 512, 4)),
    Work("layers", "experts-decode", partial(_experts, 1, 16, 1024, 512, 4, decodes=True)),
]
"""So few that the host binds them."""
