//! Attention, softmax(Q Kᵀ × scale) V, fused in the manner of FlashAttention.
//!
//! In the prefill kernels, a *work tile* is one tile of query rows of one head. It walks over the
//! tiles of keys that its rows can see with an online softmax, so no score is ever stored. Under
//! grouped-query attention (GQA), the heads of a group each read their shared KV head. The kernels
//! in [`decode`] read it once for them all.

#[cfg(target_arch = "nvptx64")]
mod broadcast;
mod cache_copy;
pub mod decode;
#[cfg(all(target_arch = "nvptx64", any(feature = "decode", feature = "attention_hopper")))]
mod fp8;
#[cfg(all(target_arch = "nvptx64", feature = "attention_hopper"))]
mod hopper;
mod mask;
#[cfg(all(target_arch = "nvptx64", feature = "attention"))]
mod naive;
mod params;
#[cfg(all(target_arch = "nvptx64", feature = "attention"))]
mod portable;
#[cfg(all(target_arch = "nvptx64", feature = "decode"))]
mod prepare;
#[cfg(target_arch = "nvptx64")]
pub mod softmax;
mod soundness;
mod tiling;
mod work_list;
mod work_tile;

pub use cache_copy::{CacheCopy, Slab};
pub use mask::{MASK_KEYS, MASK_ROWS, PackedMask, bits_by_lane, range_bits};
pub use params::{
    Broadcast, HopperParams, Integers, Lengths, MAX_TOKENS, Pages, Params, UNBOUNDED, View,
};
pub use tiling::{HopperMemory, Tiling};
pub use work_list::WorkList;
#[cfg(target_arch = "nvptx64")]
pub use work_tile::GpuReader;
pub use work_tile::{Reader, Schedule, WorkTile};

#[cfg(all(target_arch = "nvptx64", feature = "attention_hopper"))]
use self::hopper::{run_bounded, run_gathering, run_mapped};
#[cfg(all(target_arch = "nvptx64", feature = "attention"))]
use self::portable::run as run_portable;
use crate::manifest::{Builds, Entry, Module};

/// A compiled kernel.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub tiling: Tiling,
    pub is_bf16: bool,
    pub entry: Entry,
}

/// Declares a table of variants and, on the GPU, their entries.
macro_rules! variants {
    (
        $table:ident, $feature:literal, $run:ident, $params:ty, $threads:ident, $shared_bytes:ident;
        $($f16:ident, $bf16:ident: $dim:literal / $value_dim:literal x $rows:literal x $keys:literal;)*
    ) => {
        pub const $table: [Variant; [$($dim, $dim),*].len()] = [$(
            variants!(@row $f16, false, $dim, $value_dim, $rows, $keys, $params, $threads, $shared_bytes),
            variants!(@row $bf16, true, $dim, $value_dim, $rows, $keys, $params, $threads, $shared_bytes),
        )*];
        $(
            variants!(@entry $f16, false, $dim, $value_dim, $rows, $keys, $feature, $run, $params);
            variants!(@entry $bf16, true, $dim, $value_dim, $rows, $keys, $feature, $run, $params);
        )*
    };
    (@row $name:ident, $bf16:literal, $dim:literal, $value_dim:literal, $rows:literal, $keys:literal, $params:ty, $threads:ident, $shared_bytes:ident) => {{
        let tiling = Tiling { dim: $dim, value_dim: $value_dim, rows: $rows, keys: $keys };
        let entry = Entry::new::<$params>(stringify!($name), tiling.$threads(), tiling.$shared_bytes());
        Variant { tiling, is_bf16: $bf16, entry }
    }};
    (@entry $name:ident, $bf16:literal, $dim:literal, $value_dim:literal, $rows:literal, $keys:literal, $feature:literal, $run:ident, $params:ty) => {
        #[cfg(all(target_arch = "nvptx64", feature = $feature))]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: $params, own_tables: u64) {
            let addresses = [crate::param_address!($name, 0), own_tables];
            // SAFETY: the host passes a checked plan, on the grid that this tiling asks for.
            unsafe { $run::<$bf16, $rows, { $keys / 2 }, { $value_dim / 2 }, $dim>(&params, addresses) }
        }
    };
}

// For each head size, the largest tile comes first.
variants! {
    PORTABLE, "attention", run_portable, Params, portable_threads, portable_shared_bytes;
    kvferry_attention_64x128_f16, kvferry_attention_64x128_bf16: 64 / 64 x 128 x 64;
    kvferry_attention_64x64_f16, kvferry_attention_64x64_bf16: 64 / 64 x 64 x 64;
    kvferry_attention_128x128_f16, kvferry_attention_128x128_bf16: 128 / 128 x 128 x 64;
    kvferry_attention_128x64_f16, kvferry_attention_128x64_bf16: 128 / 128 x 64 x 64;
    kvferry_attention_256x64_f16, kvferry_attention_256x64_bf16: 256 / 256 x 64 x 32;
}

