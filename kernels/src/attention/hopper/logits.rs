//! How the consumers of a kernel that gathers make logits: with an FP8 cache's scale, and a bias.
//!
//! A bias of the kernel's own type, in aligned rows, comes through each warp's staging memory a tile
//! ahead. Any other is read element by element when it is needed.

use core::array;
use core::f32::consts::{LN_2, LOG2_E};

use super::Block;
use super::consumer::{FIRST_WARPGROUP_BARRIER, Rows};
use crate::WARP_LANES;
use crate::attention::WorkTile;
use crate::attention::fp8::queries_as_f16;
use crate::attention::softmax::{Scaling, row_of};
use crate::common::simt::rolled;
use crate::common::tile::{
    ATOM_COLUMNS, CHUNK_BYTES, ROW_BYTES, WARP_ROWS, WARPGROUP_THREADS, accumulator_place,
    left_operand_place, swizzled,
};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::float::{fma, tanh, unpack, unpack_pair};
use crate::cuda::{memory, mma, named_barrier, shared, tma, warp, wgmma};

const SIGNS: u32 = 0x8000_8000;

impl<
    const BF16: bool,
    const GATHERS: bool,
    const ROWS: u32,
    const S: usize,
    const O: usize,
    const DIM: u32,
> Block<'_, BF16, GATHERS, ROWS, S, O, DIM>
{
    /// Rows of a bias from which a lane loads an element before it uses the first. The largest
    /// heads leave it fewer registers.
    const ROWS_AT_ONCE: u32 = if O > 64 { 4 } else { 8 };

    /// What each row's scores are multiplied by first: before their tanh, under a soft cap.
    #[inline(always)]
    pub(super) fn first_scales(&self) -> [f32; 2] {
        [if self.params.softcap != 0.0 { self.params.softcap } else { self.params.scale }; 2]
    }

    /// The scales that a soft cap leaves to be applied.
    #[inline(always)]
    fn scales_after_cap(&self, first: [f32; 2]) -> [f32; 2] {
        if self.is_fp8() && self.params.softcap == 0.0 { first } else { [self.params.scale; 2] }
    }

    #[inline(always)]
    pub(super) fn softmax_scales(&self, first: [f32; 2]) -> [f32; 2] {
        if self.has_bias() { [LOG2_E; 2] } else { self.scales_after_cap(first) }
    }

    #[inline(always)]
    pub(super) unsafe fn scaling(&self, work: &WorkTile, first: [f32; 2]) -> Scaling {
        let (params, scores) = (self.params, self.softmax_scales(first));
        if !self.is_fp8() {
            return Scaling { scores, ..Scaling::plain(params, BF16) };
        }
        // SAFETY: the work tile's head exists.
        let values = unsafe { params.cache_scale(1, params.kv_head(work)) };
        Scaling { scores, values, is_bf16: params.is_bf16 != 0 }
    }

    /// For an FP8 cache, turns this warp's rows of Q into f16, and returns their
    /// [`first_scales`](Self::first_scales).
    #[inline(always)]
    pub(super) unsafe fn convert_queries<const STEPS: usize>(
        &self,
        work: &WorkTile,
        warp: u32,
    ) -> [f32; 2] {
        let (params, lane) = (self.params, warp::opaque_lane());
        let place = |step: usize, reg: usize| {
            let (row, column) = accumulator_place(lane, (8 * step + 2 * reg) as u32);
            shared::base() + swizzled(ROWS, warp * WARP_ROWS + row, column / 8) + column % 8 * 2
        };
        // SAFETY: the module's contract. Q has arrived, each lane has elements of its own, and no
        // product starts before the warpgroup's barrier.
        unsafe {
            let of_keys = params.cache_scale(0, params.kv_head(work));
            let queries: [[u32; 4]; STEPS] =
                array::from_fn(|step| array::from_fn(|reg| shared::load_u32(place(step, reg))));
            let (queries, factors) =
                if params.is_bf16 != 0 { queries_as_f16(queries) } else { (queries, [1.0; 2]) };
            // The softmax needs a scale above 0, and the host cannot check one on the device.
            let signs = if of_keys < 0.0 { SIGNS } else { 0 };
            for at in 0..4 * STEPS {
                shared::store_u32(place(at / 4, at % 4), queries[at / 4][at % 4] ^ signs);
            }
            tma::fence();
            named_barrier::sync(FIRST_WARPGROUP_BARRIER + warp / 4, WARPGROUP_THREADS);
            let scales = factors.map(|factor| factor * (of_keys.abs() * self.first_scales()[0]));
            scales.map(|scale| if scale < f32::MIN_POSITIVE { f32::MIN_POSITIVE } else { scale })
        }
    }

    /// Applies a soft cap's tanh and the bias, and starts to load the next tile's bias.
    #[inline(always)]
    pub(super) unsafe fn cap_and_bias(
        &self,
        scores: &mut [f32; S],
        &Rows { warp, end_key, scales: first, .. }: &Rows,
        work: impl Fn() -> WorkTile,
        key: u32,
    ) {
        // Neither these nor the warp's addresses may be hoisted into the loop's last registers.
        let (mut first, warp) = (first, optimisation_barrier(warp));
        wgmma::fence_operand(&mut first);
        if self.params.softcap != 0.0 {
            *scores = array::from_fn(|register| tanh(scores[register] * first[row_of(register)]));
        }
        let scales = self.scales_after_cap(first).map(|scale| scale * LN_2);
        // SAFETY: the module's contract.
        unsafe {
            if self.stages_bias() {
                Self::add_staged_bias(scores, scales, warp);
                if key + Self::KEYS != end_key {
                    self.stage_bias(&work(), warp, key + Self::KEYS);
                }
            } else if self.has_bias() {
                self.add_strided_bias(scores, scales, (work, warp), key);
            }
        }
    }

    #[inline(always)]
    pub(super) fn stages_bias(&self) -> bool {
        GATHERS && self.params.stages_bias != 0
    }

    /// Starts to copy this warp's rows of a tile's bias. What lies past the sequence is zeros.
    #[inline(always)]
    pub(super) unsafe fn stage_bias(&self, work: &WorkTile, warp: u32, key: u32) {
        let (bias, lane) = (&self.params.bias, warp::opaque_lane());
        let (first_row, key) = (work.first_row + warp * WARP_ROWS + lane / 8, key + lane % 8 * 8);
        let first = bias.at([work.batch, work.head, first_row, key]);
        for pass in 0..WARP_ROWS / 4 {
            let from = first + u64::from(4 * pass) * bias.row;
            let to = Self::staging(warp) + swizzled(WARP_ROWS, 4 * pass + lane / 8, lane % 8);
            for atom in 0..Self::KEYS / ATOM_COLUMNS {
                let exists =
                    (first_row + 4 * pass < work.queries) & (key + atom * ATOM_COLUMNS < work.keys);
                let from = from + u64::from(atom * 8 * CHUNK_BYTES);
                // SAFETY: the module's contract. The bias has whole chunks, and all of the warp
                // has finished with its staging memory.
                unsafe { shared::copy_chunk(to + atom * WARP_ROWS * ROW_BYTES, from, exists) };
            }
        }
        shared::commit_copies();
    }

    #[inline(always)]
    unsafe fn add_staged_bias(scores: &mut [f32; S], scales: [f32; 2], warp: u32) {
        let (row, chunk) = left_operand_place(warp::opaque_lane());
        shared::wait_for_copies::<0>();
        // SAFETY: the module's contract; the warp's barriers part these loads from its copies.
        unsafe {
            warp::sync();
            for step in 0..S / 8 {
                let regs = mma::load(
                    Self::staging(warp) + swizzled(WARP_ROWS, row, 2 * step as u32 + chunk),
                );
                for at in 0..8 {
                    let (score, bias) =
                        (&mut scores[8 * step + at], unpack_pair::<BF16>(regs[at / 2])[at % 2]);
                    *score = fma(*score, scales[row_of(at)], bias);
                }
            }
            warp::sync();
        }
    }

    /// Each half of the tile goes through the staging memory as f32, so that a warp's loads run
    /// along the keys.
    #[inline(always)]
    unsafe fn add_strided_bias(
        &self,
        scores: &mut [f32; S],
        scales: [f32; 2],
        (work, warp): (impl Fn() -> WorkTile, u32),
        key: u32,
    ) {
        let bias = &self.params.bias;
        let place = |row: u32, column: u32| {
            Self::staging(warp) + swizzled(WARP_ROWS, row, column / 4) + column % 4 * 4
        };
        let stage = |top: u32, key: u32, column: u32| {
            let (work, first_row) = (work(), warp * WARP_ROWS + top);
            let first_row = work.first_row + first_row;
            let rows = if key < work.keys { work.queries.saturating_sub(first_row) } else { 0 };
            let mut next = bias.at([work.batch, work.head, first_row, key]);
            let mut load = |row: usize, is_f32: bool| {
                // An array's length cannot follow the head size, so its last rows may be unused.
                if row as u32 >= Self::ROWS_AT_ONCE {
                    return 0;
                }
                let (address, exists) = (next, (row as u32) < rows);
                next += bias.row;
                // SAFETY: the module's contract, and the bias has an element for each query and key.
                unsafe {
                    if is_f32 {
                        memory::load::<32>(address, exists)
                    } else {
                        memory::load::<16>(address, exists)
                    }
                }
            };
            let values: [u32; 8] = match bias.element_bytes {
                4 => array::from_fn(|row| load(row, true)),
                _ => array::from_fn(|row| load(row, false))
                    .map(|half| unpack(bias.is_bf16 != 0, half).to_bits()),
            };
            for row in 0..Self::ROWS_AT_ONCE {
                // SAFETY: the module's contract, and all of the warp has read what lay there.
                unsafe { shared::store_u32(place(top + row, column), values[row as usize]) };
            }
        };
        let mut add_half = |half: usize| {
            let bands = WARP_ROWS / Self::ROWS_AT_ONCE;
            rolled(bands * S as u32 / WARP_LANES, |round| {
                let column = round / bands * WARP_LANES + warp::opaque_lane();
                stage(round % bands * Self::ROWS_AT_ONCE, key + (half * S) as u32 + column, column);
            });
            // SAFETY: the module's contract; the warp's barriers part these loads from its stores.
            unsafe {
                warp::sync();
                let lane = warp::opaque_lane();
                for register in (0..S / 4).map(|pair| 2 * pair) {
                    let (row, column) = accumulator_place(lane, register as u32);
                    let pair = shared::load_pair(place(row, column)).map(f32::from_bits);
                    for at in 0..2 {
                        let score = &mut scores[half * S / 2 + register + at];
                        *score = fma(*score, scales[row_of(register)], pair[at]);
                    }
                }
                warp::sync();
            }
        };
        add_half(0);
        add_half(1);
    }
}
