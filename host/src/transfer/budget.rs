//! Cuts runs into tasks of equal bytes, and fits a grid to them.

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::movement::{LINE_BYTES, MAX_SEGMENTS, MAX_THREADS, Run, Tiling, VECTOR_BYTES};

use crate::error::check_range;
use crate::exec::program::Program;
use crate::tuning::PEER_SMS;
use crate::types::launch::{Grid, Hardware};
use crate::types::memory_kind::MemoryKinds;
use crate::{Result, Side};

const BULK_TASK_BYTES: u64 = 8192;
const REGISTER_TASK_BYTES: u64 = 4096;
const MIN_TASK_BYTES: u64 = 1024;
/// Small work is cut finer until every SM has this many tasks.
const MIN_TASKS_PER_SM: u64 = 4;
/// Bulk copies are issued one at a time, which shorter ones cannot pay for.
const MIN_BULK_BYTES: u64 = 256;
/// Shorter runs need more work for each byte, which more warps with smaller tasks hide.
const SHORT_RUN_BYTES: u64 = 2048;
const SHORT_RUN_TASK_BYTES: u64 = 4608;
/// Work up to this size is over in microseconds, so it gets a thread for each vector and no cap.
const DIRECT_TOTAL_BYTES: u64 = 1 << 20;
const DIRECT_LINK_TOTAL_BYTES: u64 = 256 << 10;
/// A load up to this size is over sooner if all its reads are in flight at once.
const SHORT_LOAD_BYTES: u64 = 2 << 20;
/// Segments start on 128-byte lines, if their run does.
const LINE_VECTORS: u64 = (LINE_BYTES / VECTOR_BYTES) as u64;
/// Shorter runs would leave most lanes idle if they moved line by line.
const MIN_RUN_FOR_LINES: u64 = 96;
/// Host memory is touched sparsely if it is in pieces shorter than this, which cover little of it.
const SPARSE_PIECE_BYTES: u64 = 4096;
const SPARSE_FRACTION: u64 = 8;
/// NVLink to the host carries 450 GB/s each way, and PCIe 5 about 55.
const FAST_LINK_FACTOR: u32 = 8;

/// How a kernel touches host memory.
#[derive(Clone, Copy, Debug)]
pub struct HostAccess {
    pub side: Side,
    pub run_bytes: u64,
    /// The length of the runs that lie end to end on the host, together.
    pub contiguous_bytes: u64,
    /// Whether every run starts on a line.
    pub is_aligned: bool,
    /// Whether every run is whole, aligned u32s on both sides.
    pub is_in_u32s: bool,
    /// The bytes that one launch moves, and those from its lowest address on the host to its highest.
    pub bytes: u64,
    pub span: u64,
}

/// The part of a GPU that a launch may use.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    hardware: Hardware,
    max_sms: Option<u32>,
    /// Work up to this size is launched directly.
    direct_bytes: u64,
    /// Whether the caller chose `max_sms`.
    is_capped: bool,
    /// The side whose lines the kernel follows.
    line_side: Option<Side>,
    is_by_layer: bool,
}

/// Runs of one size, cut up.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub tiling: Tiling,
    pub run_segments: Divisor,
    pub segments: u32,
}

impl Cut {
    fn new(tiling: Tiling, runs: u64, run_bytes: u64) -> Result<Self> {
        let run_segments = Run::segment_count(run_bytes, tiling.segment_vectors.get());
        let segments = check_segments(runs.saturating_mul(run_segments))?;
        Ok(Self { tiling, run_segments: Divisor::new(run_segments as u32), segments })
    }
}

/// The SMs that fill this GPU's link, if `sms` fill PCIe 5.
pub fn link_sms(hardware: Hardware, sms: u32) -> u32 {
    sms * if hardware.has_fast_link { FAST_LINK_FACTOR } else { 1 }
}