variants! {
    HOPPER, "attention_hopper", run_mapped, HopperParams, hopper_threads, hopper_shared_bytes;
    kvferry_attention_sm90_64x192_f16, kvferry_attention_sm90_64x192_bf16: 64 / 64 x 192 x 128;
    kvferry_attention_sm90_64x64_f16, kvferry_attention_sm90_64x64_bf16: 64 / 64 x 64 x 128;
    kvferry_attention_sm90_128x128_f16, kvferry_attention_sm90_128x128_bf16: 128 / 128 x 128 x 128;
    kvferry_attention_sm90_128x64_f16, kvferry_attention_sm90_128x64_bf16: 128 / 128 x 64 x 128;
    kvferry_attention_sm90_192x128_f16, kvferry_attention_sm90_192x128_bf16: 192 / 128 x 128 x 64;
    kvferry_attention_sm90_256x128_f16, kvferry_attention_sm90_256x128_bf16: 256 / 256 x 128 x 64;
    kvferry_attention_sm90_256x64_f16, kvferry_attention_sm90_256x64_bf16: 256 / 256 x 64 x 64;
}

/// Declares a table of variants for bf16 alone.
macro_rules! bounded {
    ($($name:ident: $dim:literal x $rows:literal;)*) => {
        /// These stand in for the same tilings where the weights [are bounded](Params::is_bounded).
        pub const BOUNDED: [Variant; [$($dim),*].len()] = [$(variants!(
            @row $name, true, $dim, $dim, $rows, 128, HopperParams, hopper_threads, hopper_shared_bytes
        )),*];
        $(variants!(@entry $name, true, $dim, $dim, $rows, 128, "attention_hopper", run_bounded, HopperParams);)*
    };
}

bounded! {
    kvferry_attention_bounded_64x192_bf16: 64 x 192;
    kvferry_attention_bounded_128x128_bf16: 128 x 128;
}

// These gather K and V row by row, so they take pages of any size. They also add a bias, and those
// for f16 widen an FP8 cache, for queries of either type.
variants! {
    GATHERING, "attention_hopper", run_gathering, HopperParams, hopper_threads, gathering_shared_bytes;
    kvferry_attention_gathering_64_f16, kvferry_attention_gathering_64_bf16: 64 / 64 x 128 x 128;
    kvferry_attention_gathering_128_f16, kvferry_attention_gathering_128_bf16: 128 / 128 x 128 x 128;
    kvferry_attention_gathering_256_f16, kvferry_attention_gathering_256_bf16: 256 / 256 x 128 x 64;
}

/// Threads in a block of the kernels below.
pub const HELPER_THREADS: u32 = 4 * MASK_ROWS;
/// Zeroes the counter of work tiles, and packs a dense mask: a block for each of its tiles.
pub const PREPARE: Entry = Entry::new::<Params>("kvferry_attention_prepare", HELPER_THREADS, 0);
/// Fills the [`WorkList`], on any grid.
pub const LIST_WORK: Entry = Entry::new::<Params>("kvferry_attention_list_work", HELPER_THREADS, 0);
/// Zeroes that counter too, and writes the [verdicts](Params::verdicts): a block for each sequence.
pub const CHECK_TABLES: Entry =
    Entry::new::<Params>("kvferry_attention_check_tables", HELPER_THREADS, 0);
/// Fills the [`CacheCopy`], on any grid.
pub const COPY_CACHE: Entry =
    Entry::new::<Params>("kvferry_attention_copy_cache", HELPER_THREADS, 0);
/// The three steps of naive attention. Each loops over its work, so any grid will do.
pub const NAIVE: [Entry; 3] = [
    Entry::new::<Params>("kvferry_naive_scores", HELPER_THREADS, 0),
    Entry::new::<Params>("kvferry_naive_softmax", HELPER_THREADS, 0),
    Entry::new::<Params>("kvferry_naive_output", HELPER_THREADS, 0),
];

pub const PORTABLE_MODULE: Module = Module {
    name: "attention",
    entries: &crate::entries_of!(PORTABLE; NAIVE[0], NAIVE[1], NAIVE[2]),
    builds: Builds::Portable,
    is_unrolled: true,
};

pub const HOPPER_MODULE: Module = Module {
    name: "attention_hopper",
    entries: &crate::entries_of!(HOPPER, GATHERING, BOUNDED; decode::MLA[0], decode::MLA[1]),
    builds: Builds::Hopper,
    is_unrolled: true,
};
