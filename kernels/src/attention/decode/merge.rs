//! The last kernel of an attention: it merges the pieces of split work tiles, and fills padding.
//!
//! The contract of every unsafe function: the launch is that of a checked plan, after its other kernels.

use core::array;
use core::ops::Range;

use bytemuck::Zeroable;

use super::Piece;
use super::partial::{Destination, Partial};
use crate::WARP_LANES;
use crate::attention::softmax::Totals;
use crate::attention::{GpuReader, Params, WorkTile};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::fma;
use crate::cuda::{memory, pdl, warp};

/// Columns that a warp loads with one instruction.
const CHUNK_COLUMNS: u32 = 4 * WARP_LANES;

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_merge(params: Params, own_tables: u64) {
    let (split, (number, warps)) = (&params.split, warp::index_in_grid());
    // SAFETY: the host passes a checked plan, with a warp or more for each block that split keys.
    unsafe {
        let (number, blocks) = (warp::uniform(number), split.blocks.max(1));
        let (block, rows) = (number % blocks, (number / blocks, warps / blocks));
        // A first pass, over a piece of no rows, brings the code into the caches while it waits.
        for_each(optimisation_barrier(2), (0, 1), |pass| {
            if pass == 1 {
                pdl::follow_earlier_kernels();
            }
            let has_rows = (split.partials != 0) & (rows.0 < rows.1);
            let piece = split.read_header(block, has_rows & (pass == 1));
            let end = if pass == 0 { rows.0 + u32::from(has_rows) } else { piece.rows };
            for_each(end, rows, |row| match params.value_dim > CHUNK_COLUMNS && piece.count <= 8 {
                true => merge_row::<4, 4>(&params, &piece, block, row),
                false => merge_row::<16, 1>(&params, &piece, block, row),
            });
        });
        if params.queries.integers.table.is_present() {
            fill_padding(&params, GpuReader::new(own_tables), (number, warps));
        }
    }
}

#[inline(always)]
fn for_each(end: u32, (mut index, step): (u32, u32), mut work: impl FnMut(u32)) {
    while index < end {
        work(index);
        index += step;
    }
}

/// Pieces are merged in the order of their keys, so the result repeats bit for bit. The loads of
/// `CHUNKS` of `PIECES` pieces are in flight together.
#[inline(always)]
unsafe fn merge_row<const PIECES: usize, const CHUNKS: usize>(
    params: &Params,
    piece: &Piece,
    block: u32,
    row: u32,
) {
    let (split, dim, lane) = (&params.split, params.value_dim, warp::opaque_lane());
    let [first, own, next] =
        [1, 0, 2 * split.siblings.get()].map(|slot| split.slot_row(2 * block + slot, row, dim));
    let start = |number: u32| {
        if number == 0 { first } else { own + u64::from(number) * u64::from((next - own) as u32) }
    };
    // SAFETY: the module's contract; the pieces' blocks have written their slots.
    for_each(dim, (0, CHUNKS as u32 * CHUNK_COLUMNS), |first_column| unsafe {
        let column = |chunk: usize| first_column + chunk as u32 * CHUNK_COLUMNS + 4 * lane;
        let (mut totals, mut sums) = (Totals::NONE, [[0.0; 4]; CHUNKS]);
        for_each(piece.count.max(1), (0, PIECES as u32), |done| {
            // Each lane has one piece's totals, and a few columns of every piece.
            let number = done + lane % PIECES as u32;
            let [base, sum, ..] =
                memory::load_vector(start(number) + u64::from(4 * dim), number < piece.count);
            let values: [[_; CHUNKS]; PIECES] = array::from_fn(|at| {
                let (from, exists) = (start(done + at as u32), done + (at as u32) < piece.count);
                array::from_fn(|chunk| {
                    memory::load_vector(
                        from + u64::from(4 * column(chunk)),
                        exists & (column(chunk) < dim),
                    )
                })
            });
            let own = Partial::from_bits([0; 4], [base, sum], number < piece.count).totals;
            let base = across::<PIECES>(own.base, f32::max).max(totals.base);
            let (factor, earlier) = (own.factor_for(base), totals.factor_for(base));
            totals = Totals {
                base,
                sum: fma(totals.sum, earlier, across::<PIECES>(own.sum * factor, |a, b| a + b)),
            };
            let factors: [_; PIECES] =
                array::from_fn(|at| f32::from_bits(warp::shuffle(factor.to_bits(), at as u32)));
            sums = array::from_fn(|chunk| {
                array::from_fn(|at| {
                    let add = |sum, piece: usize| {
                        fma(f32::from_bits(values[piece][chunk][at]), factors[piece], sum)
                    };
                    (0..PIECES).fold(sums[chunk][at] * earlier, add)
                })
            });
        });
        let to = Destination::new(params, (piece, None), row, totals, column(0) == 0);
        let _: [(); CHUNKS] = array::from_fn(|chunk| to.store(column(chunk), sums[chunk]));
    });
}

