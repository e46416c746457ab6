//! The movement traits on real hardware.
//!
//! Their methods are safe to call because a value of these types exists only inside a launch
//! whose parameters the host has vouched for, in a block of whole warps.

use super::{Bulk, Lane, Runs, ScanLane, Segment, Tables, Tiling, Warp, move_runs};
use crate::common::fault::Fault;
use crate::common::table::Table;
#[cfg(feature = "hopper")]
use crate::cuda::{bulk, tma};
use crate::cuda::{memory, shared, warp};

pub struct GpuTables {
    own_tables: u64,
    fault: u64,
}

impl GpuTables {
    /// # Safety
    /// The launch's parameters describe valid tables and runs, its own tables lie at `own_tables`,
    /// `fault` is 0 or the address of a [`Fault`], and its blocks are whole warps with the shared
    /// memory that the tiling asks for.
    #[inline(always)]
    pub unsafe fn new(own_tables: u64, fault: u64) -> Self {
        Self { own_tables, fault }
    }

    #[inline(always)]
    fn entry<T>(&self, table: Table, index: u32) -> *mut T {
        (table.address(self.own_tables) as *mut T).wrapping_add(index as usize)
    }

    /// Moves this warp's tasks.
    #[inline(always)]
    pub fn move_runs(&self, runs: &impl Runs<Self>) {
        move_runs(&mut self.warp(), self, runs);
    }

    #[inline(always)]
    pub fn warp(&self) -> impl Warp {
        GpuLane::default()
    }
}

impl Tables for GpuTables {
    #[inline(always)]
    fn read_u64(&self, table: Table, index: u32) -> u64 {
        // SAFETY: the table is valid, by the contract of `new`.
        unsafe { self.entry::<u64>(table, index).read() }
    }

    #[inline(always)]
    fn read_u64_pair(&self, table: Table, index: u32) -> [u64; 2] {
        // SAFETY: the table is valid and aligned, by the contract of `new`.
        unsafe { memory::load_u64_pair(self.entry(table, index)) }
    }

    #[inline(always)]
    fn read_u32(&self, table: Table, index: u32) -> u32 {
        // SAFETY: the table is valid, by the contract of `new`.
        unsafe { self.entry::<u32>(table, index).read() }
    }

    #[inline(always)]
    fn read_u64_if(&self, table: Table, index: u32, active: bool) -> u64 {
        // SAFETY: an active table is valid, by the contract of `new`.
        unsafe { memory::load_u64(self.entry(table, index), active) }
    }

    #[inline(always)]
    fn read_u32_if(&self, table: Table, index: u32, active: bool) -> u32 {
        // SAFETY: an active table is valid, by the contract of `new`.
        unsafe { memory::load_u32(self.entry(table, index), active) }
    }

    #[inline(always)]
    fn compare_and_swap(&self, address: u64, expected: u32, new: u32) -> u32 {
        // SAFETY: the address lies in a valid table, by the contract of `new`.
        unsafe { memory::compare_and_swap(address, expected, new) }
    }

    #[inline(always)]
    fn swap_if(&self, address: u64, expected: u32, new: u32, active: bool) -> bool {
        // SAFETY: an active address lies in a valid table, by the contract of `new`.
        unsafe { memory::swap_if(address, expected, new, active) }
    }

    #[inline(always)]
    fn read_shared(&self, address: u64, active: bool) -> u32 {
        // SAFETY: an active address lies in a valid table, by the contract of `new`.
        unsafe { memory::load_past_l1(address, active) }
    }

    #[inline(always)]
    fn fence(&self) {
        // SAFETY: the whole warp calls it.
        unsafe { warp::sync() };
        memory::fence();
        // SAFETY: as above.
        unsafe { warp::sync() };
    }

    #[inline(always)]
    fn report(&self, fault: Fault) {
        // SAFETY: an address other than 0 is valid, by the contract of `new`.
        unsafe { memory::store_vector(self.fault, bytemuck::cast(fault), self.fault != 0) }
    }
}

