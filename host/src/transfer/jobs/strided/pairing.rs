//! Pairs the views of two pools. Each pairing is what one view sends to another, for any ids.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::movement::MAX_LOOPS;

use super::copy::{CopySide, Lookup, Loop, Stride, StridedCopy};
use crate::pool::views::{Position, View, Views};
use crate::transfer::ids::IdTable;
use crate::transfer::request::Request;
use crate::types::ids::Unit;
use crate::types::memory::{Base, Bases};
use crate::types::ranges::{hull, intersect};
use crate::{Axis, Result, Side};

const LAYER: usize = Axis::Layer as usize;

/// One side of a pairing.
#[derive(Clone)]
pub struct Window {
    /// By axis.
    pub strides: [Stride; 6],
    pub bases: Bases,
    /// From the first base to the pairing's first element.
    pub first: Stride,
    /// The tokens in a block of its view.
    pub tokens: usize,
    pub span: Range<u64>,
}

impl Window {
    fn new(view: &View, start: Position) -> Self {
        let geometry = &view.geometry;
        let strides = Axis::ALL.map(|axis| Stride {
            bytes: geometry.strides[axis as usize],
            bases: geometry.base_strides[axis as usize].into(),
            ids: 0,
        });
        let along = |first: Stride, axis: usize| {
            first.plus(strides[axis].times((start[axis] - view.origin[axis]) as u64))
        };
        let first = (0..6).fold(Stride::of_bytes(geometry.origin as i64), along);
        Self {
            strides,
            bases: geometry.bases.clone(),
            first,
            tokens: geometry.shape.tokens,
            span: geometry.span(),
        }
    }

    /// The first element's address, if the host knows it.
    fn start(&self) -> Option<Base> {
        let base = self.bases.on_host.as_ref()?.get(self.first.bases as usize)?;
        Some(Base { address: base.address.wrapping_add_signed(self.first.bytes), ..*base })
    }

    /// The windows of single layers as one, whose layer axis runs over them.
    fn stacked<'a>(layers: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let starts = Vec::from_iter(layers.clone().filter_map(Self::start));
        let step = |pair: &[Base]| {
            (pair[0].kernel_offset == pair[1].kernel_offset)
                .then(|| pair[1].address.wrapping_sub(pair[0].address) as i64)
        };
        let spacing = step(&starts[..2])
            .filter(|&first| starts.windows(2).all(|pair| step(pair) == Some(first)));
        let mut stacked = layers.clone().next().expect("there are several").clone();
        stacked.strides[LAYER] =
            spacing.map_or(Stride { bases: 1, ..Stride::default() }, Stride::of_bytes);
        stacked.bases = Bases::listed(if spacing.is_some() { &starts[..1] } else { &starts });
        Self {
            first: Stride::default(),
            span: hull(layers.map(|layer| layer.span.clone())),
            ..stacked
        }
    }
}

#[derive(Clone)]
pub struct Pairing {
    pub sides: [Window; 2],
    /// The extent of each axis, with 1 for the block axis.
    pub extents: Position,
    pub element_bytes: usize,
    /// The first of the transfer's layers that it holds.
    first_layer: usize,
    /// The transfer's layer for each step of its layer axis, unless they are consecutive.
    layers: Option<Arc<[u32]>>,
}

/// The ids of a strided copy: `groups` groups of `tokens`, with an id for each stretch of a group.
#[derive(Clone)]
pub struct Selection {
    pub unit: Unit,
    pub groups: usize,
    /// The tokens in a group, and in a stretch on each side. Blocks move all their tokens.
    pub tokens: Option<(usize, [usize; 2])>,
    pub tables: [IdTable; 2],
    pub limits: [u32; 2],
}

/// Which loop of a strided copy must stay whole, and where.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    Free,
    IdsInnermost,
    IdsOutermost,
}

