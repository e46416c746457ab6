//! `--model`, `--tp` and `--kv-dtype`: the shape of one rank's KV cache.

mod config;

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kvferry::Shape;

use crate::workload::label;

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

/// What a layer keeps for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Record {
    /// A key and a value for each head.
    Heads { heads: usize, dim: usize },
    /// MLA's elements, which every rank holds whole.
    Latent(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Architecture {
    layers: usize,
    record: Record,
    dtype: KvDtype,
}

const PRESETS: [(&str, usize, Record); 7] = [
    ("llama-3.1-8b", 32, Record::Heads { heads: 8, dim: 128 }),
    ("llama-3.1-70b", 80, Record::Heads { heads: 8, dim: 128 }),
    ("deepseek-v3", 61, Record::Latent(512 + 64)),
    ("qwen2.5-7b", 28, Record::Heads { heads: 4, dim: 128 }),
    ("qwen2.5-72b", 80, Record::Heads { heads: 8, dim: 128 }),
    ("qwen3-8b", 36, Record::Heads { heads: 8, dim: 128 }),
    ("qwen3-32b", 64, Record::Heads { heads: 8, dim: 128 }),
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
    /// One block of one token.
    pub shape: Shape,
    pub description: String,
}

impl Arguments {
    fn architecture(&self) -> Result<Architecture> {
        if let Some(&(_, layers, record)) =
            PRESETS.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&self.model))
        {
            return Ok(Architecture {
                layers,
                record,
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
        let Architecture { layers, record, dtype } = self.architecture()?;
        let (kv, heads, dim) = match record {
            Record::Heads { heads, dim } => {
                (2, kvferry::heads_of_rank(heads, self.tp.get(), 0)?.len(), dim)
            }
            Record::Latent(elements) => (1, 1, elements),
        };
        let element_bytes = [2, 2, 1, 4][dtype as usize];
        let contents = if kv == 2 {
            format!("K and V of {heads} x {dim}")
        } else {
            format!("an MLA record of {dim}")
        };
        let bytes = layers * kv * heads * dim * element_bytes;
        Ok(Model {
            shape: Shape { blocks: 1, layers, kv, tokens: 1, heads, dim, element_bytes },
            description: format!(
                "{} at TP {}: {layers} layers, each with {contents} in {}; {bytes} bytes for a token",
                self.model,
                self.tp,
                label(dtype)
            ),
        })
    }
}
