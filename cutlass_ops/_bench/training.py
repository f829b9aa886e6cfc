"""A language model's training step, with random weights and fused AdamW, on each stack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._models.optimize import optimize
from .._patterns import hardware
from .._routing import enable
from .extras import needed

PEER_STACKS = "eager", "liger", "compiled"
STACKS = *PEER_STACKS, "ours", "routed", "both", "passes"
"""Ours is `optimize()` alone. "routed" adds `enable()`, and "both" compiles the layers. "passes"
leaves the products to torch, as `optimize()` does on a GPU other than Hopper."""
_LORA_RANK = 16


@dataclass(frozen=True)
class Recipe:
    group: str
    name: str
    config: dict[str, Any]
    """For transformers, with its `model_type`."""
    sequences: int = 4
    length: int = 2048
    micro_batches: int = 1
    float32_weights: bool = False
    lora_dropout: float | None = None
    """None for no LoRA."""
    four_bits: bool = False
    checkpointing: bool = False
    fp8: bool = False

    @property
    def label(self) -> str:
        return f"{self.group}/{self.name}"

    def with_one_layer(self) -> "Recipe":
        return replace(self, config=self.config | {"num_hidden_layers": 1})


def decoder(family: str, layers: int, width: int, hidden: int, heads: int, **more: Any) -> Any:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        **more,
    }


class Training:
    """Some stacks change the whole process: Liger patches globals, and `enable()` stays on."""

    def __init__(self, recipe: Recipe, stack: str = "eager", device: str = "cuda") -> None:
        transformers = needed("transformers", "transformers")
        config = transformers.AutoConfig.for_model(**recipe.config, use_cache=False)
        dtype = torch.float32 if recipe.float32_weights else torch.bfloat16
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
            shape = recipe.micro_batches, recipe.sequences, recipe.length
            self._tokens = torch.randint(config.vocab_size, shape)
        if recipe.four_bits:
            in_4_bits(model, compute_dtype=dtype)
        if stack == "liger":
            patches = needed("liger_kernel.transformers", "liger-kernel")
            getattr(patches, f"apply_liger_kernel_to_{config.model_type}")(model=model)
        if recipe.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._base = model
        self._model = model if recipe.lora_dropout is None else _with_lora(model, recipe)
        self._model.train()
        self._autocast = recipe.float32_weights or recipe.lora_dropout is not None
        self._head: Any = None
        self._put_on(stack, recipe.fp8)
        self._trained = [own for own in self._model.parameters() if own.requires_grad]
        # With no learning rate, the weights stay the same, and the update still does its work.
        self._optimizer = torch.optim.AdamW(self._trained, lr=0, fused=True)

    def _put_on(self, stack: str, fp8: bool) -> None:
        if stack == "passes":
            hardware.MULTIPLIED_ON.clear()
        if stack not in PEER_STACKS:
            optimize(self._model, fp8=fp8)
        if stack == "routed":
            enable()
        if stack == "compiled":
            self._head = torch.compile(_head_loss)
            if fp8:
                float8 = needed("torchao.float8", "torchao")
                float8.convert_to_float8_training(self._base.base_model.layers)
        if stack in ("compiled", "both"):
            for layer in self._base.base_model.layers:
                layer.compile()

    def backward(self) -> Tensor:
        """Adds up the gradients of all micro-batches, and returns their mean loss."""
        losses = []
        for tokens in self._tokens:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self._autocast):
                loss = self._loss(tokens)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def step(self) -> Tensor:
        self._optimizer.zero_grad()
        loss = self.backward()
        self._optimizer.step()
        return loss

    def results(self) -> Sequence[Tensor]:
        """Of one step: its loss, and the norm of each gradient."""
        torch.manual_seed(0)
        loss = self.step()
        norms = [torch.linalg.vector_norm(own.grad, dtype=torch.float32) for own in self._trained]
        return loss, torch.stack(norms)

    def _loss(self, tokens: Tensor) -> Any:
        if self._head is None:
            return self._model(tokens, labels=tokens).loss
        hidden = self._base.base_model(tokens).last_hidden_state
        return self._head(self._base.lm_head, hidden, tokens)


def _head_loss(head: torch.nn.Module, hidden: Tensor, tokens: Tensor) -> Tensor:
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(head(hidden).float().flatten(0, 1), labels.flatten())


def in_4_bits(model: Any, **options: Any) -> Any:
    """Its decoder layers' weights, as transformers loads them for QLoRA."""
    bnb = needed("bitsandbytes", "bitsandbytes")
    for parent in list(model.base_model.layers.modules()):
        for name, dense in parent.named_children():
            if isinstance(dense, torch.nn.Linear):
                sizes = dense.in_features, dense.out_features
                layer = bnb.nn.Linear4bit(*sizes, device="meta", **{"quant_type": "nf4"} | options)
                layer.bias = dense.bias
                layer.weight = bnb.nn.Params4bit(dense.weight.data, **vars(layer.weight))
                setattr(parent, name, layer.to(dense.weight.device))
    model.is_loaded_in_4bit = True
    return model


def _with_lora(model: Any, recipe: Recipe) -> Any:
    """Its B is not zero, or half of the adapters' gradients would be."""
    peft = needed("peft", "peft")
    config = peft.LoraConfig(
        "CAUSAL_LM", r=_LORA_RANK, target_modules="all-linear",
        lora_dropout=recipe.lora_dropout, init_lora_weights=False,
    )  # fmt: skip
    return peft.get_peft_model(model, config)
