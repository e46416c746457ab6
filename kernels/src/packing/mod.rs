//! Packs and unpacks KV, a warp for each tile of 16 tokens and 64 channels. docs/packed-format.md
//! specifies the bytes.
//!
//! The same code runs on the CPU, where one thread stands for all of a warp's lanes.

#[cfg(all(target_arch = "nvptx64", feature = "packing"))]
mod entries;
mod global;
mod header;
mod lossless;
mod quantized;
mod tiles;

pub use global::Global;
pub use header::{Field, HEADER_BYTES, MAGIC, VERSION};
pub use tiles::{Packing, Section};

use crate::manifest::{Builds, Entry, Module};

pub const LOSSLESS: u32 = 1;
pub const INT8: u32 = 2;
pub const INT4: u32 = 3;

pub const TILE_TOKENS: u32 = 16;
pub const TILE_CHANNELS: u32 = 64;
/// What a lossless tile needs beyond its own bytes, if it does not shrink.
pub const OVERFLOW_BYTES: u32 = 512;

#[inline(always)]
pub const fn tile_bytes(codec: u32, is_keys: bool) -> u32 {
    match (codec, is_keys) {
        (LOSSLESS, _) => 1568,
        (INT8, _) => 1056,
        (_, true) => 768,
        (_, false) => 576,
    }
}

/// The byte of a lossless tile that is 0 if the tile overflows.
pub const WINDOW_OFFSET: u32 = 1536;

pub const MAX_THREADS: u32 = 512;
/// The kernels wait for memory, so these cap their registers to let more warps onto an SM.
const LAUNCH_BOUND: u32 = 768;
const LOSSLESS_LAUNCH_BOUND: u32 = 640;

const ENTRIES: [Entry; 10] = [
    Entry::reporting::<Packing>("kvferry_pack_lossless", LOSSLESS_LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_unpack_lossless", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_pack_int8_f16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_unpack_int8_f16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_pack_int8_bf16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_unpack_int8_bf16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_pack_int4_f16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_unpack_int4_f16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_pack_int4_bf16", LAUNCH_BOUND),
    Entry::reporting::<Packing>("kvferry_unpack_int4_bf16", LAUNCH_BOUND),
];

pub const MODULE: Module =
    Module { name: "packing", entries: &ENTRIES, builds: Builds::Portable, is_unrolled: true };

impl Packing {
    pub fn entry(&self) -> Entry {
        let kind = match self.codec() {
            LOSSLESS => 0,
            INT8 => 1 + usize::from(self.is_bf16()),
            _ => 3 + usize::from(self.is_bf16()),
        };
        ENTRIES[2 * kind + usize::from(self.packed_side == 0)]
    }

    /// What [`entry`](Self::entry) does in the warp at `place`.
    #[cfg(not(target_arch = "nvptx64"))]
    pub fn run_on_cpu(
        &self,
        place: (u32, u32),
        memory: &mut impl Global,
        tables: &impl crate::movement::Tables,
    ) {
        macro_rules! run {
            ($codec:ident, $is_bf16:literal) => {
                match self.packed_side {
                    0 => self.unpack::<$codec, $is_bf16>(place, memory, tables),
                    _ => self.pack::<$codec, $is_bf16>(place, memory, tables),
                }
            };
        }
        match (self.codec(), self.is_bf16()) {
            (LOSSLESS, _) => run!(LOSSLESS, true),
            (INT8, false) => run!(INT8, false),
            (INT8, true) => run!(INT8, true),
            (_, false) => run!(INT4, false),
            (_, true) => run!(INT4, true),
        }
        self.find_collisions(place, tables);
    }
}
