//! Moves runs one cache line of host memory at a time.
//!
//! Bulk copies that do not start on a line reach a third of the link's speed, and a separate access
//! for each head and tail costs as much as a whole line. Here each line is one request.

use super::{LINE_BYTES, Lane, Run, Runs, Segment, Tables, Tiling, VECTOR_BYTES, Warp};

/// Lines that a warp loads before it stores any.
const DEPTH: u32 = 8;

/// Moves this warp's share of `runs`, which are whole, aligned u32s on both sides.
#[inline(always)]
pub fn move_by_lines<T: Tables, W: Warp>(warp: &mut W, tables: &T, runs: &impl Runs<T>) {
    let (segments, tiling) = (runs.segment_count(tables), runs.tiling());
    warp.find_collisions(tables, runs);
    for first in tiling.tasks(segments, warp.place()) {
        warp.each_lane(|lane| {
            let exists = lane.index() < tiling.task_segments && first + lane.index() < segments;
            let (run, part) =
                if exists { runs.locate(tables, first + lane.index()) } else { Default::default() };
            lane.set_segment(cut(run, part, tiling));
        });
        warp.each_lane(|lane| move_task(lane, tiling));
    }
}

/// How far the host's side of a run or a segment starts past a line.
#[inline(always)]
fn lead(src: u64, dst: u64, tiling: &Tiling) -> u32 {
    (if tiling.line_side == 1 { src } else { dst }) as u32 % LINE_BYTES
}

/// Segment number `part`, with its bytes as its shape. Segments meet where lines do, because the
/// host takes several times as long over a write of part of a line.
#[inline(always)]
fn cut(run: Run, part: u32, tiling: &Tiling) -> Segment {
    let bytes = u64::from(tiling.segment_vectors.get() * VECTOR_BYTES);
    let (first, lead) = (u64::from(part) * bytes, lead(run.src, run.dst, tiling).into());
    let is_last = first + bytes + u64::from(VECTOR_BYTES) > run.bytes;
    let (start, end) =
        (first.saturating_sub(lead), if is_last { run.bytes } else { first + bytes - lead });
    Segment { src: run.src + start, dst: run.dst + start, shape: (end - start) as u32 }
}

/// Each lane takes one u32 of each line.
#[inline(always)]
fn move_task(lane: &mut impl Lane, tiling: &Tiling) {
    let lines = tiling.task_segments * tiling.segment_lines.get();
    let mut first = 0;
    while first < lines {
        let mut load = |row: u32| {
            let (owner, line) = tiling.segment_lines.div_rem(first + row);
            let Segment { src, dst, shape: bytes } = lane.segment_of(owner);
            // Before the segment's start this wraps, and so is past its end.
            let offset =
                (line * LINE_BYTES + lane.index() * 4).wrapping_sub(lead(src, dst, tiling));
            let active = (owner < tiling.task_segments) & (offset < bytes);
            let [src, dst] = [src, dst].map(|start| start + u64::from(offset));
            (dst, lane.load::<32>(src, active), active)
        };
        // Written out, since a loop this long would stay, and put the array on the stack.
        let loaded: [_; DEPTH as usize] =
            [load(0), load(1), load(2), load(3), load(4), load(5), load(6), load(7)];
        for &(address, value, active) in &loaded {
            lane.store::<32>(address, value, active);
        }
        first += DEPTH;
    }
}
