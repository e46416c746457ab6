//! Which layers attend, in each of the ways that configs say it.

use anyhow::{Result, bail};

use super::fields::{Field, Fields, LAYERS};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Full,
    Sliding,
    /// Sparse attention, whose tokens an indexer picks.
    Indexed,
    /// Recurrent, convolutional or feed-forward: nothing grows with the tokens.
    NoKv,
}
use Kind::{Full, Indexed, NoKv, Sliding};

pub struct Kinds {
    pub layers: Vec<Kind>,
    /// The field that gave them. With none, every layer attends.
    pub source: Option<String>,
}

const LISTS: [&str; 2] = ["layer_types", "layers_block_type"];
const NEMOTRON_PATTERN: &str = "hybrid_override_pattern";

/// Lists with a 0 or a 1 for each layer, and what each means.
const FLAGS: [(&str, [Kind; 2]); 3] = [
    ("attn_type_list", [NoKv, Full]),
    ("hybrid_layer_pattern", [Full, Sliding]),
    ("sparse_attention_config.sparse_attention_freq", [Full, Indexed]),
];

/// Lists of layers: the first layer's number, and the kinds of the unlisted and the listed.
const INDICES: [(&str, usize, [Kind; 2]); 5] = [
    ("linear_attn_config.full_attn_layers", 1, [NoKv, Full]),
    ("attn_layer_indices", 0, [NoKv, Full]),
    ("full_attn_idxs", 0, [NoKv, Full]),
    ("hybrid_layer_ids", 0, [NoKv, Full]),
    ("local_layer_ids", 0, [Full, Sliding]),
];

fn named(field: &Field) -> Result<Kind> {
    Ok(match field.value.as_str().unwrap_or_default() {
        "full_attention" | "attention" | "hybrid" => Full,
        "sliding_attention" | "chunked_attention" | "hybrid_sliding" => Sliding,
        "indexed_attention"
        | "deepseek_sparse_attention"
        | "qwen_sparse_attention"
        | "minimax_m3_sparse" => Indexed,
        "linear_attention" | "mamba" | "recurrent" | "conv" | "moe" | "mlp" => NoKv,
        _ => return Err(field.refuse("a kind of layer whose cache is not known")),
    })
}

fn names(field: &Field) -> Result<Vec<Kind>> {
    field.items()?.iter().map(named).collect()
}

fn nemotron_pattern(field: &Field) -> Result<Vec<Kind>> {
    let kind = |symbol| match symbol {
        '*' => Some(Full),
        'M' | 'E' | '-' => Some(NoKv),
        _ => None,
    };
    let kinds = field.value.as_str().and_then(|pattern| pattern.chars().map(kind).collect());
    kinds.ok_or_else(|| field.refuse("but must be a string of M, E, - and *"))
}

fn default_pattern(pattern: &str, count: usize) -> Vec<Kind> {
    let (first, repeated) = pattern.split_once('|').unwrap_or(("", pattern));
    let kind = |symbol| match symbol {
        'F' => Full,
        'S' => Sliding,
        'I' => Indexed,
        _ => NoKv,
    };
    first.chars().chain(repeated.chars().cycle()).take(count).map(kind).collect()
}

/// Keeps one entry for each layer. Some lists go on to the layers that draft tokens.
pub fn for_each_layer<T>(
    fields: &Fields,
    field: &Field,
    mut entries: Vec<T>,
    count: usize,
) -> Result<Vec<T>> {
    let drafts = fields.file.value["num_nextn_predict_layers"].as_u64().unwrap_or(0);
    if ![Some(0), Some(drafts)].contains(&(entries.len() as u64).checked_sub(count as u64)) {
        bail!("`{}` has {} entries, but there are {count} layers", field.name, entries.len());
    }
    entries.truncate(count);
    Ok(entries)
}

fn count(fields: &Fields) -> Result<usize> {
    if fields.model_type == "nemotron_h" {
        // Its list decides, and `num_hidden_layers` is not saved.
        let list = fields.require(&["layers_block_type", "layer_types", NEMOTRON_PATTERN])?;
        return Ok(match list.value.as_str() {
            Some(pattern) => pattern.len(),
            None => list.items()?.len(),
        });
    }
    let field = fields.require(LAYERS)?;
    if fields.model_type == "hrm_text" && fields.find(&["num_layers_per_stack"]).is_none() {
        // Until its class has saved it, the count is of one stack, not of every pass through one.
        bail!("`{}` is missing", fields.path("num_layers_per_stack"));
    }
    // Each of LongCat's `num_layers` has two attention blocks.
    let is_longcat = fields.model_type.starts_with("longcat")
        || fields.file.value["architectures"][0] == "LongcatFlashForCausalLM";
    let is_doubled = is_longcat && field.name == fields.path("num_layers");
    Ok(field.size()? << usize::from(is_doubled))
}

