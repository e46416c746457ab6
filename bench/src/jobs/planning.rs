//! What planning and submitting a transfer cost the host.

use std::time::Instant;

use kvferry::validate::{Harness, Place, PoolSpecimen, Timing, Trial, scattered_ids};
use kvferry::{Layout, Options, Result, Route, Shape, order, transfer};

use super::fixture::LLAMA_70B_TP4;

/// The host's cost of one transfer on the kernel route.
#[derive(Clone, Copy, Debug)]
pub struct PlanningCost {
    /// The runs that it moves.
    pub pieces: usize,
    /// The size of the plan's tables.
    pub table_bytes: usize,
    /// From the lists of ids until the plan has been queued and dropped.
    pub timing: Timing,
}

/// Offloads `blocks` scattered blocks of `layers` layers. Its pieces are tiny, since their
/// size makes no difference to the host.
pub fn planning(harness: &Harness, blocks: usize, layers: usize) -> Result<PlanningCost> {
    let (device, options) = (harness.device(), Options::new().route(Route::Kernel));
    let shape = Shape { blocks: 2 * blocks, layers, tokens: 1, heads: 1, dim: 16, ..LLAMA_70B_TP4 };
    let gpu = PoolSpecimen::new(device, Place::Device, Layout::new(shape, order::VLLM_LBNHC)?)?;
    let host = PoolSpecimen::new(device, Place::Pinned, Layout::new(shape, order::UNIVERSAL)?)?;
    let ([from, to], src, dst) =
        ([0, 1].map(|seed| scattered_ids(blocks, shape.blocks, seed)), gpu.pool()?, host.pool()?);
    let plan = || transfer(&src, &dst, &from, &to).plan(&options);

    let pieces = gpu.pieces(
        &host,
        from.iter().copied().zip(to.iter().copied()),
        [0..layers, 0..layers],
        [0..1, 0..1],
    );
    Trial::new(gpu.specimen(), host.specimen(), pieces).verify(|| plan()?.run())?;
    let stream = device.stream()?;
    let timings = harness.race(1, |_| {
        stream.scope(|scope| {
            let start = Instant::now();
            scope.enqueue(&plan()?)?;
            Ok(start.elapsed())
        })
    })?;
    Ok(PlanningCost {
        pieces: blocks * layers * shape.kv,
        table_bytes: plan()?.table_bytes(),
        timing: timings[0],
    })
}
