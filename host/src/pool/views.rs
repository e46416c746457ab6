//! A pool as the planner sees it: strided views, each of which holds a box of its indices.

use std::ops::Range;

use super::footprint;
use super::geometry::Geometry;
use crate::types::ranges::{hull, intersect};
use crate::{Axis, Shape};

/// Every two are compared when a pool is made.
pub const MAX_VIEWS: usize = 1 << 12;

/// An index for each axis.
pub type Position = [usize; 6];

#[derive(Clone)]
pub struct View {
    /// Which of the pools that were joined it belongs to.
    pub member: usize,
    /// Where it starts in that pool.
    pub origin: Position,
    /// The shape of the array that it was cut from.
    pub whole: Shape,
    pub geometry: Geometry,
}

impl View {
    /// The pool's indices that it holds.
    pub fn range(&self, axis: Axis) -> Range<usize> {
        let start = self.origin[axis as usize];
        start..start + self.geometry.shape.extent(axis)
    }
}

#[derive(Clone)]
pub struct Views {
    /// The shape of each pool that was joined.
    pub members: Vec<Shape>,
    pub list: Vec<View>,
    /// For each view, the first that is the same memory. Layers that share a cache have one.
    pub originals: Vec<usize>,
    /// Whether it is proved that no two elements share a byte, but in views that are the same.
    pub is_injective: bool,
    pub span: Range<u64>,
}

impl Views {
    pub fn new(members: Vec<Shape>, list: Vec<View>) -> Self {
        let is_same = |a: &View, b: &View| {
            let within_layer = [Axis::Token, Axis::Head, Axis::Dim];
            within_layer.iter().all(|&axis| a.range(axis) == b.range(axis))
                && a.geometry.is_same_as(&b.geometry)
        };
        let original = |index: usize| {
            (0..index).find(|&other| is_same(&list[other], &list[index])).unwrap_or(index)
        };
        let originals = Vec::from_iter((0..list.len()).map(original));

        let distinct = (0..list.len())
            .filter(|&index| originals[index] == index)
            .map(|index| &list[index].geometry);
        let distinct = Vec::from_iter(distinct.filter(|geometry| !geometry.is_empty()));
        let is_injective = distinct.iter().all(|geometry| geometry.is_injective)
            && (distinct.len() < 2
                || footprint::are_apart(
                    distinct.iter().flat_map(|each| each.footprints()).collect(),
                ));
        let span = hull(distinct.iter().map(|geometry| geometry.span()));
        Self { members, list, originals, is_injective, span }
    }

    pub fn plain(geometry: Geometry) -> Self {
        let whole = geometry.shape;
        Self::new(vec![whole], vec![View { member: 0, origin: [0; 6], whole, geometry }])
    }

    pub fn has_shared_views(&self) -> bool {
        self.originals.iter().enumerate().any(|(index, &original)| original != index)
    }

    /// Whether both are known to name the same bytes by the same indices.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&View, &View)| {
            (a.member, a.origin) == (b.member, b.origin) && a.geometry.is_same_as(&b.geometry)
        };
        self.list.len() == other.list.len() && self.list.iter().zip(&other.list).all(is_same)
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        intersect(&self.span, &other.span)
            && self
                .list
                .iter()
                .any(|a| other.list.iter().any(|b| a.geometry.shares_memory_with(&b.geometry)))
    }

    /// False only if it is proved that they share no byte, though their arrays may interleave.
    pub fn may_meet(&self, other: &Self) -> bool {
        let footprints = |pool: &Self| {
            let views = pool.list.iter().filter(|view| !view.geometry.is_empty());
            Vec::from_iter(views.flat_map(|view| view.geometry.footprints()))
        };
        let theirs = footprints(other);
        footprints(self).iter().any(|own| theirs.iter().any(|other| own.may_meet(other)))
    }

    /// The layers that may hold the byte at `address`, in order.
    pub fn layers_at(&self, address: u64) -> Vec<usize> {
        let mut layers = Vec::new();
        for view in self.list.iter().filter(|view| !view.geometry.is_empty()) {
            let own = view.geometry.layers_at(address, MAX_VIEWS);
            layers.extend(own.into_iter().map(|layer| view.range(Axis::Layer).start + layer));
        }
        layers.sort_unstable();
        layers.dedup();
        layers
    }
}
