//! Safe code can run two plans on the same memory at once. On the CPU that would be a data race,
//! so those whose bytes meet take turns.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use super::runs::RunSequence;
use crate::types::ranges::intersect;

/// A copy with more runs claims all that lies between them.
const MAX_LISTED_RUNS: u64 = 1 << 20;

/// What one copy reads and writes.
struct Footprint {
    /// None if only the spans are known.
    runs: Option<Arc<dyn RunSequence>>,
    spans: [Range<u64>; 2],
    /// Sorted. They are listed only when another copy's spans meet these.
    ranges: OnceLock<[Vec<Range<u64>>; 2]>,
}

impl Footprint {
    fn ranges(&self) -> &[Vec<Range<u64>>; 2] {
        self.ranges.get_or_init(|| {
            let Some(runs) = self.runs.as_ref().filter(|runs| runs.count() <= MAX_LISTED_RUNS)
            else {
                return self.spans.clone().map(|span| vec![span]);
            };
            let mut ranges = [Vec::new(), Vec::new()];
            runs.visit(0..runs.bytes(), &mut |run| {
                for (list, start) in ranges.iter_mut().zip([run.src, run.dst]) {
                    match list.last_mut() {
                        Some(Range { end, .. }) if *end == start => *end += run.bytes,
                        _ => list.push(start..start + run.bytes),
                    }
                }
            });
            ranges.iter_mut().for_each(|list| list.sort_unstable_by_key(|range| range.start));
            ranges
        })
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        [(1, 1), (1, 0), (0, 1)].into_iter().any(|(own, others)| {
            intersect(&self.spans[own], &other.spans[others])
                && meet(&self.ranges()[own], &other.ranges()[others])
        })
    }
}

/// Both are sorted by their starts.
fn meet(mut a: &[Range<u64>], mut b: &[Range<u64>]) -> bool {
    while let ([first, rest_of_a @ ..], [second, rest_of_b @ ..]) = (a, b) {
        match () {
            _ if first.end <= second.start => a = rest_of_a,
            _ if second.end <= first.start => b = rest_of_b,
            _ => return true,
        }
    }
    false
}

/// The copies under way. The locks are the standard library's, which share no state that a fork
/// could leave locked.
#[derive(Default)]
struct Claims {
    process: u32,
    /// Oldest first. Each waits for the older ones that it conflicts with.
    footprints: Mutex<Vec<Arc<Footprint>>>,
    released: Condvar,
}

/// A forked child starts again: the threads that held its parent's claims are gone.
fn claims() -> &'static Claims {
    static CURRENT: AtomicPtr<Claims> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: it is null, or was leaked below.
        if let Some(claims) = unsafe { current.as_ref() }.filter(|claims| claims.process == process)
        {
            return claims;
        }
        let new = Box::into_raw(Box::new(Claims { process, ..Claims::default() }));
        let _ = CURRENT.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire);
    }
}

impl Claims {
    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Footprint>>> {
        self.footprints.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Claim(&'static Claims, Arc<Footprint>);

impl Claim {
    pub fn wait_for(runs: &Arc<dyn RunSequence>) -> Self {
        Self::wait(Footprint {
            runs: Some(runs.clone()),
            spans: runs.spans(),
            ranges: OnceLock::new(),
        })
    }

    /// For work that may read anything in the first span, and write anything in the second.
    pub fn wait_for_spans(spans: [Range<u64>; 2]) -> Self {
        Self::wait(Footprint { runs: None, spans, ranges: OnceLock::new() })
    }

    fn wait(own: Footprint) -> Self {
        let claim = Self(claims(), Arc::new(own));
        let mut footprints = claim.0.lock();
        let older = footprints.clone();
        footprints.push(claim.1.clone());
        drop(footprints);
        for other in older.iter().filter(|other| claim.1.conflicts_with(other)) {
            let is_under_way = |all: &mut Vec<_>| all.iter().any(|each| Arc::ptr_eq(each, other));
            drop(claim.0.released.wait_while(claim.0.lock(), is_under_way));
        }
        claim
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.lock().retain(|each| !Arc::ptr_eq(each, &self.1));
        self.0.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use kvferry_kernels::movement::Run;

    use super::*;

    #[test]
    fn copies_conflict_only_where_one_writes_the_other_s_bytes() {
        let footprint = |pairs: &[(u64, u64)]| {
            let runs = Vec::from_iter(pairs.iter().map(|&(src, dst)| Run { src, dst, bytes: 10 }));
            Footprint { spans: runs.spans(), runs: Some(Arc::new(runs)), ranges: OnceLock::new() }
        };
        let first = footprint(&[(40, 140), (0, 100)]);
        for (pairs, conflicts) in [
            ([(20, 130), (0, 110)], false),
            ([(20, 131), (0, 110)], true),
            ([(109, 200), (0, 210)], true),
            ([(200, 31), (210, 300)], true),
        ] {
            assert_eq!(first.conflicts_with(&footprint(&pairs)), conflicts, "{pairs:?}");
            assert_eq!(footprint(&pairs).conflicts_with(&first), conflicts, "{pairs:?}");
        }
    }
}
