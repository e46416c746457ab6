//! Reads a Hugging Face config.json.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::Value;

use super::{Architecture, KvDtype, Record};

/// Keeps every product of fields within 64 bits.
const MAX_FIELD: u64 = 1 << 17;
/// Where multimodal models keep the language model's fields.
const NESTED: [&str; 3] = ["text_config", "llm_config", "language_config"];

struct Fields<'a> {
    values: &'a Value,
    prefix: String,
}

impl<'a> Fields<'a> {
    /// The first of `names` that is there. Null counts as absent.
    fn find(&self, names: &[&str]) -> Option<(String, &'a Value)> {
        let found = names.iter().find(|&&name| !self.values[name].is_null())?;
        Some((format!("{}{found}", self.prefix), &self.values[*found]))
    }

    fn optional(&self, names: &[&str]) -> Result<Option<usize>> {
        let Some((name, value)) = self.find(names) else { return Ok(None) };
        match value
            .as_f64()
            .filter(|number| number.fract() == 0.0 && (1.0..=MAX_FIELD as f64).contains(number))
        {
            Some(number) => Ok(Some(number as usize)),
            None => bail!(
                "`{name}` is {value:.40}, but must be a whole number from 1 to {MAX_FIELD}",
                value = value.to_string()
            ),
        }
    }

    fn required(&self, names: &[&str]) -> Result<usize> {
        self.optional(names)?.with_context(|| format!("`{}{}` is missing", self.prefix, names[0]))
    }

    fn record(&self) -> Result<Record> {
        // These models also have the usual fields, which do not describe their cache.
        if let Some(rank) = self.optional(&["kv_lora_rank"])? {
            return Ok(Record::Latent(rank + self.required(&["qk_rope_head_dim"])?));
        }
        let query_heads = || self.required(&["num_attention_heads", "n_head"]);
        let is_multi_query =
            self.values["multi_query"] == true && self.values["new_decoder_architecture"] != true;
        let heads = match self.optional(&[
            "num_key_value_heads",
            "num_kv_heads",
            "multi_query_group_num",
        ])? {
            _ if is_multi_query => 1,
            Some(heads) => heads,
            None => query_heads()?,
        };
        let dim = match self.optional(&["head_dim", "kv_channels"])? {
            Some(dim) => dim,
            None => {
                let (hidden, query_heads) =
                    (self.required(&["hidden_size", "n_embd"])?, query_heads()?);
                ensure!(
                    hidden.is_multiple_of(query_heads),
                    "`{}head_dim` is missing, and {query_heads} heads do not divide a hidden size of {hidden}",
                    self.prefix
                );
                hidden / query_heads
            }
        };
        Ok(Record::Heads { heads, dim })
    }
}

pub fn parse(text: &str, chosen: Option<KvDtype>) -> Result<Architecture> {
    let values: Value =
        serde_json::from_str(&without_infinities(text)).context("it is not JSON")?;
    ensure!(values.is_object(), "it must be a JSON object");
    let top = Fields { values: &values, prefix: String::new() };
    let nested = top.find(&NESTED).map(|(name, values)| Fields { values, prefix: name + "." });
    let fields = nested.as_ref().unwrap_or(&top);
    let (layers, record) =
        (fields.required(&["num_hidden_layers", "n_layer", "num_layers"])?, fields.record()?);
    let dtype = match (
        chosen,
        [fields, &top].iter().find_map(|fields| fields.find(&["dtype", "torch_dtype"])),
    ) {
        (Some(dtype), _) => dtype,
        (None, None) => bail!("`dtype` and `torch_dtype` are missing; pass --kv-dtype"),
        (None, Some((name, value))) => {
            KvDtype::from_str(value.as_str().unwrap_or_default().trim_start_matches("torch."), true)
                .map_err(|_| {
                    anyhow!(
                        "`{name}` is {:.40}, which is no cache's type; pass --kv-dtype",
                        value.to_string()
                    )
                })?
        }
    };
    Ok(Architecture { layers, record, dtype })
}

/// Python writes these, though JSON has no such numbers. No field that is read can hold one.
fn without_infinities(text: &str) -> String {
    ["-Infinity", "Infinity", "NaN"]
        .iter()
        .fold(text.into(), |text, word| text.replace(&format!(" {word}"), " null"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: &str = r#""num_hidden_layers": 4, "num_attention_heads": 16, "hidden_size": 1024"#;

    fn parsed(fields: &str) -> Result<Architecture> {
        parse(&format!("{{{}}}", fields.replace("BASE", BASE)), None)
    }

    #[test]
    fn configs_as_they_are_saved() {
        let heads = |heads, dim| Record::Heads { heads, dim };
        for (fields, record, dtype) in [
            (r#"BASE, "torch_dtype": "float16""#, heads(16, 64), KvDtype::F16),
            (
                r#"BASE, "head_dim": null, "num_key_value_heads": null, "dtype": "bfloat16""#,
                heads(16, 64),
                KvDtype::Bf16,
            ),
            (
                r#"BASE, "head_dim": 128, "num_key_value_heads": 2, "dtype": null, "torch_dtype": "float32""#,
                heads(2, 128),
                KvDtype::F32,
            ),
            (
                r#""hidden_size": 9, "dtype": "bfloat16", "text_config": {BASE, "limit": [0.0, Infinity]}"#,
                heads(16, 64),
                KvDtype::Bf16,
            ),
            (
                r#""dtype": "float32", "text_config": {BASE, "dtype": "float16"}"#,
                heads(16, 64),
                KvDtype::F16,
            ),
            (
                r#"BASE, "head_dim": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "dtype": "bfloat16""#,
                Record::Latent(576),
                KvDtype::Bf16,
            ),
            (
                r#""n_layer": 4, "n_head": 12, "n_embd": 768, "multi_query": true, "dtype": "float16""#,
                heads(1, 64),
                KvDtype::F16,
            ),
        ] {
            assert_eq!(
                parsed(fields).unwrap(),
                Architecture { layers: 4, record, dtype },
                "{fields}"
            );
        }
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        for (fields, complaint) in [
            (r#""text_config": {}"#, "`text_config.num_hidden_layers` is missing"),
            (r#""num_hidden_layers": 4, "num_attention_heads": 16"#, "`hidden_size` is missing"),
            (r#"BASE, "kv_lora_rank": 512"#, "`qk_rope_head_dim` is missing"),
            (r#"BASE, "head_dim": "128""#, r#"`head_dim` is "128", but must be a whole number"#),
            (r#"BASE, "num_key_value_heads": 0"#, "`num_key_value_heads` is 0"),
            (r#""n_layer": 4, "n_head": 7, "n_embd": 100"#, "7 heads do not divide"),
            ("BASE", "`torch_dtype` are missing; pass --kv-dtype"),
            (r#"BASE, "dtype": "int4""#, r#"`dtype` is "int4""#),
            ("BASE,", "it is not JSON"),
        ] {
            let message = parsed(fields).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
