//! Pairs the plain pool's arrays with their places in a packed block.

use std::collections::HashSet;
use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::packing::{Field, HEADER_BYTES, Section, TILE_CHANNELS, TILE_TOKENS};

use crate::pool::views::{View, Views};
use crate::transfer::request::Request;
use crate::types::memory::{Base, Bases};
use crate::types::packed_format::{Format, Half, Layer};
use crate::types::ranges::join_sorted;
use crate::{Axis, Codec, Error, Result, Shape, Side};

/// What the sections of one launch share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    /// Of a block, a head, a token and an element.
    pub strides: [i64; 4],
    pub heads: usize,
    pub dim: usize,
    pub header: [u32; 4],
    /// The view, and the step through its bases for each block, if its blocks are listed.
    pub listed_blocks: Option<(usize, u32)>,
}

impl Kind {
    fn new(view: &View, index: usize, stored: &Layer, heads: usize) -> Self {
        let strides = view.geometry.strides;
        let block_step = view.geometry.base_strides[Axis::Block as usize];
        Self {
            strides: [Axis::Block, Axis::Head, Axis::Token, Axis::Dim]
                .map(|axis| strides[axis as usize]),
            heads,
            dim: view.whole.dim,
            header: std::array::from_fn(|at| stored.header[at]),
            listed_blocks: (block_step != 0).then_some((index, block_step)),
        }
    }
}

#[derive(Clone)]
pub struct Place {
    pub section: Section,
    /// `section.plain`, which has another value for kernels if it is an address.
    pub plain: Base,
    /// In a packed block.
    pub tiles: Range<usize>,
    pub overflows: Range<usize>,
}

impl Place {
    fn new(
        format: &Format,
        stored: &Layer,
        kv: usize,
        heads: Range<usize>,
        (first_base, plain): (u32, Base),
    ) -> Self {
        let Half { head_tiles, tile_bytes, offset, first_tile, .. } = stored.halves[kv];
        let [first, end] = [heads.start, heads.end].map(|head| head * head_tiles);
        let tiles = offset + first * tile_bytes..offset + end * tile_bytes;
        let overflows = match format.codec {
            Codec::Lossless => format.overflows(first_tile + first..first_tile + end),
            Codec::Int8 | Codec::Int4 => 0..0,
        };
        let section = Section {
            first_base,
            is_keys: (kv == 0).into(),
            header_offset: stored.offset as u32,
            tiles_offset: tiles.start as u32,
            overflow_offset: overflows.start as u32,
            header: std::array::from_fn(|at| stored.header[4 + at]),
            ..Zeroable::zeroed()
        };
        Self { section, plain, tiles, overflows }
    }
}

#[derive(Clone)]
pub struct Group {
    pub kind: Kind,
    pub bases: Option<Bases>,
    pub places: Vec<Place>,
}

impl Group {
    /// Along the channels and along the tokens, and then its heads and its sections.
    pub fn extents(&self) -> [usize; 4] {
        let Kind { heads, dim, header, .. } = self.kind;
        let rows = header[Field::Tokens as usize].div_ceil(TILE_TOKENS) as usize;
        [dim.div_ceil(TILE_CHANNELS as usize), rows, heads, self.places.len()]
    }

    /// In a block.
    pub fn tiles(&self) -> usize {
        self.extents().iter().product()
    }

    pub fn plain_bytes(&self) -> usize {
        let Kind { heads, dim, header, .. } = self.kind;
        2 * self.places.len() * heads * dim * header[Field::Tokens as usize] as usize
    }
}

/// The groups of each layer if the request is by layer, and else one list of all.
pub fn of(
    plain: &Views,
    format: &Format,
    packed_side: Side,
    request: &Request,
    layers: &[Range<usize>; 2],
) -> Result<Vec<Vec<Group>>> {
    let plain_side = packed_side.other();
    let count = if request.by_layer { layers[0].len() } else { 1 };
    let mut stages = Vec::from_iter((0..count).map(|_| Vec::<Group>::new()));
    let mut has_header = vec![false; format.members.len() * layers[0].len()];
    // Layers that share a cache write it once.
    let mut written = (packed_side == Side::Source && plain.has_shared_views()).then(HashSet::new);
    for (index, view) in plain.list.iter().enumerate() {
        check_rows_are_whole(view, plain_side)?;
        let (own, mut checked) = (view.range(Axis::Layer), None);
        for layer in own.start.max(layers[plain_side].start)..own.end.min(layers[plain_side].end) {
            let step = layer - layers[plain_side].start;
            let stored = &format.members[view.member][layers[packed_side].start + step];
            let groups = &mut stages[if request.by_layer { step } else { 0 }];
            for kv in view.range(Axis::Kv) {
                // Nearly always, a layer has the shape of the one before.
                let Half { heads, dim, .. } = stored.halves[kv];
                let heads = match &checked {
                    Some((shape, ranges)) if *shape == (heads, dim) => ranges,
                    _ => {
                        let tokens = stored.header[Field::Tokens as usize] as usize;
                        let mut shapes = [view.whole; 2];
                        shapes[packed_side] =
                            Shape { tokens, heads, dim, element_bytes: 2, ..view.whole };
                        let ranges =
                            request.checked_heads(shapes, format_args!(" in layer {layer}"))?;
                        &checked.insert(((heads, dim), ranges)).1
                    }
                };
                for own_heads in heads_of(view, &heads[plain_side]) {
                    let start @ (first_base, Base { address, .. }) =
                        start_of(view, [layer, kv, own_heads.start]);
                    if written.as_mut().is_some_and(|all| {
                        !all.insert((plain.originals[index], first_base, address))
                    }) {
                        continue;
                    }
                    let first =
                        own_heads.start - heads[plain_side].start + heads[packed_side].start;
                    let mut place =
                        Place::new(format, stored, kv, first..first + own_heads.len(), start);
                    let has_header = &mut has_header[view.member * layers[0].len() + step];
                    place.section.writes_header = (!std::mem::replace(has_header, true)).into();
                    let kind = Kind::new(view, index, stored, own_heads.len());
                    let at =
                        groups.iter().rposition(|group| group.kind == kind).unwrap_or_else(|| {
                            let bases = kind.listed_blocks.map(|_| view.geometry.bases.clone());
                            let places = Vec::with_capacity(2 * layers[0].len() / count);
                            groups.push(Group { kind, bases, places });
                            groups.len() - 1
                        });
                    groups[at].places.push(place);
                }
            }
        }
    }
    Ok(stages)
}

