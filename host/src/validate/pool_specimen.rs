//! A pool full of noise, and the oracle for transfers: one element's address at a time.

use std::ops::Range;

use super::{Piece, Place, Specimen};
use crate::error::{check_equal, check_range};
use crate::{Axis, Device, Error, Layout, Pool, Result};

/// The alignment of parts, and the least guard round each.
const GUARD_BYTES: usize = 512;
/// A prime: stepping by it visits the parts' places out of order.
const SHUFFLE: usize = 7919;

/// A [`Specimen`] that holds the parts of a pool.
pub struct PoolSpecimen {
    specimen: Specimen,
    layout: Layout,
    part_starts: Vec<usize>,
}

impl PoolSpecimen {
    /// Parts out of order, with guards between them.
    pub fn new(device: &Device, place: Place, layout: Layout) -> Result<Self> {
        let parts = layout.parts();
        let step = layout.part_bytes().next_multiple_of(GUARD_BYTES) + GUARD_BYTES;
        parts
            .checked_mul(step)
            .ok_or_else(|| Error::overflow(format_args!("{parts} parts of {step} bytes")))?;
        let shuffle = if parts.is_multiple_of(SHUFFLE) { 1 } else { SHUFFLE };
        let starts = (0..parts).map(|part| GUARD_BYTES + part * shuffle % parts * step).collect();
        Self::with_parts_at(device, place, layout, starts)
    }

    /// Parts at these offsets of one allocation.
    pub fn with_parts_at(
        device: &Device,
        place: Place,
        layout: Layout,
        part_starts: Vec<usize>,
    ) -> Result<Self> {
        check_equal("the number of parts", part_starts.len(), layout.parts())?;
        let len = part_starts
            .iter()
            .max()
            .unwrap_or(&0)
            .saturating_add(layout.part_bytes() + GUARD_BYTES);
        check_range("the size of the specimen", len, 0, isize::MAX as usize)?;
        Ok(Self { specimen: Specimen::new(device, place, len)?, layout, part_starts })
    }

    /// Its memory.
    pub fn specimen(&self) -> &Specimen {
        &self.specimen
    }

    /// Where each part starts in that memory.
    pub fn part_starts(&self) -> &[usize] {
        &self.part_starts
    }

    /// The pool.
    pub fn pool(&self) -> Result<Pool<'_>> {
        let parts = self.part_starts.iter().map(|&start| self.specimen.memory().slice(start..));
        Pool::new(self.specimen.device(), self.layout.clone(), parts.collect::<Result<Vec<_>>>()?)
    }

    /// Gives the offset of the element at an index along each axis.
    fn locator(&self) -> impl Fn([usize; 6]) -> usize {
        let (shape, factors) = (self.layout.shape(), self.layout.factors());
        move |mut index| {
            let part = self
                .layout
                .listed()
                .iter()
                .fold(0, |part, &axis| part * shape.extent(axis) + index[axis as usize]);
            let mut offset = self.part_starts[part];
            for factor in factors.iter().rev() {
                let rest = &mut index[factor.axis as usize];
                // Only a split axis needs the division, which is most of an oracle's time.
                let step = if *rest < factor.extent { *rest } else { *rest % factor.extent };
                *rest = if *rest < factor.extent { 0 } else { *rest / factor.extent };
                let step = if factor.stride < 0 { factor.extent - 1 - step } else { step };
                offset += factor.stride.unsigned_abs() * step;
            }
            offset
        }
    }

    /// What moving each pair of `slots` from here to `dst` should do. The ranges are the source's,
    /// then the destination's.
    ///
    /// # Panics
    /// It may, unless the transfer is a valid one.
    pub fn pieces(
        &self,
        dst: &Self,
        slots: impl IntoIterator<Item = (usize, usize)>,
        layers: [Range<usize>; 2],
        heads: [Range<usize>; 2],
    ) -> Vec<Piece> {
        let (shape, dst_tokens) = (self.layout.shape(), dst.layout.shape().tokens);
        let (from, to, mut pieces) = (self.locator(), dst.locator(), Vec::new());
        let is_packed =
            |pool: &Self| pool.layout.stride(Axis::Dim) == Some(shape.element_bytes as isize);
        let elements = if is_packed(self) && is_packed(dst) { shape.dim.max(1) } else { 1 };
        for (src_slot, dst_slot) in slots {
            let (src_block, src_token) = (src_slot / shape.tokens, src_slot % shape.tokens);
            let (dst_block, dst_token) = (dst_slot / dst_tokens, dst_slot % dst_tokens);
            for (src_layer, dst_layer) in layers[0].clone().zip(layers[1].clone()) {
                for (src_head, dst_head) in heads[0].clone().zip(heads[1].clone()) {
                    for kv in 0..shape.kv {
                        pieces.extend((0..shape.dim).step_by(elements).map(|dim| Piece {
                            src: from([src_block, src_layer, kv, src_token, src_head, dim]),
                            dst: to([dst_block, dst_layer, kv, dst_token, dst_head, dim]),
                            bytes: elements * shape.element_bytes,
                        }));
                    }
                }
            }
        }
        pieces
    }
}
