//! What a model keeps for each token, and the pools that hold one rank's share of it.

use std::collections::BTreeMap;

use anyhow::Result;
use kvferry::Shape;

use super::KvDtype;
use crate::workload::label;

/// What a layer keeps for each token, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Record {
    /// A key and a value for each head.
    Heads { heads: usize, key: usize, value: usize },
    /// MLA's latent, which every rank holds whole.
    Latent(usize),
    /// An indexer's key, which every rank holds whole.
    Indexer(usize),
}

pub struct Cache {
    /// How many layers keep each record.
    pub records: BTreeMap<Record, usize>,
    pub dtype: KvDtype,
    /// What was left out or assumed.
    pub notes: Vec<String>,
}

/// Layers of one shape.
pub struct Pool {
    /// One block of one token.
    pub shape: Shape,
    pub description: String,
}

impl Pool {
    pub fn token_bytes(&self) -> usize {
        let Shape { layers, kv, heads, dim, element_bytes, .. } = self.shape;
        layers * kv * heads * dim * element_bytes
    }
}

impl Cache {
    /// The largest comes first.
    pub fn pools(&self, ranks: usize) -> Result<Vec<Pool>> {
        let element_bytes = [2, 2, 1, 4][self.dtype as usize];
        let mut pools = Vec::new();
        for (&record, &layers) in &self.records {
            let (kv, heads, dim, contents) = match record {
                Record::Heads { heads, key, value } => {
                    let heads = kvferry::heads_of_rank(heads, ranks, 0)?.len();
                    if key == value {
                        (2, heads, key, format!("K and V of {heads} x {key}"))
                    } else {
                        // A pool has one head size, so each V lies behind its K.
                        let contents =
                            format!("K of {heads} x {key} joined to V of {heads} x {value}");
                        (1, heads, key + value, contents)
                    }
                }
                Record::Latent(dim) => (1, 1, dim, format!("an MLA record of {dim}")),
                Record::Indexer(dim) => (1, 1, dim, format!("an indexer record of {dim}")),
            };
            let each = if layers == 1 { "layer" } else { "layers, each" };
            pools.push(Pool {
                shape: Shape { blocks: 1, layers, kv, tokens: 1, heads, dim, element_bytes },
                description: format!("{layers} {each} with {contents} in {}", label(self.dtype)),
            });
        }
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.token_bytes()));
        Ok(pools)
    }
}
