//! The CPU route of a packed pool: threads run the packing kernels' own code.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::{BadId, Tables};
use kvferry_kernels::packing::Global;
use parking_lot::Mutex;

use super::claim::Claim;
use super::cpu::{on_threads, threads_for};
use crate::exec::executor::{Executor, Queue};
use crate::exec::program::Program;
use crate::transfer::planner::packing::{Stage, Target, Work};
use crate::{Result, Route};

pub struct PackedCpu {
    program: Program,
    stages: Vec<Stage>,
    pairs: usize,
    /// Of both pools.
    spans: [Range<u64>; 2],
    bad: Mutex<Option<BadId>>,
}

impl PackedCpu {
    /// The work's ids are on the host.
    pub fn new(work: &Work, spans: [Range<u64>; 2]) -> Self {
        let (program, stages) = work.program(Target::Cpu, None);
        Self { program, stages, pairs: work.pairs, spans, bad: Mutex::default() }
    }

    /// # Safety
    /// Both pools are valid host memory.
    unsafe fn run(&self, stages: &[Stage]) {
        let _claim = Claim::wait_for_spans(self.spans.clone());
        for kernel in stages.iter().flat_map(|stage| stage.kernels(0..self.pairs, 0)) {
            let threads = threads_for(u64::from(kernel.tiles) * 2048);
            on_threads(threads, |thread| {
                kernel.run_on_cpu((thread as u32, threads as u32), &mut HostMemory, self)
            });
        }
    }

    fn entry<T: bytemuck::Pod>(&self, table: Table, index: u32) -> T {
        let bytes: &[u8] = bytemuck::cast_slice(&self.program.tables);
        let start = table.address(0) as usize + index as usize * size_of::<T>();
        bytemuck::pod_read_unaligned(&bytes[start..start + size_of::<T>()])
    }
}

impl Tables for PackedCpu {
    fn read_u64(&self, table: Table, index: u32) -> u64 {
        self.entry(table, index)
    }

    fn read_u64_pair(&self, table: Table, index: u32) -> [u64; 2] {
        self.entry(table, index)
    }

    fn read_u32(&self, table: Table, index: u32) -> u32 {
        self.entry(table, index)
    }

    fn compare_and_swap(&self, _: u64, _: u32, _: u32) -> u32 {
        unreachable!("the planner has checked ids on the host for collisions")
    }

    fn report(&self, _: u64, bad: BadId) {
        self.bad.lock().get_or_insert(bad);
    }
}

/// Exists only within [`PackedCpu::run`]. There a checked plan gives every address, the threads take
/// different tiles, and the claim keeps other work away.
struct HostMemory;

impl HostMemory {
    #[inline(always)]
    fn copy(src: *const u8, dst: *mut u8, bytes: u32, active: bool) {
        if active {
            // SAFETY: one end is a local, and the other is valid by the type's contract.
            unsafe { dst.copy_from_nonoverlapping(src, bytes as usize) };
        }
    }
}

impl Global for HostMemory {
    fn read_vector(&mut self, address: u64, active: bool) -> [u32; 4] {
        let mut vector = [0; 4];
        Self::copy(address as _, (&raw mut vector).cast(), 16, active);
        vector
    }

    fn write_vector(&mut self, address: u64, vector: [u32; 4], active: bool) {
        Self::copy((&raw const vector).cast(), address as _, 16, active);
    }

    fn read<const BITS: u32>(&mut self, address: u64, active: bool) -> u32 {
        let mut bytes = [0; 4];
        Self::copy(address as _, bytes.as_mut_ptr(), BITS / 8, active);
        u32::from_le_bytes(bytes)
    }

    fn write<const BITS: u32>(&mut self, address: u64, value: u32, active: bool) {
        Self::copy(value.to_le_bytes().as_ptr(), address as _, BITS / 8, active);
    }
}

impl Executor for PackedCpu {
    unsafe fn enqueue(self: Arc<Self>, queue: &Queue) -> Result<Route> {
        for layer in queue.layers(self.stages.len()) {
            let own = self.clone();
            // SAFETY: the caller vouches for the memory until the work is done.
            let work = move || unsafe { own.run(&own.stages[layer..=layer]) };
            // SAFETY: the work holds and uses nothing of CUDA's.
            unsafe { queue.stream.call(queue.is_capturing, work) }?;
            queue.end_layer(layer, queue.stream)?;
        }
        Ok(Route::Cpu)
    }

    unsafe fn run_here(&self, only_layer: Option<usize>) -> Option<Route> {
        // SAFETY: the same contract.
        unsafe { self.run(only_layer.map_or(&self.stages, |layer| &self.stages[layer..=layer])) };
        Some(Route::Cpu)
    }

    fn has_report(&self) -> bool {
        self.program.report.is_some()
    }

    fn check_ids(&self) -> Result<()> {
        self.program
            .report
            .zip(self.bad.lock().take())
            .map_or(Ok(()), |(report, bad)| report.check(bad))
    }
}
