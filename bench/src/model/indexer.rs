//! The keys that the indexer of sparse attention keeps beside a layer's K and V.

use anyhow::{Result, bail};

use super::cache::Record;
use super::fields::{Field, Fields};
use super::kinds::{Kind, for_each_layer};

const DIM: [&str; 3] =
    ["sparse_attention_config.sparse_index_dim", "index_head_dim", "indexer_head_dim"];

/// Whether each layer runs an indexer of its own, or reuses an earlier layer's picks.
fn owners(fields: &Fields, count: usize) -> Result<Vec<bool>> {
    if let Some(field) = fields.find(&["indexer_types", "index_topk_pattern"]) {
        let is_own = |word: &str| match word {
            "full" | "F" => Ok(true),
            "shared" | "S" => Ok(false),
            _ => Err(field.refuse("but each entry must be full (F) or shared (S)")),
        };
        let word = |item: &Field| is_own(item.value.as_str().unwrap_or_default());
        let entries: Result<_> = match field.value.as_str() {
            Some(pattern) => pattern.chars().map(|letter| is_own(&letter.to_string())).collect(),
            None => field.items()?.iter().map(word).collect(),
        };
        return for_each_layer(fields, &field, entries?, count);
    }
    let number = |name, usual| fields.find(&[name]).map_or(Ok(usual), |n| n.size_or_zero());
    let (period, offset) = (number("index_topk_freq", 1)?, number("index_skip_topk_offset", 2)?);
    let is_own = |layer: usize| (layer + 1).saturating_sub(offset).is_multiple_of(period.max(1));
    Ok((0..count).map(is_own).collect())
}

/// A record for each layer that keeps indexer keys.
pub fn records(fields: &Fields, kinds: &[Kind]) -> Result<Vec<Record>> {
    let use_dsa = fields.flag("use_dsa")?;
    // Most sparse models call their layers full attention, but these have both kinds.
    let is_full_indexed = match fields.model_type {
        "minimax_m3_vl_text" => false,
        "dots3_note_text" => use_dsa.unwrap_or(!fields.has("per_layer_config")),
        _ => !fields.has("sparse_attention_config"),
    };
    let Some(dim) = fields.find(&DIM) else {
        if kinds.contains(&Kind::Indexed) || fields.file.member("index_topk").is_some() {
            bail!("`{}` is missing, though layers have an indexer", fields.path(DIM[1]));
        }
        return Ok(Vec::new());
    };
    let mut elements = dim.size()?;
    if let Some(pool) = fields.find(&["indexer_compress_ratio", "index_kpool"]) {
        // One key stands for this many tokens.
        if !elements.is_multiple_of(pool.size()?) {
            return Err(pool.refuse(format!("but must divide the key's {elements} elements")));
        }
        elements /= pool.size()?;
    }
    if let Some(heads) = fields.find(&["indexer_kv_heads"]) {
        heads.between(1, 1)?;
    }
    let keeps = |&(&kind, is_own): &(&Kind, bool)| {
        let is_indexed = kind == Kind::Indexed || kind == Kind::Full && is_full_indexed;
        is_indexed && is_own && use_dsa != Some(false)
    };
    let layers = kinds.iter().zip(owners(fields, kinds.len())?).filter(keeps);
    Ok(layers.map(|_| Record::Indexer(elements)).collect())
}