/// The pairings that move something, in as few as possible, and whether some may write a byte twice
/// although the destination is injective.
pub fn pair_views(
    pools: [&Views; 2],
    request: &Request,
    layers: &[Range<usize>; 2],
) -> Result<(Vec<Pairing>, bool)> {
    let (mut pairings, mut written, mut may_repeat) =
        (Vec::new(), Vec::<(usize, Range<usize>)>::new(), false);
    let is_plain = pools.iter().all(|pool| pool.list.len() == 1);
    for (dst, &original) in pools[1].list.iter().zip(&pools[1].originals) {
        let own = common([dst.range(Axis::Layer), layers[1].clone()], [0, 0]);
        let own = own.start - dst.origin[LAYER]..own.end - dst.origin[LAYER];
        let earlier =
            written.iter().find(|(view, layers)| *view == original && intersect(layers, &own));
        let is_written = earlier.is_some_and(|(_, layers)| *layers == own);
        may_repeat |= earlier.is_some() && !is_written;
        written.extend(pools[1].has_shared_views().then_some((original, own)));

        for src in pools[0].list.iter().filter(|src| src.member == dst.member) {
            let views = [src, dst];
            let shared = |axis, [from, to]: &[Range<usize>; 2]| {
                let both = common(views.map(|view| view.range(axis)), [from.start, to.start]);
                both.start.min(from.len())..both.end.min(from.len())
            };
            let all = [0..usize::MAX, 0..usize::MAX];
            let (layer, kv) = (shared(Axis::Layer, layers), shared(Axis::Kv, &all));
            if !is_plain && (layer.is_empty() || kv.is_empty()) {
                continue;
            }
            let place = fmt::from_fn(|f| match is_plain {
                true => Ok(()),
                false => describe(f, pools[1], dst, layers[1].start + layer.start),
            });
            let heads = request.checked_heads(views.map(|view| view.whole), place)?;
            let token = match request.unit {
                Unit::Block => shared(Axis::Token, &all),
                Unit::Slot => 0..src.whole.tokens.min(dst.whole.tokens).min(1),
            };
            let ranges =
                [0..1, layer, kv, token, shared(Axis::Head, &heads), shared(Axis::Dim, &all)];
            if !is_written && ranges.iter().all(|range| !range.is_empty()) {
                let offsets =
                    [0, 1].map(|side| [0, layers[side].start, 0, 0, heads[side].start, 0]);
                let window = |side: usize| {
                    Window::new(
                        views[side],
                        std::array::from_fn(|axis| offsets[side][axis] + ranges[axis].start),
                    )
                };
                pairings.push(Pairing {
                    sides: [window(0), window(1)],
                    extents: ranges.each_ref().map(Range::len),
                    element_bytes: src.whole.element_bytes,
                    first_layer: ranges[LAYER].start,
                    layers: None,
                });
            }
        }
    }
    Ok((if is_plain { pairings } else { stack_layers(pairings) }, may_repeat))
}

