//! Packs and unpacks KV, a warp for each tile of 16 tokens and 64 channels. docs/packed-format.md
//! specifies the bytes.
//!
//! The same code runs on the CPU, where one thread stands for all of a warp's lanes. Every step is
//! an IEEE operation or exact, so all devices give the same bytes.

#![expect(clippy::needless_range_loop, reason = "an iterator would leave its array on the stack")]

mod codes;
#[cfg(all(target_arch = "nvptx64", feature = "packing"))]
mod entries;
mod exact;
mod global;
mod header;
mod keys;
mod locate;
mod lossless;
mod overflows;
mod plain;
mod scratch;
mod spill;
mod stored;
mod tiles;
mod values;
mod widths;

pub use global::Global;
pub use header::{Field, HEADER_BYTES, MAGIC, VERSION};
pub use locate::{Packing, Section, Staged};
pub use spill::Spill;

use crate::WARP_LANES;
use crate::common::element::{BF16, E4M3, E5M2, F16};
use crate::manifest::{Builds, Entry, Module};

/// In place of a codec, for the parts of a block that are kept as they are.
pub const EXACT: u32 = 0;
pub const LOSSLESS: u32 = 1;
pub const INT8: u32 = 2;
pub const INT4: u32 = 3;

pub const TILE_TOKENS: u32 = 16;
pub const TILE_CHANNELS: u32 = 64;
/// The most that a tile holds before it is packed.
pub const MAX_TILE_BYTES: u32 = 2048;
/// The bit of a tile's checksum that says that it did not shrink.
pub const OVERFLOWS: u32 = 1;

#[inline(always)]
const fn element_bytes(element: u32) -> u32 {
    if matches!(element, F16 | BF16) { 2 } else { 1 }
}

/// The room for a tile in a packed block.
#[inline(always)]
pub const fn tile_bytes(codec: u32, element: u32, is_keys: bool) -> u32 {
    match (codec, is_keys) {
        (LOSSLESS, _) => lossless::tile_bytes(element),
        (_, true) => keys::tile_bytes(codec, element),
        (_, false) => values::tile_bytes(codec),
    }
}

/// What a lossless tile needs beyond that room, if it does not shrink.
#[inline(always)]
pub const fn overflow_bytes(element: u32) -> u32 {
    TILE_TOKENS * TILE_CHANNELS * element_bytes(element) - lossless::tile_bytes(element)
}

pub const MAX_THREADS: u32 = 512;

/// For a block of this many threads.
pub const fn shared_bytes(threads: u32) -> u32 {
    threads / WARP_LANES * MAX_TILE_BYTES
}

/// Gives `$use` each pair of kernels, with its codec and its type.
macro_rules! each_kernel {
    ($use:ident) => {
        $use! {
            kvferry_pack_exact, kvferry_unpack_exact: EXACT, 0;
            kvferry_pack_lossless_f16, kvferry_unpack_lossless_f16: LOSSLESS, F16;
            kvferry_pack_lossless_bf16, kvferry_unpack_lossless_bf16: LOSSLESS, BF16;
            kvferry_pack_lossless_e4m3, kvferry_unpack_lossless_e4m3: LOSSLESS, E4M3;
            kvferry_pack_lossless_e5m2, kvferry_unpack_lossless_e5m2: LOSSLESS, E5M2;
            kvferry_pack_int8_f16, kvferry_unpack_int8_f16: INT8, F16;
            kvferry_pack_int8_bf16, kvferry_unpack_int8_bf16: INT8, BF16;
            kvferry_pack_int4_f16, kvferry_unpack_int4_f16: INT4, F16;
            kvferry_pack_int4_bf16, kvferry_unpack_int4_bf16: INT4, BF16;
            kvferry_pack_int4_e4m3, kvferry_unpack_int4_e4m3: INT4, E4M3;
            kvferry_pack_int4_e5m2, kvferry_unpack_int4_e5m2: INT4, E5M2;
        }
    };
}
#[cfg(all(target_arch = "nvptx64", feature = "packing"))]
use each_kernel;

const fn entry(name: &'static str) -> Entry {
    Entry {
        shared_bytes: shared_bytes(MAX_THREADS),
        ..Entry::reporting::<Packing>(name, MAX_THREADS)
    }
}

macro_rules! manifest {
    ($($pack:ident, $unpack:ident: $codec:ident, $element:tt;)*) => {
        const ENTRIES: &[Entry] = &[$(
            entry(stringify!($pack)),
            entry(stringify!($unpack)),
        )*];
        const KINDS: &[[u32; 2]] = &[$([$codec, $element]),*];

        #[cfg(not(target_arch = "nvptx64"))]
        impl Packing {
            /// What [`entry`](Self::entry) does in the warp at `place`.
            pub fn run_on_cpu(
                &self,
                place: (u32, u32),
                memory: &mut impl Global,
                tables: &impl crate::movement::Tables,
            ) {
                match (self.codec, self.element, self.packed_side) {
                    $(
                        ($codec, $element, 0) => self.unpack::<$codec, $element>(place, memory, tables),
                        ($codec, $element, _) => self.pack::<$codec, $element>(place, memory, tables),
                    )*
                    _ => unreachable!("the format has only what a kernel takes"),
                }
                self.find_collisions(place, tables);
            }
        }
    };
}
each_kernel!(manifest);

pub const MODULE: Module =
    Module { name: "packing", entries: ENTRIES, builds: Builds::Both, is_unrolled: true };

/// Whether there are kernels for that codec and type.
pub fn takes(codec: u32, element: u32) -> bool {
    KINDS.contains(&[codec, element])
}

impl Packing {
    pub fn entry(&self) -> Entry {
        let kind = KINDS.iter().position(|&kind| kind == [self.codec, self.element]);
        let kind = kind.expect("the format has only what a kernel takes");
        ENTRIES[2 * kind + usize::from(self.packed_side == 0)]
    }
}
