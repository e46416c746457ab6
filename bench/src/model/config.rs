//! Reads a Hugging Face config.json.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde_json::Value;

use super::attention::Attention;
use super::cache::Cache;
use super::fields::{Field, Fields};
use super::kinds::{self, Kind};
use super::{KvDtype, defaults, indexer, vetting};

/// Where multimodal models keep the language model's fields.
const NESTED: [&str; 4] =
    ["text_config", "llm_config", "language_config", "thinker_config.text_config"];

pub fn parse(text: &str, chosen: Option<KvDtype>) -> Result<Cache> {
    let value: Value = serde_json::from_str(&without_infinities(text)).context("it is not JSON")?;
    ensure!(value.is_object(), "it must be a JSON object");
    let top = Field { name: String::new(), value: &value };
    let top_type = model_type(&top)?.unwrap_or_default();
    let top_defaults = defaults::of(top_type);
    let outer = Fields::new(top.clone(), top_type, top_defaults.as_ref());
    vetting::features(&outer)?;
    let Some(nested) = NESTED.iter().find_map(|name| top.member(name)) else {
        return cache(&outer, true, || dtype(chosen, &[&top]));
    };

    let nested = nested.object()?;
    let (named, implied) = (model_type(&nested)?, format!("{top_type}_text"));
    let defaults = defaults::of(named.unwrap_or(&implied));
    let fields = Fields::new(nested.clone(), named.unwrap_or(&implied), defaults.as_ref());
    vetting::features(&fields)?;
    // Otherwise the outer type picks the text model's class, and with it the defaults.
    let may_derive = named.is_some() || defaults.is_some() || top_type.is_empty();
    cache(&fields, may_derive, || dtype(chosen, &[&nested, &top]))
}

fn model_type<'a>(config: &Field<'a>) -> Result<Option<&'a str>> {
    let Some(field) = config.member("model_type") else { return Ok(None) };
    let name = field.value.as_str().ok_or_else(|| field.refuse("but must be a string"))?;
    Ok(Some(name).filter(|name| !name.is_empty()))
}

fn cache(fields: &Fields, may_derive: bool, dtype: impl Fn() -> Result<KvDtype>) -> Result<Cache> {
    let kinds = kinds::read(fields)?;
    let count = kinds.layers.len();
    let attention = Attention::new(fields, count, may_derive)?;
    let sharing = kinds::sharing(fields, count)?;
    let mut records = BTreeMap::new();
    let (mut without, mut shared, mut sliding) = (0, 0, 0);
    for (layer, (&kind, is_shared)) in kinds.layers.iter().zip(sharing).enumerate() {
        match if kind == Kind::NoKv { None } else { attention.record(layer, kind)? } {
            None => without += 1,
            Some(_) if is_shared => shared += 1,
            Some(record) => {
                *records.entry(record).or_default() += 1;
                sliding += usize::from(kind == Kind::Sliding);
            }
        }
    }
    if records.is_empty() {
        let source = kinds.source.unwrap_or_else(|| fields.path("block_configs"));
        bail!("`{source}` gives no layer a KV cache of its own");
    }
    for record in indexer::records(fields, &kinds.layers)? {
        *records.entry(record).or_default() += 1;
    }
    vetting::unread(fields, kinds.source.is_some())?;

    let tallies = [
        (without, "no KV"),
        (shared, "another layer's KV"),
        (sliding, "a window, but every token is counted"),
    ];
    let note = |(layers, what)| {
        let verb = if layers == 1 { "has" } else { "have" };
        (layers > 0).then(|| format!("{layers} of {count} layers {verb} {what}"))
    };
    let notes = tallies.into_iter().filter_map(note).chain(fields.assumptions()).collect();
    Ok(Cache { records, dtype: dtype()?, notes })
}

fn dtype(chosen: Option<KvDtype>, configs: &[&Field]) -> Result<KvDtype> {
    let saved = |config: &&Field<'_>| {
        let field = config.member("dtype").or_else(|| config.member("torch_dtype"))?;
        let name = field.value.as_str().unwrap_or_default().trim_start_matches("torch.");
        let refuse = |_| field.refuse("which is no cache's type; pass --kv-dtype");
        Some(KvDtype::from_str(name, true).map_err(refuse))
    };
    let dtype = chosen.map(Ok).or_else(|| configs.iter().find_map(saved));
    dtype.context("`dtype` and `torch_dtype` are missing; pass --kv-dtype")?
}

/// Python writes these, though JSON has no such numbers. No field that is read can hold one.
fn without_infinities(text: &str) -> String {
    ["-Infinity", "Infinity", "NaN"]
        .iter()
        .fold(text.into(), |text, word| text.replace(&format!(" {word}"), " null"))
}
