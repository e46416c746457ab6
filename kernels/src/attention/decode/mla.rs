//! Multi-head latent attention (MLA) with `wgmma` and TMA, where V is the start of K.
//!
//! The output of 64 rows is too large for one warpgroup, so the block has four roles: one warpgroup
//! computes the weights P, two each add half of P V, and one warp finds the block's pieces and
//! loads K. P passes through the last atom of its tile of K, which is no part of V.
//!
//! The contract of every unsafe function: the launch is that of a checked plan, and the whole
//! warpgroup calls it or, for the producer, the whole warp.

use core::array;
use core::f32::consts::LN_2;

use cuda_std::thread;

use super::partial::Destination;
use super::{MlaMemory, Piece, Share};
use crate::WARP_LANES;
use crate::attention::hopper::clean;
use crate::attention::softmax::{
    OnlineSoftmax, Totals, apply_mask, apply_softcap, operand, rescale,
};
use crate::attention::{GpuReader, HopperParams, Params, WorkTile, range_bits};
use crate::common::tile::{
    ATOM_COLUMNS, CHUNK_BYTES, Descriptor, ROW_BYTES, WARP_ROWS, WARPGROUP_THREADS, swizzled,
};
use crate::cuda::arithmetic::optimisation_barrier;
use crate::cuda::pipeline::Pipeline;
use crate::cuda::{named_barrier, pdl, registers, shared, tma, warp, wgmma};

const KEYS: u32 = MlaMemory::KEYS;
const ATOM_BYTES: u32 = KEYS * ROW_BYTES;
const ATOMS: u32 = MlaMemory::DIM / ATOM_COLUMNS;
const VALUE_ATOMS: u32 = MlaMemory::VALUE_DIM / ATOM_COLUMNS;
/// Registers of scores, and of a quarter of the output. No instruction may need more than a thread
/// has at the launch, so a warpgroup's half takes two.
const S: usize = KEYS as usize / 2;
const O: usize = MlaMemory::VALUE_DIM as usize / 8;
/// Joins the warpgroup that computes the weights.
const WEIGHTS_BARRIER: u32 = 1;

macro_rules! entry {
    ($name:ident, $bf16:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: HopperParams, own_tables: u64) {
            let map = crate::param_address!($name, 0);
            // SAFETY: the host passes a checked plan, on the grid that its split asks for.
            unsafe { Block::<$bf16>::run(&params.common, GpuReader::new(own_tables), map) }
        }
    };
}

entry!(kvferry_decode_mla_f16, false);
entry!(kvferry_decode_mla_bf16, true);

struct Block<'a, const BF16: bool> {
    params: &'a Params,
    reader: GpuReader,
    /// The warpgroups of the output empty a stage.
    keys: Pipeline,
    /// A stage is full once it has its weights. It is emptied with its keys.
    weights: Pipeline,
    /// Each stage holds a piece, and one of no rows ends the work.
    messages: Pipeline,
}

/// A lane has every eighth atom of the rows from `row`. `work` gets each box's offset and coordinates.
#[inline(always)]
fn for_own_boxes(row: u32, head: u32, (outer, token): (u32, u32), work: impl Fn(u32, [u32; 4])) {
    for pass in 0..ATOMS.div_ceil(8) {
        let atom = 8 * pass + warp::opaque_lane() % 8;
        if row < KEYS && atom < ATOMS {
            work(atom * ATOM_BYTES + row * ROW_BYTES, [atom * ATOM_COLUMNS, token, head, outer]);
        }
    }
}

