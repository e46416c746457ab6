//! Refuses a config whose cache holds something that is not counted.

use anyhow::Result;
use serde_json::Value;

use super::fields::{Field, Fields, HEAD_DIM, KV_HEADS};

const CROSS: &str = "but a cache of cross-attention does not grow with the tokens";
const LOOPS: &str = "but the cache of layers that run more than once is not known";
const UNKNOWN: &str = "and what that does to the cache is not known";

const SWITCHES: &[(&str, &str)] = &[
    ("is_encoder_decoder", CROSS),
    ("add_cross_attention", CROSS),
    ("cross_attention_layers", CROSS),
    ("cross_attention_frequency", CROSS),
    ("cross_layer_interval", CROSS),
    ("compress_rates", UNKNOWN),
    ("compress_ratios", UNKNOWN),
    ("index_layers", UNKNOWN),
    ("use_cla", UNKNOWN),
    ("mb_per_layer", UNKNOWN),
    ("kv_sharing_config", UNKNOWN),
    ("per_layer_overrides", UNKNOWN),
];
const PASSES: &[&str] =
    &["n_recurrent_loops", "loop_num_passes", "loop_num", "num_loops", "total_ut_steps"];

/// Words in the name of a field that may shape the cache.
const SUSPECT: &[&str] = &[
    "kv",
    "key_value",
    "head_dim",
    "head_size",
    "layer_pattern",
    "block_type",
    "layer_type",
    "attn_layers",
    "attention_layers",
    "cross_attn",
    "yoco",
    "loop",
    "loops",
    "compression",
    "mla",
];
/// Words that suggest layers with no KV, which only a list of the layers' kinds can settle.
const RECURRENT: &[&str] = &[
    "mamba",
    "ssm",
    "rwkv",
    "recurrent",
    "lightning",
    "linear",
    "hybrid",
    "kda",
    "state_size",
    "attn_mode",
];
/// Words in the name of a field that is about something else, or that follows from those read.
const HARMLESS: &[&str] = &[
    "vision",
    "visual",
    "image",
    "audio",
    "mtp",
    "mlp",
    "moe",
    "bias",
    "norm",
    "layernorm",
    "scale",
    "dropout",
    "qk",
    "rope",
    "quantization",
    "quant",
];

fn is_set(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        _ => !value.is_null() && *value != false && *value != 0,
    }
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = format!("_{}_", name.to_lowercase());
    words.iter().any(|word| name.contains(&format!("_{word}_")))
}

/// What is refused wherever it is set: in the language model, or in the config around it.
pub fn features(fields: &Fields) -> Result<()> {
    if let Some(reason) = fields.defaults.and_then(|defaults| defaults.refused.as_ref()) {
        let name = fields.path("model_type");
        return Err(Field { name, value: &fields.model_type.into() }.refuse(reason));
    }
    for &(name, reason) in SWITCHES {
        if let Some(field) = fields.find(&[name]).filter(|field| is_set(field.value)) {
            return Err(field.refuse(reason));
        }
    }
    for &name in PASSES {
        if let Some(field) = fields.find(&[name]).filter(|field| *field.value != 1) {
            return Err(field.refuse(LOOPS));
        }
    }
    // Older releases saved `is_decoder` as false for every type, so only some types mean it.
    let is_decoder = fields.defaults.and_then(|defaults| defaults.fields.get("is_decoder"));
    if is_decoder.is_some() && fields.flag("is_decoder")? != Some(true) {
        return Err(fields.require(&["is_decoder"])?.refuse("and an encoder keeps no cache"));
    }
    let class = fields.file.value["architectures"][0].as_str().unwrap_or_default();
    if class.ends_with("ForMaskedLM") && is_decoder.is_none() {
        return Err(fields.require(&["architectures"])?.refuse("and an encoder keeps no cache"));
    }
    Ok(())
}

/// One entry of `per_layer_config`.
pub fn layer(settings: &Field) -> Result<()> {
    for (key, field) in settings.members() {
        let is_refused = match key {
            "skip" => field.items()?.iter().any(|part| *part.value != "mlp"),
            "multi_query" => true,
            _ if [KV_HEADS, HEAD_DIM, &["v_head_dim", "kv_lora_rank"]].concat().contains(&key) => {
                false
            }
            _ => has_word(key, SUSPECT) && !has_word(key, HARMLESS),
        };
        if is_refused {
            return Err(field.refuse(UNKNOWN));
        }
    }
    Ok(())
}

/// A type that was not checked against its model may shape its cache with fields of its own.
pub fn unread(fields: &Fields, has_kinds: bool) -> Result<()> {
    if fields.defaults.is_some() {
        return Ok(());
    }
    for (key, field) in fields.unread().filter(|(_, field)| is_set(field.value)) {
        let is_suspect = if has_word(key, RECURRENT) { !has_kinds } else { has_word(key, SUSPECT) };
        if is_suspect && !has_word(key, HARMLESS) {
            return Err(field.refuse(UNKNOWN));
        }
    }
    Ok(())
}
