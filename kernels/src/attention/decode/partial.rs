//! Partial results: how they are merged, and where a piece's rows go.

use core::array;

use super::{Piece, Split};
use crate::attention::softmax::Totals;
use crate::attention::{Params, WorkTile};
use crate::cuda::float::{fma, pack_as};
use crate::cuda::memory;

/// Four columns of a row that is not normalised yet.
#[derive(Clone, Copy)]
pub struct Partial {
    pub totals: Totals,
    pub values: [f32; 4],
}

impl Partial {
    pub const NONE: Self = Self { totals: Totals::NONE, values: [0.0; 4] };

    #[inline(always)]
    pub fn from_bits(values: [u32; 4], [base, sum]: [u32; 2], exists: bool) -> Self {
        let totals = Totals { base: f32::from_bits(base), sum: f32::from_bits(sum) };
        if exists { Self { totals, values: values.map(f32::from_bits) } } else { Self::NONE }
    }

    #[inline(always)]
    pub fn merge<const N: usize>(self, others: [Self; N]) -> Self {
        let base = (0..N).fold(self.totals.base, |base, at| base.max(others[at].totals.base));
        let add = |all: Self, Self { totals, values }: Self| {
            let factor = totals.factor_for(base);
            Self {
                totals: Totals { base, sum: fma(totals.sum, factor, all.totals.sum) },
                values: array::from_fn(|at| fma(values[at], factor, all.values[at])),
            }
        };
        (0..N).fold(add(Self::NONE, self), |all, at| add(all, others[at]))
    }
}

/// Where one row goes: to a slot as it is, or to the output, normalised.
pub struct Destination {
    address: u64,
    is_slot: bool,
    /// Not an `Option`: ptxas would keep its undefined payload in a register throughout the kernel.
    factor: f32,
    /// 0 if the row does not exist.
    columns: u32,
    is_bf16: bool,
}

impl Destination {
    /// Also stores the row's totals, or its log-sum-exp, if this lane `is_leader`.
    ///
    /// # Safety
    /// The piece is one of a checked plan, and the slot is the piece's.
    #[inline(always)]
    pub unsafe fn new(
        params: &Params,
        (piece, slot): (&Piece, Option<u32>),
        index: u32,
        totals: Totals,
        is_leader: bool,
    ) -> Self {
        let (work, row, dim) = (&piece.work, piece.row(params, index), params.value_dim);
        let (columns, is_bf16) = (if row.exists { dim } else { 0 }, params.is_bf16 != 0);
        // SAFETY: the same contract.
        unsafe {
            if let Some(slot) = slot {
                let address = params.split.slot_row(slot, index, dim);
                let bits = [totals.base.to_bits(), totals.sum.to_bits(), 0, 0];
                memory::store_vector(address + u64::from(4 * dim), bits, is_leader & row.exists);
                return Self { address, is_slot: true, factor: 1.0, columns, is_bf16 };
            }
            let (inverse, log_sum_exp) = totals.finish(params.sink(row.head));
            memory::store::<32>(
                params.log_sum_exp_at(work.batch, row.head, row.query),
                log_sum_exp.to_bits(),
                is_leader
                    & row.exists
                    & (params.log_sum_exp != 0)
                    & (row.query < params.queries.most),
            );
            let place = params.out.coordinates(work.batch, work.query_start, row.query);
            let factor = inverse * params.cache_scale(1, work.head);
            Self {
                address: params.out.at(row.head, place),
                is_slot: false,
                factor,
                columns,
                is_bf16,
            }
        }
    }

    /// Stores four values from `column`, if the row has it.
    #[inline(always)]
    pub fn store(&self, column: u32, values: [f32; 4]) {
        self.store_apart::<2>(column, 2, |at| [values[2 * at], values[2 * at + 1]]);
    }

    /// Stores `N` pairs that lie `step` apart from an even `column`, if the row has them.
    #[inline(always)]
    pub fn store_apart<const N: usize>(
        &self,
        column: u32,
        step: u32,
        pair: impl Fn(usize) -> [f32; 2],
    ) {
        let left = self.columns as i32 - column as i32;
        let offsets = || {
            (0..N).map(|at| {
                (pair(at), u64::from(at as u32 * step), ((at as u32 * step) as i32) < left)
            })
        };
        // SAFETY: the constructor's contract, and the columns are checked.
        unsafe {
            match (self.is_slot, self.factor) {
                (true, _) => offsets().for_each(|(pair, offset, exists)| {
                    memory::store_pair(
                        self.address + 4 * u64::from(column) + 4 * offset,
                        pair,
                        exists,
                    )
                }),
                (false, factor) => offsets().for_each(|([first, second], offset, exists)| {
                    let reg = pack_as(self.is_bf16, first * factor, second * factor);
                    memory::store::<32>(
                        self.address + 2 * u64::from(column) + 2 * offset,
                        reg,
                        exists,
                    )
                }),
            }
        }
    }
}

impl Split {
    /// Tells the merge of the work tile that this block starts and others finish, if there is one.
    ///
    /// # Safety
    /// The launch is that of a checked plan, and one thread of the block `is_leader`.
    #[inline(always)]
    pub unsafe fn write_header(&self, block: u32, piece: Option<&Piece>, is_leader: bool) {
        let header = piece.map_or([[0; 4]; 2], |&Piece { ref work, rows, count, .. }| {
            [[count, rows, work.first_row, work.head], [work.batch, work.query_start, 0, 0]]
        });
        let is_written =
            is_leader & (self.partials != 0) & piece.is_none_or(|piece| piece.count > 1);
        // SAFETY: the same contract.
        unsafe {
            memory::store_vector(self.header(block), header[0], is_written);
            memory::store_vector(self.header(block) + 16, header[1], is_written);
        }
    }

    /// It has no rows unless `active`, or if there is nothing to merge. Of its lengths and tiles, the merge needs none.
    ///
    /// # Safety
    /// If `active`, the block has written its header.
    #[inline(always)]
    pub unsafe fn read_header(&self, block: u32, active: bool) -> Piece {
        // SAFETY: the same contract.
        let [[count, rows, first_row, head], [batch, query_start, ..]] = [0, 16]
            .map(|offset| unsafe { memory::load_vector(self.header(block) + offset, active) });
        let work =
            WorkTile { batch, head, first_row, query_start, queries: 0, key_start: 0, keys: 0 };
        Piece { work, rows, tiles: 0..0, count }
    }
}