fn listed<'a>(fields: &Fields<'a>, count: usize) -> Result<Option<(Field<'a>, Vec<Kind>)>> {
    let whole = |field: Field<'a>, kinds| {
        let kinds = for_each_layer(fields, &field, kinds, count)?;
        Ok(Some((field, kinds)))
    };
    if let Some(field) = fields.find(&LISTS) {
        return whole(field.clone(), names(&field)?);
    }
    if let Some(field) = fields.find(&[NEMOTRON_PATTERN]) {
        return whole(field.clone(), nemotron_pattern(&field)?);
    }
    for (name, kinds) in FLAGS {
        let Some(field) = fields.find(&[name]) else { continue };
        let flags = field.items()?.into_iter().map(|flag| Ok(kinds[flag.between(0, 1)?]));
        return whole(field, flags.collect::<Result<_>>()?);
    }
    for (name, first, [unlisted, listed]) in INDICES {
        let Some(field) = fields.find(&[name]) else { continue };
        let mut kinds = vec![unlisted; count];
        for index in field.items()? {
            kinds[index.between(first, first + count - 1)? - first] = listed;
        }
        return Ok(Some((field, kinds)));
    }
    Ok(None)
}

fn periodic<'a>(fields: &Fields<'a>, count: usize) -> Result<Option<(Field<'a>, Vec<Kind>)>> {
    let every = |period: usize, offset: usize| {
        (0..count).map(move |layer| if layer % period == offset { Full } else { NoKv })
    };
    if let Some(field) = fields.find(&["block_types"]) {
        let kinds = Vec::from_iter(names(&field)?.into_iter().cycle().take(count));
        return Ok(Some((field, kinds)));
    }
    if let Some(field) = fields.find(&["full_attention_interval", "layer_group_size"]) {
        let period = field.size()?;
        // Models disagree on whether a last, short group attends.
        let is_group = field.name.ends_with("layer_group_size");
        if is_group && fields.defaults.is_none() && !count.is_multiple_of(period) {
            return Err(field.refuse(format!("but must divide the {count} layers")));
        }
        return Ok(Some((field, every(period, period - 1).collect())));
    }
    let Some(field) = fields.find(&["attn_layer_period"]) else { return Ok(None) };
    let period = field.size()?;
    let offset = fields.require(&["attn_layer_offset"])?.between(0, period - 1)?;
    let first: &[Kind] = if fields.model_type == "zamba" { &[NoKv, NoKv, Full] } else { &[] };
    Ok(Some((field, first.iter().copied().chain(every(period, offset)).take(count).collect())))
}

pub fn read(fields: &Fields) -> Result<Kinds> {
    // A config may say it twice. The first spelling wins, as it does in transformers.
    fields.accept(&[NEMOTRON_PATTERN]);
    fields.accept(&FLAGS.map(|(name, _)| name));
    fields.accept(&INDICES.map(|(name, ..)| name));
    let count = count(fields)?;
    let found = match listed(fields, count)? {
        None if count > 0 => periodic(fields, count)?,
        found => found,
    };
    let pattern = fields.defaults.and_then(|defaults| defaults.pattern.as_ref());
    let (source, mut layers) = match (found, pattern) {
        (Some((field, kinds)), _) => (Some(field.name), kinds),
        (None, Some(pattern))
            if pattern.is_empty() || fields.file.value["use_sliding_window"] == false =>
        {
            bail!("`{}` is missing", fields.path(LISTS[0]))
        }
        (None, Some(pattern)) => {
            fields.assume(LISTS[0], format!("the default of {}", fields.model_type));
            (Some(fields.path(LISTS[0])), default_pattern(pattern, count))
        }
        (None, None) => (None, vec![Full; count]),
    };
    if let Some(source) = source.as_ref().filter(|_| layers.iter().all(|&kind| kind == NoKv)) {
        bail!("`{source}` gives no layer a KV cache");
    }
    if fields.model_type.starts_with("gemma4") {
        // Its class overrules the list.
        layers[count - 1] = Full;
    }
    Ok(Kinds { layers, source })
}

/// Whether each layer reads an earlier layer's K and V, and so keeps none.
pub fn sharing(fields: &Fields, count: usize) -> Result<Vec<bool>> {
    if let Some(field) = fields.find(&["kv_source_layers"]) {
        let sources = for_each_layer(fields, &field, field.items()?, count)?;
        let shares = |(layer, source): (usize, &Field)| Ok(source.between(0, layer)? != layer);
        return sources.iter().enumerate().map(shares).collect();
    }
    let last = fields.find(&["num_kv_shared_layers"]).map(|field| field.between(0, count - 1));
    let owners = count - last.transpose()?.unwrap_or(0);
    Ok((0..count).map(|layer| layer >= owners).collect())
}
