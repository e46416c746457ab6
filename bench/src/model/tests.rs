//! Sizes of small configs. tests/test_model_configs.py checks the rest against transformers.

use super::config::parse;
use super::{KvDtype, Pool};

/// 4,096 bytes for a layer's token in bf16.
const BASE: &str = r#""num_hidden_layers": 4, "num_attention_heads": 16, "hidden_size": 1024"#;
/// 1,024 bytes.
const GQA: &str = r#""num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 128"#;
/// 1,152 bytes.
const MLA: &str = r#""num_hidden_layers": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64"#;

/// Single quotes stand for double ones.
fn json(fields: &str) -> String {
    let fields = fields.replace("BASE", BASE).replace("GQA", GQA).replace("MLA", MLA);
    format!("{{{}}}", fields.replace('\'', "\""))
}

fn bytes(fields: &str, ranks: usize) -> usize {
    let cache = parse(&json(fields), Some(KvDtype::Bf16));
    let cache = cache.unwrap_or_else(|error| panic!("{fields}: {error}"));
    cache.pools(ranks).unwrap().iter().map(Pool::token_bytes).sum()
}

#[track_caller]
fn check(cases: &[(&str, usize)]) {
    for &(fields, expected) in cases {
        assert_eq!(bytes(fields, 1), expected, "{fields}");
    }
}

#[test]
fn configs_as_they_are_saved() {
    check(&[
        ("BASE", 16384),
        ("BASE, 'head_dim': null, 'num_key_value_heads': null", 16384),
        ("'hidden_size': 9, 'text_config': {BASE, 'limit': [0.0, Infinity]}", 16384),
        ("'thinker_config': {'text_config': {GQA}}", 4096),
        ("MLA, 'head_dim': 64, 'v_head_dim': 128, 'qk_nope_head_dim': 128", 4608),
        ("GQA, 'use_mla': false, 'kv_lora_rank': 512, 'v_head_dim': 0", 4096),
        ("GQA, 'is_decoder': false, 'add_cross_attention': false, 'use_cla': false", 4096),
        ("'model_type': 'longcat_flash', 'num_layers': 2", 4608),
        (
            "'architectures': ['LongcatFlashForCausalLM'], 'num_layers': 2, 'kv_lora_rank': 512,
            'qk_rope_head_dim': 64",
            4608,
        ),
    ]);
}

#[test]
fn the_type_is_the_language_models() {
    for (fields, dtype) in [
        ("BASE, 'dtype': null, 'torch_dtype': 'float32'", KvDtype::F32),
        ("'dtype': 'bfloat16', 'text_config': {BASE}", KvDtype::Bf16),
        ("'dtype': 'float32', 'text_config': {BASE, 'dtype': 'float16'}", KvDtype::F16),
    ] {
        assert_eq!(parse(&json(fields), None).unwrap().dtype, dtype, "{fields}");
    }
}

#[test]
fn layers_with_no_kv() {
    let types = ["'linear_attention', 'linear_attention', 'linear_attention', 'full_attention'"; 6];
    let hybrid = format!("GQA, 'num_hidden_layers': 24, 'layer_types': [{}]", types.join(","));
    check(&[
        (&hybrid, 6144),
        ("GQA, 'layers_block_type': ['mamba', 'hybrid', 'attention', 'mlp']", 2048),
        ("GQA, 'hybrid_override_pattern': 'M*-E', 'mamba_head_dim': 64", 1024),
        ("'model_type': 'nemotron_h', 'hybrid_override_pattern': 'M*M*'", 8192),
        ("GQA, 'block_types': ['recurrent', 'recurrent', 'attention']", 1024),
        ("GQA, 'attn_type_list': [0, 1, 1, 1]", 3072),
        ("GQA, 'attn_layer_indices': [0]", 1024),
        ("GQA, 'full_attn_idxs': [1, 3]", 2048),
        ("MLA, 'linear_attn_config': {'full_attn_layers': [4]}", 1152),
        ("GQA, 'full_attention_interval': 2", 2048),
        ("GQA, 'layer_group_size': 4", 1024),
        ("GQA, 'attn_layer_period': 3, 'attn_layer_offset': 0", 2048),
        ("GQA, 'attn_type_list': [0, 0, 0, 1, 1], 'num_nextn_predict_layers': 1", 1024),
        ("GQA, 'num_kv_shared_layers': 3", 1024),
        ("GQA, 'kv_source_layers': [0, 0, 2, 2]", 2048),
    ]);
}

