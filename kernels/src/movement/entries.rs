//! The entry points. Each has the contract of [`GpuTables::new`].

use super::gpu::GpuTables;
use super::{InlineWords, Nest, Pairs, Ragged, Scan};
use crate::cuda::warp;

macro_rules! movers {
    ($params:ty, $indirect:ident, $inline:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $indirect(params: $params, own_words: u64) {
            // SAFETY: the host passes a checked plan and the address of its tables.
            unsafe { GpuTables::new(own_words) }.move_runs(&params);
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $inline(params: $params, _: InlineWords) {
            let own_words = crate::param_address!($inline, 1);
            // SAFETY: the host passes a checked plan, and its tables as the second parameter.
            unsafe { GpuTables::new(own_words) }.move_runs(&params);
        }
    };
}

movers!(Pairs, kvferry_pairs, kvferry_pairs_inline);
movers!(Nest, kvferry_nest, kvferry_nest_inline);
movers!(Ragged, kvferry_ragged, kvferry_ragged_inline);

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_scan(params: Scan, own_words: u64) {
    // SAFETY: the host passes a checked plan and its scratch.
    params.scan(&unsafe { GpuTables::new(own_words) }, warp::index_in_grid());
}
