//! Moves runs of bytes. Every copy, permute and transfer is this one job.
//!
//! A *run* is contiguous on both sides. Runs are cut into *segments* of a bounded number of
//! 16-byte vectors, and a warp takes a *task* of up to 32 segments. Each lane locates one segment,
//! then the warp moves them together, so equal tasks are equal bytes whatever the runs' length.

mod collisions;
#[cfg(all(target_arch = "nvptx64", feature = "movement"))]
mod entries;
#[cfg(target_arch = "nvptx64")]
pub mod gpu;
mod grid;
mod lines;
mod mover;
mod pairs;
mod ragged;
mod segment;
mod strided;
mod tables;
mod tiling;

pub use collisions::Collisions;
pub use grid::{Warp, move_runs};
pub use lines::move_by_lines;
pub use mover::{Bulk, Lane};
pub use pairs::Pairs;
pub use ragged::{Ragged, Scan, ScanLane};
pub use segment::{Run, Segment, VECTOR_BYTES};
pub use strided::{BadId, CopySide, Loop, MAX_LOOPS, NO_PADDING_ID, StridedCopy};
pub use tables::{INLINE_U64S, InlineTables, Tables};
pub use tiling::{LINE_BYTES, MAX_SEGMENTS, MAX_THREADS, Runs, Tiling};

use crate::manifest::{Builds, Entry, Module};

/// The two entry points of a kernel, which differ in where its own tables are.
#[derive(Clone, Copy, Debug)]
pub struct Entries {
    /// Takes the tables' address.
    pub indirect: Entry,
    /// Takes the tables by value.
    pub inline: Entry,
}

macro_rules! entries {
    ($name:literal, $params:ty) => {
        Entries {
            indirect: Entry::new::<$params>($name, MAX_THREADS, 0),
            inline: Entry {
                name: concat!($name, "_inline"),
                max_threads: MAX_THREADS,
                param_bytes: &[size_of::<$params>(), size_of::<InlineTables>()],
                shared_bytes: 0,
            },
        }
    };
}

pub const PAIRS: Entries = entries!("kvferry_pairs", Pairs);
pub const STRIDED: Entries = entries!("kvferry_strided", StridedCopy);
pub const RAGGED: Entries = entries!("kvferry_ragged", Ragged);
/// The next two need more registers than a full block could have. They have no inline form, since
/// only large work takes them.
const FEWER_THREADS: u32 = 768;
pub const PAIRS_BY_LINES: Entry = Entry::new::<Pairs>("kvferry_pairs_by_lines", FEWER_THREADS, 0);
pub const STRIDED_BY_LINES: Entry =
    Entry::new::<StridedCopy>("kvferry_strided_by_lines", FEWER_THREADS, 0);
/// Has no inline form, since it writes to its tables.
pub const SCAN: Entry = entries!("kvferry_scan", Scan).indirect;

pub const MODULE: Module = Module {
    name: "movement",
    entries: &[
        PAIRS.indirect,
        PAIRS.inline,
        STRIDED.indirect,
        STRIDED.inline,
        RAGGED.indirect,
        RAGGED.inline,
        PAIRS_BY_LINES,
        STRIDED_BY_LINES,
        SCAN,
    ],
    builds: Builds::Both,
    is_unrolled: false,
};
