//! The thresholds that steer a transfer, each with its reason. They were measured on Hopper with PCIe 5.

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

// When the copy engines beat a kernel.

/// Below this total, a copy engine's start-up costs more than its higher rate saves.
pub const SMALL_TOTAL: u64 = MIB;
/// From this length, a batch of copies nearly fills the link.
pub const LONG_RUN_IN_BATCH: u64 = 256 * KIB;
/// From this length, a batch of scattered copies also keeps up with a kernel.
pub const RUN_THAT_MATCHES_KERNEL: u64 = 512 * KIB;
/// From this length, copies fill the link even if each costs a driver call.
pub const LONG_RUN_IN_LOOP: u64 = 4 * MIB;
/// From this width, a 2D copy fills the link.
pub const WIDE_ROW: u64 = 512;
/// Fewer rows are cheaper as entries of a batch than as a 2D copy of their own.
pub const MIN_ROWS: u64 = 4;
/// The driver queues about a thousand calls, and then makes the caller wait. A batch is one call.
pub const MAX_QUEUED_CALLS: u64 = 768;
/// Up to this total, work takes a kernel rather than queue behind another stream's DMAs.
pub const MAX_TOTAL_TO_OVERTAKE: u64 = 64 * MIB;
/// From this total, fetching ids from the device costs a transfer only a few percent.
pub const MIN_TOTAL_TO_FETCH_IDS: u64 = 64 * MIB;

/// A kernel that reaches another GPU keeps to this many SMs. It is not measured: four fill PCIe, and
/// NVLink carries eight times as much.
pub const PEER_SMS: u32 = 32;

// Staging.

/// Beside a busy model only one gather runs between two of its kernels, so each of the four buffers
/// has to keep the link busy for over a millisecond.
pub const DEFAULT_STAGING_BYTES: usize = 256 << 20;
/// Each graph has buffers of its own, so they are smaller.
pub const GRAPH_BUFFER_BYTES: u64 = 16 * MIB;
/// A pinned buffer is large enough for several threads, and small enough for the CPU's caches.
pub const PINNED_BUFFER_BYTES: u64 = 16 * MIB;
/// Below this total, staging's second step costs more than its DMAs save.
pub const SMALL_STAGED_TOTAL: u64 = 8 * MIB;
/// A codec's second step is slower, so it needs this many unpacked bytes.
pub const SMALL_STAGED_PACKED_TOTAL: u64 = 16 * MIB;
/// A codec's kernel is slower across the link than the copy kernel, so shorter DMAs beat it.
pub const LONG_PACKED_RUN_IN_BATCH: u64 = 128 * KIB;
pub const LONG_PACKED_RUN_IN_LOOP: u64 = 2 * MIB;
/// The link is idle while the first chunk is packed, or the last unpacked, so that chunk is short.
pub const SHORT_CHUNK_BYTES: u64 = MIB;
/// A codec is over this many times as fast as the link, so it hides behind a DMA that much shorter.
pub const CHUNK_GROWTH: u64 = 4;
/// Staging pays for pageable memory once it saves this many copies for each that is left.
pub const MIN_STAGING_GAIN: u64 = 4;
/// From this many short copies to or from pageable memory, CPU threads are faster than the driver.
pub const MIN_CALLS_FOR_CPU: u64 = 16;

// Staging a transfer by layer, several layers at a time.

/// The link carries this much in the time that the host takes to add a copy to a batch.
pub const BYTES_PER_BATCHED_COPY: u64 = 22 * KIB;
/// The link carries this much in the time that the host takes to queue a 2D copy.
pub const BYTES_PER_2D_COPY: u64 = 128 * KIB;
/// Shorter DMAs reach under 0.95 of the link's speed.
pub const MIN_RUN_OF_STAGE: u64 = 64 * KIB;
/// The model waits for a whole stage, so with fewer it loses more than a kernel would cost it.
pub const MIN_STAGES: usize = 6;
/// Small work may have this many stages, although none fills a buffer.
pub const FEW_STAGES: u64 = 8;
/// A layer's 2D copy of 1,024 short rows that lie far apart runs at 0.58 of the link's speed, and one
/// of 256 at 0.8.
pub const MAX_SHORT_ROWS: u64 = 512;

// Calling the copy engines.

/// Copies in one driver call. The engine starts on a batch while the next is being prepared.
pub const BATCH_RUNS: usize = 1024;
/// An idle engine waits for the first batch, so that is small.
pub const FIRST_BATCH_RUNS: usize = 32;
pub const FIRST_BATCH_BYTES: u64 = MIB;
/// Each later batch may have this many times the bytes of the one before, which hides preparing it.
pub const BATCH_GROWTH: u64 = 4;
/// A DMA to the host that starts off such a boundary runs at 0.85 of the speed for all its length.
pub const HOST_ALIGNMENT: u64 = 256;
