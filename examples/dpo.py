"""Direct preference optimization on `token_logprobs`: a tiny model learns to prefer even tokens.

It needs transformers.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import cutlass_ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, PAIRS, PROMPT, LENGTH, BETA = 64, 16, 4, 12, 0.1


def answer_logprobs(model: Any, tokens: Tensor) -> Tensor:
    """Of each sequence after its prompt, whose tokens cost the head nothing."""
    hidden = model.base_model(tokens[:, :-1]).last_hidden_state
    labels = F.pad(tokens[:, PROMPT:], (PROMPT - 1, 0), value=-100)
    return cutlass_ops.token_logprobs(hidden, model.lm_head.weight, labels).logprobs.sum(1)


def dpo_loss(policy: Any, reference: Any, chosen: Tensor, rejected: Tensor) -> Tensor:
    tokens = torch.cat([chosen, rejected])
    with torch.no_grad():
        before = answer_logprobs(reference, tokens)
    of_chosen, of_rejected = (answer_logprobs(policy, tokens) - before).chunk(2)
    return -F.logsigmoid(BETA * (of_chosen - of_rejected)).mean()


def main() -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS, hidden_size=64, intermediate_size=128, num_hidden_layers=2
    )
    policy: Any = transformers.LlamaForCausalLM(config)
    reference = copy.deepcopy(policy.to(DEVICE))
    optimizer = torch.optim.AdamW(policy.parameters(), 3e-3)
    for step in range(31):
        chosen = 2 * torch.randint(WORDS // 2, (PAIRS, LENGTH), device=DEVICE)
        rejected = torch.cat([chosen[:, :PROMPT], chosen[:, PROMPT:] + 1], 1)
        loss = dpo_loss(policy, reference, chosen, rejected)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step:2}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
