//! What one attention layer keeps, given the settings that are its own.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::cache::Record;
use super::fields::{Field, Fields, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Names};
use super::kinds::{Kind, for_each_layer};

/// Fields that a sliding layer takes in place of the usual ones.
const SLIDING: [(&str, &str); 6] = [
    ("num_attention_heads", "swa_num_attention_heads"),
    ("num_key_value_heads", "swa_num_key_value_heads"),
    ("head_dim", "swa_head_dim"),
    ("v_head_dim", "swa_v_head_dim"),
    ("kv_lora_rank", "swa_kv_lora_rank"),
    ("qk_rope_head_dim", "swa_qk_rope_head_dim"),
];

pub struct Attention<'a> {
    fields: &'a Fields<'a>,
    count: usize,
    /// `per_layer_config`, by layer.
    overrides: BTreeMap<usize, Field<'a>>,
    /// The `block_configs` of models found by architecture search.
    blocks: Vec<Field<'a>>,
    /// False where an absent field may have a default that is not known.
    may_derive: bool,
}

impl<'a> Attention<'a> {
    pub fn new(fields: &'a Fields<'a>, count: usize, may_derive: bool) -> Result<Self> {
        let mut overrides = BTreeMap::new();
        if let Some(field) = fields.find(&["per_layer_config"]) {
            for (key, settings) in field.object()?.members() {
                let layer = key.parse().ok().filter(|&layer| layer < count).with_context(|| {
                    format!("`{}` must name a layer from 0 to {}", settings.name, count - 1)
                })?;
                super::vetting::layer(&settings)?;
                overrides.insert(layer, settings.object()?);
            }
        }
        let blocks = match fields.find(&["block_configs"]) {
            Some(field) => for_each_layer(fields, &field, field.items()?, count)?,
            None => Vec::new(),
        };
        Ok(Self { fields, count, overrides, blocks, may_derive })
    }

    /// None if the layer's attention was taken out.
    pub fn record(&self, index: usize, kind: Kind) -> Result<Option<Record>> {
        let layer = Layer { all: self, fields: self.fields, index, kind };
        let is_on = |field: Option<Field>| field.map_or(Ok(false), |field| field.flag());
        for name in ["attention.no_op", "attention.replace_with_linear"] {
            if is_on(self.blocks.get(index).and_then(|block| block.member(name)))? {
                return Ok(None);
            }
        }
        layer.record().map(Some)
    }
}

struct Layer<'a> {
    all: &'a Attention<'a>,
    fields: &'a Fields<'a>,
    index: usize,
    kind: Kind,
}

