//! Pairs the plain pool's arrays with their places in a packed block.

use std::collections::HashSet;
use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::packing::{
    EXACT, MAX_TILE_BYTES, Section, Staged, TILE_CHANNELS, TILE_TOKENS,
};

use crate::pool::shapes;
use crate::pool::views::{View, Views};
use crate::transfer::request::Request;
use crate::types::memory::{Base, Bases};
use crate::types::packed::coding::Coding;
use crate::types::packed::{Format, HEADER, Layer, Part};
use crate::types::ranges::join_sorted;
use crate::{Axis, Error, Result, Shape, Side};

/// The bits of `Section::own_fields` for a block's header, and for a layer's.
pub const BLOCK_FIELDS: u16 = 0x0f;
const LAYER_FIELDS: u16 = 0xf0;

/// What the sections of one launch share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    /// The kernel's codec and type.
    pub codec: u32,
    pub element: u32,
    pub element_bytes: usize,
    /// Of a block, a head, a token and an element.
    pub strides: [i64; 4],
    pub heads: usize,
    pub tokens: usize,
    pub dim: usize,
    /// The view, and the step through its bases for each block, if its blocks are listed.
    pub listed_blocks: Option<(usize, u32)>,
}

impl Kind {
    fn new(
        format: &Format,
        (index, view): (usize, &View),
        stored: &Layer,
        part: &Part,
        heads: usize,
    ) -> Self {
        let element = stored.shape.halves[part.kv].element;
        let block_step = view.geometry.base_strides[Axis::Block as usize];
        let mut strides = [Axis::Block, Axis::Head, Axis::Token, Axis::Dim]
            .map(|axis| view.geometry.strides[axis as usize]);
        let (mut tokens, mut dim, is_exact) =
            (stored.shape.tokens, part.channels.len(), part.coding == Coding::Exact);
        // As one row, short rows that follow each other can still move in vectors.
        if is_exact && dim == 1 {
            (tokens, dim, strides[2], strides[3]) = (1, tokens, 0, strides[2]);
        } else if is_exact && strides[2] == strides[3].wrapping_mul(dim as i64) {
            (tokens, dim, strides[2]) = (1, tokens * dim, 0);
        }
        let [codec, code] =
            if is_exact { [EXACT, 0] } else { [format.codec.number(), element.code()] };
        Self {
            codec,
            element: code,
            element_bytes: element.bytes(),
            strides,
            heads,
            tokens,
            dim,
            listed_blocks: (block_step != 0).then_some((index, block_step)),
        }
    }

    /// What a kernel reads at once if all is aligned to it.
    pub fn vector_bytes(&self) -> u64 {
        if self.codec == EXACT { 16 } else { 8 * self.element_bytes as u64 }
    }
}

#[derive(Clone)]
pub struct Place {
    pub section: Section,
    /// `section.plain`, which has another value for kernels if it is an address.
    pub plain: Base,
    /// In a packed block.
    pub checksums: Range<usize>,
    pub tiles: Range<usize>,
    pub overflows: Range<usize>,
}

impl Place {
    fn new(
        format: &Format,
        stored: &Layer,
        part: &Part,
        heads: Range<usize>,
        (first_base, plain): (u32, Base),
    ) -> Self {
        let [first, end] = [heads.start, heads.end].map(|head| head * part.head_tiles);
        let tiles =
            part.offset + heads.start * part.head_bytes..part.offset + heads.end * part.head_bytes;
        let overflows = format.overflows(part, first..end);
        let section = Section {
            first_base,
            is_keys: (part.coding == Coding::Keys).into(),
            header_offset: stored.header_offset as u32,
            tiles_offset: tiles.start as u32,
            overflow_offset: overflows.start as u32,
            first_tile: (part.tiles.start + first) as u32,
            header: stored.header,
            ..Zeroable::zeroed()
        };
        let checksums = format.checksums(part.tiles.start + first..part.tiles.start + end);
        Self { section, plain, checksums, tiles, overflows }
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
        let Kind { heads, tokens, dim, element_bytes, .. } = self.kind;
        let [columns, rows] = match self.kind.codec {
            EXACT => [1, (tokens * dim * element_bytes).div_ceil(MAX_TILE_BYTES as usize)],
            _ => [dim.div_ceil(TILE_CHANNELS as usize), tokens.div_ceil(TILE_TOKENS as usize)],
        };
        [columns, rows, heads, self.places.len()]
    }

