//! The epilogue: from accumulators to the output.
//!
//! A warp's accumulators leave in sub-tiles of 16 pixels and 32 filters, through shared memory, so that each
//! lane gets eight adjacent filters of two pixels.

use core::array;

use super::Output;
use crate::common::element::{BF16, F32};
use crate::common::tile::{WARP_ROWS, accumulator_place, swizzled};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::{pack_as, unpack};
use crate::cuda::{memory, shared, warp};

pub const SUBTILE_FILTERS: u32 = 32;
pub const SUBTILE_ACCUMULATORS: usize = 16;

/// # Safety
/// `staging` is the warp's own, and has room for a sub-tile.
#[inline(always)]
pub unsafe fn stage<const N: usize>(acc: &[f32; N], subtile: usize, staging: u32) {
    let lane = warp::opaque_lane();
    for pair in 0..SUBTILE_ACCUMULATORS / 2 {
        let ((row, column), at) =
            (accumulator_place(lane, 2 * pair as u32), subtile * SUBTILE_ACCUMULATORS + 2 * pair);
        let address = staging + swizzled(WARP_ROWS, row, column / 4) + column % 4 * 4;
        // SAFETY: the same contract.
        unsafe { shared::store_pair(address, [acc[at], acc[at + 1]]) }
    }
}

/// This lane's pixel and first filter in one half of a sub-tile, and the offsets of its two chunks.
#[inline(always)]
pub fn share_of_subtile(half: u32) -> (u32, u32, [u32; 2]) {
    let lane = warp::opaque_lane();
    let (row, group) = (8 * half + lane / 4, lane % 4);
    (row, 8 * group, [0, 1].map(|chunk| swizzled(WARP_ROWS, row, 2 * group + chunk)))
}

#[inline(always)]
pub fn join([low, high]: [[u32; 4]; 2]) -> [f32; 8] {
    array::from_fn(|index| f32::from_bits(if index < 4 { low[index % 4] } else { high[index % 4] }))
}

impl Output {
    /// Stores a warp's accumulators, which cover `filters` filters and M tiles of 16 rows.
    ///
    /// # Safety
    /// The whole warp calls it with staging memory of its own, and the output is at `address`.
    #[inline(always)]
    pub unsafe fn epilogue<const N: usize>(
        &self,
        acc: &[f32; N],
        address: u64,
        pixel_of: impl Fn(u32) -> u32,
        [first_filter, filters]: [u32; 2],
        staging: u32,
    ) {
        // Real loops, so that there is one copy of the long code that finishes.
        for subtile in 0..optimisation_barrier((N / SUBTILE_ACCUMULATORS) as u32) {
            let (m_tile, across) =
                (subtile * SUBTILE_FILTERS / filters, subtile * SUBTILE_FILTERS % filters);
            // SAFETY: the same contract.
            unsafe {
                for candidate in 0..N / SUBTILE_ACCUMULATORS {
                    if candidate as u32 == optimisation_barrier(subtile) {
                        stage(acc, candidate, staging);
                    }
                }
                warp::sync();
                for half in 0..optimisation_barrier(2) {
                    let (row, column, chunks) = share_of_subtile(half);
                    let values = join(chunks.map(|chunk| shared::load_chunk(staging + chunk)));
                    self.finish(
                        address,
                        pixel_of(m_tile * WARP_ROWS + row),
                        optimisation_barrier(first_filter + across + column),
                        values,
                    );
                }
                warp::sync();
            }
        }
    }