/// What two ranges share, each counted from its own offset. If that is nothing, it starts no
/// earlier than either.
fn common(ranges: [Range<usize>; 2], offsets: [usize; 2]) -> Range<usize> {
    let [a, b] = [0, 1].map(|side| {
        ranges[side].start.saturating_sub(offsets[side])
            ..ranges[side].end.saturating_sub(offsets[side])
    });
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

fn describe(f: &mut fmt::Formatter, pool: &Views, view: &View, layer: usize) -> fmt::Result {
    match (view.range(Axis::Kv), pool.members[view.member].kv) {
        (Range { start: 0, end: 1 }, 2) => write!(f, " in the keys of layer {layer}")?,
        (Range { start: 1, end: 2 }, 2) => write!(f, " in the values of layer {layer}")?,
        _ => write!(f, " in layer {layer}")?,
    }
    if pool.members.len() > 1 { write!(f, " of joined pool {}", view.member) } else { Ok(()) }
}

/// Pairings of one layer that differ only in where they start become one, and so one launch.
fn stack_layers(pairings: Vec<Pairing>) -> Vec<Pairing> {
    let mut pairings = Vec::from_iter(pairings.into_iter().flat_map(Pairing::with_unlisted_kv));
    pairings.sort_by_key(|pairing| pairing.first_layer);
    let mut stacks: Vec<Vec<Pairing>> = Vec::new();
    for pairing in pairings {
        match stacks.iter_mut().find(|stack| stack[0].stacks_with(&pairing)) {
            Some(stack) => stack.push(pairing),
            None => stacks.push(vec![pairing]),
        }
    }
    let stacked = |stack: Vec<Pairing>| {
        let mut pairing = stack[0].clone();
        if stack.len() > 1 {
            pairing.sides =
                [0, 1].map(|side| Window::stacked(stack.iter().map(|each| &each.sides[side])));
            pairing.layers = Some(stack.iter().map(|each| each.first_layer as u32).collect());
            pairing.extents[LAYER] = stack.len();
        }
        pairing
    };
    stacks.into_iter().map(stacked).collect()
}

impl Pairing {
    /// The stride of `axis`, or none if the pairing takes no step along it.
    fn stride(&self, side: usize, axis: Axis) -> Stride {
        let is_used = self.extents[axis as usize] > 1 || matches!(axis, Axis::Block | Axis::Token);
        if is_used { self.sides[side].strides[axis as usize] } else { Stride::default() }
    }

    fn all_strides(&self) -> [[Stride; 6]; 2] {
        [0, 1].map(|side| Axis::ALL.map(|axis| self.stride(side, axis)))
    }

    /// One layer whose K and V are listed, as a pairing for each.
    fn with_unlisted_kv(mut self) -> Vec<Self> {
        let kv = Axis::Kv as usize;
        if self.extents[LAYER] > 1 || self.sides.iter().all(|side| side.strides[kv].bases == 0) {
            return vec![self];
        }
        let count = std::mem::replace(&mut self.extents[kv], 1);
        let step = |index: usize| {
            let mut pairing = self.clone();
            pairing.sides.iter_mut().for_each(|side| {
                side.first = side.first.plus(side.strides[kv].times(index as u64))
            });
            pairing
        };
        (0..count).map(step).collect()
    }

    fn stacks_with(&self, other: &Self) -> bool {
        let form = |pairing: &Self| {
            (
                pairing.extents,
                pairing.element_bytes,
                pairing.sides.each_ref().map(|side| side.tokens),
            )
        };
        self.extents[LAYER] == 1
            && form(self) == form(other)
            && self.all_strides() == other.all_strides()
            && self.all_strides().as_flattened().iter().all(|stride| stride.bases == 0)
            && self.sides.iter().chain(&other.sides).all(|side| side.start().is_some())
    }

    /// The bytes that it moves of each block.
    pub fn block_bytes(&self) -> u64 {
        self.extents
            .iter()
            .fold(self.element_bytes as u64, |bytes, &extent| bytes.saturating_mul(extent as u64))
    }

    /// The addresses that it takes in block 0 on `side`, if no table but that of layers leads there.
    pub fn hull_in_first_block(&self, side: Side) -> Option<Range<u64>> {
        let side = side as usize;
        let window = &self.sides[side];
        let (mut before, mut after) = (0, self.element_bytes as u64);
        for axis in Axis::ALL {
            let Stride { bytes, bases, .. } = self.stride(side, axis);
            (bases == 0 || axis == Axis::Layer).then_some(())?;
            let reach = bytes.unsigned_abs() * (self.extents[axis as usize] as u64 - 1);
            *if bytes < 0 { &mut before } else { &mut after } += reach;
        }
        let bases = window.bases.on_host.as_deref()?;
        let step = self.stride(side, Axis::Layer).bases;
        let layers = if step == 0 { 1 } else { self.extents[LAYER] as u64 };
        let start = |layer| {
            let base = bases.get((window.first.bases + layer * step) as usize)?;
            let first = base.address.wrapping_add_signed(window.first.bytes);
            Some(first.checked_sub(before)?..first.checked_add(after)?)
        };
        Some(hull((0..layers).map(start).collect::<Option<Vec<_>>>()?.into_iter()))
    }

    /// The strided copy that moves it for `ids`. With `by_layer`, its outer loop is the layers.
    pub fn copy(&self, ids: &Selection, nesting: Nesting, by_layer: bool) -> Result<StridedCopy> {
        let along = |axis, extent: usize| Loop {
            extent: extent as u64,
            strides: [0, 1].map(|side| self.stride(side, axis)),
        };
        let whole = |axis| along(axis, self.extents[axis as usize]);
        let block_tokens = self.extents[Axis::Token as usize];
        let (tokens, stretches) = ids.tokens.unwrap_or((block_tokens, [block_tokens; 2]));
        let next_ids = |ids: usize| Stride { ids: ids as u64, ..Stride::default() };
        let shortest = stretches[0].min(stretches[1]);
        let next_stretch = |side: usize| match stretches[side] == shortest {
            true => next_ids(1),
            false => self.stride(side, Axis::Token).times(shortest as u64),
        };
        let groups = Loop {
            extent: ids.groups as u64,
            strides: stretches.map(|stretch| next_ids(tokens / stretch)),
        };
        let mut loops = Vec::with_capacity(MAX_LOOPS);
        loops.extend([
            whole(Axis::Dim),
            whole(Axis::Head),
            along(Axis::Token, shortest),
            whole(Axis::Kv),
            Loop { extent: (tokens / shortest) as u64, strides: [0, 1].map(next_stretch) },
            whole(Axis::Layer),
        ]);
        let mut outer = loops.pop_if(|_| by_layer);
        match nesting {
            Nesting::Free => loops.insert(5, groups),
            Nesting::IdsInnermost => loops.insert(0, groups),
            Nesting::IdsOutermost => outer = Some(groups),
        }
        let sides = [0, 1].map(|side| self.copy_side(side, ids, stretches[side]));
        let make = if nesting == Nesting::IdsInnermost {
            StridedCopy::keeping_ids
        } else {
            StridedCopy::new
        };
        let consecutive =
            || (0..self.extents[LAYER]).map(|step| (self.first_layer + step) as u32).collect();
        let layers = by_layer.then(|| self.layers.clone().unwrap_or_else(consecutive));
        Ok(StridedCopy { layers, ..make(loops, outer, self.element_bytes as u64, sides)? })
    }

    fn copy_side(&self, side: usize, ids: &Selection, stretch: usize) -> CopySide {
        let (window, block, token) =
            (&self.sides[side], self.stride(side, Axis::Block), self.stride(side, Axis::Token));
        let is_block = ids.unit == Unit::Block;
        let spacing =
            if is_block || stretch == window.tokens { block } else { token.times(stretch as u64) };
        let lookup = Lookup {
            table: ids.tables[side].clone(),
            limit: ids.limits[side],
            block_slots: if is_block { 1 } else { window.tokens as u32 },
            block_base_stride: block.bases as u32,
            block_stride: block.bytes,
            token_stride: token.bytes,
            spacing: spacing.bytes.unsigned_abs(),
        };
        CopySide {
            bases: window.bases.clone(),
            first_base: window.first.bases,
            offset: window.first.bytes,
            ids: Some(lookup),
            span: window.span.clone(),
        }
    }
}
