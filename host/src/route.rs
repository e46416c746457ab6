//! The routes by name. Errors name them, so this lies below everything else.

use std::fmt;

/// How bytes are moved. A route that is asked for by name is taken or refused, never replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The planner picks from direction, size and count. [`Plan::route`](crate::Plan::route) says
    /// what it picked.
    #[default]
    Auto,
    /// The vectorized copy kernel. It cannot reach pageable memory.
    Kernel,
    /// The copy engines, in as few calls as possible: adjacent pieces are merged, and equally
    /// spaced ones become 2D copies. If the driver refuses a batch or a 2D copy, a loop takes its
    /// place, and the run returns [`Loop`](Self::Loop).
    CopyEngine,
    /// `cuMemcpyBatchAsync`, or an error: it needs a CUDA 12.8 driver, and works neither on the
    /// legacy stream nor under capture.
    Batch,
    /// [`Batch`](Self::Batch) where it works, else [`Loop`](Self::Loop).
    BatchOrLoop,
    /// One `cuMemcpyAsync` for each piece.
    Loop,
    /// `cuMemcpy2DAsync`, or an error: the pieces must be rows at a pitch below 2^31.
    Pitched,
    /// Long DMAs through a device buffer, with a kernel that gathers into it or scatters from it.
    /// For copies between the host and a GPU, and between two GPUs.
    Staged,
    /// CPU threads, for host memory only.
    Cpu,
}

pub const ROUTE_NAMES: [(Route, &str); 9] = [
    (Route::Auto, "auto"),
    (Route::Kernel, "kernel"),
    (Route::CopyEngine, "copy_engine"),
    (Route::Batch, "batch"),
    (Route::BatchOrLoop, "batch_or_loop"),
    (Route::Loop, "loop"),
    (Route::Pitched, "pitched"),
    (Route::Staged, "staged"),
    (Route::Cpu, "cpu"),
];

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(ROUTE_NAMES[*self as usize].1)
    }
}
