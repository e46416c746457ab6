//! NHWC convolution as an implicit GEMM: M is the output pixels, N the filters, and K the filter
//! taps and channels. The im2col matrix is never written out. Small problems use split-K.
//! Filters that see only a few channels go to the [`direct`] kernels.

pub mod direct;
#[cfg(all(
    target_arch = "nvptx64",
    any(feature = "conv", feature = "conv_hopper", feature = "conv_direct")
))]
mod epilogue;
#[cfg(all(target_arch = "nvptx64", feature = "conv"))]
mod helpers;
#[cfg(all(target_arch = "nvptx64", feature = "conv_hopper"))]
mod hopper;
mod hopper_params;
mod params;
#[cfg(all(target_arch = "nvptx64", feature = "conv"))]
mod portable;
#[cfg(all(target_arch = "nvptx64", feature = "conv_hopper"))]
mod reduction;
mod tiling;

pub use hopper_params::{HopperParams, Walk};
pub use params::{Cast, Corner, Output, Params, Sum};
pub use tiling::{MAX_SPLITS, Tiling};

use crate::common::element::{BF16, F16, F32};
use crate::manifest::{Builds, Entry, Module};

/// A compiled kernel.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub tiling: Tiling,
    /// The type of the input. With f32, the weights are f16 and the input is rounded to that.
    pub input: u32,
    pub entry: Entry,
}

/// Declares a table of variants and, on the GPU, their entries.
macro_rules! variants {
    (
        $table:ident, $feature:literal, $module:ident, $params:ty, $threads:ident, $shared_bytes:ident;
        $($name:ident: $input:ident, $pixels:literal x $filters:literal x $depth:literal, $acc:literal;)*
    ) => {
        pub const $table: [Variant; [$($depth),*].len()] = [$({
            let tiling = Tiling { pixels: $pixels, filters: $filters, depth: $depth };
            let entry = Entry::new::<$params>(stringify!($name), tiling.$threads(), tiling.$shared_bytes());
            Variant { tiling, input: $input, entry }
        }),*];
        $(
            #[cfg(all(target_arch = "nvptx64", feature = $feature))]
            #[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn $name(params: $params, own_tables: u64) {
                let addresses = [crate::param_address!($name, 0), own_tables];
                // SAFETY: the host passes a checked plan, on the grid that this tiling asks for.
                unsafe { $module::Block::<$input, $pixels, $depth, $acc>::run(&params, addresses) }
            }
        )*
    };
}

// The last number is the accumulators that each thread holds. Of two tiles with one area, the first is faster.
variants! {
    PORTABLE, "conv", portable, Params, portable_threads, portable_shared_bytes;
    kvferry_conv_64x64x16_f32: F32, 64 x 64 x 16, 32;
    kvferry_conv_128x128x32_f16: F16, 128 x 128 x 32, 128;
    kvferry_conv_128x128x32_bf16: BF16, 128 x 128 x 32, 128;
    kvferry_conv_64x64x32_f16: F16, 64 x 64 x 32, 32;
    kvferry_conv_64x64x32_bf16: BF16, 64 x 64 x 32, 32;
}

variants! {
    HOPPER, "conv_hopper", hopper, HopperParams, hopper_threads, hopper_shared_bytes;
    kvferry_conv_sm90_128x256_f16: F16, 128 x 256 x 64, 128;
    kvferry_conv_sm90_128x256_bf16: BF16, 128 x 256 x 64, 128;
    kvferry_conv_sm90_192x128_f16: F16, 192 x 128 x 64, 64;
    kvferry_conv_sm90_192x128_bf16: BF16, 192 x 128 x 64, 64;
    kvferry_conv_sm90_128x128_f16: F16, 128 x 128 x 64, 64;
    kvferry_conv_sm90_128x128_bf16: BF16, 128 x 128 x 64, 64;
    kvferry_conv_sm90_64x128_f16: F16, 64 x 128 x 64, 64;
    kvferry_conv_sm90_64x128_bf16: BF16, 64 x 128 x 64, 64;
    kvferry_conv_sm90_128x64_f16: F16, 128 x 64 x 64, 32;
    kvferry_conv_sm90_128x64_bf16: BF16, 128 x 64 x 64, 32;
    kvferry_conv_sm90_64x64_f16: F16, 64 x 64 x 64, 32;
    kvferry_conv_sm90_64x64_bf16: BF16, 64 x 64 x 64, 32;
}

/// Threads in a block of the kernels below.
pub const HELPER_THREADS: u32 = 256;
/// Adds up the portable kernels' partial sums: a thread for each pixel and eight filters.
pub const SUM: Entry = Entry::new::<Sum>("kvferry_conv_sum", HELPER_THREADS, 0);
/// A thread for each element.
pub const CAST: Entry = Entry::new::<Cast>("kvferry_conv_cast", HELPER_THREADS, 0);

pub const PORTABLE_MODULE: Module = Module {
    name: "conv",
    entries: &crate::entries_of!(PORTABLE; SUM, CAST),
    builds: Builds::Portable,
    is_unrolled: true,
};

pub const HOPPER_MODULE: Module = Module {
    name: "conv_hopper",
    entries: &crate::entries_of!(HOPPER),
    builds: Builds::Hopper,
    is_unrolled: true,
};
