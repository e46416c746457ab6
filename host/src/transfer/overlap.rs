//! The exact check that no byte is written twice, or both read and written.

use kvferry_kernels::movement::Run;

use crate::error::check_range;
use crate::types::ranges::{hull, intersect};
use crate::{Error, Result, Side};

/// Listing more would take too much time and memory.
const MAX_LISTED_RUNS: u64 = 1 << 22;

/// Run `writer`'s destination meets one side of run `other`.
#[derive(Debug, PartialEq, Eq)]
pub struct Collision {
    pub writer: usize,
    pub other: usize,
    pub other_side: Side,
}

/// No run's end may overflow.
pub fn find(runs: &[Run]) -> Option<Collision> {
    let numbered = || runs.iter().enumerate().filter(|(_, run)| run.bytes != 0);
    let mut written: Vec<_> = numbered().map(|(index, run)| (run.dst, index)).collect();
    written.sort_unstable_by_key(|&(start, _)| start);
    let range = |&(start, index): &(u64, usize)| start..start + runs[index].bytes;

    if let Some(pair) = written.windows(2).find(|pair| range(&pair[0]).end > pair[1].0) {
        let (writer, other) = (pair[0].1.max(pair[1].1), pair[0].1.min(pair[1].1));
        return Some(Collision { writer, other, other_side: Side::Destination });
    }
    let all_written = hull(written.first().into_iter().chain(written.last()).map(range));
    numbered().find_map(|(other, run)| {
        let read = run.src..run.src + run.bytes;
        if !intersect(&read, &all_written) {
            return None;
        }
        let nearest = &written[written.partition_point(|&(start, _)| start < read.end) - 1];
        let collision = Collision { writer: nearest.1, other, other_side: Side::Source };
        intersect(&read, &range(nearest)).then_some(collision)
    })
}

/// Lists all `count` runs, for work whose shape alone does not prove it free of overlap. `layers_at`
/// gives the destination's layers that hold an address.
pub fn check_all(
    count: u64,
    runs: impl Iterator<Item = Run>,
    layers_at: impl Fn(u64) -> Vec<usize>,
) -> Result<()> {
    let what = "the number of pieces to check for overlap, where strides interleave or the sides share memory,";
    check_range(what, count, 0, MAX_LISTED_RUNS)?;
    Error::check_memory("pieces", count as usize, 3 * size_of::<Run>())?;
    let runs = Vec::from_iter(runs);
    let name = |side: Side, index: usize| {
        let Run { src, dst, bytes } = runs[index];
        format!("the {side}'s range of {bytes} bytes at {:#x}", [src, dst][side])
    };
    find(&runs).map_or(Ok(()), |Collision { writer, other, other_side }| {
        let shared = runs[writer].dst.max([runs[other].src, runs[other].dst][other_side]);
        let culprit = match layers_at(shared)[..] {
            [] => String::new(),
            [layer] => format!(", in the destination's layer {layer}"),
            [first, second, ..] => {
                format!(", where the destination's layers {first} and {second} share memory")
            }
        };
        Err(Error::Overlap {
            first: name(Side::Destination, writer),
            second: name(other_side, other) + &culprit,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_comparing_every_two_ranges() {
        let small = (0..6).flat_map(|src| {
            (0..6).flat_map(move |dst| (0..3).map(move |bytes| Run { src, dst, bytes }))
        });
        let small: Vec<_> = small.collect();
        for runs in small.iter().flat_map(|&a| small.iter().map(move |&b| [a, b])) {
            let [read, written] =
                [runs.map(|r| r.src..r.src + r.bytes), runs.map(|r| r.dst..r.dst + r.bytes)];
            let expected = intersect(&written[0], &written[1])
                || read.iter().any(|read| written.iter().any(|written| intersect(read, written)));
            assert_eq!(find(&runs).is_some(), expected, "{runs:?}");
        }
    }
}
