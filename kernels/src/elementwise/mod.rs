//! Movement that must look at single elements: transposes, and writes that may convert.
//!
//! Each thread works alone, in registers, so a CPU can run these kernels too.

#[cfg(all(target_arch = "nvptx64", feature = "elementwise"))]
mod entries;
pub mod floats;
mod transpose;
mod write;

pub use transpose::Transpose;
pub use write::{Write, WriteSide};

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
pub const WRITE_VECTORS: Entry = Entry::reporting::<Write>("kvferry_write_vectors", THREADS);
pub const WRITE_FP8: Entry = Entry::reporting::<Write>("kvferry_write_fp8", THREADS);
pub const WRITE_ELEMENTS: Entry = Entry::reporting::<Write>("kvferry_write_elements", THREADS);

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
        WRITE_VECTORS,
        WRITE_FP8,
        WRITE_ELEMENTS,
    ],
    builds: Builds::Both,
    is_unrolled: true,
};