    /// In a block.
    pub fn tiles(&self) -> usize {
        self.extents().iter().product()
    }

    pub fn plain_bytes(&self) -> usize {
        let Kind { heads, tokens, dim, element_bytes, .. } = self.kind;
        self.places.len() * heads * tokens * dim * element_bytes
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
            for part in stored.parts.iter().filter(|part| view.range(Axis::Kv).contains(&part.kv)) {
                // Nearly always, a layer has the shape of the one before.
                let half = stored.shape.halves[part.kv];
                let heads = match &checked {
                    Some((other, ranges)) if *other == half => ranges,
                    _ => {
                        let packed = shapes::of_half(view.whole.blocks, stored.shape.tokens, half);
                        let packed =
                            Shape { layers: view.whole.layers, kv: view.whole.kv, ..packed };
                        let shapes = packed_side.pair(packed, view.whole);
                        let ranges =
                            request.checked_heads(shapes, format_args!(" in layer {layer}"))?;
                        &checked.insert((half, ranges)).1
                    }
                };
                for own_heads in heads_of(view, &heads[plain_side]) {
                    let start @ (first_base, Base { address, .. }) =
                        start_of(view, [layer, part.kv, own_heads.start, part.channels.start]);
                    if written.as_mut().is_some_and(|all| {
                        !all.insert((plain.originals[index], first_base, address))
                    }) {
                        continue;
                    }
                    let first =
                        own_heads.start - heads[plain_side].start + heads[packed_side].start;
                    let mut place =
                        Place::new(format, stored, part, first..first + own_heads.len(), start);
                    if !std::mem::replace(
                        &mut has_header[view.member * layers[0].len() + step],
                        true,
                    ) {
                        place.section.own_fields = LAYER_FIELDS;
                    }
                    let kind = Kind::new(format, (index, view), stored, part, own_heads.len());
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

/// A codec reads and writes whole elements.
pub fn check_alignment(stages: &[Vec<Group>], side: Side) -> Result<()> {
    let is_odd = |group: &Group| {
        let listed =
            group.bases.iter().flat_map(|bases| bases.on_host.as_deref().unwrap_or_default());
        let starts =
            group.places.iter().map(|place| &place.plain).chain(listed).map(|base| base.address);
        let mut all = starts.chain(group.kind.strides.map(|stride| stride as u64));
        group.kind.codec != EXACT && all.any(|bytes| bytes % group.kind.element_bytes as u64 != 0)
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

/// The base of an element of a head's first token in block 0, and its address or, if the blocks are listed, its
/// offset from that base.
fn start_of(view: &View, position: [usize; 4]) -> (u32, Base) {
    let (geometry, mut base, mut offset) = (&view.geometry, 0, view.geometry.origin);
    for (axis, index) in [Axis::Layer, Axis::Kv, Axis::Head, Axis::Dim].into_iter().zip(position) {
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

/// The bytes of a packed block that are staged for `groups`, sorted and joined.
pub fn ranges(groups: &[Group], staged: Staged) -> Vec<Range<u64>> {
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
    if staged >= Staged::Headers && !groups.is_empty() {
        let header = |place: &Place| place.section.header_offset as usize;
        add(0..HEADER);
        places.clone().for_each(|place| add(place.checksums.clone()));
        places.clone().for_each(|place| add(header(place)..header(place) + HEADER));
    }
    places.clone().for_each(|place| add(place.tiles.clone()));
    places.filter(|_| staged == Staged::Overflows).for_each(|place| add(place.overflows.clone()));
    ranges.sort_unstable_by_key(|range| range.start);
    join_sorted(&mut ranges);
    ranges
}

/// The bytes from the start of the first of some sorted ranges to the end of the last.
pub fn span(ranges: &[Range<u64>]) -> u64 {
    ranges.last().map_or(0, |last| last.end - ranges[0].start)
}
