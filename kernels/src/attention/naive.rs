//! Attention in three plain steps, with scores and weights stored in the inputs' precision. It is
//! the yardstick for the fused kernels' error. Its schedule has a work tile for each row.

use core::f32::consts::{LN_2, LOG2_E};

use super::work_tile::GpuReader;
use super::{Params, View, WorkTile};
use crate::WARP_LANES;
use crate::common::element::E5M2;
use crate::cuda::float::{exp2, fma, pack_as, reciprocal, unpack, widen_fp8};
use crate::cuda::{memory, warp};

/// One query. Its methods need keys and columns that exist.
struct Row<'a> {
    params: &'a Params,
    work: WorkTile,
    reader: GpuReader,
    scores: u64,
}

/// Gives `work` the rows that fall to this warp.
///
/// # Safety
/// The launch is that of a checked plan.
#[inline(always)]
unsafe fn for_each_row(params: &Params, own_tables: u64, work: impl Fn(&Row)) {
    // SAFETY: the same contract.
    let (reader, (mut number, warps)) =
        (unsafe { GpuReader::new(own_tables) }, warp::index_in_grid());
    while number < params.schedule.work_tiles {
        let scores = params.scores + 2 * u64::from(number) * u64::from(params.keys.most);
        work(&Row { params, work: params.work_tile(number, 1, reader), reader, scores });
        number += warps;
    }
}

/// Gives `work` this lane's share of `0..end`.
#[inline(always)]
fn share(end: u32, mut work: impl FnMut(u32)) {
    let mut index = warp::lane();
    while index < end {
        work(index);
        index += WARP_LANES;
    }
}

impl Row<'_> {
    #[inline(always)]
    fn keys(&self) -> u32 {
        if self.work.first_row < self.work.queries { self.work.keys } else { 0 }
    }

    #[inline(always)]
    fn own(&self, view: &View) -> u64 {
        view.at(
            self.work.head,
            view.coordinates(self.work.batch, self.work.query_start, self.work.first_row),
        )
    }

    /// The address of a key or a value, and whether it is used and its page exists.
    #[inline(always)]
    fn token(&self, view: &View, key: u32) -> (u64, bool) {
        let Self { params, work, reader, .. } = self;
        let place = match params.is_paged() {
            true => params.page_of(work, key, 1, *reader),
            false => view.coordinates(work.batch, work.key_start, key),
        };
        let exists = !params.is_paged() || place.0 < params.pages.count;
        (view.at(params.kv_head(work), place), exists && params.used_keys(work).contains(&key))
    }

    /// A pair of elements of a key or a value, as they are stored.
    #[inline(always)]
    fn cached_pair(&self, (address, exists): (u64, bool), pair: u32) -> [f32; 2] {
        let (is_fp8, pair) = (self.params.fp8 != 0, u64::from(pair));
        // SAFETY: the token has this pair.
        let (bytes, halves) = unsafe {
            let bytes = memory::load::<16>(address + 2 * pair, exists && is_fp8);
            (bytes, memory::load::<32>(address + 4 * pair, exists && !is_fp8))
        };
        let [widened, _] = widen_fp8(self.params.fp8 == E5M2, bytes);
        let widened = [0, 16].map(|shift| unpack(false, widened >> shift));
        if is_fp8 { widened } else { self.pair(halves) }
    }

    #[inline(always)]
    fn cache_scale(&self, kv: usize) -> f32 {
        // SAFETY: the row's head exists.
        unsafe { self.params.cache_scale(kv, self.params.kv_head(&self.work)) }
    }

    #[inline(always)]
    fn pair(&self, reg: u32) -> [f32; 2] {
        [reg, reg >> 16].map(|half| unpack(self.params.is_bf16 != 0, half))
    }

    #[inline(always)]
    fn score(&self, key: u32) -> f32 {
        // SAFETY: the row has a score for each key.
        self.pair(unsafe { memory::load::<16>(self.scores + 2 * u64::from(key), true) })[0]
    }

    #[inline(always)]
    fn set_score(&self, key: u32, score: f32) {
        let reg = pack_as(self.params.is_bf16 != 0, score, 0.0);
        // SAFETY: the row has a score for each key.
        unsafe { memory::store::<16>(self.scores + 2 * u64::from(key), reg, true) }
    }

    /// The logit times log2(e), or minus infinity if the key is hidden.
    #[inline(always)]
    fn masked_score(&self, key: u32) -> f32 {
        let Self { params, work, .. } = self;
        let place = [work.batch, work.head, work.first_row, key];
        // SAFETY: a mask or a bias has an element for each query and key.
        let (shows, bias) =
            unsafe { (params.dense.shows(place, true), params.bias.float_or(0.0, place, true)) };
        let tanh = |x: f32| 1.0 - 2.0 * reciprocal(1.0 + exp2(2.0 * LOG2_E * x));
        let score = self.score(key);
        let score = if params.softcap == 0.0 { score } else { tanh(score * params.softcap) };
        let sees = shows && params.visible(work, work.first_row).contains(&key);
        if sees { score * params.scale + bias / LN_2 } else { f32::NEG_INFINITY }
    }
}

