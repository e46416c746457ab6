//! What planners hand to the driver, as plain data.

use kvferry_kernels::manifest::Entry;
use kvferry_kernels::movement::Run;

use super::memory_kind::MemoryKinds;

/// What the planner knows of a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub sms: u32,
    /// The most that one block can have.
    pub shared_bytes: u32,
    /// Whether the kernels in use have the bulk copies of Hopper and later GPUs.
    pub has_bulk: bool,
    /// Whether they have Hopper's own tensor-core instructions.
    pub has_wgmma: bool,
    /// Whether its link to the host is NVLink rather than PCIe, as on a GH200.
    pub has_fast_link: bool,
    pub has_batch_copy: bool,
    /// Whether the GPU reaches registered memory at its host address.
    pub takes_host_pointers: bool,
}

/// How many clusters of 1 to 8 blocks run at once, with an SM for each block. A cluster lies within
/// one GPC, and their sizes differ even between GPUs of one model.
pub type Clusters = [u32; 8];

impl Hardware {
    /// The newest architecture that the kernels in use were built for.
    pub fn kernel_build(self) -> &'static str {
        match self {
            Self { has_wgmma: true, .. } => "sm_90a",
            Self { has_bulk: true, .. } => "sm_90",
            _ => "sm_80",
        }
    }

    /// Why the batch call cannot move these kinds of memory, if it cannot.
    pub fn batch_obstacle(self, kinds: MemoryKinds) -> Option<&'static str> {
        if !self.has_batch_copy {
            Some(
                "cuMemcpyBatchAsync needs a driver for CUDA 12.8 or later, and KVFERRY_BATCH_COPY not set to 0",
            )
        } else if !self.takes_host_pointers && kinds.has(MemoryKinds::TWO_ADDRESSES) {
            Some(
                "cuMemcpyBatchAsync can fault on registered memory that has another address on the GPU, as on WSL2",
            )
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Grid {
    /// For a kernel whose warps take turns at their tasks, and so may be fewer.
    pub fn within(self, entry: Entry) -> Self {
        Self { threads: self.threads.min(entry.max_threads), ..self }
    }
}

/// One launch, but for the parameters that a run adds: its tables, and where to report a fault.
#[derive(Clone, Debug)]
pub struct Launch {
    pub entry: Entry,
    pub params: Vec<u8>,
    pub grid: Grid,
    pub cluster_blocks: u32,
    /// Programmatic dependent launch: it may start while the kernel before it ends.
    pub uses_pdl: bool,
}

impl Launch {
    pub fn new(entry: Entry, params: &impl bytemuck::Pod, grid: Grid) -> Self {
        Self {
            entry,
            params: bytemuck::bytes_of(params).to_vec(),
            grid,
            cluster_blocks: 1,
            uses_pdl: false,
        }
    }
}

/// A tensor map of 16-bit elements, with the 128-byte swizzle. Axes go innermost first.
#[derive(Clone, Copy, Debug)]
pub struct MapSpec {
    pub address: u64,
    pub extents: [u64; 4],
    /// In bytes, for all axes but the innermost.
    pub strides: [u64; 3],
    pub shape: MapShape,
}

/// What one load takes, beside 64 elements of the innermost axis.
#[derive(Clone, Copy, Debug)]
pub enum MapShape {
    Box([u32; 3]),
    /// One filter tap of consecutive output pixels. Pairs are x, then y.
    Taps {
        pixels: u32,
        /// Where the first window starts, and the last one from the image's last pixel.
        corners: [[i32; 2]; 2],
        stride: [u32; 2],
    },
}

/// Equally spaced runs.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub first: Run,
    pub count: u64,
    /// Of the source, then the destination.
    pub pitches: [i64; 2],
}

impl Rows {
    /// All but the first `rows`.
    pub fn skip(self, rows: u64) -> Self {
        let advance =
            |start: u64, pitch: i64| start.wrapping_add_signed(pitch.wrapping_mul(rows as i64));
        let src = advance(self.first.src, self.pitches[0]);
        let dst = advance(self.first.dst, self.pitches[1]);
        Self { first: Run { src, dst, ..self.first }, count: self.count - rows, ..self }
    }

    pub fn runs(self) -> impl Iterator<Item = Run> {
        (0..self.count).map(move |row| self.skip(row).first)
    }
}