impl ScanLane for GpuTables {
    #[inline(always)]
    fn index(&self) -> u32 {
        warp::lane()
    }

    #[inline(always)]
    fn prefix_sum(&self, value: impl Fn(u32) -> u32) -> (u32, u32) {
        // SAFETY: the scan calls this outside any branch that depends on the lane.
        unsafe { warp::prefix_sum(value(warp::lane())) }
    }

    #[inline(always)]
    fn write_u32(&self, table: Table, index: u32, value: u32) {
        // SAFETY: the table is valid, by the contract of `new`, and each entry has one writer.
        unsafe { self.entry::<u32>(table, index).write(value) }
    }
}

/// A warp's part of shared memory.
#[cfg(feature = "hopper")]
#[derive(Default)]
struct Buffer {
    start: u32,
    barrier: u32,
    parity: u32,
}

#[cfg(feature = "hopper")]
impl Buffer {
    #[inline(always)]
    fn new(tiling: &Tiling) -> Self {
        let barrier = shared::base() + Tiling::barrier_offset(warp::index_in_block());
        if tiling.uses_bulk() && warp::lane() == 0 {
            // SAFETY: the barrier is this warp's alone; a fetch syncs before any lane uses it.
            unsafe { bulk::init_barrier(barrier, crate::WARP_LANES) };
        }
        let start = shared::base() + tiling.buffer_offset(warp::index_in_block());
        Self { start, barrier, parity: 0 }
    }
}

#[derive(Default)]
struct GpuLane {
    segment: Segment,
    tile: u32,
    #[cfg(feature = "hopper")]
    buffer: Buffer,
}

impl Warp for GpuLane {
    #[inline(always)]
    fn place(&self) -> (u32, u32) {
        warp::index_in_grid()
    }

    #[inline(always)]
    fn each_lane(&mut self, mut work: impl FnMut(&mut Self)) {
        work(self);
    }

    #[inline(always)]
    fn set_segment(&mut self, segment: Segment) {
        self.segment = segment;
    }

    #[inline(always)]
    #[cfg_attr(not(feature = "hopper"), expect(unused_variables))]
    fn init_buffer(&mut self, tiling: &Tiling) {
        #[cfg(feature = "hopper")]
        {
            self.buffer = Buffer::new(tiling);
        }
    }

    #[inline(always)]
    fn init_tile(&mut self, bytes: u32) {
        self.tile = shared::base() + warp::index_in_block() * bytes;
    }

    #[inline(always)]
    fn load_from_tile<const BITS: u32>(&mut self, offset: u32, active: bool) -> u32 {
        // SAFETY: an active offset is an element of the warp's own tile.
        unsafe { shared::load_if::<BITS>(self.tile + offset, active) }
    }

    #[inline(always)]
    fn store_in_tile<const BITS: u32>(&mut self, offset: u32, value: u32, active: bool) {
        // SAFETY: an active offset is an element of the warp's own tile.
        unsafe { shared::store_if::<BITS>(self.tile + offset, value, active) }
    }

    #[inline(always)]
    fn sync(&mut self) {
        // SAFETY: the whole warp calls it.
        unsafe { warp::sync() }
    }
}

#[cfg_attr(not(feature = "hopper"), expect(unused_variables))]
impl Lane for GpuLane {
    #[inline(always)]
    fn has_bulk(&self) -> bool {
        cfg!(feature = "hopper")
    }

    #[inline(always)]
    fn index(&self) -> u32 {
        warp::lane()
    }

    #[inline(always)]
    fn own_segment(&self) -> Segment {
        self.segment
    }

