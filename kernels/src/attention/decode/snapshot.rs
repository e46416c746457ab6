//! The lengths of a small batch, read once and kept in a warp's lanes.

use super::Sequences;
use crate::WARP_LANES;
use crate::attention::{GpuReader, Params, WorkTile};
use crate::cuda::warp;

/// A larger batch's tables are read where they lie, as are all on a GPU with no PDL.
#[derive(Clone, Copy)]
pub struct Snapshot {
    reader: GpuReader,
    /// Where this lane's sequence starts and how long it is: of its queries, then of its keys.
    own: [u32; 4],
}

impl Snapshot {
    #[inline(always)]
    pub fn new(params: &Params, reader: GpuReader) -> Self {
        let work = reader.sequence(params, warp::opaque_lane().min(params.batch - 1));
        Self { reader, own: [work.query_start, work.queries, work.key_start, work.keys] }
    }

    /// Whether all that was read through it is still what the tables hold.
    ///
    /// # Safety
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn still_holds(self, params: &Params) -> bool {
        let now = Self::new(params, self.reader.early(false)).own;
        let changes = (0..4).fold(0, |changes, at| changes | now[at] ^ self.own[at]);
        // SAFETY: the same contract.
        (params.batch <= WARP_LANES) & !unsafe { warp::any(changes != 0) }
    }
}

impl Sequences for Snapshot {
    #[inline(always)]
    fn sequence(self, params: &Params, batch: u32) -> WorkTile {
        if !cfg!(feature = "hopper") || params.batch > WARP_LANES {
            return self.reader.sequence(params, batch);
        }
        // SAFETY: the trait's callers are whole warps.
        let [query_start, queries, key_start, keys] =
            self.own.map(|own| unsafe { warp::shuffle(own, batch) });
        WorkTile { batch, head: 0, first_row: 0, query_start, queries, key_start, keys }
    }
}
