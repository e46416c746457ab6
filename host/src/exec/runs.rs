//! Work as a sequence of runs, for the routes that the host drives.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::Run;

use crate::types::launch::Rows;
use crate::types::ranges::hull;

/// Runs for the copy engines or the CPU.
pub struct Runs {
    pub sequence: Arc<dyn RunSequence>,
    /// Whether 2D copies suit them better than a batch does.
    pub are_rows: bool,
}

impl Runs {
    pub fn new(sequence: impl RunSequence + 'static, are_rows: bool) -> Self {
        Self { sequence: Arc::new(sequence), are_rows }
    }
}

/// Runs in a fixed order, so that a range of their bytes names a part of the work.
pub trait RunSequence: Send + Sync {
    fn bytes(&self) -> u64;

    /// About how many runs there are.
    fn count(&self) -> u64;

    /// Visits the runs that hold `bytes`, cut to that range. None is empty.
    fn visit(&self, bytes: Range<u64>, visitor: &mut dyn FnMut(Run));

    /// The same, with equally spaced runs together where that is known.
    fn visit_rows(&self, bytes: Range<u64>, visitor: &mut dyn FnMut(Rows)) {
        self.visit(bytes, &mut |first| visitor(Rows { first, count: 1, pitches: [0; 2] }));
    }

    /// Address ranges that cover all sources, and all destinations.
    fn spans(&self) -> [Range<u64>; 2];
}

/// The part of `run`, which starts at byte `start` of the work, that lies in `bytes`.
#[inline]
pub fn clip(run: Run, start: u64, bytes: &Range<u64>) -> Option<Run> {
    let (from, to) = (start.max(bytes.start), (start + run.bytes).min(bytes.end));
    let skip = from - start;
    (from < to).then(|| Run { src: run.src + skip, dst: run.dst + skip, bytes: to - from })
}

impl RunSequence for Vec<Run> {
    fn bytes(&self) -> u64 {
        self.iter().map(|run| run.bytes).sum()
    }

    fn count(&self) -> u64 {
        self.len() as u64
    }

    fn visit(&self, bytes: Range<u64>, visitor: &mut dyn FnMut(Run)) {
        let mut start = 0;
        for &run in self {
            if start >= bytes.end {
                break;
            }
            clip(run, start, &bytes).into_iter().for_each(&mut *visitor);
            start += run.bytes;
        }
    }

    fn spans(&self) -> [Range<u64>; 2] {
        let runs = || self.iter().filter(|run| run.bytes != 0);
        [hull(runs().map(|r| r.src..r.src + r.bytes)), hull(runs().map(|r| r.dst..r.dst + r.bytes))]
    }
}
