//! The entry points. Each has the contract of [`GpuTables::new`].

use super::gpu::GpuTables;
use super::{INLINE_U64S, InlineTables, Pairs, Ragged, Scan, StridedCopy, move_by_lines};
use crate::cuda::warp;

macro_rules! movers {
    ($params:ty, $indirect:ident, $short:ident, $long:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $indirect(params: $params, own_tables: u64, fault: u64) {
            // SAFETY: the host passes a checked plan and the address of its tables.
            unsafe { GpuTables::new(own_tables, fault) }.move_runs(&params);
        }

        movers!(@inline $params, $short, 0);
        movers!(@inline $params, $long, 1);
    };
    (@inline $params:ty, $name:ident, $size:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(
            params: $params,
            _: InlineTables<{ INLINE_U64S[$size] }>,
            fault: u64,
        ) {
            let own_tables = crate::param_address!($name, 1);
            // SAFETY: the host passes a checked plan, and its tables as the second parameter.
            unsafe { GpuTables::new(own_tables, fault) }.move_runs(&params);
        }
    };
}

movers!(Pairs, kvferry_pairs, kvferry_pairs_short, kvferry_pairs_long);
movers!(StridedCopy, kvferry_strided, kvferry_strided_short, kvferry_strided_long);
movers!(Ragged, kvferry_ragged, kvferry_ragged_short, kvferry_ragged_long);

macro_rules! by_lines {
    ($params:ty, $name:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: $params, own_tables: u64, fault: u64) {
            // SAFETY: the host passes a checked plan and the address of its tables.
            let tables = unsafe { GpuTables::new(own_tables, fault) };
            move_by_lines(&mut tables.warp(), &tables, &params);
        }
    };
}

by_lines!(Pairs, kvferry_pairs_by_lines);
by_lines!(StridedCopy, kvferry_strided_by_lines);

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_scan(params: Scan, own_tables: u64, fault: u64) {
    // SAFETY: the host passes a checked plan and its scratch.
    params.scan(&unsafe { GpuTables::new(own_tables, fault) }, warp::index_in_grid());
}
