//! A layout bound to addresses: all that the planner knows of a pool.

use std::ops::Range;
use std::sync::Arc;

use super::footprint::Footprint;
use crate::types::memory::{Base, Bases};
use crate::types::ranges::{hull, intersect, join_sorted};
use crate::{Axis, Layout, Shape};

#[derive(Clone, Debug)]
pub struct Geometry {
    pub shape: Shape,
    /// By axis, in bytes.
    pub strides: [i64; 6],
    /// By axis, in entries of `bases`.
    pub base_strides: [u32; 6],
    pub bases: Bases,
    /// From a base to the element whose indices are all 0.
    pub origin: u64,
    /// The memory that it covers, sorted and joined.
    ranges: Vec<Range<u64>>,
    /// Whether it is proved that no two elements share a byte.
    pub is_injective: bool,
}

impl Geometry {
    /// For parts that start at `bases`, none of whose ends overflows.
    pub fn new(layout: &Layout, bases: Vec<Base>) -> Self {
        let part_bytes = layout.part_bytes() as u64;
        let mut ranges: Vec<_> =
            bases.iter().map(|base| base.address..base.address + part_bytes).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let mut parts_are_apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        join_sorted(&mut ranges);

        let mut geometry = Self { ranges, ..Self::unbound(layout, Bases::listed(&bases)) };
        // Equally spaced parts need no table, and may interleave, as views of one tensor do.
        if let Some(spacing) = geometry.spacing(&bases) {
            geometry.strides = std::array::from_fn(|axis| geometry.strides[axis] + spacing[axis]);
            (geometry.base_strides, geometry.bases) = ([0; 6], Bases::listed(&bases[..1]));
            geometry.is_injective =
                parts_are_apart && geometry.is_injective || geometry.strides_nest();
            parts_are_apart = true;
        }
        geometry.is_injective &= parts_are_apart;
        geometry
    }

    /// For parts that are not known here, and are taken to lie apart.
    pub fn unbound(layout: &Layout, bases: Bases) -> Self {
        let shape = layout.shape();
        let stride =
            |axis| layout.stride(axis).filter(|_| shape.extent(axis) > 1).unwrap_or(0) as i64;
        let backwards = |axis| {
            stride(axis)
                .min(0)
                .unsigned_abs()
                .wrapping_mul(shape.extent(axis).saturating_sub(1) as u64)
        };
        let (mut base_strides, mut step) = ([0; 6], 1u32);
        for &axis in layout.listed().iter().rev().filter(|&&axis| shape.extent(axis) > 1) {
            base_strides[axis as usize] = step;
            step = step.wrapping_mul(shape.extent(axis) as u32);
        }
        let origin = Axis::ALL.map(backwards).into_iter().fold(0, u64::wrapping_add);
        let strides = Axis::ALL.map(stride);
        let geometry = Self {
            shape,
            strides,
            base_strides,
            bases,
            origin,
            ranges: Vec::new(),
            is_injective: false,
        };
        Self { is_injective: geometry.strides_nest(), ..geometry }
    }

    /// The distance between parts along each listed axis, if it is the same throughout.
    fn spacing(&self, bases: &[Base]) -> Option<[i64; 6]> {
        let first = bases.first()?;
        let spacing = self
            .base_strides
            .map(|step| bases[step as usize].address.wrapping_sub(first.address) as i64);
        let expected = |part: usize| {
            let along = |axis: Axis| {
                let index = part.checked_div(self.base_strides[axis as usize] as usize)?
                    % self.shape.extent(axis);
                Some(spacing[axis as usize].wrapping_mul(index as i64))
            };
            let address = Axis::ALL
                .into_iter()
                .filter_map(along)
                .fold(first.address, u64::wrapping_add_signed);
            Base { address, ..*first }
        };
        bases.iter().enumerate().all(|(part, base)| *base == expected(part)).then_some(spacing)
    }

    /// Whether each stride steps over all that the smaller ones reach.
    fn strides_nest(&self) -> bool {
        let is_strided =
            |&axis: &Axis| self.base_strides[axis as usize] == 0 && self.shape.extent(axis) > 1;
        let axes = Axis::ALL.into_iter().filter(is_strided);
        let mut axes: Vec<_> = axes
            .map(|axis| {
                (
                    self.strides[axis as usize].unsigned_abs() as u128,
                    self.shape.extent(axis) as u128,
                )
            })
            .collect();
        axes.sort_unstable();
        let reach = |reach, (stride, extent): (u128, u128)| {
            (stride >= reach).then(|| reach + stride * (extent - 1))
        };
        axes.into_iter().try_fold(self.shape.element_bytes as u128, reach).is_some()
    }

    /// Whether both are known to name the same bytes by the same indices.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let view = |pool: &Self| (pool.shape, pool.strides, pool.base_strides, pool.origin);
        let bases = self.bases.on_host.as_ref().zip(other.bases.on_host.as_ref());
        view(self) == view(other)
            && bases.is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs) || ours == theirs)
    }

    pub fn is_empty(&self) -> bool {
        Axis::ALL.iter().any(|&axis| self.shape.extent(axis) == 0)
    }

    /// The bytes under one of its bases, along all axes but `fixed`, which stays at `index`.
    fn footprint_at(&self, base: &Base, fixed: Option<(Axis, usize)>) -> Footprint {
        let skipped =
            fixed.map_or(0, |(axis, index)| self.strides[axis as usize].wrapping_mul(index as i64));
        let free =
            Axis::ALL.into_iter().filter(|&axis| fixed.is_none_or(|(other, _)| other != axis));
        let axes = free.map(|axis| (self.strides[axis as usize], self.shape.extent(axis)));
        let first = base.address.wrapping_add(self.origin).wrapping_add_signed(skipped);
        Footprint::new(first, axes, self.shape.element_bytes)
    }

    /// The bytes under each of its bases. It is not empty.
    pub fn footprints(&self) -> impl Iterator<Item = Footprint> {
        self.bases
            .on_host
            .as_deref()
            .unwrap_or_default()
            .iter()
            .map(|base| self.footprint_at(base, None))
    }

    /// The layers that may hold the byte at `address`, of at most the first `most`.
    pub fn layers_at(&self, address: u64, most: usize) -> Vec<usize> {
        let (byte, mut layers) = (Footprint::new(address, std::iter::empty(), 1), Vec::new());
        for (part, base) in self.bases.on_host.as_deref().unwrap_or_default().iter().enumerate() {
            let listed = part.checked_div(self.base_strides[Axis::Layer as usize] as usize);
            let own = listed.map(|index| index % self.shape.layers);
            let candidates = own.map_or(0..self.shape.layers.min(most), |layer| layer..layer + 1);
            let holds = |&layer: &usize| {
                self.footprint_at(base, Some((Axis::Layer, layer))).may_meet(&byte)
            };
            layers.extend(candidates.filter(holds));
        }
        layers
    }

    pub fn span(&self) -> Range<u64> {
        hull(self.ranges.first().into_iter().chain(self.ranges.last()).cloned())
    }

    /// Whether `range` meets one of its parts.
    pub fn meets(&self, range: &Range<u64>) -> bool {
        let nearest = self.ranges.get(self.ranges.partition_point(|own| own.end <= range.start));
        nearest.is_some_and(|own| intersect(own, range))
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        let mut both = [self, other];
        both.sort_by_key(|geometry| geometry.ranges.len());
        let [few, many] = both;
        intersect(&self.span(), &other.span()) && few.ranges.iter().any(|range| many.meets(range))
    }
}
