"""Any model of transformers at a tiny size, from its default config."""

import copy

import pytest
import torch

from cutlass_ops import optimize

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
MOST_PARAMETERS = 3_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
    64: "max_position_embeddings n_positions",
    48: "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size dff decoder_ffn_dim "
    "encoder_ffn_dim "
    "intermediate_size_mlp mlp_dim dim_ff d_inner shared_intermediate_size dense_intermediate_size",
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim "
    "out_hidden_size lru_width attention_hidden_size input_embedding_size output_embedding_size",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank "
    "q_lora_rank hidden_size_per_layer_input moe_shared_expert_intermediate_size image_size",
    8: "head_dim d_kv d_head kv_channels v_head_dim qk_head_dim global_head_dim state_size "
    "mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim chunk_size "
    "mamba_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads num_key_value_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_decoder_layers num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in SIZES.items() for name in names.split()}
ALWAYS_SET = "pad_token_id", "head_dim", "num_key_value_heads", "num_experts_per_tok"
LAYER_LISTS = "layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type"


def shrunk(settings, keeps_head_dim):
    settings = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("_config"):
            settings[name] = shrunk(value, keeps_head_dim)
        elif name in SIZES and (type(value) is int or name in ALWAYS_SET):
            settings[name] = SIZES[name]
        elif name in LAYER_LISTS and value:
            settings[name] = [value[0], value[-1]]
        elif type(value) is float and ("drop" in name or "jitter" in name):
            settings[name] = 0.0
    settings.pop("per_layer_config", None)
    if not keeps_head_dim and "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = 4
    return settings


def tiny(family, auto=transformers.AutoModelForCausalLM, inputs=None, may_fail=False, **changes):
    """In training mode. `may_fail` skips the test if the stock model cannot train so small."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    for keeps_head_dim in (True, False):
        try:
            default = transformers.AutoConfig.for_model(family)
            settings = shrunk(default.to_dict(), keeps_head_dim) | changes
            if family.startswith("qwen") and "vl" in family:
                rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
                settings["text_config"] |= {"rope_parameters": rope, "rope_scaling": rope}
            config = type(default).from_dict(settings)
            with torch.device("meta"):
                count = sum(own.numel() for own in auto.from_config(config).parameters())
            assert count < MOST_PARAMETERS, f"it has {count} parameters"
            torch.manual_seed(0)
            model = auto.from_config(config).float().train()
            loss = copy.deepcopy(model)(**inputs or text()).loss
            loss.backward()
            assert loss.isfinite()
            return model
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error)[:80]}"
    if not may_fail:
        pytest.fail(reason)
    pytest.skip(f"stock {family} does not run at a tiny size ({reason})")


def text():
    tokens = torch.randint(3, VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}


def report_of_a_step(stock, inputs):
    """After its loss and gradients have been compared with stock's."""
    model = copy.deepcopy(stock)
    report, results = optimize(model), []
    for own in (model, stock):
        torch.manual_seed(0)
        (loss := own(**inputs).loss).backward()
        results.append({"loss": loss} | {name: it.grad for name, it in own.named_parameters()})
    for name, expected in results[1].items():
        scale = 1 if expected is None else max(1, float(expected.detach().abs().max()))
        torch.testing.assert_close(results[0][name], expected, atol=2e-5 * scale, rtol=1e-4)
    return report