    #[inline(always)]
    fn segment_of(&self, owner: u32) -> Segment {
        // SAFETY: the mover calls this with the whole warp.
        unsafe {
            Segment {
                src: warp::shuffle_wide(self.segment.src, owner),
                dst: warp::shuffle_wide(self.segment.dst, owner),
                shape: warp::shuffle(self.segment.shape, owner),
            }
        }
    }

    #[inline(always)]
    fn any(&self, test: impl Fn(Segment) -> bool) -> bool {
        // SAFETY: the mover calls this with the whole warp.
        unsafe { warp::any(test(self.segment)) }
    }

    #[inline(always)]
    fn start_fetch(&mut self, request: impl Fn(u32, Segment) -> Bulk) {
        #[cfg(feature = "hopper")]
        {
            let Bulk { global, offset, bytes } = request(warp::lane(), self.segment);
            let Buffer { start, barrier, .. } = self.buffer;
            // SAFETY: the whole warp is here, and after the sync no lane still reads the buffer.
            // The request lies inside a valid run and inside the buffer.
            unsafe {
                warp::sync();
                bulk::arrive_and_load(start + offset, global, bytes, barrier);
            }
        }
    }

    #[inline(always)]
    fn finish_fetch(&mut self) {
        #[cfg(feature = "hopper")]
        {
            // SAFETY: the barrier was initialised, and the fetch has arrived on it.
            unsafe { bulk::wait(self.buffer.barrier, self.buffer.parity) };
            self.buffer.parity ^= 1;
        }
    }

    #[inline(always)]
    fn flush(&mut self, request: Bulk) {
        // SAFETY: the request lies inside a valid run and inside the buffer, and both the next
        // fetch and the end of the kernel wait for it.
        #[cfg(feature = "hopper")]
        unsafe {
            bulk::store(request.global, self.buffer.start + request.offset, request.bytes);
        }
    }

    #[inline(always)]
    fn wait_for_flushes(&mut self) {
        #[cfg(feature = "hopper")]
        bulk::wait_until_stores_have_read();
    }

    #[inline(always)]
    fn fence_buffer(&mut self) {
        #[cfg(feature = "hopper")]
        tma::fence();
    }

    #[inline(always)]
    fn load_buffered_vector(&mut self, offset: u32, active: bool) -> [u32; 4] {
        #[cfg(feature = "hopper")]
        // SAFETY: an active offset is a vector that a fetch has filled.
        return unsafe { memory::load_shared_vector(self.buffer.start + offset, active) };
        #[cfg(not(feature = "hopper"))]
        [0; 4]
    }

    #[inline(always)]
    fn load_vector(&mut self, address: u64, active: bool) -> [u32; 4] {
        // SAFETY: an active address is an aligned vector inside a valid run.
        unsafe { memory::load_vector(address, active) }
    }

    #[inline(always)]
    fn store_vector(&mut self, address: u64, vector: [u32; 4], active: bool) {
        // SAFETY: an active address is an aligned vector inside a valid run.
        unsafe { memory::store_vector(address, vector, active) }
    }

    #[inline(always)]
    fn load_pair(&mut self, address: u64, active: bool) -> [u32; 2] {
        // SAFETY: an active address is an aligned pair inside a valid run.
        unsafe { memory::load_pair(address, active) }
    }

    #[inline(always)]
    fn store_pair(&mut self, address: u64, pair: [u32; 2], active: bool) {
        // SAFETY: an active address is an aligned pair inside a valid run.
        unsafe { memory::store_pair(address, pair.map(f32::from_bits), active) }
    }

    #[inline(always)]
    fn load<const BITS: u32>(&mut self, address: u64, active: bool) -> u32 {
        // SAFETY: an active address is an aligned unit inside a valid run.
        unsafe { memory::load::<BITS>(address, active) }
    }

    #[inline(always)]
    fn store<const BITS: u32>(&mut self, address: u64, value: u32, active: bool) {
        // SAFETY: an active address is an aligned unit inside a valid run.
        unsafe { memory::store::<BITS>(address, value, active) }
    }
}
