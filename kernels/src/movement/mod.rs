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
pub use strided::{CopySide, Loop, MAX_LOOPS, NO_PADDING_ID, StridedCopy};
pub use tables::{INLINE_U64S, InlineTables, Tables};
pub use tiling::{LINE_BYTES, MAX_SEGMENTS, MAX_THREADS, Runs, Tiling};

use crate::manifest::{Builds, Entry, Module};

/// A kernel's entry that takes the address of its tables, and then one that takes them by value
/// for each of [`INLINE_U64S`].
macro_rules! forms {
    ($name:literal, $params:ty) => {[
        Entry::reporting::<$params>($name, MAX_THREADS),
        forms!(@inline concat!($name, "_short"), $params, 0),
        forms!(@inline concat!($name, "_long"), $params, 1),
    ]};
    (@inline $name:expr, $params:ty, $size:literal) => {
        Entry {
            param_bytes: &[size_of::<$params>(), 8 * INLINE_U64S[$size], 8],
            ..Entry::reporting::<$params>($name, MAX_THREADS)
        }
    };
}

const FORMS: [[Entry; 3]; 3] = [
    forms!("kvferry_strided", StridedCopy),
    forms!("kvferry_pairs", Pairs),
    forms!("kvferry_ragged", Ragged),
];
pub const STRIDED: Entry = FORMS[0][0];
pub const PAIRS: Entry = FORMS[1][0];
pub const RAGGED: Entry = FORMS[2][0];
/// The next two need more registers than a full block could have. They have no inline form, since
/// only large work takes them.
const FEWER_THREADS: u32 = 768;
pub const PAIRS_BY_LINES: Entry =
    Entry::reporting::<Pairs>("kvferry_pairs_by_lines", FEWER_THREADS);
pub const STRIDED_BY_LINES: Entry =
    Entry::reporting::<StridedCopy>("kvferry_strided_by_lines", FEWER_THREADS);
/// Has no inline form, since it writes to its tables.
pub const SCAN: Entry = Entry::reporting::<Scan>("kvferry_scan", MAX_THREADS);

impl Entry {
    /// The same kernel with `u64s` of tables by value, if it has a form with room for them.
    pub fn inline(self, u64s: usize) -> Option<Self> {
        let forms = FORMS.iter().find(|forms| forms[0].name == self.name)?;
        INLINE_U64S.iter().position(|&room| u64s <= room).map(|size| forms[1 + size])
    }
}

pub const MODULE: Module = Module {
    name: "movement",
    entries: [FORMS[0], FORMS[1], FORMS[2], [PAIRS_BY_LINES, STRIDED_BY_LINES, SCAN]]
        .as_flattened(),
    builds: Builds::Both,
    is_unrolled: false,
};
