"""Two gloo processes on loopback, against a single process."""

import copy
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from cutlass_ops import gated_mlp, gemm, gram, linear, linear_cross_entropy, mlp, nn, optimize
from optimized import computes_logits
from support import ops_run_by, tiny_model

WORLD = 2


def model_and_batch():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16, activation="gelu"), nn.Linear(16, 8), nn.MLP(8, 12, 4)]
    return torch.nn.Sequential(*layers).double(), torch.randn(6, 8, dtype=torch.float64)


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check_training(wrap, splits_batch):
    model, x = model_and_batch()
    own = x.chunk(WORLD)[dist.get_rank()] if splits_batch else x
    torch.testing.assert_close(trained(wrap(copy.deepcopy(model)), own), trained(model, x))


def ddp(mesh):
    check_training(DistributedDataParallel, splits_batch=True)


def fsdp2(mesh):
    def shard(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    check_training(shard, splits_batch=True)


def fsdp2_of_an_mlps_children(mesh):
    def shard(model):
        for module in (model[2].fc1, model[2].fc2, model):
            fully_shard(module, mesh=mesh)
        return model

    check_training(shard, splits_batch=True)


def tensor_parallel(mesh):
    with pytest.raises(NotImplementedError, match="only support"):
        parallelize_module(model_and_batch()[0], mesh, {"0": ColwiseParallel()})
    plan = {"1": ColwiseParallel(output_layouts=Replicate())}
    plan |= {"2.fc1": ColwiseParallel(), "2.fc2": RowwiseParallel()}
    check_training(lambda model: parallelize_module(model, mesh, plan), splits_batch=False)


def placements(mesh):
    def check(function, tensors, places):
        spread = [
            distribute_tensor(t, mesh, [p]).requires_grad_()
            for t, p in zip(tensors, places, strict=True)
        ]
        local = [t.clone().requires_grad_() for t in tensors]
        result = function(*spread)
        ours = [result, *torch.autograd.grad(result.full_tensor().square().sum(), spread)]
        theirs = [function(*local), *torch.autograd.grad(function(*local).square().sum(), local)]
        torch.testing.assert_close([t.full_tensor() for t in ours], theirs)
        return result.placements[0]

    def random(*shapes):
        torch.manual_seed(0)
        return [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    whole, operands = Replicate(), random((4, 6), (6, 10), (10,))
    for places in itertools.product([whole, Shard(0), Shard(1)], repeat=2):
        check(lambda *inputs: gemm(*inputs, 2, 3), operands, (*places, whole))
    assert check(gemm, operands, (Shard(0), whole, whole)) == Shard(0)
    assert check(gemm, operands, (whole, Shard(1), Shard(0))) == Shard(1)
    assert check(gemm, operands[:2], (Shard(1), Shard(0))) == Partial()
    assert check(gemm, random((2, 4, 6), (1, 6, 3)), (Shard(0), whole)) == Shard(0)
    for place, result in [(Shard(0), Shard(0)), (Shard(2), Partial()), (whole, whole)]:
        assert check(gram, random((2, 4, 6)), [place]) == result
        check(gram, random((2, 4, 6), (4, 4)), [place, whole])
    check(gram, random((4, 6)), [Shard(0)])
    layer = random((4, 6), (8, 6), (8,), (6, 8), (6,))
    # Validation before training must not leave shapes behind that training cannot use.
    with torch.no_grad():
        mlp(*(distribute_tensor(t, mesh, [whole]) for t in layer))
    assert check(mlp, layer, [whole] * 5) == whole
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    assert check(compiled, layer, (Shard(0), *[whole] * 4)) == Shard(0)
    assert check(mlp, layer, (whole, Shard(0), Shard(0), Shard(1), whole)) == Partial()

    gated = random((4, 6), (8, 6), (8, 6), (6, 8))
    assert check(gated_mlp, gated, (whole, Shard(0), Shard(0), Shard(1))) == Partial()

    def loss(x, weight):
        target = torch.tensor([1, 7, -100, 0])
        target = distribute_tensor(target, mesh, [whole]) if isinstance(x, DTensor) else target
        return linear_cross_entropy(x, weight, target)

    check(loss, gated[:2], (Shard(0), whole))

    split = functools.partial(linear, activation="gelu", split_k=2)
    assert check(split, layer[:3], (Shard(0), whole, whole)) == Shard(0)
    # The CPU refuses a GPU's kernel, which shows that its name came through.
    for argument in ("kernel", "backward_kernel"):
        with pytest.raises(RuntimeError, match="sm70_f64_direct needs CUDA tensors"):
            check(functools.partial(mlp, **{argument: "sm70_f64_direct"}), layer, [whole] * 5)


def check_optimized(wrap, optimize_first=True):
    stock, tokens = tiny_model("llama"), torch.randint(101, (2 * WORLD, 9))
    model = copy.deepcopy(stock)
    if optimize_first:
        optimize(model)
    wrapped = wrap(model)
    if not optimize_first:
        optimize(model)
    own = tokens.chunk(WORLD)[dist.get_rank()]
    for _ in range(2):
        ran = ops_run_by(lambda: wrapped(own, labels=own).loss.backward())
        stock(tokens, labels=tokens).loss.backward()
    assert not computes_logits(lambda: (0 * wrapped(own, labels=own).loss).backward())
    output = wrapped(own, labels=own)
    (0 * output.loss).backward()
    torch.testing.assert_close(output.logits, stock(own).logits)
    assert (ran["cutlass_ops::gate"], ran["cutlass_ops::_logit_terms"]) == (2, 1)
    grads = [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters()]
    torch.testing.assert_close(grads, [p.grad for p in stock.parameters()], atol=1e-5, rtol=1e-4)


def optimized_ddp(mesh):
    check_optimized(DistributedDataParallel)
    # This one clones each output.
    check_optimized(functools.partial(DistributedDataParallel, find_unused_parameters=True))


def optimized_fsdp2(mesh):
    def shard(more, model):
        for module in (*model.model.layers, *more(model), model):
            fully_shard(module, mesh=mesh)
        return model

    for more in (
        lambda _: [],
        lambda own: [own.lm_head],
        lambda own: [own.model, own.lm_head],
        lambda own: [[own.model.norm, own.lm_head]],
    ):
        for optimize_first in (True, False):
            check_optimized(functools.partial(shard, more), optimize_first)

    model, tokens = tiny_model("llama"), torch.randint(101, (2, 9))
    optimize(model)
    seen = []
    model.lm_head.register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0].shape))
    shard(lambda own: [own.lm_head], model)(tokens, labels=tokens).loss.backward()
    assert seen == [(2, 9, 101)]


def run_rank(rank, check, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=WORLD)
    check(init_device_mesh("cpu", (WORLD,)))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "check",
    [
        ddp,
        fsdp2,
        fsdp2_of_an_mlps_children,
        tensor_parallel,
        placements,
        optimized_ddp,
        optimized_fsdp2,
    ],
)
def test_two_processes_match_one(check, tmp_path):
    torch.multiprocessing.spawn(run_rank, (check, f"file://{tmp_path}/meeting"), WORLD)
