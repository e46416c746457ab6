//! Attention for few queries on many keys, at the speed of memory.
//!
//! The heads of a GQA group are packed into the rows of one tile, so K and V are read once. The keys
//! are split between blocks, as in Flash-Decoding, and a second kernel merges their partial results.
//! The kernel with `mma.sync` also serves longer queries where the prefill kernels lack a feature.

#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod epilogue;
#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod kernel;
#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod loads;
#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod merge;
#[cfg(all(target_arch = "nvptx64", feature = "attention_hopper"))]
mod mla;
#[cfg(target_arch = "nvptx64")]
pub mod partial;
#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod snapshot;
mod split;
mod tiling;

pub use split::{Piece, Row, Sequences, Share, Split};
pub use tiling::{MlaMemory, Tiling, WARPS};

use super::{CHECK_TABLES, COPY_CACHE, HELPER_THREADS, HopperParams, LIST_WORK, PREPARE, Params};
use crate::WARP_LANES;
use crate::common::element::{E4M3, E5M2};
use crate::common::tile::WARPGROUP_THREADS;
use crate::manifest::{Builds, Entry, Module};

/// A compiled kernel. One for FP8 takes queries of either type.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub tiling: Tiling,
    pub is_bf16: bool,
    /// As in [`Params`].
    pub fp8: u32,
    pub entry: Entry,
}

macro_rules! variants {
    ($($name:ident: $bf16:literal, $fp8:tt, $dim:literal / $value_dim:literal in $parts:literal;)*) => {
        /// The smallest come first.
        pub const VARIANTS: [Variant; [$($dim),*].len()] = [$(Variant {
            tiling: Tiling { dim: $dim, value_dim: $value_dim, parts: $parts, is_fp8: $fp8 != 0 },
            is_bf16: $bf16,
            fp8: $fp8,
            entry: Entry::new::<Params>(stringify!($name), WARPS * WARP_LANES, 0),
        }),*];
        $(
            #[cfg(all(target_arch = "nvptx64", feature = "decode"))]
            #[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn $name(params: Params, own_tables: u64) {
                const Q: usize = $dim / $parts / 16;
                // SAFETY: the host passes a checked plan, on the grid that its split asks for.
                unsafe { kernel::run::<$bf16, $fp8, $parts, Q, { $value_dim / $parts / 2 }>(&params, own_tables) }
            }
        )*
    };
}

variants! {
    kvferry_decode_64_f16: false, 0, 64 / 64 in 1;
    kvferry_decode_64_bf16: true, 0, 64 / 64 in 1;
    kvferry_decode_128_f16: false, 0, 128 / 128 in 1;
    kvferry_decode_128_bf16: true, 0, 128 / 128 in 1;
    kvferry_decode_128_e4m3: false, E4M3, 128 / 128 in 1;
    kvferry_decode_128_e5m2: false, E5M2, 128 / 128 in 1;
    kvferry_decode_256_f16: false, 0, 256 / 256 in 2;
    kvferry_decode_256_bf16: true, 0, 256 / 256 in 2;
    kvferry_decode_256_e4m3: false, E4M3, 256 / 256 in 2;
    kvferry_decode_256_e5m2: false, E5M2, 256 / 256 in 2;
    kvferry_decode_576_f16: false, 0, 576 / 512 in 4;
    kvferry_decode_576_bf16: true, 0, 576 / 512 in 4;
    kvferry_decode_576_e4m3: false, E4M3, 576 / 512 in 4;
    kvferry_decode_576_e5m2: false, E5M2, 576 / 512 in 4;
}

/// With `wgmma`, for V that is the start of K: in f16, then in bf16.
pub const MLA: [Entry; 2] = [
    Entry::new::<HopperParams>("kvferry_decode_mla_f16", 4 * WARPGROUP_THREADS, MlaMemory::END),
    Entry::new::<HopperParams>("kvferry_decode_mla_bf16", 4 * WARPGROUP_THREADS, MlaMemory::END),
];

/// Merges partial results, and fills the output's padding. Its launch bound is twice its threads,
/// which halves its registers, so that it can wait on an SM beside a block of the decode kernel.
pub const MERGE: Entry = Entry::new::<Params>("kvferry_attention_merge", 2 * HELPER_THREADS, 0);

/// Prefill's helpers are here too, since they need a build for sm_90 to use PDL.
pub const MODULE: Module = Module {
    name: "decode",
    entries: &crate::entries_of!(VARIANTS; MERGE, PREPARE, LIST_WORK, CHECK_TABLES, COPY_CACHE),
    builds: Builds::Both,
    is_unrolled: true,
};
