"""The config files of generated models: few layers, but the widths of models that people run.

Widths choose kernels and tuned tables, and depth does not. There are no weights: use --load-format dummy.
"""

from typing import Any

Json = dict[str, Any]

# Of the tokenizer that gpu/make_model.py writes.
VOCAB = 128256
CONTEXT = 32768

_COMMON: Json = {
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB,
    "bos_token_id": VOCAB - 2,
    "eos_token_id": VOCAB - 1,
    "max_position_embeddings": CONTEXT,
    "num_hidden_layers": 1,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "head_dim": 128,
}


def _config(architecture: str, model_type: str, **fields: Any) -> Json:
    return {"architectures": [architecture], "model_type": model_type} | _COMMON | fields


# Qwen3-8B. vLLM runs Llama through Transformers, and traces that again at every start.
QWEN3 = _config(
    "Qwen3ForCausalLM",
    "qwen3",
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=32,
    num_key_value_heads=8,
)

EAGLE_HEAD = QWEN3 | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}

# Qwen3-30B-A3B, with experts as wide as one of two GPUs holds them.
QWEN3_MOE = _config(
    "Qwen3MoeForCausalLM",
    "qwen3_moe",
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=32,
    num_key_value_heads=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=384,
    norm_topk_prob=True,
)

# DeepSeek-V3's dense layer, with heads chosen so that each of the four projections has a tuned table.
BLOCK_FP8 = QWEN3 | {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    },
}

# Qwen3-Next-80B-A3B.
QWEN3_NEXT = _config(
    "Qwen3NextForCausalLM",
    "qwen3_next",
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    hidden_size=2048,
    intermediate_size=5120,
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=256,
    partial_rotary_factor=0.25,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)

# Nemotron-H-8B: a Mamba2 layer, an attention layer and an MLP.
NEMOTRON_H = _config(
    "NemotronHForCausalLM",
    "nemotron_h",
    num_hidden_layers=3,
    hybrid_override_pattern="M*-",
    hidden_size=4096,
    intermediate_size=21504,
    num_attention_heads=32,
    num_key_value_heads=8,
    mamba_num_heads=128,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=8,
    conv_kernel=4,
    chunk_size=128,
)

# DeepSeek-V2-Lite.
DEEPSEEK_V2 = _config(
    "DeepseekV2ForCausalLM",
    "deepseek_v2",
    hidden_size=2048,
    intermediate_size=10944,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=64,
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    first_k_dense_replace=0,
    moe_layer_freq=1,
    n_routed_experts=64,
    n_shared_experts=2,
    num_experts_per_tok=6,
    moe_intermediate_size=1408,
    n_group=1,
    topk_group=1,
    topk_method="greedy",
)

# Gemma-3-27B.
GEMMA3 = _config(
    "Gemma3ForCausalLM",
    "gemma3_text",
    num_hidden_layers=2,
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=1024,
    hidden_size=5376,
    intermediate_size=21504,
    num_attention_heads=32,
    num_key_value_heads=16,
    query_pre_attn_scalar=168,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
)

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

# Qwen3-VL-8B, whose images keep their size, so that the encoder meets many shapes.
QWEN3_VL: Json = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vision_start_token_id": VOCAB,
    "vision_end_token_id": VOCAB + 1,
    "image_token_id": VOCAB + 2,
    "video_token_id": VOCAB + 3,
    "text_config": _COMMON
    | {
        "model_type": "qwen3_vl_text",
        "vocab_size": VOCAB + 64,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True},
    },
    "vision_config": {
        "depth": 1,
        "deepstack_visual_indexes": [0],
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 4096,
        "patch_size": 16,
    },
}

_PATCHES: Json = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 256**2, "longest_edge": 1536**2},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN3_VL_PROCESSORS: dict[str, Json] = {
    "preprocessor_config.json": _PATCHES | {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": _PATCHES | {"video_processor_type": "Qwen3VLVideoProcessor"},
}
QWEN3_VL_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}\n{% endfor %}assistant:"
)
