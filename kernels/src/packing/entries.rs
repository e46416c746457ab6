//! The entry points. Each has the contract of [`GpuTables::new`].

use super::{INT4, INT8, LOSSLESS, Packing};
use crate::cuda::warp;
use crate::movement::gpu::GpuTables;

macro_rules! entries {
    ($($name:ident = $body:expr;)*) => {$(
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
    )*};
}

entries! {
    kvferry_pack_lossless = Packing::pack::<LOSSLESS, true>;
    kvferry_unpack_lossless = Packing::unpack::<LOSSLESS, true>;
    kvferry_pack_int8_f16 = Packing::pack::<INT8, false>;
    kvferry_unpack_int8_f16 = Packing::unpack::<INT8, false>;
    kvferry_pack_int8_bf16 = Packing::pack::<INT8, true>;
    kvferry_unpack_int8_bf16 = Packing::unpack::<INT8, true>;
    kvferry_pack_int4_f16 = Packing::pack::<INT4, false>;
    kvferry_unpack_int4_f16 = Packing::unpack::<INT4, false>;
    kvferry_pack_int4_bf16 = Packing::pack::<INT4, true>;
    kvferry_unpack_int4_bf16 = Packing::unpack::<INT4, true>;
}