#[test]
fn heads_in_every_spelling() {
    check(&[
        ("GQA, 'head_dim': 192, 'v_head_dim': 128", 5120),
        ("'n_layer': 4, 'n_head': 12, 'n_embd': 768, 'multi_query': true", 1024),
        ("BASE, 'multi_query': true, 'new_decoder_architecture': true, 'num_kv_heads': 2", 2048),
        ("BASE, 'n_head_kv': 2", 2048),
        ("BASE, 'multi_query_attention': true, 'multi_query_group_num': 2", 2048),
        ("BASE, 'multi_query_attention': false, 'multi_query_group_num': 1", 16384),
        ("BASE, 'attn_config': {'kv_n_heads': 2}", 2048),
        ("BASE, 'attn_config': {'attn_type': 'multiquery_attention'}", 1024),
    ]);
}

#[test]
fn defaults_of_the_model_type() {
    check(&[
        ("BASE, 'model_type': 'gemma3_text', 'num_key_value_heads': 2", 8192),
        ("'model_type': 'gemma3', 'text_config': {BASE}", 16384),
        ("'model_type': 'llava', 'text_config': {'model_type': 'llama'}", 524288),
        ("BASE, 'model_type': 'mistral'", 8192),
        ("BASE, 'model_type': 'mistral', 'num_key_value_heads': null", 16384),
        ("BASE, 'model_type': 'falcon'", 1024),
        ("GQA, 'model_type': 'qwen3_next'", 1024),
    ]);
}

#[test]
fn settings_for_each_layer() {
    let blocks = "BASE, 'block_configs': [{'attention': {'no_op': true}},
        {'attention': {'replace_with_linear': true}}, {'attention': {'n_heads_in_group': 8}},
        {'attention': {'n_heads_in_group': 16, 'no_op': false}}]";
    let gemma = "GQA, 'model_type': 'gemma4_text', 'num_global_key_value_heads': 1";
    check(&[
        (blocks, 768),
        (gemma, 3072 + 4096),
        (&format!("{gemma}, 'attention_k_eq_v': true"), 3072 + 2048),
        ("GQA, 'per_layer_config': {'03': {'head_dim': 512}}", 3072 + 4096),
        ("'num_transformer_layers': 2, 'num_kv_heads': [3, 5], 'head_dim': 64", 2048),
        ("GQA, 'hybrid_layer_pattern': [0, 1, 1, 0], 'swa_num_key_value_heads': 4", 6144),
    ]);
}

#[test]
fn indexer_keys() {
    let dsa = |more| format!("MLA, 'index_head_dim': 128, 'index_topk': 2048{more}");
    check(&[
        (&dsa(""), 4608 + 1024),
        (&dsa(", 'indexer_types': ['full', 'shared', 'shared', 'full']"), 4608 + 512),
        (&dsa(", 'index_topk_pattern': 'FSSS'"), 4608 + 256),
        (&dsa(", 'index_topk_freq': 2"), 4608 + 768),
        (&dsa(", 'index_kpool': 4"), 4608 + 256),
    ]);
    assert_eq!(bytes("GQA, 'index_head_dim': 128", 2), 2048 + 1024);
}

