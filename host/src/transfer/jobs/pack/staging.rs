//! Stages a packed pool on the host, so that only packed bytes cross the link, in long DMAs.

use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::launches::{Blocks, Stage};
use crate::Side;
use crate::exec::runs::Runs;
use crate::exec::staged::{Chunk, Chunks};
use crate::tuning::{CHUNK_GROWTH, SHORT_CHUNK_BYTES};
use crate::types::launch::Launch;

/// A chunk's part is its stage, and its steps are positions in the lists of ids.
pub struct PackedChunks {
    pub stages: Vec<Stage>,
    pub blocks: Blocks,
    pub packed_side: Side,
    /// Where the packed pool starts, the distance between its blocks, and their ids.
    pub start: u64,
    pub stride: u64,
    pub ids: Arc<Vec<i32>>,
}

impl Chunks for PackedChunks {
    fn buffer_bytes(&self, offered: u64) -> u64 {
        let slot_bytes = self.stages.iter().map(Stage::slot_bytes).max().unwrap_or(0);
        offered.min(slot_bytes * self.ids.len() as u64).max(slot_bytes)
    }

    fn of_stage(&self, part: usize, buffer_bytes: u64) -> Box<dyn Iterator<Item = Chunk> + '_> {
        let blocks_in = |bytes: u64| (bytes / self.stages[part].slot_bytes().max(1)).max(1);
        let (all, most) = (self.ids.len() as u64, blocks_in(buffer_bytes));
        // The link idles only before the first stage of an offload and after the last of a load.
        let is_load = self.packed_side == Side::Source;
        let is_outermost = part == if is_load { self.stages.len() - 1 } else { 0 };
        let (mut chunks, mut done) = (Vec::new(), 0);
        let mut blocks = if is_outermost { blocks_in(SHORT_CHUNK_BYTES).min(most) } else { most };
        while done < all && !self.stages[part].ranges.is_empty() {
            let end = all.min(done + blocks);
            chunks.push(Chunk {
                part,
                steps: if is_load { all - end..all - done } else { done..end },
            });
            (done, blocks) = (end, most.min(blocks * CHUNK_GROWTH));
        }
        chunks.sort_unstable_by_key(|chunk| chunk.steps.start);
        Box::new(chunks.into_iter())
    }

    fn runs(&self, Chunk { part, steps }: &Chunk, address: u64) -> Runs {
        let (stage, mut runs) = (&self.stages[*part], Vec::new());
        for (slot, &id) in (0..).zip(&self.ids[steps.start as usize..steps.end as usize]) {
            runs.extend(stage.ranges.iter().map(|range| {
                let in_pool = self.start + id as u64 * self.stride + range.start;
                let in_buffer =
                    address + slot * stage.slot_bytes() + range.start - stage.ranges[0].start;
                let [src, dst] = self.packed_side.pair(in_pool, in_buffer);
                Run { src, dst, bytes: range.end - range.start }
            }));
        }
        Runs::new(runs, false)
    }

    fn launches(&self, Chunk { part, steps }: &Chunk, address: u64) -> Vec<Launch> {
        self.stages[*part]
            .launches(steps.start as usize..steps.end as usize, address, self.blocks)
            .collect()
    }
}
