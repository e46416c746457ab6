//! Convolutions whose filters each see only a few channels, where a GEMM's tile would be mostly
//! empty: depthwise ones, small groups, and the first layer of a network.

#[cfg(all(target_arch = "nvptx64", feature = "conv_direct"))]
mod depthwise;
mod params;
#[cfg(all(target_arch = "nvptx64", feature = "conv_direct"))]
mod patch;

pub use params::{Depthwise, Patch, Prefetch, Quad};

use crate::manifest::{Builds, Entry, Module};

pub const THREADS: u32 = 128;
/// Every GPU from Ampere on allows a block this much.
pub const MAX_SHARED_BYTES: u32 = 96 << 10;

/// A compiled kernel, and the sizes that are constants in it.
#[derive(Clone, Copy, Debug)]
pub struct Variant<const N: usize> {
    pub sizes: [u32; N],
    pub is_bf16: bool,
    pub entry: Entry,
}

/// After `=>` come the blocks that must fit an SM's registers.
macro_rules! variants {
    ($(#[$doc:meta])* $table:ident, $module:ident, $params:ty, $count:literal; $($name:ident: $bf16:literal, $($size:literal),* => $blocks:literal;)*) => {
        $(#[$doc])*
        pub const $table: [Variant<$count>; [$($bf16),*].len()] = [$(Variant {
            sizes: [$($size),*],
            is_bf16: $bf16,
            entry: Entry::new::<$params>(stringify!($name), $blocks * THREADS, MAX_SHARED_BYTES),
        }),*];
        $(
            #[cfg(all(target_arch = "nvptx64", feature = "conv_direct"))]
            #[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn $name(params: $params, own_tables: u64) {
                // SAFETY: the host passes a checked plan for these sizes.
                unsafe { $module::run::<$bf16, $($size),*>(&params, own_tables) }
            }
        )*
    };
}

variants! {
    /// The sizes are the filter's width, and the stride along it. A width of 1 takes any filter.
    DEPTHWISE, depthwise, Depthwise, 2;
    kvferry_conv_depthwise_3_f16: false, 3, 1 => 4;
    kvferry_conv_depthwise_3_bf16: true, 3, 1 => 4;
    kvferry_conv_depthwise_3s2_f16: false, 3, 2 => 4;
    kvferry_conv_depthwise_3s2_bf16: true, 3, 2 => 4;
    kvferry_conv_depthwise_5_f16: false, 5, 1 => 1;
    kvferry_conv_depthwise_5_bf16: true, 5, 1 => 1;
    kvferry_conv_depthwise_7_f16: false, 7, 1 => 1;
    kvferry_conv_depthwise_7_bf16: true, 7, 1 => 1;
    kvferry_conv_depthwise_f16: false, 1, 1 => 1;
    kvferry_conv_depthwise_bf16: true, 1, 1 => 1;
}

variants! {
    /// The size is how many adjacent filters share their loads. A size of 8 takes any groups.
    PATCH, patch, Patch, 1;
    kvferry_conv_patch_32_f16: false, 32 => 1;
    kvferry_conv_patch_32_bf16: true, 32 => 1;
    kvferry_conv_patch_16_f16: false, 16 => 1;
    kvferry_conv_patch_16_bf16: true, 16 => 1;
    kvferry_conv_patch_8_f16: false, 8 => 4;
    kvferry_conv_patch_8_bf16: true, 8 => 4;
}

pub const MODULE: Module = Module {
    name: "conv_direct",
    entries: &crate::entries_of!(DEPTHWISE, PATCH),
    builds: Builds::Both,
    is_unrolled: true,
};
