"""What the tests of LoRA share: peft's adapters, and a stock model that drops what ours dropped."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_ops import optimize
from support import tiny_model

peft = pytest.importorskip("peft")
ops = torch.ops.cutlass_ops
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256, "use_cache": False}


def with_lora(model, targets="all-linear", adapter_dtype=True, **options):
    """B is not zero, which would hide most faults."""
    torch.manual_seed(2)
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    config = peft.LoraConfig(target_modules=targets, **options)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=adapter_dtype).train()


def adapted_pair(base="llama", device="cpu", lora_first=True, **options):
    base = (tiny_model(base) if isinstance(base, str) else base).to(device)
    stock, model = with_lora(copy.deepcopy(base), **options), base
    if lora_first:
        report = optimize(model := with_lora(model, **options))
    else:
        report = optimize(model)
        model = with_lora(model, **options)
    return stock, model, report


class Masks(TorchDispatchMode):
    """Notes the masks of a model's fused adapters, to give them to a stock one."""

    def __init__(self, model):
        super().__init__()
        self.names = {own.data_ptr(): name for name, own in model.named_parameters()}
        self.drawn = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is ops._adapters_forward.default:
            _, factors, _, settings, seed, *_ = arguments
            for i, a in enumerate(factors):
                own = int(seed), settings[3 * i + 1], int(settings[3 * i + 2])
                # A checkpoint's second pass must draw the same.
                assert self.drawn.setdefault(self.names[a.data_ptr()], own) == own
        return op(*arguments, **options or {})

    def give_to(self, stock):
        for name, (seed, p, mask) in self.drawn.items():

            def drop(x, given=(seed, p, mask)):
                ones = torch.ones(x.shape[:-1].numel(), x.size(-1))
                kept = ops._dropped(ones, torch.tensor([given[0]]), *given[1:])
                return x * kept.to(x).view(x.shape) / (1 - given[1])

            path = name.replace("lora_A", "lora_dropout").removesuffix(".weight")
            stock.get_submodule(path).forward = drop


def assert_fused(ran, groups):
    """No product is torch's, and so many inputs have adapters."""
    assert ran["cutlass_ops::_adapters_forward"] == ran["cutlass_ops::_adapters_backward"] == groups
    assert not ran["MmBackward0"] and not ran["AddmmBackward0"] and not ran["aten::bernoulli_"]