impl<'a> Layer<'a> {
    /// A setting for every layer of this kind. Some classes now save these as `per_layer_config`.
    fn of_kind(&self, names: Names) -> Option<Field<'a>> {
        let fields = self.fields;
        if self.kind == Kind::Sliding {
            let other = fields.find(&["attention_other_setting"]);
            let other = other.filter(|other| other.value["attention_type"] == "sliding_attention");
            if let Some(field) = names.iter().find_map(|name| other.as_ref()?.member(name)) {
                return Some(field);
            }
        }
        let is_replaced =
            ["gemma4", "dots3"].iter().any(|name| fields.model_type.starts_with(name));
        let name = match self.kind {
            _ if is_replaced && fields.has("per_layer_config") => return None,
            Kind::Sliding => SLIDING.iter().find(|(usual, _)| names.contains(usual))?.1,
            _ if names == HEAD_DIM => "global_head_dim",
            _ if names == KV_HEADS && fields.file.value["attention_k_eq_v"] == true => {
                "num_global_key_value_heads"
            }
            _ => return None,
        };
        fields.find(&[name])
    }

    fn find(&self, names: Names) -> Result<Option<Field<'a>>> {
        self.fields.accept(names);
        let own = self.all.overrides.get(&self.index);
        let own = own.and_then(|own| names.iter().find_map(|name| own.member(name)));
        let Some(field) = own.or_else(|| self.of_kind(names)).or_else(|| self.fields.find(names))
        else {
            return Ok(None);
        };
        let Some(list) = field.value.as_array() else { return Ok(Some(field)) };
        for_each_layer(self.fields, &field, vec![(); list.len()], self.all.count)?;
        Ok(Some(field.item(self.index)))
    }

    fn size(&self, names: Names) -> Result<Option<usize>> {
        self.find(names)?.map(|field| field.size()).transpose()
    }

    fn require(&self, names: Names) -> Result<Field<'a>> {
        self.find(names)?.with_context(|| format!("`{}` is missing", self.fields.path(names[0])))
    }

    fn derive(&self, name: &'static str, rule: &str) -> Result<()> {
        if !self.all.may_derive && !self.fields.has(name) {
            let [name, model_type] = [name, "model_type"].map(|name| self.fields.path(name));
            bail!("`{name}` is missing, and so is `{model_type}`, which would give its default");
        }
        self.fields.assume(name, rule.into());
        Ok(())
    }

    fn heads(&self) -> Result<usize> {
        let fields = self.fields;
        if let Some(block) = self.all.blocks.get(self.index) {
            fields.accept(KV_HEADS);
            let name = "attention.n_heads_in_group";
            let group = block
                .member(name)
                .with_context(|| format!("`{}.{name}` is missing", block.name))?;
            let heads = self.require(HEADS)?.size()?;
            if !heads.is_multiple_of(group.size()?) {
                return Err(group.refuse(format!("but must divide the {heads} heads")));
            }
            return Ok(heads / group.size()?);
        }
        let is_multi_query = fields.flag("multi_query")? == Some(true)
            && fields.flag("new_decoder_architecture")? != Some(true)
            || fields.file.value["attn_config"]["attn_type"] == "multiquery_attention";
        if is_multi_query {
            fields.accept(KV_HEADS);
            return Ok(1);
        }
        // ChatGLM saves a number of groups even when it has none.
        let is_grouped = fields.flag("multi_query_attention")? != Some(false);
        let Some(heads) = self.size(KV_HEADS)?.filter(|_| is_grouped) else {
            self.derive("num_key_value_heads", "the number of query heads")?;
            return self.require(HEADS)?.size();
        };
        let is_doubled = fields.model_type == "mimo_v2_flash"
            && self.kind == Kind::Sliding
            && self.of_kind(KV_HEADS).is_none();
        Ok(heads << usize::from(is_doubled))
    }

    fn key(&self) -> Result<usize> {
        // Zamba attends over the hidden state joined to the embedding, and `kv_channels` is unused.
        let is_zamba = self.fields.model_type.starts_with("zamba");
        if let Some(dim) = self.size(if is_zamba { &HEAD_DIM[..2] } else { HEAD_DIM })? {
            return Ok(dim);
        }
        let twice = if is_zamba { "twice " } else { "" };
        self.derive("head_dim", &format!("{twice}the hidden size over the query heads"))?;
        let hidden = self.require(HIDDEN)?.size()? << usize::from(is_zamba);
        let heads = self.require(HEADS)?.size()?;
        ensure!(
            hidden.is_multiple_of(heads),
            "`{}` is missing, and {heads} heads do not divide a hidden size of {hidden}",
            self.fields.path("head_dim")
        );
        Ok(hidden / heads)
    }

    /// The elements of MLA's latent that carry the position.
    fn rope(&self) -> Result<usize> {
        let fields = self.fields;
        if fields.model_type == "mistral_large4_text" {
            // Its layers with no RoPE keep none of them.
            let has_rope = match self.find(&["no_rope_layers"])? {
                Some(flag) => flag.between(0, 1)? == 1,
                None => {
                    let period = fields.require(&["no_rope_layer_interval"])?.size()?;
                    !(self.index + 1).is_multiple_of(period)
                }
            };
            if !has_rope {
                return Ok(0);
            }
        }
        let own = "swa_qk_rope_head_dim";
        let is_resized = fields.has("swa_head_dim") || fields.has("swa_qk_nope_head_dim");
        if self.kind == Kind::Sliding && is_resized && !fields.has(own) {
            bail!("`{}` is missing", fields.path(own));
        }
        self.require(&["qk_rope_head_dim"])?.size_or_zero()
    }

    fn record(&self) -> Result<Record> {
        let (rank, use_mla) = (self.find(&["kv_lora_rank"])?, self.fields.flag("use_mla")?);
        // With MLA, the fields of heads do not describe the cache, and without it, the reverse.
        if use_mla.unwrap_or(rank.is_some()) {
            self.fields.accept(&[KV_HEADS, HEAD_DIM, &["v_head_dim"]].concat());
            let rank = self.require(&["kv_lora_rank"])?.size()?;
            return Ok(Record::Latent(rank + self.rope()?));
        }
        let (heads, key) = (self.heads()?, self.key()?);
        let value = self.find(&["v_head_dim"])?.filter(|_| use_mla.is_none());
        Ok(Record::Heads { heads, key, value: value.map_or(Ok(key), |value| value.size())? })
    }
}
