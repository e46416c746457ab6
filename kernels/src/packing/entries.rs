//! The entry points. Each has the contract of [`GpuTables::new`].

use super::{EXACT, INT4, INT8, LOSSLESS, Packing};
use crate::common::element::{BF16, E4M3, E5M2, F16};
use crate::cuda::warp;
use crate::movement::gpu::GpuTables;

macro_rules! entry {
    ($name:ident = $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: Packing, own_tables: u64, fault: u64) {
            // SAFETY: the host passes a checked plan and the address of its tables.
            let tables = unsafe { GpuTables::new(own_tables, fault) };
            let (number, warps) = warp::index_in_grid();
            // SAFETY: the whole warp is here. A uniform number saves registers.
            let place = (unsafe { warp::uniform(number) }, warps);
            $body(&params, place, &mut tables.warp(), &tables);
            params.find_collisions(warp::index_in_grid(), &tables);
        }
    };
}

macro_rules! entries {
    ($($pack:ident, $unpack:ident: $codec:ident, $element:tt;)*) => {$(
        entry!($pack = Packing::pack::<$codec, $element>);
        entry!($unpack = Packing::unpack::<$codec, $element>);
    )*};
}
super::each_kernel!(entries);
