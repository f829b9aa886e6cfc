"""Each causal family of transformers whose experts fuse."""

import pytest
from tiny_families import report_of_a_step, text, tiny, transformers

from support import ops_run_by

pytest.importorskip("transformers.integrations.moe")

AS_THEY_ARE = """afmoe aria_text axk1 axk2 beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
deepseek_v4 dots3_note_text ernie4_5_moe exaone_moe flex_olmo glm4_moe glm4_moe_lite glm_moe_dsa
gpt_oss granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling_text jamba
kolibri1 lara_mini llama4_text longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
minimax_m3_vl_text mixtral olmoe phimoe qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next
qwen4_moe_text solar_open"""
LINEAR_ATTENTION = {"linear_head_dim": 8, "linear_num_heads": 4, "num_experts_per_token": 2}
BOTH_KINDS = {"layer_types": ["linear_attention", "full_attention"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
FAMILIES = {family: {} for family in AS_THEY_ARE.split()} | {
    "bailing_hybrid": LINEAR_ATTENTION
    | {"num_expert_group": 1, "expert_swiglu_limit_list": [0, 0.01]}
    | {"share_expert_swiglu_limit_list": [0, 0]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 16},
    "granitemoehybrid": BOTH_KINDS | {"mamba_n_heads": 4, "mamba_d_head": 16},
    "kimi_linear": LINEAR_ATTENTION | BOTH_KINDS,
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]}
    | {"head_dim": 16, "index_num_heads": 1},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron_h": {"layers_block_type": ["moe", "full_attention"]},
    "qwen4_exp_text": INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "zaya": {"num_experts_per_tok": 1},
}
JOINED_LATE = "aria_text", "longcat_flash"
"""Their experts have the interface in 5.27, but not in 5.17."""


@pytest.mark.parametrize("family", FAMILIES)
def test_it_keeps_its_loss_and_gradients(family):
    stock, reports = tiny(family, **FAMILIES[family]), []
    layers = [
        own
        for own in stock.modules()
        if hasattr(own, "is_transposed") or type(own).__name__ == "Llama4TextMoe"
    ]
    if family in JOINED_LATE and not layers:
        pytest.skip(f"{family} lacks the experts interface in {transformers.__version__}")
    ran = ops_run_by(lambda: reports.append(report_of_a_step(stock, text())))
    fused = [name for name, function in reports[0].changed.items() if function == "experts"]
    assert layers and [reports[0].calls[name].fused for name in fused] == [1] * len(layers)
    assert ran["_Experts"] == len(layers)
