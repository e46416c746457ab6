//! The decode kernels' tiles, and their shared memory.

use crate::common::tile::{ROW_BYTES, WARP_ROWS, WARPGROUP_THREADS};

pub const WARPS: u32 = 4;

/// A warp computes 16 rows on 16 keys at a time. A large head is cut into `parts`, each with its
/// own warp; the other warps take other rows or, if there are few, other keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Smaller heads are padded with zeros.
    pub dim: u32,
    pub value_dim: u32,
    pub parts: u32,
    pub is_fp8: bool,
}

impl Tiling {
    /// The keys in a tile, and also the most rows.
    pub const fn keys(self) -> u32 {
        WARPS / self.parts * WARP_ROWS
    }

    pub const fn element_bytes(self) -> u32 {
        if self.is_fp8 { 1 } else { 2 }
    }

    /// The swizzle atoms across a tile of K, and across one of V.
    pub const fn atoms(self) -> [u32; 2] {
        let bytes = self.element_bytes();
        [(self.dim * bytes).div_ceil(ROW_BYTES), (self.value_dim * bytes).div_ceil(ROW_BYTES)]
    }

    pub const fn key_bytes(self) -> u32 {
        self.atoms()[0] * self.keys() * ROW_BYTES
    }

    pub const fn stage_bytes(self, values_in_keys: bool) -> u32 {
        self.key_bytes()
            + if values_in_keys { 0 } else { self.atoms()[1] * self.keys() * ROW_BYTES }
    }

    /// Through these, which come before the stages, the parts add up their scores.
    pub const fn exchange_bytes(self) -> u32 {
        if self.parts == 1 { 0 } else { WARPS / self.parts * WARPS * WARP_ROWS * WARP_ROWS * 4 }
    }

    /// In the epilogue, a warp's row has its f32s, its base and its sum, and is padded against bank
    /// conflicts.
    pub const fn result_row_bytes(self) -> u32 {
        4 * (self.value_dim / self.parts + 8)
    }

    pub const fn shared_bytes(self, stages: u32, values_in_keys: bool) -> u32 {
        let pipeline = self.exchange_bytes() + stages * self.stage_bytes(values_in_keys);
        let epilogue = WARPS * WARP_ROWS * self.result_row_bytes();
        if pipeline > epilogue { pipeline } else { epilogue }
    }
}

/// The MLA kernel's tiles, and their offsets. Q comes first, and then the stages of K.
pub struct MlaMemory;

impl MlaMemory {
    pub const DIM: u32 = 576;
    pub const VALUE_DIM: u32 = 512;
    /// The keys in a tile, and also its rows.
    pub const KEYS: u32 = 64;
    pub const STAGES: u32 = 2;
    pub const TILE_BYTES: u32 = Self::KEYS * Self::DIM * 2;
    /// For each stage, each thread's factors and totals.
    pub const TOTALS: u32 = (1 + Self::STAGES) * Self::TILE_BYTES;
    pub const TOTALS_BYTES: u32 = 32 * WARPGROUP_THREADS;
    pub const BARRIERS: u32 = Self::TOTALS + Self::STAGES * Self::TOTALS_BYTES;
    /// For each stage, a piece of work.
    pub const MESSAGES: u32 = Self::BARRIERS + 96;
    pub const MESSAGE_BYTES: u32 = 48;
    pub const END: u32 = Self::MESSAGES + Self::STAGES * Self::MESSAGE_BYTES;
}
