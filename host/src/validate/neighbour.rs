//! Kernels that stand in for a busy model.

use kvferry_kernels::movement::VECTOR_BYTES;
use kvferry_kernels::probes::neighbour::{COMPUTE, Params, READ, THREADS, VECTORS_PER_THREAD};

use crate::exec::compute::Computation;
use crate::{Device, Memory, Plan, Result};

/// Blocks for each SM: many waves, so that losing an SM costs its share and not a whole wave.
const COMPUTE_BLOCKS_PER_SM: u32 = 128;
const READ_BLOCKS_PER_SM: u32 = 64;
/// Makes a block of the compute-bound kernel last tens of microseconds.
const COMPUTE_ROUNDS: u32 = 160;

#[doc(hidden)]
impl Device {
    pub fn neighbour_bytes(&self) -> Result<usize> {
        let threads = self.gpu()?.hardware().sms * READ_BLOCKS_PER_SM * THREADS;
        Ok(threads as usize * (VECTORS_PER_THREAD * VECTOR_BYTES) as usize)
    }

    /// A compute-bound kernel and a memory-bound one, which use `buffer`.
    pub fn plan_neighbours<'a>(&self, buffer: Memory<'a>) -> Result<[Plan<'a>; 2]> {
        let plan = |entry, blocks_per_sm| {
            let mut computation = Computation::new();
            let buffer =
                computation.write("the buffer", buffer, self.neighbour_bytes()? as u128, 16)?;
            let params = Params { buffer, rounds: COMPUTE_ROUNDS, rare_result: 0x1234_5679 };
            computation.launch(entry, &params, self.gpu()?.hardware().sms * blocks_per_sm);
            computation.bind(self)
        };
        Ok([plan(COMPUTE, COMPUTE_BLOCKS_PER_SM)?, plan(READ, READ_BLOCKS_PER_SM)?])
    }
}
