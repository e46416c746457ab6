//! Walks a strided copy on the host, for the CPU and the copy engines.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::copy::StridedCopy;
use crate::exec::runs::RunSequence;
use crate::types::launch::Rows;

/// A range of a strided copy's bytes.
pub struct Slice {
    pub copy: Arc<StridedCopy>,
    pub bytes: Range<u64>,
}

impl Slice {
    pub fn of_runs(copy: &Arc<StridedCopy>, runs: Range<u64>) -> Self {
        Self { copy: copy.clone(), bytes: runs.start * copy.run_bytes..runs.end * copy.run_bytes }
    }
}

impl RunSequence for Slice {
    fn bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn count(&self) -> u64 {
        self.bytes().div_ceil(self.copy.run_bytes)
    }

    /// Runs that happen to be adjacent, as those of consecutive ids are, come as one.
    fn visit(&self, bytes: Range<u64>, visitor: &mut dyn FnMut(Run)) {
        let mut pending = Run::default();
        self.visit_rows(bytes, &mut |rows| {
            for run in rows.runs() {
                if (pending.src + pending.bytes, pending.dst + pending.bytes) == (run.src, run.dst)
                {
                    pending.bytes += run.bytes;
                } else if let finished @ Run { bytes: 1.., .. } =
                    std::mem::replace(&mut pending, run)
                {
                    visitor(finished);
                }
            }
        });
        if pending.bytes != 0 {
            visitor(pending);
        }
    }

    fn visit_rows(&self, bytes: Range<u64>, visitor: &mut dyn FnMut(Rows)) {
        let (copy, run_bytes) = (&*self.copy, self.copy.run_bytes);
        let innermost = copy.loops.first().and_then(|level| Some((level.extent, level.pitches()?)));
        let (extent, pitches) = innermost.unwrap_or((1, [0; 2]));
        let (mut next, end) = (self.bytes.start + bytes.start, self.bytes.start + bytes.end);
        while next < end {
            let (number, skip) = (next / run_bytes, next % run_bytes);
            let Run { src, dst, .. } = copy.run(number);
            let first =
                Run { src: src + skip, dst: dst + skip, bytes: (run_bytes - skip).min(end - next) };
            let count = match first.bytes == run_bytes {
                true => (extent - number % extent).min((end - next) / run_bytes),
                false => 1,
            };
            visitor(Rows { first, count, pitches });
            next += count * first.bytes;
        }
    }

    fn spans(&self) -> [Range<u64>; 2] {
        self.copy.sides.each_ref().map(|side| side.span.clone())
    }
}
