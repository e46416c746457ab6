//! How strided copies suit the copy engines.

use std::sync::Arc;

use super::copy::{Loop, Stride, StridedCopy};
use crate::Side;
use crate::transfer::ids::IdTable;
use crate::transfer::route::DmaCost;
use crate::tuning::{LONG_RUN_IN_BATCH, MIN_ROWS};

/// The largest pitch that `cuMemcpy2DAsync` promises to take.
const MAX_PITCH: i64 = i32::MAX as i64;

fn suits_rectangle(copy: &StridedCopy, level: &Loop) -> bool {
    let allowed = copy.run_bytes as i64..=MAX_PITCH;
    level.pitches().is_some_and(|pitches| pitches.iter().all(|pitch| allowed.contains(pitch)))
}

/// The rows in each 2D copy, if the innermost loop can be one.
fn rows(copy: &StridedCopy) -> Option<u64> {
    copy.loops.first().map_or(Some(1), |level| suits_rectangle(copy, level).then_some(level.extent))
}

/// Whether 2D copies beat a batch.
pub fn prefers_rectangles(copy: &StridedCopy) -> bool {
    rows(copy).is_some_and(|rows| {
        rows >= MIN_ROWS && (copy.run_bytes < LONG_RUN_IN_BATCH || rows == copy.runs())
    })
}

/// The same work in the fewest 2D copies.
pub fn with_most_rows(copy: &StridedCopy) -> StridedCopy {
    let suitable = (0..copy.loops.len()).filter(|&level| suits_rectangle(copy, &copy.loops[level]));
    let mut reordered = copy.clone();
    if let Some(level) = suitable.max_by_key(|&level| copy.loops[level].extent) {
        reordered.loops[..=level].rotate_right(1);
    }
    reordered
}

/// The same work with the ids of `side` rising, so that neighbouring blocks become one DMA.
pub fn with_rising_ids(copy: &StridedCopy, side: Side) -> StridedCopy {
    let mut sorted = copy.clone();
    let id_strides = copy
        .levels()
        .map(|level| level.strides.map(|stride| stride.ids))
        .filter(|ids| *ids != [0; 2]);
    let tables =
        sorted.sides.each_mut().map(|end| end.ids.as_mut().map(|lookup| &mut lookup.table));
    if let [Some(IdTable::Listed(src)), Some(IdTable::Listed(dst))] = tables
        && id_strides.eq([[1, 1]])
    {
        [*src, *dst] = rising([src, dst], side);
    }
    sorted
}

/// Pairs of ids, sorted by those of `side`.
pub fn rising([src, dst]: [&[i32]; 2], side: Side) -> [Arc<Vec<i32>>; 2] {
    let mut pairs: Vec<_> = src.iter().zip(dst).map(|(&src, &dst)| [src, dst]).collect();
    pairs.sort_unstable_by_key(|pair| pair[side]);
    [0, 1].map(|side| Arc::new(pairs.iter().map(|pair| pair[side]).collect()))
}

/// The runs that are left once those of neighbouring ids have been joined. The other side is a buffer.
pub fn joined_runs(copy: &StridedCopy, side: Side) -> u64 {
    let (Some(level), Some(lookup)) = (copy.loops.first(), &copy.sides[side].ids) else {
        return copy.runs();
    };
    match &lookup.table {
        IdTable::Listed(ids)
            if level.strides[side] == Stride { ids: 1, ..Stride::default() }
                && level.extent == ids.len() as u64 =>
        {
            let places = ids.iter().map(|&id| lookup.resolve(id));
            let ends = places.clone().map(|(base, offset)| (base, offset + copy.run_bytes as i64));
            let gaps = ends.zip(places.skip(1)).filter(|(end, next)| end != next).count();
            copy.runs() / level.extent * (gaps as u64 + 1)
        }
        _ => copy.runs(),
    }
}

/// What the copy engines would have to do, with each copy in its fewest 2D copies.
pub fn least_cost(copies: &[StridedCopy]) -> DmaCost {
    cost_in(copies, |copy| {
        let suitable = copy.loops.iter().filter(|level| suits_rectangle(copy, level));
        suitable.map(|level| level.extent).max().or(copy.loops.is_empty().then_some(1))
    })
}

/// What they would have to do with the loops in the order that they have.
pub fn cost(copies: &[StridedCopy]) -> DmaCost {
    cost_in(copies, rows)
}

fn cost_in(copies: &[StridedCopy], rows: impl Fn(&StridedCopy) -> Option<u64>) -> DmaCost {
    let total =
        |each: fn(&StridedCopy) -> u64| copies.iter().map(each).fold(0, u64::saturating_add);
    let rectangles = copies.iter().map(|copy| Some(copy.runs() / rows(copy)?)).sum();
    DmaCost {
        bytes: total(StridedCopy::bytes),
        runs: total(StridedCopy::runs),
        rectangles,
        step_bytes: 0,
    }
}
