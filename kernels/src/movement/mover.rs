//! Moves the segments of one task. Written against [`Lane`], so a CPU can run it too.

use core::array;

use super::{Run, Segment, Tiling, VECTOR_BYTES};
use crate::WARP_LANES;

/// Segments of at most this many vectors are too short to share their heads and tails across a warp.
const SHORT_SEGMENT_VECTORS: u32 = 2;

/// A copy between global memory and the warp's buffer. All three fields are multiples of 16.
#[derive(Clone, Copy, Debug)]
pub struct Bulk {
    pub global: u64,
    pub offset: u32,
    pub bytes: u32,
}

/// One lane of a warp whose lanes each hold a segment. An access that is not `active` does nothing.
pub trait Lane {
    /// Whether the buffer exists, to fetch into and flush from.
    fn has_bulk(&self) -> bool;
    fn index(&self) -> u32;
    fn own_segment(&self) -> Segment;
    /// The segment of lane `owner % 32`. The whole warp calls it.
    fn segment_of(&self, owner: u32) -> Segment;
    /// Whether `test` holds for any lane's segment. The whole warp calls it.
    fn any(&self, test: impl Fn(Segment) -> bool) -> bool;
    /// Starts to fill the buffer with each lane's `request`. The whole warp calls it, and each lane
    /// has waited for its flushes and fenced its loads from the buffer.
    fn start_fetch(&mut self, request: impl Fn(u32, Segment) -> Bulk);
    /// Waits until the buffer is full.
    fn finish_fetch(&mut self);
    /// Starts to write part of the buffer out.
    fn flush(&mut self, request: Bulk);
    /// Waits until this lane's flushes have read the buffer.
    fn wait_for_flushes(&mut self);
    fn load_buffered_vector(&mut self, offset: u32, active: bool) -> [u32; 4];
    /// A proxy fence: orders this lane's loads from the buffer before later fetches into it.
    fn fence_buffer(&mut self);
    fn load_vector(&mut self, address: u64, active: bool) -> [u32; 4];
    fn store_vector(&mut self, address: u64, vector: [u32; 4], active: bool);
    fn load_pair(&mut self, address: u64, active: bool) -> [u32; 2];
    fn store_pair(&mut self, address: u64, pair: [u32; 2], active: bool);
    fn load<const BITS: u32>(&mut self, address: u64, active: bool) -> u32;
    fn store<const BITS: u32>(&mut self, address: u64, value: u32, active: bool);
}

/// One lane's share of a task.
#[inline(always)]
pub fn move_task<L: Lane>(lane: &mut L, tiling: &Tiling) {
    let is_unaligned = lane.any(|segment| segment.is_shifted() | segment.has_head_or_tail());
    let shifted = is_unaligned && lane.any(Segment::is_shifted);
    let has_head_or_tail = is_unaligned && lane.any(Segment::has_head_or_tail);
    let bulk = lane.has_bulk() && tiling.uses_bulk();

    // Each lane fetches its segment with one bulk copy; heads and tails move while that is under way.
    let slot_bytes = (tiling.segment_vectors.get() + u32::from(shifted)) * VECTOR_BYTES;
    if bulk {
        lane.wait_for_flushes();
        lane.start_fetch(|owner, segment| Bulk {
            global: segment.src - u64::from(segment.shift()),
            offset: owner * slot_bytes,
            bytes: (segment.vectors() + u32::from(segment.is_shifted())) * VECTOR_BYTES,
        });
    }
    if has_head_or_tail {
        move_heads_and_tails(lane, tiling);
    }
    if bulk {
        lane.finish_fetch();
    }

    let from_buffer = |lane: &mut L, owner: u32, _, vector: u32, active| {
        lane.load_buffered_vector(owner * slot_bytes + vector * VECTOR_BYTES, active)
    };
    let from_global = |lane: &mut L, _, segment: Segment, vector: u32, active| {
        let start = segment.src - u64::from(segment.shift());
        lane.load_vector(start + u64::from(vector * VECTOR_BYTES), active)
    };
    match (bulk, shifted) {
        (true, false) => {
            let (segment, offset) = (lane.own_segment(), lane.index() * slot_bytes);
            lane.flush(Bulk {
                global: segment.dst,
                offset,
                bytes: segment.vectors() * VECTOR_BYTES,
            });
        }
        (true, true) => {
            move_vectors::<L, 2, true>(lane, tiling, from_buffer);
            lane.fence_buffer();
        }
        (false, false) => move_vectors::<L, 4, false>(lane, tiling, from_global),
        (false, true) => move_vectors::<L, 2, true>(lane, tiling, from_global),
    }
}

