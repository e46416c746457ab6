//! `--model`, `--tp` and `--kv-dtype`: the shape of one rank's KV cache.

mod attention;
mod cache;
mod config;
mod defaults;
mod fields;
mod indexer;
mod kinds;
#[cfg(test)]
mod tests;
mod vetting;

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

pub use cache::Pool;
use cache::{Cache, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KvDtype {
    #[value(aliases = ["float16", "fp16", "half"])]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2"])]
    Fp8,
    #[value(aliases = ["float32", "fp32"])]
    F32,
}

const fn heads(heads: usize, dim: usize) -> Record {
    Record::Heads { heads, key: dim, value: dim }
}

const PRESETS: [(&str, usize, Record); 7] = [
    ("llama-3.1-8b", 32, heads(8, 128)),
    ("llama-3.1-70b", 80, heads(8, 128)),
    ("deepseek-v3", 61, Record::Latent(512 + 64)),
    ("qwen2.5-7b", 28, heads(4, 128)),
    ("qwen2.5-72b", 80, heads(8, 128)),
    ("qwen3-8b", 36, heads(8, 128)),
    ("qwen3-32b", 64, heads(8, 128)),
];

fn preset_names() -> String {
    PRESETS.map(|(name, ..)| name).join(", ")
}

#[derive(clap::Args)]
#[group(id = "model-flags")]
pub struct Arguments {
    #[arg(long, default_value = "llama-3.1-70b", help = format!("The path of a Hugging Face config.json or its folder, or one of: {}", preset_names()))]
    model: String,
    /// The tensor-parallel size. One rank's cache is measured.
    #[arg(long, default_value = "1")]
    tp: NonZeroUsize,
    /// The cache's type [default: the model's].
    #[arg(long)]
    kv_dtype: Option<KvDtype>,
}

pub struct Model {
    /// One for each shape of layer, the largest first. There is at least one.
    pub pools: Vec<Pool>,
    pub description: String,
}

impl Arguments {
    fn cache(&self) -> Result<Cache> {
        if let Some(&(_, layers, record)) =
            PRESETS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&self.model))
        {
            return Ok(Cache {
                records: [(record, layers)].into(),
                notes: Vec::new(),
                dtype: self.kv_dtype.unwrap_or(KvDtype::Bf16),
            });
        }
        let path = Path::new(&self.model);
        ensure!(
            path.exists(),
            "the model `{}` is no file, and none of {}",
            self.model,
            preset_names()
        );
        let path = if path.is_dir() { path.join("config.json") } else { path.into() };
        config::parse(&crate::input::read_text(&path)?, self.kv_dtype)
            .with_context(|| format!("in {}", path.display()))
    }

    pub fn resolve(&self) -> Result<Model> {
        let cache = self.cache()?;
        let pools = cache.pools(self.tp.get())?;
        let contents = Vec::from_iter(pools.iter().map(|pool| pool.description.as_str()));
        let bytes: usize = pools.iter().map(Pool::token_bytes).sum();
        let mut description = format!(
            "{} at TP {}: {}; {bytes} bytes for a token",
            self.model,
            self.tp,
            contents.join("; ")
        );
        if !cache.notes.is_empty() {
            description += &format!(" ({})", cache.notes.join("; "));
        }
        Ok(Model { pools, description })
    }
}