/// Combines the values of `LANES` neighbouring lanes.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
unsafe fn across<const LANES: usize>(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    // SAFETY: the same contract.
    (0..LANES.ilog2())
        .fold(value, |value, step| combine(value, unsafe { warp::exchange(value, 1 << step) }))
}

/// Rows that belong to no sequence get zeros, and a log-sum-exp of minus infinity. Those that a
/// wrong table leaves unwritten get NaN.
#[inline(always)]
unsafe fn fill_padding(params: &Params, reader: GpuReader, place: (u32, u32)) {
    let (heads, most, lane) = (params.schedule.heads(), params.queries.most, warp::lane());
    let fill = |head: u32, at: (u32, u32), is_nan: bool| {
        let vector = [if is_nan { u32::MAX } else { 0 }; 4];
        for_each(params.value_dim / 8, (lane, WARP_LANES), |chunk| {
            // SAFETY: the module's contract, and the callers keep to the output's rows.
            unsafe {
                memory::store_vector(params.out.at(head, at) + u64::from(16 * chunk), vector, true)
            }
        })
    };
    let is_packed = params.out.is_packed != 0;
    if is_packed {
        let (last, capacity) = (params.batch - 1, params.queries.capacity);
        let [first, end] = [0, last].map(|batch| params.work_tile_at(batch, 0, 0, reader));
        let beside = |work: &WorkTile, tokens: Range<u32>| {
            for_each(tokens.end, (tokens.start + place.0, place.1), |token| {
                // Only the starts of the queries say which rows are padding.
                let starts = Params { keys: Zeroable::zeroed(), ..*params };
                let is_wrong = starts.has_wrong_tables::<0>(work, 0..0, (lane, WARP_LANES), reader);
                // SAFETY: the lanes of a warp share their token.
                let is_wrong = unsafe { warp::any(is_wrong) };
                for_each(heads, (0, 1), |head| fill(head, (0, token), is_wrong))
            })
        };
        beside(&first, 0..first.query_start);
        beside(&end, end.query_start + end.queries..capacity);
        // Only a limit below the tensor's own can cut a sequence short of the next.
        for_each(if params.queries.limit < capacity { last } else { 0 }, place, |batch| {
            let [(start, length), (next, _)] =
                [batch, batch + 1].map(|at| params.queries.of(at, reader));
            for_each(next, (start + length, 1), |token| {
                for_each(heads, (0, 1), |head| fill(head, (0, token), true))
            });
        });
    }
    for_each(
        if is_packed && params.log_sum_exp == 0 { 0 } else { params.batch * heads },
        place,
        |at| {
            let (batch, head) = (at / heads.max(1), at % heads.max(1));
            let (_, length) = params.queries.of(batch, reader);
            for_each(if is_packed { 0 } else { most }, (length, 1), |row| {
                fill(head, (batch, row), false)
            });
            for_each(
                if params.log_sum_exp == 0 { 0 } else { most },
                (length + lane, WARP_LANES),
                |row| {
                    let address = params.log_sum_exp_at(batch, head, row);
                    // SAFETY: the module's contract, and the row is one of the table's.
                    unsafe { memory::store::<32>(address, f32::NEG_INFINITY.to_bits(), true) }
                },
            );
        },
    );
}