/// The whole of a lane's work in a direct launch, where its segment has at most one vector.
#[inline(always)]
pub fn move_direct(lane: &mut impl Lane) {
    let segment = lane.own_segment();
    let (start, active) = (segment.src - u64::from(segment.shift()), segment.vectors() != 0);
    let mut vector = lane.load_vector(start, active);
    if segment.is_shifted() {
        vector = realign(
            vector,
            lane.load_vector(start + u64::from(VECTOR_BYTES), true),
            segment.shift(),
        );
    }
    lane.store_vector(segment.dst, vector, active);
    if segment.has_head_or_tail() {
        move_own_head_and_tail(lane);
    }
}

/// Neighbouring lanes take neighbouring vectors, and each loads `DEPTH` vectors before it stores one.
/// `load` is given the owning lane, its segment and the number of an aligned source vector.
#[inline(always)]
fn move_vectors<L: Lane, const DEPTH: usize, const SHIFTED: bool>(
    lane: &mut L,
    tiling: &Tiling,
    load: impl Fn(&mut L, u32, Segment, u32, bool) -> [u32; 4],
) {
    let task_vectors = tiling.task_segments * tiling.segment_vectors.get();
    let mut first = 0;
    while first < task_vectors {
        let loaded: [_; DEPTH] = array::from_fn(|row| {
            let place = first + row as u32 * WARP_LANES + lane.index();
            let (owner, vector) = tiling.segment_vectors.div_rem(place);
            let segment = lane.segment_of(owner);
            let active = (place < task_vectors) & (vector < segment.vectors());
            let low = load(lane, owner, segment, vector, active);
            let high = match SHIFTED {
                true => load(lane, owner, segment, vector + 1, active & (segment.shift() != 0)),
                false => low,
            };
            (segment.dst + u64::from(vector * VECTOR_BYTES), low, high, segment.shift(), active)
        });
        for &(address, low, high, shift, active) in &loaded {
            lane.store_vector(
                address,
                if SHIFTED { realign(low, high, shift) } else { low },
                active,
            );
        }
        first += DEPTH as u32 * WARP_LANES;
    }
}

/// The 16 bytes that start `shift` bytes into `low`. Selects, since indexing would use the stack.
#[inline(always)]
fn realign(low: [u32; 4], high: [u32; 4], shift: u32) -> [u32; 4] {
    let pick = |bit: u32, near: u32, far: u32| {
        core::hint::select_unpredictable(shift & bit != 0, far, near)
    };
    let regs = [low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]];
    let regs: [u32; 6] = array::from_fn(|i| pick(8, regs[i], regs[i + 2]));
    let regs: [u32; 5] = array::from_fn(|i| pick(4, regs[i], regs[i + 1]));
    array::from_fn(|i| {
        ((u64::from(regs[i + 1]) << 32 | u64::from(regs[i])) >> (shift % 4 * 8)) as u32
    })
}

/// The warp moves heads and tails a byte to a lane, those of several segments at a time.
#[inline(always)]
fn move_heads_and_tails(lane: &mut impl Lane, tiling: &Tiling) {
    const DEPTH: usize = 4;
    if tiling.segment_vectors.get() <= SHORT_SEGMENT_VECTORS {
        return move_own_head_and_tail(lane);
    }
    let byte = u64::from(lane.index());
    let mut first = 0;
    while first < tiling.task_segments {
        let loaded: [_; DEPTH] = array::from_fn(|row| {
            lane.segment_of(first + row as u32).head_and_tail().map(|run| {
                let active = byte < run.bytes;
                (run.dst + byte, lane.load::<8>(run.src + byte, active), active)
            })
        });
        for &(address, value, active) in loaded.as_flattened() {
            lane.store::<8>(address, value, active);
        }
        first += DEPTH as u32;
    }
}

#[inline(always)]
fn move_own_head_and_tail(lane: &mut impl Lane) {
    let [head, tail] = lane.own_segment().head_and_tail();
    move_alone(lane, head);
    move_alone(lane, tail);
}

/// One lane moves a few bytes, in the widest unit that their alignment allows.
#[inline(always)]
fn move_alone(lane: &mut impl Lane, run: Run) {
    #[inline(always)]
    fn in_units<const BITS: u32>(lane: &mut impl Lane, run: Run) {
        let mut done = 0;
        while done < run.bytes {
            let value = lane.load::<BITS>(run.src + done, true);
            lane.store::<BITS>(run.dst + done, value, true);
            done += u64::from(BITS / 8);
        }
    }
    match (run.src | run.dst | run.bytes) % 4 {
        0 => in_units::<32>(lane, run),
        2 => in_units::<16>(lane, run),
        _ => in_units::<8>(lane, run),
    }
}
