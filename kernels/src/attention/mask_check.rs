//! Finds the negative values of a mask of halves, which show that it was meant to be added.

use super::Params;
use super::work_tile::GpuReader;
use crate::WARP_LANES;
use crate::cuda::{memory, warp};

/// The sign bit alone is minus zero.
const SIGN: u32 = 0x8000;
/// Two halves that are NaN in f16 and in bf16.
const NANS: u32 = 0x7FFF_7FFF;

/// Its schedule has a work tile for each row of the mask, and the heads that share one form a group.
/// A negative value sets the counter to 1 or, with no counter, makes those rows of the output NaN.
#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_check_mask(params: Params, own_tables: u64) {
    let (mut number, warps) = warp::index_in_grid();
    // SAFETY: the host passes a checked plan, and the lanes of a warp share their row.
    unsafe {
        while number < params.schedule.work_tiles {
            let work = params.work_tile(number, 1, GpuReader::new(own_tables));
            let (mask, exists) = (&params.dense, work.first_row < work.queries);
            let row = mask.at([work.batch, work.head, work.first_row, 0]);
            let (mut key, mut is_negative) = (warp::lane(), false);
            while key < work.keys {
                is_negative |= memory::load::<16>(row + 2 * u64::from(key), exists) > SIGN;
                key += WARP_LANES;
            }
            if warp::any(is_negative) {
                memory::store::<32>(params.counter, 1, params.counter != 0);
                let place = params.out.coordinates(work.batch, work.query_start, work.first_row);
                let mut head = warp::lane();
                while params.counter == 0 && head < params.group.get() {
                    let mut pair = 0;
                    while pair < params.value_dim / 2 {
                        memory::store::<32>(
                            params.out.at(work.head + head, place) + 4 * u64::from(pair),
                            NANS,
                            true,
                        );
                        pair += 1;
                    }
                    head += WARP_LANES;
                }
            }
            number += warps;
        }
    }
}
