//! The online softmax of a warp's 16 rows, of which each lane has a share in two.

use core::array;
use core::f32::consts::{LN_2, LOG2_E};

use super::{Params, WorkTile, range_bits};
use crate::common::epilogue::{ATOM_ACCUMULATORS, ROW_STEP, atom_by_rows, share_of_atom};
use crate::common::tile::{ATOM_COLUMNS, CHUNK_BYTES};
use crate::cuda::float::{exp2, exp2_by_polynomial, fma, log2, pack, pack_as, reciprocal, tanh};
use crate::cuda::{memory, warp};

/// A row's base moves only when a score passes it by this many powers of two, so most tiles need no
/// rescaling. Weights of up to 256 lose nothing in f16.
const HEADROOM: f32 = 8.0;

/// From here, the rounding of a scaled base could make every weight overflow or vanish.
const HUGE: f32 = (1 << 26) as f32;

/// The row that a register belongs to: 0 or 1.
#[inline(always)]
pub const fn row_of(register: usize) -> usize {
    register / 2 % 2
}

/// Combines a row's eight or more registers in four chains, which hides their latency.
#[inline(always)]
fn fold_row<const N: usize>(
    values: &[f32; N],
    row: usize,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let value = |index: usize| values[index / 2 * 4 + 2 * row + index % 2];
    let mut chains: [f32; 4] = array::from_fn(value);
    for index in 4..N / 2 {
        chains[index % 4] = combine(chains[index % 4], value(index));
    }
    combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]))
}

/// # Safety
/// The whole warp calls it.
#[inline(always)]
unsafe fn across_rows(mut values: [f32; 2], combine: impl Fn(f32, f32) -> f32) -> [f32; 2] {
    for step in 0..2 {
        // SAFETY: the same contract.
        let others = values.map(|value| unsafe { warp::exchange(value, 1 << step) });
        values = [combine(values[0], others[0]), combine(values[1], others[1])];
    }
    values
}

/// This lane's bits under the window, for the 16 rows from `first_row`.
#[inline(always)]
pub fn window_bits(params: &Params, work: &WorkTile, first_row: u32, first_key: u32) -> [u32; 2] {
    let lane = warp::opaque_lane();
    [0, 8].map(|row| range_bits(lane, first_key, params.visible(work, first_row + lane / 4 + row)))
}

#[inline(always)]
pub fn apply_mask<const S: usize>(scores: &mut [f32; S], bits: [u32; 2]) {
    replace_hidden(scores, bits, f32::NEG_INFINITY);
}

#[inline(always)]
fn replace_hidden<const S: usize>(scores: &mut [f32; S], bits: [u32; 2], hidden: f32) {
    for row in 0..2 {
        for bit in 0..S / 2 {
            let score = &mut scores[bit / 2 * 4 + 2 * row + bit % 2];
            *score = if bits[row] & 1 << bit != 0 { *score } else { hidden };
        }
    }
}

/// The first half of a soft cap, if there is one. The softmax's scale is the other.
#[inline(always)]
pub fn apply_softcap<const S: usize>(scores: &mut [f32; S], params: &Params) {
    if params.softcap != 0.0 {
        scores.iter_mut().for_each(|score| *score = tanh(*score * params.softcap));
    }
}

/// Weights `16 × step` onwards, as a left operand.
#[inline(always)]
pub fn operand<const BF16: bool, const S: usize>(weights: &[f32; S], step: usize) -> [u32; 4] {
    array::from_fn(|reg| pack::<BF16>(weights[8 * step + 2 * reg], weights[8 * step + 2 * reg + 1]))
}

/// Multiplies each row by its factor, unless all of the warp's are 1.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn rescale<const O: usize>(out: &mut [f32; O], factors: [f32; 2]) {
    // SAFETY: the same contract.
    if unsafe { warp::any((factors[0] != 1.0) | (factors[1] != 1.0)) } {
        for (register, value) in out.iter_mut().enumerate() {
            *value *= factors[row_of(register)];
        }
    }
}

/// A row's weights so far: each is exp(its logit - base), and they add up to `sum`.
#[derive(Clone, Copy)]
pub struct Totals {
    pub base: f32,
    pub sum: f32,
}

impl Totals {
    pub const NONE: Self = Self { base: f32::NEG_INFINITY, sum: 0.0 };

    #[inline(always)]
    pub fn nan_if(self, has_wrong_tables: bool) -> Self {
        Self { sum: if has_wrong_tables { f32::NAN } else { self.sum }, ..self }
    }

    /// What its weights are multiplied by under a `base` that is no lower.
    #[inline(always)]
    pub fn factor_for(self, base: f32) -> f32 {
        if self.base == base { 1.0 } else { exp2((self.base - base) * LOG2_E) }
    }