impl Budget {
    pub fn new(hardware: Hardware, max_sms: Option<u32>, [src, dst]: [MemoryKinds; 2]) -> Self {
        let crosses_link = src.and(dst).has_host();
        // These fill the link, and any more would only be taken from the model.
        let link_sms = match (hardware.has_bulk, src.has_host()) {
            (true, false) => 2,
            (true, true) => 4,
            (false, _) => 8,
        };
        let direct_bytes = match (max_sms, crosses_link) {
            (Some(_), _) => 0,
            (None, true) => DIRECT_LINK_TOTAL_BYTES,
            (None, false) => DIRECT_TOTAL_BYTES,
        };
        let budget = Self {
            hardware,
            direct_bytes,
            max_sms: None,
            is_capped: max_sms.is_some(),
            line_side: None,
            is_by_layer: false,
        };
        match max_sms {
            Some(sms) => budget.with_sms(sms),
            None if crosses_link => budget.filling_link(link_sms),
            None if src.and(dst).has(MemoryKinds::PEER) => budget.with_sms(PEER_SMS),
            None => budget,
        }
    }

    fn with_sms(self, sms: u32) -> Self {
        Self { max_sms: (sms < self.hardware.sms).then_some(sms), ..self }
    }

    fn filling_link(self, sms: u32) -> Self {
        self.with_sms(link_sms(self.hardware, sms))
    }

    pub fn by_layer(self, is_by_layer: bool) -> Self {
        Self { is_by_layer, ..self }
    }

    /// An SM has only so many requests in flight, so small or slow ones need more SMs.
    pub fn for_access(self, access: HostAccess) -> Self {
        let HostAccess { side, run_bytes, is_aligned, is_in_u32s, bytes, .. } = access;
        let line_side =
            (!is_aligned && is_in_u32s && run_bytes >= MIN_RUN_FOR_LINES).then_some(side);
        let is_sparse =
            access.contiguous_bytes < SPARSE_PIECE_BYTES && bytes < access.span / SPARSE_FRACTION;
        let is_slow = !is_aligned || run_bytes < MIN_BULK_BYTES;
        let budget = Self { line_side, ..self };
        // A model runs beside a load by layer, and its own loads queue behind those of more SMs.
        let is_beside_model = self.is_by_layer && side == Side::Source && self.hardware.has_bulk;
        let is_short_load = side == Side::Source && bytes <= SHORT_LOAD_BYTES;
        match (self.is_capped, (is_sparse || is_short_load) && !is_beside_model) {
            (false, true) => budget.filling_link(32),
            (false, false) if is_slow => budget.filling_link(16),
            _ => budget,
        }
    }

    /// Whether to use bulk copies, and the vectors in a task.
    fn task(&self, total_bytes: u64, run_bytes: u64) -> (bool, u64) {
        let bulk =
            self.hardware.has_bulk && run_bytes >= MIN_BULK_BYTES && self.line_side.is_none();
        let tasks = match self.max_sms {
            Some(sms) => u64::from(sms * (MAX_THREADS / WARP_LANES)),
            None => u64::from(self.hardware.sms) * MIN_TASKS_PER_SM,
        };
        let most = match (bulk, run_bytes < SHORT_RUN_BYTES) {
            (true, false) => BULK_TASK_BYTES,
            (true, true) => SHORT_RUN_TASK_BYTES,
            (false, _) => REGISTER_TASK_BYTES,
        };
        let bytes = (total_bytes / tasks).clamp(MIN_TASK_BYTES, most).next_power_of_two().min(most);
        (bulk, bytes / u64::from(VECTOR_BYTES))
    }

