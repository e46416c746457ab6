//! The codecs, for the tour and the report.

use anyhow::Result;
use kvferry::validate::{Harness, Measurement};
use kvferry::{Codec, Options, Shape};

use crate::machine::Machine;
use crate::workload::Direction;

/// Llama 3.1 70B at TP 4.
const BLOCK: Shape =
    Shape { blocks: 1, layers: 80, kv: 2, tokens: 16, heads: 2, dim: 128, element_bytes: 2 };
/// The CPU packs slowly, and a few blocks show its rate.
const MAX_BLOCKS_ON_CPU: usize = 4;

/// Each codec, with a request of `tokens` on its way out and back.
pub fn measure(
    machine: &Machine,
    harness: &Harness,
    tokens: usize,
) -> Result<Vec<(Codec, [Measurement; 2])>> {
    let (direction, blocks) = match machine.has_gpu() {
        true => (Direction::D2h, tokens / BLOCK.tokens),
        false => (Direction::H2h, MAX_BLOCKS_ON_CPU),
    };
    let Shape { layers, kv, tokens, heads, dim, element_bytes, .. } = BLOCK;
    let bytes = (blocks * layers * kv * tokens * heads * dim * element_bytes) as u128;
    let [own, host] = direction.places(machine);
    // The host also holds the ceiling's copy, the data and the result.
    machine.require_room(&[(own, bytes), (host, 4 * bytes)])?;
    let measure =
        |codec| Ok((codec, harness.packing(codec, Shape { blocks, ..BLOCK }, &Options::new())?));
    [Codec::Lossless, Codec::Int8, Codec::Int4].into_iter().map(measure).collect()
}