    /// What normalises the row, and its log-sum-exp. A sink is a logit with no value.
    #[inline(always)]
    pub fn finish(self, sink: f32) -> (f32, f32) {
        let base = self.base.max(sink);
        let of_sink = exp2((sink - base.max(f32::MIN)) * LOG2_E);
        let sum = fma(self.sum, self.factor_for(base), of_sink);
        Self { base, sum }.normalise(self.factor_for(base))
    }

    /// The same with no sink, for weights that must first be multiplied by `factor`.
    #[inline(always)]
    fn normalise(self, factor: f32) -> (f32, f32) {
        let inverse = if self.sum == 0.0 { 0.0 } else { factor * reciprocal(self.sum) };
        (inverse, fma(log2(self.sum), LN_2, self.base))
    }
}

/// How a prefill kernel's sums become its output.
#[derive(Clone, Copy)]
pub struct Scaling {
    /// What the softmax was given for each row.
    pub scores: [f32; 2],
    pub values: f32,
    pub is_bf16: bool,
}

impl Scaling {
    /// With no bias, and K and V of Q's type.
    #[inline(always)]
    pub fn plain(params: &Params, is_bf16: bool) -> Self {
        Self { scores: [params.scale; 2], values: 1.0, is_bf16 }
    }
}

#[derive(Clone, Copy)]
pub struct OnlineSoftmax {
    /// Weights are 2^((score - base) × scale).
    bases: [f32; 2],
    /// Of this lane's weights only.
    sums: [f32; 2],
}

impl OnlineSoftmax {
    pub const NEW: Self = Self { bases: [f32::NEG_INFINITY; 2], sums: [0.0; 2] };

    #[inline(always)]
    pub fn nan_if(self, has_wrong_tables: bool) -> Self {
        Self { sums: if has_wrong_tables { [f32::NAN; 2] } else { self.sums }, ..self }
    }

    /// Turns scores into weights, and returns the factors for the output so far. Each row has a
    /// scale, which is above 0.
    ///
    /// # Safety
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn update<const S: usize>(
        &mut self,
        scores: &mut [f32; S],
        scales: [f32; 2],
    ) -> [f32; 2] {
        // SAFETY: the same contract.
        unsafe { self.update_ahead::<S, 0>(scores, scales) }
    }

    /// The same, but the first `AHEAD` weights are computed beside the maxima, in case no base
    /// moves. That takes as many more registers.
    ///
    /// # Safety
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn update_ahead<const S: usize, const AHEAD: usize>(
        &mut self,
        scores: &mut [f32; S],
        scales: [f32; 2],
    ) -> [f32; 2] {
        let offsets_of = |bases: [f32; 2]| [0, 1].map(|row| -bases[row] * scales[row]);
        let (mut factors, mut offsets) = ([1.0; 2], offsets_of(self.bases));
        let weight = |scores: &[f32; S], offsets: [f32; 2], register: usize| {
            exp2(fma(scores[register], scales[row_of(register)], offsets[row_of(register)]))
        };
        let mut ahead: [f32; AHEAD] = array::from_fn(|register| weight(scores, offsets, register));
        let tops = [0, 1].map(|row| fold_row(scores, row, f32::max));
        let rise = |row: usize, top: f32, base: f32| (top - base) * scales[row];
        let is_unusual = |row: usize| {
            (rise(row, tops[row], self.bases[row]) > HEADROOM) | (offsets[row].abs() >= HUGE)
        };
        // SAFETY: the same contract, and the whole warp takes the same branches.
        unsafe {
            // Few tiles move a base, and the rest need not wait for the other lanes' maxima.
            if warp::any(is_unusual(0) | is_unusual(1)) {
                let tops = across_rows(tops, f32::max);
                let rises = [0, 1].map(|row| rise(row, tops[row], self.bases[row]));
                self.bases = [0, 1]
                    .map(|row| if rises[row] > HEADROOM { tops[row] } else { self.bases[row] });
                factors = rises.map(|rise| exp2(if rise > HEADROOM { -rise } else { 0.0 }));
                offsets = offsets_of(self.bases);
                if warp::any((offsets[0].abs() >= HUGE) | (offsets[1].abs() >= HUGE)) {
                    self.subtract_huge_bases(scores, &mut offsets);
                }
                ahead = array::from_fn(|register| weight(scores, offsets, register));
            }
        }
        *scores = array::from_fn(|register| {
            ahead.get(register).copied().unwrap_or_else(|| weight(scores, offsets, register))
        });
        self.sums = [0, 1]
            .map(|row| fma(self.sums[row], factors[row], fold_row(scores, row, |a, b| a + b)));
        factors
    }

    /// Subtracts a base before the scaling if its offset would round too coarsely. Other rows
    /// are left as they are, so that none depends on its neighbours.
    #[inline(always)]
    fn subtract_huge_bases<const S: usize>(&self, scores: &mut [f32; S], offsets: &mut [f32; 2]) {
        let is_huge = offsets.map(|offset| offset.abs() >= HUGE);
        // A finite base gives a hidden score a weight of 0.
        let bases =
            [0, 1].map(|row| if is_huge[row] { self.bases[row].max(f32::MIN) } else { 0.0 });
        for (register, score) in scores.iter_mut().enumerate() {
            *score -= bases[row_of(register)];
        }
        *offsets = [0, 1].map(|row| if is_huge[row] { 0.0 } else { offsets[row] });
    }

