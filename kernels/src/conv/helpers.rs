//! The small kernels round a convolution.

use core::array;

use cuda_std::thread;

use super::epilogue::join;
use super::{Cast, HELPER_THREADS, Sum};
use crate::common::element::BF16;
use crate::cuda::float::pack_as;
use crate::cuda::memory;

#[inline(always)]
fn thread_in_grid() -> u32 {
    thread::block_idx_x() * HELPER_THREADS + thread::thread_idx_x()
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_conv_sum(
    Sum { output, groups, splits }: Sum,
    own_tables: u64,
) {
    let ((pixel, group), mut acc) = (groups.div_rem(thread_in_grid()), [0.0; 8]);
    let mut address = own_tables + 32 * u64::from(thread_in_grid());
    // SAFETY: the host passes a checked plan, whose own tables hold these sums.
    unsafe {
        for _ in 0..splits {
            let part = join(
                [0, 16].map(|offset| memory::load_vector(address + offset, pixel < output.pixels)),
            );
            acc = array::from_fn(|index| acc[index] + part[index]);
            address += 32 * u64::from(output.pixels * groups.get());
        }
        output.finish(output.memory.address(own_tables), pixel, 8 * group, acc);
    }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_conv_cast(cast: Cast, _: u64) {
    let index = thread_in_grid();
    let (rest, channel) = cast.channels.div_rem(index);
    let (outer, tap) = cast.taps.div_rem(rest);
    let from = (outer * cast.channels.get() + channel) * cast.taps.get() + tap;
    // SAFETY: both arrays have `count` elements.
    unsafe {
        let value =
            f32::from_bits(memory::load::<32>(cast.src + 4 * u64::from(from), index < cast.count));
        let reg = pack_as(cast.element == BF16, value, 0.0);
        memory::store::<16>(cast.dst + 2 * u64::from(index), reg, index < cast.count);
    }
}
