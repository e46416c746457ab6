//! Tile sizes, and the threads and shared memory that follow from them.

use crate::WARP_LANES;
use crate::common::tile::{ATOM_COLUMNS, CHUNK_BYTES, STAGING_BYTES, WARP_ROWS, WARPGROUP_THREADS};

/// The blocks in a cluster that every Hopper GPU allows.
pub const MAX_SPLITS: u32 = 8;
const MAX_SHARED_BYTES: u32 = 227 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub pixels: u32,
    pub filters: u32,
    /// Terms of the sum in one step.
    pub depth: u32,
}

impl Tiling {
    pub const PORTABLE_STAGES: u32 = 3;
    /// At most. A pipeline needs at least as many stages.
    pub const PRODUCER_WARPS: u32 = 2;
    pub const BARRIER_BYTES: u32 = 1024;

    pub const fn portable_threads(self) -> u32 {
        WARPGROUP_THREADS
    }

    /// Rows this short are padded against bank conflicts, rather than swizzled.
    pub const fn portable_row_bytes(self) -> u32 {
        2 * self.depth + CHUNK_BYTES
    }

    pub const fn portable_shared_bytes(self) -> u32 {
        Self::PORTABLE_STAGES * (self.pixels + self.filters) * self.portable_row_bytes()
    }

    /// A warp for each 16 pixels, and those that load.
    pub const fn hopper_threads(self) -> u32 {
        (self.pixels / WARP_ROWS + Self::PRODUCER_WARPS) * WARP_LANES
    }

    /// Each warp's. With two buffers, it fills one while TMA stores the other.
    pub const fn hopper_staging_bytes(self) -> u32 {
        if self.filters > ATOM_COLUMNS { 2 * STAGING_BYTES } else { STAGING_BYTES }
    }

    /// Where the operands start: after the barriers and each warp's staging memory.
    pub const fn hopper_first_buffer(self) -> u32 {
        Self::BARRIER_BYTES + self.pixels / WARP_ROWS * self.hopper_staging_bytes()
    }

    pub const fn hopper_shared_bytes(self) -> u32 {
        MAX_SHARED_BYTES
    }

    /// Split-K reduces this many filters at a time.
    pub const fn round_filters(self) -> u32 {
        if self.filters < 128 { self.filters } else { 128 }
    }

    /// Split-K reuses all but the barriers, for a round's own partial sums and those that arrive.
    pub const fn reduction_bytes(self) -> u32 {
        Self::BARRIER_BYTES
            + 2 * self.pixels * self.round_filters() * 4
            + MAX_SPLITS * STAGING_BYTES / 2
    }
}
