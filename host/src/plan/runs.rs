//! Work as a sequence of runs, for the routes that the host drives.

use std::ops::Range;

use kvferry_kernels::movement::Run;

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
        let (src, dst) =
            (advance(self.first.src, self.pitches[0]), advance(self.first.dst, self.pitches[1]));
        Self { first: Run { src, dst, ..self.first }, count: self.count - rows, ..self }
    }

    pub fn runs(self) -> impl Iterator<Item = Run> {
        (0..self.count).map(move |row| self.skip(row).first)
    }
}

/// Runs in a fixed order, so that a range of their bytes names a part of the work.
pub trait RunSequence: Send + Sync {
    fn bytes(&self) -> u64;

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

/// The smallest range that covers `ranges`.
pub fn hull(ranges: impl Iterator<Item = Range<u64>>) -> Range<u64> {
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

pub fn intersect<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    (&a.start).max(&b.start) < (&a.end).min(&b.end)
}

impl RunSequence for Vec<Run> {
    fn bytes(&self) -> u64 {
        self.iter().map(|run| run.bytes).sum()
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
