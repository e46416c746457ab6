//! The entry points. Each has the contract of [`GpuTables::new`].

use super::{Transpose, UnalignedTranspose, Write};
use crate::movement::gpu::GpuTables;

macro_rules! entries {
    ($($name:ident($params:ty) = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: $params, own_tables: u64, fault: u64) {
            #[cfg(feature = "hopper")]
            crate::cuda::pdl::follow_earlier_kernels();
            // SAFETY: the host passes a checked plan and the address of its tables.
            let tables = unsafe { GpuTables::new(own_tables, fault) };
            $body(&params, &mut tables.warp(), &tables);
        }
    )*};
}

entries! {
    kvferry_transpose_1(Transpose) = Transpose::run::<16, false>;
    kvferry_transpose_2(Transpose) = Transpose::run::<8, false>;
    kvferry_transpose_4(Transpose) = Transpose::run::<4, false>;
    kvferry_transpose_8(Transpose) = Transpose::run::<2, false>;
    kvferry_transpose_1_capped(Transpose) = Transpose::run::<16, true>;
    kvferry_transpose_2_capped(Transpose) = Transpose::run::<8, true>;
    kvferry_transpose_4_capped(Transpose) = Transpose::run::<4, true>;
    kvferry_transpose_8_capped(Transpose) = Transpose::run::<2, true>;
    kvferry_transpose_unaligned_1(UnalignedTranspose) = UnalignedTranspose::run::<8>;
    kvferry_transpose_unaligned_2(UnalignedTranspose) = UnalignedTranspose::run::<16>;
    kvferry_transpose_unaligned_4(UnalignedTranspose) = UnalignedTranspose::run::<32>;
    kvferry_write_vectors(Write) = Write::vectors;
    kvferry_write_fp8(Write) = Write::fp8;
    kvferry_write_elements(Write) = Write::elements;
}