    /// In place of a soft cap, a mask and [`update`](Self::update), if the weights are bf16 and
    /// [bounded](Params::is_bounded). With no maximum to wait for, the tanh and the exponential
    /// overlap. One unit computes both, so `emulated` of each eight exponentials do without it.
    #[inline(always)]
    pub fn update_bounded<const S: usize>(
        &mut self,
        scores: &mut [f32; S],
        params: &Params,
        emulated: usize,
        mask: Option<impl FnOnce() -> [u32; 2]>,
    ) {
        *scores = array::from_fn(|register| {
            let capped = tanh(scores[register] * params.softcap);
            // Whether a weight is emulated follows from its key alone, and not from its row.
            match (register / 4 * 2 + register % 2) * emulated % 8 < emulated {
                true => exp2_by_polynomial(capped, params.scale),
                false => exp2(capped * params.scale),
            }
        });
        let sums_of = |scores: &[f32; S]| [0, 1].map(|row| fold_row(scores, row, |a, b| a + b));
        let mut sums = sums_of(scores);
        if let Some(bits) = mask {
            replace_hidden(scores, bits(), 0.0);
            sums = sums_of(scores);
        }
        *self = Self { bases: [0.0; 2], sums: [0, 1].map(|row| self.sums[row] + sums[row]) };
    }

    /// Of this lane's two rows. A score times its row's scale is a logit.
    ///
    /// # Safety
    /// The whole warp calls it.
    #[inline(always)]
    pub unsafe fn totals(&self, logit_scales: [f32; 2]) -> [Totals; 2] {
        // SAFETY: the same contract.
        let sums = unsafe { across_rows(self.sums, |a, b| a + b) };
        [0, 1].map(|row| Totals { base: self.bases[row] * logit_scales[row], sum: sums[row] })
    }

    /// Normalises the 16 rows from `first_row`, and stores them and their log-sum-exp.
    ///
    /// # Safety
    /// The whole warp calls it for a work tile of a checked plan, with staging memory of its own.
    #[inline(always)]
    pub unsafe fn epilogue<const O: usize>(
        &self,
        out: &[f32; O],
        scaling: Scaling,
        params: &Params,
        work: &WorkTile,
        first_row: u32,
        staging: u32,
    ) {
        let lane = warp::opaque_lane();
        // SAFETY: the same contract.
        let totals = unsafe { self.totals(scaling.scores.map(|scale| scale * LN_2)) };
        let finished = match params.sinks.element_bytes {
            0 => totals.map(|totals| totals.normalise(1.0)),
            _ => {
                // SAFETY: the same contract.
                let sink = unsafe { params.sink(work.head) };
                totals.map(|totals| totals.finish(sink))
            }
        };
        let inverses = finished.map(|(inverse, _)| inverse * scaling.values);
        if params.log_sum_exp != 0 {
            for (half, &(_, value)) in finished.iter().enumerate() {
                let row = first_row + lane / 4 + 8 * half as u32;
                let value = if row < work.queries { value } else { f32::NEG_INFINITY };
                let address = params.log_sum_exp_at(work.batch, work.head, row);
                // SAFETY: the row is one of the table's.
                unsafe {
                    memory::store::<32>(
                        address,
                        value.to_bits(),
                        lane.is_multiple_of(4) && row < params.queries.most,
                    )
                };
            }
        }

        // A padded output gets zeros past the sequence's end.
        let end_row = if params.out.is_packed != 0 { work.queries } else { params.queries.most };
        let (row, chunk) = share_of_atom();
        let place = params.out.coordinates(work.batch, work.query_start, first_row + row);
        let first = params.out.at(work.head, place) + u64::from(chunk * CHUNK_BYTES);
        for atom in 0..2 * O as u32 / ATOM_COLUMNS {
            // SAFETY: the staging memory is the warp's, and rows and columns are checked.
            unsafe {
                let rows = atom_by_rows(staging, |register| {
                    let (at, inverse) =
                        (atom as usize * ATOM_ACCUMULATORS + register, inverses[row_of(register)]);
                    pack_as(scaling.is_bf16, out[at] * inverse, out[at + 1] * inverse)
                });
                for (pass, regs) in rows.iter().enumerate() {
                    let step = ROW_STEP * pass as u32;
                    let regs =
                        regs.map(|reg| if first_row + row + step < work.queries { reg } else { 0 });
                    let is_inside = first_row + row + step < end_row
                        && atom * ATOM_COLUMNS + 8 * chunk < params.value_dim;
                    let offset =
                        u64::from(step) * params.out.token + u64::from(atom * ATOM_COLUMNS * 2);
                    memory::store_vector(first + offset, regs, is_inside);
                }
            }
        }
    }
}