#[test]
fn what_was_left_out_or_assumed_is_said() {
    let fields = "BASE, 'model_type': 'gemma3_text', 'num_key_value_heads': 2,
        'layer_types': ['conv', 'conv', 'sliding_attention', 'full_attention']";
    let notes = [
        "2 of 4 layers have no KV",
        "1 of 4 layers has a window, but every token is counted",
        "`head_dim` is taken as 256, the default of gemma3_text",
    ];
    assert_eq!(parse(&json(fields), Some(KvDtype::F16)).unwrap().notes, notes);
}

#[test]
fn what_is_missing_wrong_or_unaccounted_for_is_named() {
    for (fields, complaint) in [
        ("'text_config': {}", "`text_config.num_hidden_layers` is missing"),
        ("'num_hidden_layers': 4, 'num_attention_heads': 16", "`hidden_size` is missing"),
        ("BASE, 'kv_lora_rank': 512", "`qk_rope_head_dim` is missing"),
        ("BASE, 'head_dim': '128'", r#"`head_dim` is "128", but must be a whole number"#),
        ("BASE, 'num_key_value_heads': 0", "`num_key_value_heads` is 0"),
        ("'n_layer': 4, 'n_head': 7, 'n_embd': 100", "7 heads do not divide"),
        ("BASE", "`torch_dtype` are missing; pass --kv-dtype"),
        ("BASE, 'dtype': 'int4'", r#"`dtype` is "int4""#),
        ("BASE,", "it is not JSON"),
        ("'model_type': 'new', 'text_config': {BASE}", "so is `text_config.model_type`"),
        ("GQA, 'layer_types': ['conv']", "`layer_types` has 1 entries, but there are 4 layers"),
        ("GQA, 'layer_types': ['conv', 'new']", r#"`layer_types[1]` is "new""#),
        ("GQA, 'block_types': []", "`block_types` gives no layer a KV cache"),
        ("GQA, 'hybrid_override_pattern': 'M*X-'", "must be a string of M, E, - and *"),
        ("'model_type': 'nemotron_h', 'layer_types': []", "`layer_types` gives no layer"),
        ("GQA, 'attn_layer_indices': [4]", "`attn_layer_indices[0]` is 4"),
        ("GQA, 'attn_layer_period': 2", "`attn_layer_offset` is missing"),
        ("GQA, 'layer_group_size': 3", "must divide the 4 layers"),
        ("GQA, 'model_type': 'bamba'", "`layer_types` is missing"),
        ("GQA, 'num_kv_shared_layers': 4", "from 0 to 3"),
        ("GQA, 'per_layer_config': {'4': {}}", "`per_layer_config.4` must name a layer"),
        ("GQA, 'per_layer_config': {'0': {'skip': ['attention']}}", "`per_layer_config.0.skip`"),
        ("GQA, 'per_layer_config': {'0': {'kv_groups': 2}}", "`per_layer_config.0.kv_groups`"),
        ("MLA, 'index_topk': 2048", "`index_head_dim` is missing"),
        ("MLA, 'compress_ratios': [4, 128]", "`compress_ratios` is [4,128]"),
        ("'is_encoder_decoder': true, 'text_config': {GQA}", "`is_encoder_decoder` is true"),
        ("'text_config': {GQA, 'cross_attention_layers': [3]}", "`text_config.cross_attention_"),
        ("GQA, 'total_ut_steps': 4", "`total_ut_steps` is 4"),
        ("GQA, 'model_type': 'bert'", "`is_decoder` is false"),
        ("GQA, 'architectures': ['NewForMaskedLM']", "`architectures`"),
        ("GQA, 'model_type': 'mamba2'", r#"`model_type` is "mamba2""#),
        ("GQA, 'mamba_d_state': 16", "`mamba_d_state` is 16"),
        ("GQA, 'kv_reuse_group': [[0, 1]]", "`kv_reuse_group`"),
    ] {
        let message = parse(&json(fields), None).err().expect(fields).to_string();
        assert!(message.contains(complaint), "{fields}: {message}");
    }
}