    /// [`epilogue`](Self::epilogue) for one M tile and an output of 16 bits with a tensor `map`, several
    /// times faster. The stores go on after it returns.
    ///
    /// # Safety
    /// As for `epilogue`. `staging` has two buffers if there are several atoms, and the warp calls
    /// [`wait_until_stores_have_read`](crate::cuda::bulk::wait_until_stores_have_read) before it ends.
    #[cfg(feature = "conv_hopper")]
    #[inline(always)]
    pub unsafe fn epilogue_16_bit<const ELEMENT: u32, const ACTIVATES: bool, const N: usize>(
        &self,
        acc: &[f32; N],
        map: u64,
        [first_filter, x, y, image]: [u32; 4],
        staging: u32,
    ) {
        use crate::common::epilogue::{ATOM_ACCUMULATORS, stage_atom};
        use crate::common::tile::{ATOM_COLUMNS, STAGING_BYTES};
        use crate::cuda::{bulk, tma};

        let _: [(); 4] = array::from_fn(|atom| {
            if atom >= N / ATOM_ACCUMULATORS {
                return;
            }
            let filter = optimisation_barrier(first_filter) + atom as u32 * ATOM_COLUMNS;
            let staging = staging + atom as u32 % 2 * STAGING_BYTES;
            // SAFETY: the same contract, and the map leaves out what does not exist.
            unsafe {
                // Each lane fetches two of the atom's biases, and passes them round.
                let lane = warp::opaque_lane();
                let bias: [f32; 2] = if ACTIVATES {
                    self.bias_of(|next| filter + 2 * lane + next as u32)
                } else {
                    [0.0; 2]
                };
                let value = |at: usize| {
                    let (sum, column) =
                        (acc[atom * ATOM_ACCUMULATORS + at], accumulator_place(lane, at as u32).1);
                    if ACTIVATES {
                        self.activated(
                            sum + f32::from_bits(warp::shuffle(bias[at % 2].to_bits(), column / 2)),
                        )
                    } else {
                        sum
                    }
                };
                match N / ATOM_ACCUMULATORS {
                    1 => bulk::wait_until_stores_have_read(),
                    _ => bulk::wait_until_earlier_stores_have_read(),
                }
                warp::sync();
                stage_atom(staging, |at| pack_as(ELEMENT == BF16, value(at), value(at + 1)));
                tma::fence();
                warp::sync();
                tma::store_box(
                    map,
                    [filter, x, y, image],
                    staging,
                    (lane == 0) & (filter < self.filters),
                );
            }
        });
    }

    #[inline(always)]
    pub fn activates(&self) -> bool {
        self.bias != 0 || self.has_relu != 0
    }

    /// The bias of some filters, or zeros.
    ///
    /// # Safety
    /// The bias, if there is one, has a value for each filter.
    #[inline(always)]
    pub unsafe fn bias_of<const N: usize>(&self, filter_of: impl Fn(usize) -> u32) -> [f32; N] {
        let (at, exists) = (
            |index, bytes| self.bias + u64::from(filter_of(index)) * bytes,
            |index| (filter_of(index) < self.filters) & (self.bias != 0),
        );
        // SAFETY: the same contract.
        unsafe {
            match self.bias_element {
                F32 => array::from_fn(|index| {
                    f32::from_bits(memory::load::<32>(at(index, 4), exists(index)))
                }),
                half => array::from_fn(|index| {
                    unpack(half == BF16, memory::load::<16>(at(index, 2), exists(index)))
                }),
            }
        }
    }

    /// Unlike `max`, this keeps a NaN.
    #[inline(always)]
    pub fn activated(&self, value: f32) -> f32 {
        if (self.has_relu != 0) & (value < 0.0) { 0.0 } else { value }
    }

    /// Adds the bias, applies ReLU and stores what lies inside the output.
    ///
    /// # Safety
    /// The output is at `address`. If it is aligned, `filter` is a multiple of 8.
    #[inline(always)]
    pub unsafe fn finish(&self, address: u64, pixel: u32, filter: u32, mut values: [f32; 8]) {
        // SAFETY: the same contract.
        unsafe {
            if self.activates() {
                let bias: [f32; 8] = self.bias_of(|index| filter + index as u32);
                values = array::from_fn(|index| self.activated(values[index] + bias[index]));
            }
            self.store(address + self.offset(pixel), pixel < self.pixels, filter, values);
        }
    }

    /// Stores those of eight filters that exist, if the pixel does.
    ///
    /// # Safety
    /// As for [`finish`](Self::finish), with the pixel at `row`.
    #[inline(always)]
    pub unsafe fn store(&self, row: u64, has_pixel: bool, filter: u32, values: [f32; 8]) {
        let exists = |index: usize| has_pixel & (filter + (index as u32) < self.filters);
        // SAFETY: only elements that exist are touched, and vectors only if they are aligned.
        unsafe {
            if self.element == F32 {
                let (first, regs) = (row + 4 * u64::from(filter), values.map(f32::to_bits));
                if self.is_aligned != 0 {
                    memory::store_vector(first, array::from_fn(|index| regs[index]), exists(0));
                    memory::store_vector(
                        first + 16,
                        array::from_fn(|index| regs[4 + index]),
                        exists(0),
                    );
                } else {
                    (0..8).for_each(|index| {
                        memory::store::<32>(first + 4 * index as u64, regs[index], exists(index))
                    });
                }
            } else {
                let first = row + 2 * u64::from(filter);
                let regs = array::from_fn(|reg| {
                    pack_as(self.element == BF16, values[2 * reg], values[2 * reg + 1])
                });
                if self.is_aligned != 0 {
                    memory::store_vector(first, regs, exists(0));
                } else {
                    let half = |index: usize| regs[index / 2] >> (index % 2 * 16);
                    (0..8).for_each(|index| {
                        memory::store::<16>(first + 2 * index as u64, half(index), exists(index))
                    });
                }
            }
        }
    }
}