#[inline(always)]
fn across_warp(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    // SAFETY: a warp stays together on its row.
    (0..5).fold(value, |value, step| combine(value, unsafe { warp::exchange(value, 1 << step) }))
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_naive_scores(params: Params, own_tables: u64) {
    let scores = |row: &Row| {
        share(row.keys(), |key| {
            let (query, token, mut sum) = (row.own(&params.q), row.token(&params.k, key), 0.0);
            for pair in 0..params.dim / 2 {
                // SAFETY: the query has this pair.
                let q = row.pair(unsafe { memory::load::<32>(query + 4 * u64::from(pair), true) });
                let k = row.cached_pair(token, pair);
                sum = fma(q[1], k[1], fma(q[0], k[0], sum));
            }
            row.set_score(key, sum * row.cache_scale(0));
        });
    };
    // SAFETY: the host passes a checked plan.
    unsafe { for_each_row(&params, own_tables, scores) }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_naive_softmax(params: Params, own_tables: u64) {
    let softmax = |row: &Row| {
        // SAFETY: the row's head exists.
        let sink = unsafe { params.sink(row.work.head) } * LOG2_E;
        let (mut top, mut sum) = (sink.max(f32::MIN), 0.0);
        share(row.keys(), |key| top = top.max(row.masked_score(key)));
        let top = across_warp(top, f32::max);
        share(row.keys(), |key| sum += exp2(row.masked_score(key) - top));
        let sum = (across_warp(sum, |a, b| a + b) + exp2(sink - top)).max(f32::MIN_POSITIVE);
        share(row.keys(), |key| row.set_score(key, exp2(row.masked_score(key) - top) / sum));
    };
    // SAFETY: the host passes a checked plan.
    unsafe { for_each_row(&params, own_tables, softmax) }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_naive_output(params: Params, own_tables: u64) {
    let output = |row: &Row| {
        let is_stored = params.out.is_packed == 0 || row.work.first_row < row.work.queries;
        share(params.value_dim / 2, |pair| {
            let (offset, mut sums) = (4 * u64::from(pair), [0.0; 2]);
            for key in 0..row.keys() {
                let values = row.cached_pair(row.token(&params.v, key), pair);
                let weight = row.score(key);
                sums = [0, 1].map(|index| fma(weight, values[index], sums[index]));
            }
            let [first, second] = sums.map(|sum| sum * row.cache_scale(1));
            let reg = pack_as(params.is_bf16 != 0, first, second);
            // SAFETY: the output has this row and these columns.
            unsafe { memory::store::<32>(row.own(&params.out) + offset, reg, is_stored) }
        });
    };
    // SAFETY: the host passes a checked plan.
    unsafe { for_each_row(&params, own_tables, output) }
}