    /// Cuts `runs` runs of `run_bytes`. Neither is 0.
    pub fn cut(&self, runs: u64, run_bytes: u64) -> Result<Cut> {
        let total_bytes = runs.saturating_mul(run_bytes);
        if total_bytes <= self.direct_bytes {
            return Cut::new(Tiling::DIRECT, runs, run_bytes);
        }
        let (bulk, task_vectors) = self.task(total_bytes, run_bytes);
        let run_vectors = (run_bytes / u64::from(VECTOR_BYTES)).max(1);
        let segment_vectors = match run_vectors.div_ceil(task_vectors) {
            1 => run_vectors,
            parts => run_vectors.div_ceil(parts).next_multiple_of(LINE_VECTORS),
        };
        let tiling = tiling(segment_vectors, task_vectors, bulk);
        let segment_bytes = run_bytes.min((segment_vectors + 1) * u64::from(VECTOR_BYTES));
        let by_lines = |side: Side| tiling.by_lines(side as usize, segment_bytes as u32);
        Cut::new(self.line_side.map_or(tiling, by_lines), runs, run_bytes)
    }

    /// The tiling for runs of mixed sizes, whose segments have `segment_vectors`.
    pub fn mixed_tiling(&self, segment_vectors: u32, total_bytes: u64, mean_bytes: u64) -> Tiling {
        let (bulk, task_vectors) = self.task(total_bytes, mean_bytes);
        tiling(segment_vectors.into(), task_vectors, bulk)
    }

    /// A warp for each task; or, under a cap, one full block for each SM.
    pub fn grid(&self, tiling: &Tiling, segments: u32) -> Grid {
        let tasks = segments.div_ceil(tiling.task_segments);
        let max_sms = self.max_sms.filter(|_| !tiling.is_direct());
        let has_long_segments =
            u64::from(tiling.segment_vectors.get() * VECTOR_BYTES) >= SHORT_RUN_BYTES;
        let warps = match max_sms {
            Some(sms) => tasks.div_ceil(sms).min(self.most_warps(tiling)),
            None if tiling.uses_bulk() && has_long_segments => 1,
            None => 4,
        };
        let blocks = tasks.div_ceil(warps).min(max_sms.unwrap_or(u32::MAX));
        Grid { blocks, threads: warps * WARP_LANES, shared_bytes: tiling.shared_bytes(warps) }
    }

    fn most_warps(&self, tiling: &Tiling) -> u32 {
        let fits = |warps: &u32| tiling.shared_bytes(*warps) <= self.hardware.shared_bytes;
        (1..=MAX_THREADS / WARP_LANES).rev().find(fits).unwrap_or(1)
    }

    /// A thread for each item; or, under a cap, one block for each SM.
    pub fn grid_of_items(&self, items: u32, threads: u32) -> Grid {
        let blocks = items.div_ceil(threads).min(self.max_sms.unwrap_or(u32::MAX));
        Grid { blocks, threads, shared_bytes: 0 }
    }

    /// The tiles of a transpose that a warp takes at once. They share the cost of being located,
    /// once there are enough to fill the GPU several times over.
    pub fn task_tiles(&self, tiles: u32) -> u32 {
        (tiles / (256 * self.max_sms.unwrap_or(self.hardware.sms))).clamp(1, 8)
    }

    /// The grid for an amount of work that only the device knows.
    pub fn resident_grid(&self, tiling: &Tiling) -> Grid {
        let max_sms = Some(self.max_sms.unwrap_or(self.hardware.sms));
        Self { max_sms, ..*self }.grid(tiling, MAX_SEGMENTS)
    }

    /// A program with no launch yet.
    pub fn program(&self) -> Program {
        Program { max_sms: self.max_sms, ..Program::default() }
    }

    pub fn max_sms(&self) -> Option<u32> {
        self.max_sms
    }
}

pub fn check_segments(segments: u64) -> Result<u32> {
    check_range("the number of pieces in one launch", segments, 0, MAX_SEGMENTS.into())?;
    Ok(segments as u32)
}

fn tiling(segment_vectors: u64, task_vectors: u64, bulk: bool) -> Tiling {
    // A power of two, so that a block's table entries are whole cache lines.
    let task_segments = 1 << (task_vectors / segment_vectors).clamp(1, WARP_LANES.into()).ilog2();
    Tiling::new(segment_vectors as u32, task_segments, bulk)
}
