//! Tile sizes, and the threads and shared memory that follow from them.

use super::WorkTile;
use crate::common::tile::{STAGING_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Smaller heads are padded with zeros.
    pub dim: u32,
    pub value_dim: u32,
    pub rows: u32,
    pub keys: u32,
}

/// Offsets in a Hopper block's shared memory. Q comes first.
pub struct HopperMemory {
    pub stages: u32,
    pub keys: u32,
    pub values: u32,
    pub staging: u32,
    /// For each warp. Until the epilogue needs them, they hold its rows of a tile's bias.
    pub staging_bytes: u32,
    pub masks: u32,
    /// Those of the pipelines of K, V, Q and messages, and one for a tile of V that needs cleaning.
    pub barriers: [u32; 6],
    pub messages: u32,
    pub verdicts: u32,
    /// One for each warp of consumers, if the kernel gathers.
    pub work_tiles: u32,
    pub end: u32,
}

impl Tiling {
    pub const fn query_bytes(self) -> u32 {
        self.rows * self.dim * 2
    }

    pub const fn key_bytes(self) -> u32 {
        self.keys * self.dim * 2
    }

    pub const fn value_bytes(self) -> u32 {
        self.keys * self.value_dim * 2
    }

    pub const fn mask_bytes(self) -> u32 {
        self.rows * super::MASK_KEYS / 8
    }

    pub const fn portable_threads(self) -> u32 {
        WARPGROUP_THREADS
    }

    /// Q, K, V, the work tile and the verdict on its tables.
    pub const fn portable_shared_bytes(self) -> u32 {
        self.query_bytes() + 2 * self.key_bytes() + 48
    }

    /// The consumers, and a warpgroup of producers.
    pub const fn hopper_threads(self) -> u32 {
        (self.rows / WARPGROUP_ROWS + 1) * WARPGROUP_THREADS
    }

    pub const fn hopper_shared_bytes(self) -> u32 {
        self.hopper_memory(false).end
    }

    pub const fn gathering_shared_bytes(self) -> u32 {
        self.hopper_memory(true).end
    }

    pub const fn hopper_memory(self, gathers: bool) -> HopperMemory {
        let stages = match self.dim {
            64 => 4,
            192 => 3,
            _ => 2,
        };
        let keys = self.query_bytes();
        let values = keys + stages * self.key_bytes();
        let staging = values + stages * self.value_bytes();
        let staging_bytes = if gathers { WARP_ROWS * self.keys * 2 } else { STAGING_BYTES };
        let masks = staging + self.rows / WARP_ROWS * staging_bytes;
        let first = masks + stages * self.mask_bytes();
        let barriers = [first, first + 64, first + 128, first + 144, first + 176, first + 192];
        let messages = first + 224;
        HopperMemory {
            stages,
            keys,
            values,
            staging,
            staging_bytes,
            masks,
            barriers,
            messages,
            verdicts: messages + 16,
            work_tiles: messages + 32,
            end: messages + 32 + gathers as u32 * self.rows / WARP_ROWS * WorkTile::SPILLED_BYTES,
        }
    }
}
