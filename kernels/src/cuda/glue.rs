//! What cuda_std expects from the NVVM back end, provided on rustc's own nvptx target.

use core::arch::nvptx;

macro_rules! nvvm_symbols {
    ($($symbol:ident $(-> $result:ty)? = $intrinsic:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $symbol() $(-> $result)? {
            // SAFETY: these intrinsics take no operands and touch no memory.
            unsafe { nvptx::$intrinsic() $(as $result)? }
        }
    )*};
}

nvvm_symbols! {
    __nvvm_thread_idx_x -> u32 = _thread_idx_x;
    __nvvm_block_idx_x -> u32 = _block_idx_x;
    __nvvm_block_dim_x -> u32 = _block_dim_x;
    __nvvm_grid_dim_x -> u32 = _grid_dim_x;
    __nvvm_block_barrier = _syncthreads;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: a trap ends the kernel and has no preconditions.
    unsafe { nvptx::trap() }
}