impl<'a, const BF16: bool> Block<'a, BF16> {
    #[inline(always)]
    unsafe fn run(params: &'a Params, reader: GpuReader, map: u64) {
        let [keys, weights, messages] = [0, 32, 64].map(|offset| {
            Pipeline::new(shared::base() + MlaMemory::BARRIERS + offset, MlaMemory::STAGES)
        });
        let block = Self { params, reader, keys, weights, messages };
        // SAFETY: the module's contract. The registers add up to the SM's 65,536.
        unsafe {
            if thread::thread_idx_x() == 0 {
                tma::prefetch(map);
                keys.init(2 * WARPGROUP_THREADS);
                weights.init_for::<WARPGROUP_THREADS>(1);
                messages.init(3 * WARPGROUP_THREADS);
                tma::fence();
            }
            thread::sync_threads();
            pdl::follow_earlier_kernels();
            let warp = warp::uniform(warp::index_in_block());
            if warp < 8 {
                registers::grow::<176>();
                block.for_each_piece(|block, piece| block.add_values(piece, warp));
            } else if warp < 12 {
                registers::shrink::<88>();
                block.for_each_piece(|block, piece| block.weigh(piece, warp % 4));
            } else {
                registers::shrink::<72>();
                if warp == 12 {
                    block.produce(map);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn produce(mut self, map: u64) {
        let (params, number, is_leader) = (self.params, thread::block_idx_x(), warp::lane() == 0);
        // SAFETY: the module's contract.
        unsafe {
            params.split.write_header(number, None, is_leader);
            let mut share = Share::new(params, number, KEYS, self.reader);
            while let Some(piece) = share.next(params, self.reader) {
                let Piece { work, rows, ref tiles, count } = piece;
                // This also brings the pages that the loads look up into L1.
                let (keys, lanes) = (piece.keys_to_check(params, KEYS), (warp::lane(), WARP_LANES));
                let is_wrong =
                    warp::any(params.has_wrong_tables::<2>(&work, keys, lanes, self.reader));
                self.send([
                    [rows, count, tiles.start, tiles.end],
                    [work.batch, work.head, work.first_row, work.query_start],
                    [work.queries, work.key_start, work.keys, is_wrong.into()],
                ]);
                params.split.write_header(number, Some(&piece), is_leader);
                self.load_keys(&piece, map);
            }
            self.send([[0; 4]; 3]);
        }
    }

    #[inline(always)]
    fn message(&self, chunk: usize) -> u32 {
        let stage = MlaMemory::MESSAGES + self.messages.stage * MlaMemory::MESSAGE_BYTES;
        shared::base() + stage + chunk as u32 * CHUNK_BYTES
    }

    #[inline(always)]
    unsafe fn send(&mut self, chunks: [[u32; 4]; 3]) {
        // SAFETY: the module's contract.
        unsafe {
            self.messages.wait_until_empty();
            if warp::lane() == 0 {
                (0..3).for_each(|at| shared::store_chunk(self.message(at), chunks[at]));
                self.messages.fill(0);
            }
            warp::sync();
        }
        self.messages.advance();
    }

    /// The piece at hand. Reading it again saves keeping it in registers.
    #[inline(always)]
    unsafe fn piece(&self) -> Piece {
        // SAFETY: the module's contract, and the message has arrived and is not released yet.
        let [
            [rows, count, start, end],
            [batch, head, first_row, query_start],
            [queries, key_start, keys, _],
        ] = array::from_fn(|at| unsafe {
            shared::load_chunk(self.message(at)).map(|own| warp::uniform(own))
        });
        let work = WorkTile { batch, head, first_row, query_start, queries, key_start, keys };
        Piece { work, rows, tiles: start..end, count }
    }

    #[inline(always)]
    unsafe fn for_each_piece(mut self, mut work: impl FnMut(&mut Self, &Piece)) {
        // SAFETY: the module's contract.
        unsafe {
            self.messages.wait_until_full();
            while let piece @ Piece { rows: 1.., .. } = self.piece() {
                work(&mut self, &piece);
                self.messages.release_by(WARP_LANES);
                self.messages.advance();
                self.messages.wait_until_full();
            }
        }
    }

    #[inline(always)]
    fn tile(&self) -> u32 {
        shared::base() + (1 + self.keys.stage) * MlaMemory::TILE_BYTES
    }

    /// Where the stage has a chunk of this thread's weights, and its factors and totals.
    #[inline(always)]
    fn handed_over(&self, chunk: usize) -> [u32; 2] {
        let thread = optimisation_barrier(thread::thread_idx_x()) % WARPGROUP_THREADS;
        let offset = (chunk as u32 * WARPGROUP_THREADS + thread) * CHUNK_BYTES;
        let totals = shared::base() + MlaMemory::TOTALS + self.keys.stage * MlaMemory::TOTALS_BYTES;
        [self.tile() + VALUE_ATOMS * ATOM_BYTES + offset, totals + offset]
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.keys.advance();
        self.weights.advance();
    }

    /// Two stages cannot hide the memory's latency, so each tile is first brought into L2.
    #[inline(always)]
    unsafe fn load_keys(&mut self, piece: &Piece, map: u64) {
        let (params, reader, work, box_rows) =
            (self.params, self.reader, &piece.work, self.params.pages.box_rows);
        let row = warp::lane() / 8 * box_rows;
        let place_of = |tile: u32| match params.is_paged() {
            true => params.page_of(work, tile * KEYS + row, box_rows, reader),
            false => params.k.coordinates(work.batch, work.key_start, tile * KEYS),
        };
        for tile in piece.tiles.clone() {
            let (place, ahead) = (place_of(tile), place_of(tile + MlaMemory::STAGES));
            // SAFETY: the module's contract. The fence follows the ordinary loads of the weights.
            unsafe {
                self.keys.wait_until_empty();
                tma::fence();
                if warp::lane() == 0 {
                    self.keys.fill(MlaMemory::TILE_BYTES);
                }
                warp::sync();
                for_own_boxes(row, work.head, place, |offset, corner| {
                    tma::load_box(self.tile() + offset, map, corner, self.keys.full())
                });
                if tile + MlaMemory::STAGES < piece.tiles.end {
                    for_own_boxes(row, work.head, ahead, |_, corner| {
                        tma::prefetch_box(map, corner)
                    });
                }
                warp::sync();
            }
            self.advance();
        }
    }

    /// Each warp copies the rows that it multiplies.
    #[inline(always)]
    unsafe fn load_queries(&self, piece: &Piece, warp: u32) {
        let (params, lane) = (self.params, warp::opaque_lane());
        for pass in 0..WARP_ROWS / (WARP_LANES / 8) {
            let index = warp * WARP_ROWS + 4 * pass + lane / 8;
            let row = piece.row(params, index);
            let place = params.q.coordinates(piece.work.batch, piece.work.query_start, row.query);
            for chunk in (0..ATOMS).map(|atom| 8 * atom + lane % 8) {
                let from = params.q.at(row.head, place) + u64::from(chunk * CHUNK_BYTES);
                let exists = row.exists & (8 * chunk < params.dim);
                // SAFETY: the module's contract; the last piece's products are done.
                unsafe {
                    shared::copy_chunk(shared::base() + swizzled(KEYS, index, chunk), from, exists)
                };
            }
        }
        shared::commit_copies();
        shared::wait_for_copies::<0>();
        tma::fence();
        // SAFETY: the module's contract.
        unsafe { named_barrier::sync(WEIGHTS_BARRIER, WARPGROUP_THREADS) }
    }

    #[inline(always)]
    unsafe fn weigh(&mut self, piece: &Piece, warp: u32) {
        let (params, lane, used) = (self.params, warp::lane(), self.params.used_keys(&piece.work));
        let visible = [0, 8].map(|row| {
            params.visible(&piece.work, piece.row(params, warp * WARP_ROWS + lane / 4 + row).query)
        });
        let clear = visible[1].start..visible[0].end;
        let (mut softmax, mut scores) = (OnlineSoftmax::NEW, [0.0; S]);
        // SAFETY: the module's contract. The barrier follows every warp's reads of the tile, and
        // each thread fills the stage after its own writes to it.
        unsafe {
            self.load_queries(piece, warp);
            for key in piece.tiles.clone().map(|tile| tile * KEYS) {
                // 1. S = Q Kᵀ.
                let [queries, keys] = [optimisation_barrier(shared::base()), self.tile()]
                    .map(|tile| Descriptor::new(tile, KEYS));
                self.keys.wait_until_full();
                wgmma::begin(&mut scores);
                for step in 0..MlaMemory::DIM / 16 {
                    let [queries, keys] = [queries, keys].map(|tile| tile.columns(KEYS, step));
                    wgmma::multiply::<BF16, S>(&mut scores, queries, keys, step != 0);
                }
                wgmma::commit();
                wgmma::wait::<0>();
                wgmma::fence_operand(&mut scores);

                // 2. Soft cap, mask and online softmax.
                apply_softcap(&mut scores, params);
                if key < clear.start || key + KEYS > clear.end {
                    apply_mask(
                        &mut scores,
                        [0, 1]
                            .map(|row| range_bits(warp::opaque_lane(), key, visible[row].clone())),
                    );
                }
                let [first, second] =
                    softmax.update(&mut scores, [params.scale; 2]).map(f32::to_bits);

                // 3. Hand P over, with V's unused rows cleaned.
                named_barrier::sync(WEIGHTS_BARRIER, WARPGROUP_THREADS);
                for step in 0..S / 8 {
                    shared::store_chunk(
                        self.handed_over(step)[0],
                        operand::<BF16, S>(&scores, step),
                    );
                }
                shared::store_chunk(self.handed_over(0)[1], [first, second, 0, 0]);
                if key + KEYS == piece.tiles.end * KEYS {
                    let [first, second] = softmax.totals([params.scale * LN_2; 2]);
                    let totals = [first.base, first.sum, second.base, second.sum];
                    shared::store_chunk(self.handed_over(1)[1], totals.map(f32::to_bits));
                }
                if key < used.start || key + KEYS > used.end {
                    clean(self.tile(), [KEYS, VALUE_ATOMS], key, used.clone(), (warp, 4));
                    tma::fence();
                }
                self.weights.fill(0);
                self.advance();
            }
        }
    }

    #[inline(always)]
    unsafe fn add_values(&mut self, piece: &Piece, warp: u32) {
        let (mut out, mut totals) = ([[0.0; O]; 2], [Totals::NONE; 2]);
        let first_column = warp / 4 * 4 * O as u32;
        // SAFETY: the module's contract. A stage is released only after the wait for its product.
        unsafe {
            for tile in piece.tiles.clone() {
                // 4. Take P, and rescale O.
                self.keys.wait_until_full();
                self.weights.wait_until_full();
                let [first, second, ..] = shared::load_chunk(self.handed_over(0)[1]);
                let [left, right] = &mut out;
                rescale(left, [first, second].map(f32::from_bits));
                rescale(right, [first, second].map(f32::from_bits));
                let weights: [_; S / 8] =
                    array::from_fn(|step| shared::load_chunk(self.handed_over(step)[0]));

                // 5. O += P V.
                let values =
                    Descriptor::new(self.tile() + first_column / ATOM_COLUMNS * ATOM_BYTES, KEYS);
                wgmma::fence_operand(left);
                wgmma::begin(right);
                for step in 0..KEYS / 16 {
                    let weights = weights[step as usize];
                    wgmma::multiply_add::<BF16, O>(left, weights, values.rows(step));
                    wgmma::multiply_add::<BF16, O>(
                        right,
                        weights,
                        values.offset(2 * ATOM_BYTES).rows(step),
                    );
                }
                wgmma::commit();
                wgmma::wait::<0>();
                wgmma::fence_operand(left);
                wgmma::fence_operand(right);
                if tile + 1 == piece.tiles.end {
                    let [a, b, c, d] =
                        shared::load_chunk(self.handed_over(1)[1]).map(f32::from_bits);
                    totals = [Totals { base: a, sum: b }, Totals { base: c, sum: d }];
                }
                self.keys.release_by(WARP_LANES);
                self.advance();
            }

            // 6. Epilogue.
            let (piece, [.., is_wrong]) = (&self.piece(), shared::load_chunk(self.message(2)));
            let totals = totals.map(|totals| totals.nan_if(is_wrong != 0));
            let (lane, slot) = (warp::opaque_lane(), piece.slot(thread::block_idx_x()));
            let column = first_column + lane % 4 * 2;
            let store = |half: usize| {
                let row = warp % 4 * WARP_ROWS + lane / 4 + 8 * half as u32;
                let to =
                    Destination::new(self.params, (piece, slot), row, totals[half], column == 0);
                to.store_apart::<{ O / 2 }>(column, 8, |at| {
                    [0, 1].map(|next| out[4 * at / O][4 * at % O + 2 * half + next])
                });
            };
            store(0);
            store(1);
        }
    }
}
