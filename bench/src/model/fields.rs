//! Looks up a config's fields: a layer's own, then the file's, then its model type's defaults.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Error, Result, anyhow};
use serde_json::Value;

use super::defaults::Defaults;

/// Keeps every product of fields within 64 bits.
const MAX_FIELD: usize = 1 << 17;

/// A field's spellings. The first that a config has is read.
pub type Names = &'static [&'static str];
pub const LAYERS: Names =
    &["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers", "layers"];
pub const HIDDEN: Names = &["hidden_size", "n_embed", "n_embd", "d_model", "embed_dim"];
pub const HEADS: Names =
    &["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"];
pub const KV_HEADS: Names = &[
    "num_key_value_heads_per_layer",
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
    "n_head_kv",
    "attn_config.kv_n_heads",
    "multi_query_group_num",
    "num_attention_groups",
    "num_query_groups",
];
pub const HEAD_DIM: Names = &["head_dim", "attention_head_dim", "kv_channels", "dim_head"];

/// A value that is not null, and its path in the file.
#[derive(Clone)]
pub struct Field<'a> {
    pub name: String,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn refuse(&self, reason: impl std::fmt::Display) -> Error {
        let value = self.value.to_string();
        let more = if value.chars().count() > 40 { "..." } else { "" };
        anyhow!("`{}` is {value:.40}{more}, {reason}", self.name)
    }

    pub fn between(&self, min: usize, max: usize) -> Result<usize> {
        let is_valid = |n: &f64| n.fract() == 0.0 && (min as f64..=max as f64).contains(n);
        let number = self.value.as_f64().filter(is_valid).map(|number| number as usize);
        number.ok_or_else(|| self.refuse(format!("but must be a whole number from {min} to {max}")))
    }

    pub fn size(&self) -> Result<usize> {
        self.between(1, MAX_FIELD)
    }

    pub fn size_or_zero(&self) -> Result<usize> {
        self.between(0, MAX_FIELD)
    }

    pub fn flag(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.refuse("but must be true or false"))
    }

    pub fn object(self) -> Result<Self> {
        if self.value.is_object() { Ok(self) } else { Err(self.refuse("but must be an object")) }
    }

    /// A member that is there, even if it is null. `path` may have dots.
    fn entry(&self, path: &str) -> Option<Self> {
        let value = path.split('.').try_fold(self.value, |value, key| value.get(key))?;
        let dot = if self.name.is_empty() { "" } else { "." };
        Some(Self { name: format!("{}{dot}{path}", self.name), value })
    }

    pub fn member(&self, path: &str) -> Option<Self> {
        self.entry(path).filter(|field| !field.value.is_null())
    }

    pub fn members(&self) -> impl Iterator<Item = (&'a str, Self)> {
        let keys = self.value.as_object().into_iter().flat_map(|object| object.keys());
        keys.filter_map(|key| Some((key.as_str(), self.member(key)?)))
    }

    pub fn item(&self, index: usize) -> Self {
        Self { name: format!("{}[{index}]", self.name), value: &self.value[index] }
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        let items = self.value.as_array().ok_or_else(|| self.refuse("but must be a list"))?;
        Ok((0..items.len()).map(|index| self.item(index)).collect())
    }
}

pub struct Fields<'a> {
    pub file: Field<'a>,
    /// Empty if the file names none.
    pub model_type: &'a str,
    pub defaults: Option<&'a Defaults>,
    /// The file's keys that were looked for, so that the rest can be vetted.
    asked: RefCell<BTreeSet<String>>,
    /// What was taken for each field that the file lacks.
    assumed: RefCell<BTreeMap<&'static str, String>>,
}

impl<'a> Fields<'a> {
    pub fn new(file: Field<'a>, model_type: &'a str, defaults: Option<&'a Defaults>) -> Self {
        Self { file, model_type, defaults, asked: RefCell::default(), assumed: RefCell::default() }
    }

    /// A null in the file hides the default, as it does in transformers.
    pub fn find(&self, names: &[&'static str]) -> Option<Field<'a>> {
        self.accept(names);
        let saved = Vec::from_iter(names.iter().filter_map(|name| self.file.entry(name)));
        if !saved.is_empty() {
            return saved.into_iter().find(|field| !field.value.is_null());
        }
        let defaults = &self.defaults?.fields;
        let (name, value) = names.iter().find_map(|&name| Some((name, defaults.get(name)?)))?;
        self.assume(name, format!("{value}, the default of {}", self.model_type));
        Some(Field { name: self.path(name), value })
    }

    pub fn require(&self, names: &[&'static str]) -> Result<Field<'a>> {
        self.find(names).with_context(|| format!("`{}` is missing", self.path(names[0])))
    }

    pub fn flag(&self, name: &'static str) -> Result<Option<bool>> {
        self.find(&[name]).map(|field| field.flag()).transpose()
    }

    /// Whether the file has this key, even as null.
    pub fn has(&self, name: &str) -> bool {
        self.file.entry(name).is_some()
    }

    pub fn path(&self, name: &str) -> String {
        if self.file.name.is_empty() { name.into() } else { format!("{}.{name}", self.file.name) }
    }

    /// Marks fields as understood.
    pub fn accept(&self, names: &[&str]) {
        let keys = names.iter().filter_map(|name| name.split('.').next());
        self.asked.borrow_mut().extend(keys.filter(|key| self.has(key)).map(String::from));
    }

    pub fn unread(&self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        self.file.members().filter(|(key, _)| !self.asked.borrow().contains(*key))
    }

    pub fn assume(&self, name: &'static str, taken: String) {
        self.assumed.borrow_mut().entry(name).or_insert(taken);
    }

    pub fn assumptions(&self) -> Vec<String> {
        let assumed = self.assumed.borrow();
        let sentence = |(name, taken): (&&str, _)| format!("`{name}` is taken as {taken}");
        assumed.iter().map(sentence).collect()
    }
}