/// The groups of several layers, with those of one kind made one.
pub fn merged(layers: &[Vec<Group>]) -> Vec<Group> {
    let mut all = Vec::<Group>::new();
    for group in layers.iter().flatten() {
        match all.iter_mut().find(|other| other.kind == group.kind) {
            Some(other) => other.places.extend_from_slice(&group.places),
            None => all.push(group.clone()),
        }
    }
    all
}

/// A tile's tokens and channels must each have one stride.
fn check_rows_are_whole(view: &View, side: Side) -> Result<()> {
    for axis in [Axis::Token, Axis::Dim] {
        let what = || format!("the {side}'s {axis} axis");
        let found = match view.geometry.base_strides[axis as usize] {
            0 if view.range(axis).len() == view.whole.extent(axis) => continue,
            0 => "split in two",
            _ => "listed",
        };
        return Err(Error::invalid(&what(), found, "one axis of an array to pack or unpack"));
    }
    Ok(())
}

/// A kernel reads and writes whole elements.
pub fn check_alignment(stages: &[Vec<Group>], side: Side) -> Result<()> {
    let is_odd = |group: &Group| {
        let listed =
            group.bases.iter().flat_map(|bases| bases.on_host.as_deref().unwrap_or_default());
        let starts =
            group.places.iter().map(|place| &place.plain).chain(listed).map(|base| base.address);
        starts.chain(group.kind.strides.map(|stride| stride as u64)).any(|bytes| bytes % 2 == 1)
    };
    match stages.iter().flatten().any(is_odd) {
        true => Err(Error::invalid(
            &format!("an address or a stride of the {side}"),
            "odd",
            "a multiple of 2 bytes to pack or unpack",
        )),
        false => Ok(()),
    }
}

/// Those of `wanted` that a view holds, in ranges that have one stride.
fn heads_of(view: &View, wanted: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let own = view.range(Axis::Head);
    let heads = own.start.max(wanted.start)..own.end.min(wanted.end);
    let is_listed = view.geometry.base_strides[Axis::Head as usize] != 0;
    let step = if is_listed { 1 } else { heads.len().max(1) };
    heads.step_by(step).map(move |first| first..first + step)
}

/// The base of a head's first element in block 0, and its address or, if the blocks are listed, its
/// offset from that base.
fn start_of(view: &View, position: [usize; 3]) -> (u32, Base) {
    let (geometry, mut base, mut offset) = (&view.geometry, 0, view.geometry.origin);
    for (axis, index) in [Axis::Layer, Axis::Kv, Axis::Head].into_iter().zip(position) {
        let own = index - view.origin[axis as usize];
        base += geometry.base_strides[axis as usize] * own as u32;
        offset =
            offset.wrapping_add_signed(geometry.strides[axis as usize].wrapping_mul(own as i64));
    }
    let bases = geometry.bases.on_host.as_deref().unwrap_or_default();
    match bases.get(base as usize).filter(|_| geometry.base_strides[Axis::Block as usize] == 0) {
        Some(start) => (0, Base { address: start.address.wrapping_add(offset), ..*start }),
        None => (base, Base { address: offset, kernel_offset: 0 }),
    }
}

/// The bytes of a packed block that `groups` touch, sorted and joined.
pub fn ranges(groups: &[Group], with_overflows: bool) -> Vec<Range<u64>> {
    let mut ranges = Vec::<Range<u64>>::new();
    let places = groups.iter().flat_map(|group| &group.places);
    // Most come in order, so joining them here leaves few to sort.
    let mut add = |Range { start, end }: Range<usize>| {
        let (start, end) = (start as u64, end as u64);
        match ranges.last_mut() {
            Some(last) if (last.start..=last.end).contains(&start) => last.end = last.end.max(end),
            _ => ranges.extend((start != end).then_some(start..end)),
        }
    };
    for Place { section, tiles, .. } in places.clone() {
        add(section.header_offset as usize..(section.header_offset + HEADER_BYTES) as usize);
        add(tiles.clone());
    }
    places.filter(|_| with_overflows).for_each(|place| add(place.overflows.clone()));
    ranges.sort_unstable_by_key(|range| range.start);
    join_sorted(&mut ranges);
    ranges
}

/// The bytes from the start of the first of some sorted ranges to the end of the last.
pub fn span(ranges: &[Range<u64>]) -> u64 {
    ranges.last().map_or(0, |last| last.end - ranges[0].start)
}
