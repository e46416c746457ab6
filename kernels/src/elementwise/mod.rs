//! Movement that must look at single elements: transposes, and writes that may convert.
//!
//! They reach the hardware only through the movement kernels' traits, so a CPU can run them too.

#[cfg(all(target_arch = "nvptx64", feature = "elementwise"))]
mod entries;
pub mod floats;
mod transpose;
mod unaligned;
mod write;

pub use transpose::Transpose;
pub use unaligned::UnalignedTranspose;
pub use write::{Write, WriteSide};

use crate::WARP_LANES;
use crate::manifest::{Builds, Entry, Module};

/// A warp for each of an SM's schedulers, so that small work spreads over many SMs.
pub const THREADS: u32 = 128;
/// Under a cap, an SM has one block.
const CAPPED_THREADS: u32 = 256;

/// For elements of 1, 2, 4 and 8 bytes, and then the same for a capped number of SMs.
pub const TRANSPOSES: [Entry; 8] = [
    Entry::reporting::<Transpose>("kvferry_transpose_1", THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_2", THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_4", THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_8", THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_1_capped", CAPPED_THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_2_capped", CAPPED_THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_4_capped", CAPPED_THREADS),
    Entry::reporting::<Transpose>("kvferry_transpose_8_capped", CAPPED_THREADS),
];
/// For elements of 1, 2 and 4 bytes.
pub const UNALIGNED_TRANSPOSES: [Entry; 3] = [
    unaligned("kvferry_transpose_unaligned_1", 1),
    unaligned("kvferry_transpose_unaligned_2", 2),
    unaligned("kvferry_transpose_unaligned_4", 4),
];
pub const WRITE_VECTORS: Entry = Entry::reporting::<Write>("kvferry_write_vectors", THREADS);
pub const WRITE_FP8: Entry = Entry::reporting::<Write>("kvferry_write_fp8", THREADS);
pub const WRITE_ELEMENTS: Entry = Entry::reporting::<Write>("kvferry_write_elements", THREADS);

/// The launch bound is three blocks' threads, which leaves an SM the registers for as many.
const fn unaligned(name: &'static str, element_bytes: u32) -> Entry {
    let warps = UnalignedTranspose::WARPS;
    let shared_bytes = warps * UnalignedTranspose::tile_bytes(element_bytes);
    Entry { shared_bytes, ..Entry::reporting::<UnalignedTranspose>(name, 3 * warps * WARP_LANES) }
}

pub const MODULE: Module = Module {
    name: "elementwise",
    entries: &[
        TRANSPOSES[0],
        TRANSPOSES[1],
        TRANSPOSES[2],
        TRANSPOSES[3],
        TRANSPOSES[4],
        TRANSPOSES[5],
        TRANSPOSES[6],
        TRANSPOSES[7],
        UNALIGNED_TRANSPOSES[0],
        UNALIGNED_TRANSPOSES[1],
        UNALIGNED_TRANSPOSES[2],
        WRITE_VECTORS,
        WRITE_FP8,
        WRITE_ELEMENTS,
    ],
    builds: Builds::Both,
    is_unrolled: true,
};
