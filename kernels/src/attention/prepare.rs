//! Prepares the workspace.

use core::array;

use cuda_std::thread;

use super::mask::ones;
use super::work_tile::GpuReader;
use super::{
    Broadcast, CacheCopy, HELPER_THREADS, MASK_KEYS, MASK_ROWS, Params, Slab, bits_by_lane,
};
use crate::WARP_LANES;
use crate::common::element::E5M2;
use crate::common::tile::CHUNK_BYTES;
use crate::cuda::float::widen_fp8;
use crate::cuda::{memory, pdl, warp};

/// Keys that each thread packs.
const KEYS: u32 = 32;
/// Loads that a thread has under way while it copies the cache.
const CHUNKS_AT_ONCE: usize = 8;

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_prepare(params: Params, own_tables: u64) {
    let (block, thread) = (thread::block_idx_x(), thread::thread_idx_x());
    pdl::follow_earlier_kernels();
    // SAFETY: the host passes a checked plan, and a block for each tile of its packed mask.
    unsafe {
        zero_counter(&params);
        if !params.is_dense() {
            return;
        }
        let (rest, key_tile) = params.packed.key_tiles.div_rem(block);
        let (rest, row_tile) = params.packed.row_tiles.div_rem(rest);
        let (batch, head) = params.packed.heads.div_rem(rest);
        let (row, quarter) = (row_tile * MASK_ROWS + thread / 4, thread % 4);
        let key = key_tile * MASK_KEYS + quarter * KEYS;

        let work = params.work_tile_at(batch, head, 0, GpuReader::new(own_tables));
        let visible = if row < work.queries { params.visible(&work, row) } else { 0..0 };
        let in_window =
            ones(visible.end.saturating_sub(key)) & !ones(visible.start.saturating_sub(key));
        let bits = in_window
            & read(
                &params.dense,
                [batch, head, row, key],
                in_window,
                key + KEYS <= params.keys.most,
            );

        let regs = params.packed.bits_at(&work, key_tile, row) + u64::from(quarter);
        for (lane, &byte) in bits_by_lane(bits).iter().enumerate() {
            memory::store::<8>(regs + 4 * lane as u64, byte, true);
        }
        let is_visible = warp::any_in_block(bits != 0);
        memory::store::<8>(
            params.packed.flag_at(&work, key_tile, row),
            is_visible as u32,
            thread == 0,
        );
    }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_list_work(params: Params, own_tables: u64) {
    pdl::follow_earlier_kernels();
    // SAFETY: the host passes a checked plan, whose workspace has room for the list.
    unsafe {
        params.list_work(warp::index_in_grid(), GpuReader::new(own_tables), |address, entry| {
            memory::store_vector(address, entry, true)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_check_tables(params: Params, own_tables: u64) {
    let (batch, thread) = (thread::block_idx_x(), thread::thread_idx_x());
    pdl::follow_earlier_kernels();
    // SAFETY: the host passes a checked plan, and a block for each of its verdicts.
    unsafe {
        zero_counter(&params);
        let reader = GpuReader::new(own_tables);
        let work = params.work_tile_at(batch, 0, 0, reader);
        // The decode kernel checks the sequences that it takes.
        let is_prefilled = params.list.address == 0 || work.queries > params.list.short_queries;
        let found = is_prefilled
            && params.has_wrong_tables::<8>(&work, 0..u32::MAX, (thread, HELPER_THREADS), reader);
        let is_wrong = warp::any_in_block(found);
        memory::store::<8>(params.verdicts + u64::from(batch), is_wrong.into(), thread == 0);
    }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn kvferry_attention_copy_cache(params: Params, own_tables: u64) {
    pdl::follow_earlier_kernels();
    // SAFETY: the host passes a checked plan, whose workspace has room for the copy.
    unsafe {
        let ((warp, warps), reader) = (warp::index_in_grid(), GpuReader::new(own_tables));
        params.copy_cache(
            (warp::uniform(warp), warps),
            reader,
            |address, span| memory::store_pair(address, span.map(f32::from_bits), true),
            |slab| copy_slab(&params, &slab, reader),
        )
    }
}

/// # Safety
/// The plan is checked, and no kernel that claims work has started.
#[inline(always)]
unsafe fn zero_counter(params: &Params) {
    let is_first = thread::block_idx_x() == 0 && thread::thread_idx_x() == 0;
    // SAFETY: the same contract, and a counter is in the workspace.
    unsafe { memory::store::<32>(params.counter, 0, params.counter != 0 && is_first) }
}

/// The slab's rows lie end to end in the copy, and neighbouring lanes write neighbouring chunks.
///
/// # Safety
/// The whole warp calls it, for a slab of a checked plan.
#[inline(always)]
unsafe fn copy_slab(params: &Params, slab: &Slab, reader: GpuReader) {
    let (copy, work, lane) = (&params.copy, &slab.work, warp::lane());
    let (view, chunks, address) = match slab.is_values {
        false => (params.k, copy.chunks[0], copy.addresses[0]),
        true => (params.v, copy.chunks[1], copy.addresses[1]),
    };
    let key = slab.first_key + lane;
    let own = params.row_at(&view, work, work.head, key, params.listed_page(work, key, reader));
    let first_row = work.head * copy.tiles * CacheCopy::TILE_KEYS + slab.first_row;
    let to = address + u64::from((first_row * chunks.get() + lane) * CHUNK_BYTES);
    let mut first = 0;
    // SAFETY: the same contract. Rows that do not exist are not read.
    unsafe {
        while first < chunks.get() {
            let exists = |next: usize| first + (next as u32) < chunks.get();
            let places: [_; CHUNKS_AT_ONCE] = array::from_fn(|next| {
                let (row, chunk) = chunks.div_rem((first + next as u32) * WARP_LANES + lane);
                let from = warp::shuffle_wide(own, row);
                (from, u64::from(chunk), exists(next) & (from != 0))
            });
            let vectors: [_; CHUNKS_AT_ONCE] = if params.fp8 == 0 {
                places.map(|(from, chunk, active)| memory::load_vector(from + 16 * chunk, active))
            } else {
                places.map(|(from, chunk, active)| memory::load_pair(from + 8 * chunk, active)).map(
                    |pair| {
                        let [[a, b], [c, d]] =
                            pair.map(|bytes| widen_fp8(params.fp8 == E5M2, bytes));
                        [a, b, c, d]
                    },
                )
            };
            let _: [(); CHUNKS_AT_ONCE] = array::from_fn(|next| {
                let offset = (first + next as u32) * WARP_LANES * CHUNK_BYTES;
                memory::store_vector(to + u64::from(offset), vectors[next], exists(next))
            });
            first += CHUNKS_AT_ONCE as u32;
        }
    }
}

/// A bit for each of 32 keys, which is right for those that are `wanted`.
///
/// # Safety
/// The wanted keys exist, and if any is wanted and the row `has_all`, so do the others.
#[inline(always)]
unsafe fn read(mask: &Broadcast, place: [u32; 4], wanted: u32, has_all: bool) -> u32 {
    let first = mask.at(place);
    let is_bytes = mask.element_bytes == 1;
    let mut bits = 0;
    // SAFETY: the same contract, and whole vectors are aligned.
    unsafe {
        if wanted != 0 && has_all && first.is_multiple_of(16) {
            let vectors = [0, 1, 2, 3]
                .map(|vector| memory::load_vector(first + 16 * vector, vector < 2 || !is_bytes));
            for index in 0..16 {
                let reg = vectors[index / 4][index % 4];
                bits |= match is_bytes {
                    true => nonzero_bytes(reg).unbounded_shl(4 * index as u32),
                    false => nonzero_halves(reg) << (2 * index),
                };
            }
        } else {
            let mut rest = wanted;
            while rest != 0 {
                let index = rest.trailing_zeros();
                let address = first + u64::from(index) * mask.key;
                let value = memory::load::<8>(address, is_bytes)
                    | memory::load::<16>(address, !is_bytes) << 17;
                bits |= u32::from(value != 0) << index;
                rest &= rest - 1;
            }
        }
    }
    bits
}

#[inline(always)]
fn nonzero_bytes(reg: u32) -> u32 {
    let tops = (((reg & 0x7F7F_7F7F) + 0x7F7F_7F7F) | reg) & 0x8080_8080;
    tops.wrapping_mul(0x0020_4081) >> 28
}

/// Minus zero is zero.
#[inline(always)]
fn nonzero_halves(reg: u32) -> u32 {
    u32::from(reg & 0x7FFF != 0) | u32::from(reg & 0x7FFF_0000 != 0) << 1
}
