//! Finds the transfer behind a list of pointer pairs.
//!
//! An engine that lists a pointer for each layer of each block makes a table in which every address
//! is a layer's start plus a block's offset. Planned as two pools, it costs a pass over the list
//! instead of a sort and a check for each pair.

use crate::Side;
use crate::transfer::ids::greatest_common_divisor;

/// Fewer pairs are planned in less time than two pools take to make.
pub const MIN_PAIRS: usize = 1024;
const MAX_LAYERS: usize = 1024;

/// One side of the table, as a pool of `layer | block dim`.
#[derive(Debug, PartialEq, Eq)]
pub struct PoolOfPairs {
    pub layers: Vec<u64>,
    pub block_stride: u64,
    pub ids: Vec<u64>,
}

/// The pools, if the pairs of `addresses`, all of `bytes`, form such a table, and on `host_side` the
/// layers of a block lie end to end.
pub fn find(addresses: [&[u64]; 2], bytes: u64, host_side: Side) -> Option<[PoolOfPairs; 2]> {
    let count = Some(addresses[0].len()).filter(|&count| count >= MIN_PAIRS)?;
    let address = |index: usize, side: Side| addresses[side][index];
    let follows_first = |index, steps: usize| {
        address(index, host_side)
            == address(0, host_side).wrapping_add(bytes.wrapping_mul(steps as u64))
    };
    let has_rows_of = |width: usize| {
        let repeats_top = |all: &&[u64]| {
            all.chunks(width).all(|row| {
                let shift = row[0].wrapping_sub(all[0]);
                // With no early exit a row is vectorised.
                let differences =
                    row.iter().zip(*all).map(|(own, top)| own ^ top.wrapping_add(shift));
                differences.fold(0, |any, bits| any | bits) == 0
            })
        };
        count.is_multiple_of(width) && addresses.iter().all(repeats_top)
    };
    // The steps between layers and between blocks in the list, and the number of layers.
    let (layer_step, block_step, layers) = if follows_first(1, 1) {
        let adjacent = (1..count).find(|&index| !follows_first(index, index)).unwrap_or(count);
        let width = (2..=adjacent.min(MAX_LAYERS))
            .rev()
            .find(|&width| adjacent.is_multiple_of(width) && has_rows_of(width))?;
        (1, width, width)
    } else {
        let width = (2..count)
            .find(|&index| follows_first(index, 1))
            .filter(|&width| has_rows_of(width))?;
        (width, 1, count / width)
    };
    let pool = |side: Side| {
        let blocks =
            Vec::from_iter((0..count / layers).map(|block| address(block * block_step, side)));
        let lowest = *blocks.iter().min()?;
        let stride =
            blocks.iter().fold(0, |stride, block| greatest_common_divisor(block - lowest, stride));
        let block_stride = if stride == 0 { bytes } else { stride };
        let start = |layer| address(layer * layer_step, side).checked_sub(blocks[0] - lowest);
        (bytes != 0 && block_stride >= bytes && layers <= MAX_LAYERS).then_some(PoolOfPairs {
            layers: (0..layers).map(start).collect::<Option<_>>()?,
            block_stride,
            ids: blocks.iter().map(|block| (block - lowest) / block_stride.max(1)).collect(),
        })
    };
    Some([pool(Side::Source)?, pool(Side::Destination)?])
}
