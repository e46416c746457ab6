"""Every causal model type of transformers, shrunk so that it builds and runs in milliseconds."""

import dataclasses

import torch
import transformers
from transformers import masking_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Any other type must build.
NOT_BUILT = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is built",
    "gemma4_assistant": "it runs only on the states of another model",
    "gemma4_unified_assistant": "it runs only on the states of another model",
}
VOCABULARY, LAYERS, HEADS, DIM = 96, 2, 4, 16

# Each size, and the fields that hold it. Windows and budgets of keys are below a prompt's length.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    (HEADS * DIM, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads"),
    (HEADS // 2, "num_key_value_heads"),
    (DIM, "head_dim global_head_dim d_head dim_head kv_channels v_head_dim index_head_dim"),
    (DIM, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input"),
    (DIM // 2, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (32, "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim"),
    (32, "dense_intermediate_size shared_intermediate_size intermediate_size_mlp d_inner dff"),
    (32, "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size dim_ff"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads o_groups"),
    (1, "n_group topk_group first_k_dense_replace"),
    (8, "sliding_window attention_chunk_size sliding_window_size attention_window_size"),
    (8, "index_topk"),
    (4, "index_block_size"),
    (2, "index_topk_blocks"),
    (1, "index_local_blocks"),
    (4, "mamba_n_heads mamba_num_heads linear_num_value_heads linear_num_key_heads"),
    (8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    (DIM, "linear_key_head_dim linear_value_head_dim"),
    (32, "mamba_d_head mamba_head_dim"),
    (1, "mamba_n_groups n_groups n_shared_experts num_codebooks indexer_kv_heads"),
    (VOCABULARY, "unpadded_vocab_size shape_vocab_size encoder_hash_byte_group_vocab"),
    (HEADS * DIM, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size lru_width"),
    (HEADS, "swa_num_attention_heads linear_num_heads indexer_n_heads index_num_heads"),
    (HEADS // 2, "swa_num_key_value_heads kv_n_heads"),
    (DIM, "swa_head_dim linear_head_dim indexer_head_dim pronunciation_embed_dim shape_embed_dim"),
    (32, "first_dense_intermediate_size mlp_only_intermediate_size mlp_dim output_channels"),
    (32, "shared_experts_intermediate_size downsample_hidden_size nemo_conv_channels hc_lowrank"),
    (32, "depthwise_separable_out_channel"),
    (8, "indexer_budget keep_window_size"),
    (4, "indexer_compress_ratio"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth".split()
)
_WITH_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_SPARSE = (
    "indexed_attention"
    if hasattr(masking_utils, "create_compression_mask")
    else "minimax_m3_sparse"
)
# What those sizes do not settle, and the kinds of layer that a default config leaves out.
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    },
    "dory": {"n_input_layers": 0, "n_recurrent_layers": LAYERS, "n_output_layers": 0},
    "dots3_note_text": {
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": HEADS,
        "swa_q_lora_rank": DIM,
        "swa_kv_lora_rank": DIM,
    },
    "falcon_h1": {"mamba_d_ssm": 2 * HEADS * DIM},
    "gemma3n_text": _WITH_SHARED_KV
    | {"intermediate_size": 32, "activation_sparsity_pattern": None},
    "gemma4_text": _WITH_SHARED_KV,
    "gemma4_unified_text": _WITH_SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["indexed_attention", "sliding_attention"],
        "index_layers": None,
        "kv_source_layers": None,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": DIM // 2, "qk_head_dim": DIM},
    "mamba2": {"num_heads": 2 * HEADS},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", _SPARSE]},
    "phi4_multimodal_audio": {"num_blocks": 1, "ext_pw_out_channel": HEADS * DIM},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * LAYERS},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": None,
        "attention_head_dim": None,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(default):
    """Those that shrink a config, and the configs in it."""
    fields = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    depth = getattr(default, "num_hidden_layers", None)
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) == depth
    }
    numbered = [name for name, value in lists.items() if list(value) == list(range(depth))]
    # One layer of each kind is kept, in their order.
    traits = (value for name, value in lists.items() if name not in numbered)
    kinds = [str(kind) for kind in zip(*traits, strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = (kept * LAYERS)[: max(len(kept), LAYERS)] or range(LAYERS)

    settings = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    settings |= {name: list(range(len(kept))) for name in numbered}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value))
        elif name in _DEPTHS:
            settings[name] = len(kept)
        elif name in _SMALL and name not in lists:
            settings[name] = _SMALL[name]
        elif name.endswith("_token_id") and isinstance(value, int | list):
            settings[name] = 0 if name == "pad_token_id" else 1
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": HEADS}
        settings.pop("head_dim", None)
    return settings | _OWN.get(default.model_type, {})


def _class_of(model_type):
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])


def config_of(model_type, **changes):
    # MusicGen's causal model is its decoder, which has a config of its own.
    is_decoder = model_type.startswith("musicgen")
    kind = (
        _class_of(model_type).config_class
        if is_decoder
        else transformers.CONFIG_MAPPING[model_type]
    )
    return kind(**_settings(kind()) | changes)


def build(model_type, attention, **changes):
    """With weights so large that attention is far from uniform, and none of them zero."""
    torch.manual_seed(0)
    config, settings = config_of(model_type, **changes), {"attn_implementation": attention}
    if model_type.startswith("musicgen"):
        model = _class_of(model_type)._from_config(config, **settings)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, **settings
        )
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()
