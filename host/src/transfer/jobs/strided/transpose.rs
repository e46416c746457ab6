//! Finds the strided copies that are transposes: single elements, adjacent along one loop in the
//! source and along another in the destination.

use kvferry_kernels::elementwise::UnalignedTranspose;
use kvferry_kernels::movement::VECTOR_BYTES;

use super::copy::{Loop, Stride, StridedCopy};
use crate::Side;

const VECTOR: u64 = VECTOR_BYTES as u64;

/// The same bytes as tiles.
pub struct Tiles {
    /// Each of its runs starts a tile.
    pub copy: StridedCopy,
    pub shape: TileShape,
}

/// Pairs are for the source, or its innermost axis, and then for the destination.
#[derive(Clone, Copy)]
pub struct TileShape {
    /// From one row to the next.
    pub pitches: [i64; 2],
    pub element_bytes: u64,
    /// In elements: the two axes, and a tile's share of each.
    pub extents: [u64; 2],
    pub sides: [u64; 2],
    /// Whether tiles are whole squares, whose rows are aligned vectors.
    pub is_aligned: bool,
    /// A range of the original's runs is whole tiles, in order, if its ends are multiples of this.
    pub group_runs: u64,
}

impl TileShape {
    pub fn tiles_along(&self) -> [u64; 2] {
        [0, 1].map(|axis| self.extents[axis].div_ceil(self.sides[axis]))
    }

    /// `runs` are the original's, in whole groups.
    pub fn tiles_in(&self, runs: u64) -> u64 {
        runs / (self.extents[0] * self.extents[1]) * self.tiles_along().iter().product::<u64>()
    }
}

pub fn tiles(copy: &StridedCopy) -> Option<Tiles> {
    let element_bytes = Some(copy.run_bytes).filter(|bytes| matches!(bytes, 1 | 2 | 4 | 8))?;
    let innermost = |of: usize| {
        copy.loops.iter().position(|level| {
            level.strides[of] == Stride::of_bytes(element_bytes as i64) && level.pitches().is_some()
        })
    };
    let levels = [innermost(0)?, innermost(1)?];
    // Beside a staging buffer, one loop can be the innermost of both sides.
    if levels[0] == levels[1] {
        return None;
    }
    let extents = levels.map(|level| copy.loops[level].extent);
    let aligned = TileShape {
        pitches: [0, 1].map(|of| copy.loops[levels[1 - of]].strides[of].bytes),
        element_bytes,
        extents,
        sides: [VECTOR / element_bytes; 2],
        is_aligned: true,
        group_runs: copy.loops[..=levels[0].max(levels[1])]
            .iter()
            .map(|level| level.extent)
            .product(),
    };
    let sides =
        extents.map(|extent| extent.min(UnalignedTranspose::MAX_SIDE.into()).next_power_of_two());
    let unaligned = TileShape { sides, is_aligned: false, ..aligned };
    let has_vectors = extents.iter().all(|extent| extent.is_multiple_of(aligned.sides[0]));
    let has_elements =
        element_bytes <= 4 && extents.iter().all(|&extent| extent <= u32::MAX.into());
    (has_vectors.then(|| cut(copy, levels, aligned)).flatten())
        .or_else(|| has_elements.then(|| cut(copy, levels, unaligned)).flatten())
}

/// `None` unless every row of such tiles is aligned to what the kernel loads.
fn cut(copy: &StridedCopy, levels: [usize; 2], shape: TileShape) -> Option<Tiles> {
    let mut tiled = [0, 1].map(|axis| Loop {
        extent: shape.tiles_along()[axis],
        strides: copy.loops[levels[axis]].strides.map(|stride| stride.times(shape.sides[axis])),
    });
    if shape.is_aligned {
        // With the shorter inside, a warp covers whole sectors on both sides.
        tiled.sort_by_key(|level| level.extent);
    }
    let others = (0..copy.loops.len()).filter(|level| !levels.contains(level));
    let loops = tiled.into_iter().chain(others.map(|level| copy.loops[level]));
    let loops = loops.filter(|level| level.extent > 1).collect();
    let unit = if shape.is_aligned { VECTOR } else { shape.element_bytes };
    let copy = StridedCopy { loops, run_bytes: unit, ..copy.clone() };
    let is_aligned = |of: Side| {
        copy.sides[of].bases.on_host.is_some()
            && copy.is_aligned(of, unit)
            && (shape.pitches[of] as u64).is_multiple_of(unit)
    };
    Side::BOTH.into_iter().all(is_aligned).then_some(Tiles { copy, shape })
}
