//! The components of a pool. Each has one type and one stride for each axis, and most pools have just one.

use std::ops::Range;

use super::views::{MAX_VIEWS, Position};
use crate::error::check_range;
use crate::{Axis, Element, Layout, Memory, Result, Shape};

#[derive(Clone, Debug)]
pub struct Component {
    /// Which of the pools that were joined it belongs to.
    pub member: usize,
    /// Where it starts in that pool.
    pub origin: Position,
    /// The shape of the array that it was cut from.
    pub whole: Shape,
    pub element: Option<Element>,
    /// It splits no axis.
    pub layout: Layout,
    /// Each of exactly `layout.part_bytes()`, and borrowed for as long as the pool says.
    pub parts: Vec<Memory<'static>>,
}

impl Component {
    /// The components of a layout whose `parts` have been checked.
    pub fn of(layout: &Layout, parts: Vec<Memory<'static>>) -> Result<Vec<Self>> {
        let whole = Self {
            member: 0,
            origin: [0; 6],
            whole: layout.shape(),
            element: None,
            layout: layout.clone(),
            parts,
        };
        let mut all = vec![whole];
        while let Some(outer) = all[0].layout.first_split() {
            check_count(all.len().saturating_mul(outer.extent))?;
            let inner = all[0].layout.within(outer.axis);
            let cut = |(component, step): (&Self, usize)| {
                let steps = if outer.stride < 0 { outer.extent - 1 - step } else { step };
                // An empty part has no bytes for the strides to step over.
                let start =
                    steps * outer.stride.unsigned_abs() * usize::from(layout.part_bytes() != 0);
                let parts = component
                    .parts
                    .iter()
                    .map(|part| part.slice(start..start + inner.part_bytes()));
                Ok(component.step(outer.axis, step, &inner, parts.collect::<Result<_>>()?))
            };
            let steps = all
                .iter()
                .flat_map(|component| (0..outer.extent).map(move |step| (component, step)));
            all = steps.map(cut).collect::<Result<_>>()?;
        }
        Ok(all)
    }

    fn step(&self, axis: Axis, step: usize, inner: &Layout, parts: Vec<Memory<'static>>) -> Self {
        let mut origin = self.origin;
        origin[axis as usize] += step * inner.shape().extent(axis);
        Self { origin, layout: inner.clone(), parts, ..*self }
    }

    fn lists_only_layers_and_kv(&self) -> bool {
        self.layout.listed().iter().all(|axis| matches!(axis, Axis::Layer | Axis::Kv))
    }

    fn push_each_part(self, all: &mut Vec<Self>) {
        let outer = self.layout.listed().first().filter(|_| self.lists_only_layers_and_kv());
        let Some(&axis) = outer.filter(|_| !self.parts.is_empty()) else { return all.push(self) };
        let inner = self.layout.within(axis);
        for (step, parts) in self.parts.chunks(inner.parts()).enumerate() {
            self.step(axis, step, &inner, parts.to_vec()).push_each_part(all);
        }
    }

    /// The pool's indices that it holds.
    pub fn range(&self, axis: Axis) -> Range<usize> {
        let start = self.origin[axis as usize];
        start..start + self.layout.shape().extent(axis)
    }

    pub fn holds(&self, layer: usize, kv: usize) -> bool {
        self.range(Axis::Layer).contains(&layer) && self.range(Axis::Kv).contains(&kv)
    }
}

/// Where layers share one cache, gives each a component of its own, so that the planner sees it.
pub fn separate_shared(components: Vec<Component>) -> Vec<Component> {
    let listed = components.iter().filter(|component| component.lists_only_layers_and_kv());
    let parts = listed.flat_map(|component| &component.parts).filter(|part| !part.is_empty());
    let mut starts = Vec::from_iter(parts.map(|part| part.address()));
    starts.sort_unstable();
    if starts.len() > MAX_VIEWS || starts.windows(2).all(|pair| pair[0] != pair[1]) {
        return components;
    }
    let mut all = Vec::new();
    components.into_iter().for_each(|component| component.push_each_part(&mut all));
    all
}

pub fn check_count(components: usize) -> Result<()> {
    check_range(
        "the number of differing arrays, or of groups of a split axis,",
        components,
        1,
        MAX_VIEWS,
    )
}
