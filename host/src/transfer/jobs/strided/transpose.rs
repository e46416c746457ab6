//! Finds the strided copies that are transposes: single elements, adjacent along one loop in the
//! source and along another in the destination.

use kvferry_kernels::movement::VECTOR_BYTES;

use super::copy::{Loop, Stride, StridedCopy};
use crate::Side;

const VECTOR: u64 = VECTOR_BYTES as u64;

/// The same bytes as square tiles, whose rows are vectors.
pub struct Tiles {
    /// Each of its runs is the first row of a tile.
    pub copy: StridedCopy,
    /// From one row to the next, on each side.
    pub pitches: [i64; 2],
    /// The elements in a row.
    pub side: u64,
    /// A range of the original's runs is whole tiles, in order, if its ends are multiples of this.
    pub group_runs: u64,
}

pub fn tiles(copy: &StridedCopy) -> Option<Tiles> {
    let side = matches!(copy.run_bytes, 1 | 2 | 4 | 8).then(|| VECTOR / copy.run_bytes)?;
    let innermost = |of: usize| {
        copy.loops.iter().position(|level| {
            level.strides[of] == Stride::of_bytes(copy.run_bytes as i64)
                && level.pitches().is_some()
                && level.extent.is_multiple_of(side)
        })
    };
    let levels = [innermost(0)?, innermost(1)?];
    let pitches = [0, 1].map(|of| copy.loops[levels[1 - of]].strides[of].bytes);

    let mut tiled = levels.map(|level| {
        let Loop { extent, strides } = copy.loops[level];
        Loop { extent: extent / side, strides: strides.map(|stride| stride.times(side)) }
    });
    // With the shorter inside, a warp covers whole sectors on both sides.
    tiled.sort_by_key(|level| level.extent);
    let others = (0..copy.loops.len()).filter(|level| !levels.contains(level));
    let loops = tiled.into_iter().chain(others.map(|level| copy.loops[level]));
    let loops = loops.filter(|level| level.extent > 1).collect();
    let tiles = StridedCopy { loops, run_bytes: VECTOR, ..copy.clone() };

    let is_aligned = |of: Side| {
        tiles.sides[of].bases.on_host.is_some()
            && tiles.is_aligned(of, VECTOR)
            && (pitches[of] as u64).is_multiple_of(VECTOR)
    };
    let group_runs =
        copy.loops[..=levels[0].max(levels[1])].iter().map(|level| level.extent).product();
    (is_aligned(Side::Source) && is_aligned(Side::Destination)).then_some(Tiles {
        copy: tiles,
        pitches,
        side,
        group_runs,
    })
}
