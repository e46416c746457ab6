//! The permute harness. Its oracle spells out each format, and asks no layout for a stride.

use std::fmt;

use super::{Harness, Measurement, Piece, Place, PoolSpecimen, Trial};
use crate::{Device, Layout, Options, Result, Shape, order};

/// A way of holding blocks behind a table of pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockFormat {
    /// [`order::NHD_STACK`].
    Nhd,
    /// [`order::HND_STACK`].
    Hnd,
    /// [`order::UNIVERSAL_LIST`].
    Universal,
    /// [`order::OPERATIONAL_LIST`].
    Operational,
}

impl BlockFormat {
    /// Its layout for `shape`.
    pub fn layout(self, shape: Shape) -> Result<Layout> {
        let order = match self {
            Self::Nhd => order::NHD_STACK,
            Self::Hnd => order::HND_STACK,
            Self::Universal => order::UNIVERSAL_LIST,
            Self::Operational => order::OPERATIONAL_LIST,
        };
        Layout::new(shape, order)
    }

    /// The part that holds a head's elements, and how many heads' worth come before them in it.
    /// A chunk is one layer's K or V.
    fn locate(self, shape: &Shape, [block, chunk, token, head]: [usize; 4]) -> (usize, usize) {
        let (chunks, Shape { tokens, heads, .. }) = (shape.layers * shape.kv, *shape);
        match self {
            Self::Nhd => (block * chunks + chunk, token * heads + head),
            Self::Hnd => (block * chunks + chunk, head * tokens + token),
            Self::Universal => (block, (head * chunks + chunk) * tokens + token),
            Self::Operational => (block, (chunk * tokens + token) * heads + head),
        }
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["NHD", "HND", "universal", "operational"][*self as usize])
    }
}

/// The two sides of a permute, full of noise. Arrays hold the source, then the destination.
pub struct Permutation {
    shape: Shape,
    formats: [BlockFormat; 2],
    sides: [PoolSpecimen; 2],
}

impl Permutation {
    /// Allocates and fills both sides.
    pub fn new(
        device: &Device,
        shape: Shape,
        formats: [BlockFormat; 2],
        places: [Place; 2],
    ) -> Result<Self> {
        let side =
            |side: usize| PoolSpecimen::new(device, places[side], formats[side].layout(shape)?);
        Ok(Self { shape, formats, sides: [side(0)?, side(1)?] })
    }

    /// The source and the destination.
    pub fn sides(&self) -> &[PoolSpecimen; 2] {
        &self.sides
    }

    /// What the permute should do.
    pub fn trial(&self) -> Trial<'_> {
        let Shape { blocks, layers, kv, tokens, heads, dim, element_bytes } = self.shape;
        let (chunks, bytes) = (layers * kv, dim * element_bytes);
        let piece = |row: usize| {
            let (head, token, chunk) = (row % heads, row / heads % tokens, row / heads / tokens);
            let [src, dst] = [0, 1].map(|side| {
                let (part, row) = self.formats[side]
                    .locate(&self.shape, [chunk / chunks, chunk % chunks, token, head]);
                self.sides[side].part_starts()[part] + row * bytes
            });
            Piece { src, dst, bytes }
        };
        let rows = if bytes == 0 { 0 } else { blocks * chunks * tokens * heads };
        Trial::new(
            self.sides[0].specimen(),
            self.sides[1].specimen(),
            (0..rows).map(piece).collect(),
        )
    }
}

impl Harness<'_> {
    /// Checks and times [`permute`](crate::permute).
    pub fn permute(&self, permutation: &Permutation, options: &Options) -> Result<Measurement> {
        let ([from, to], [src, dst]) = (permutation.formats, &permutation.sides);
        let (src, dst) = (src.pool()?, dst.pool()?);
        let plan = |_| crate::permute(&src, &dst).plan(options);
        Ok(self.measure(&permutation.trial(), &[format!("{from} to {to}")], plan)?.remove(0))
    }
}
