//! Pools whose blocks are contiguous, in an order that users keep on disk.

use super::component::{self, Component};
use super::shapes;
use crate::error::check_range;
use crate::types::packed::{LayerShape, Shapes};
use crate::{Axis, Device, Element, Error, Layout, Memory, Pool, Result, Shape, order};

/// The version of the order of bytes in a block of [`Pool::like`].
pub const BLOCK_FORMAT: u32 = 1;

/// Consecutive bytes of a block, in the order `layer kv token head dim`.
struct Section {
    member: usize,
    layer: usize,
    kv: usize,
    shape: Shape,
    element: Option<Element>,
}

fn bytes_of_a_block(shape: Shape) -> usize {
    Axis::ALL[1..]
        .iter()
        .map(|&axis| shape.extent(axis))
        .fold(shape.element_bytes, usize::saturating_mul)
}

/// Returns the bytes of `memory` that the blocks take, if they start `stride` bytes apart.
pub(super) fn check_room(
    memory: Memory,
    blocks: usize,
    block_bytes: usize,
    stride: usize,
) -> Result<usize> {
    check_range("the stride from one block to the next", stride, block_bytes, usize::MAX)?;
    let blocks_of = format_args!("{blocks} blocks of {block_bytes} bytes");
    let bytes = blocks.checked_mul(stride).ok_or_else(|| Error::overflow(blocks_of))?;
    let bytes = bytes.saturating_sub(stride - block_bytes);
    let what = format_args!("the length of the memory for {blocks_of}");
    check_range(what, memory.len(), bytes, isize::MAX as usize).map(|()| bytes)
}

impl<'a> Pool<'a> {
    /// The bytes of one block, with all its layers and no gaps. For a packed pool, they are the room
    /// that a packed block takes.
    pub fn block_bytes(&self) -> usize {
        let each = self.inner.components.iter().map(|each| bytes_of_a_block(each.layout.shape()));
        let plain = each.fold(0, usize::saturating_add);
        self.inner.packed.as_ref().map_or(plain, |packed| packed.block_bytes)
    }

    /// The pool that suits offloading `pool`: `blocks` blocks of its shape and types, each
    /// [`block_bytes`](Self::block_bytes) long, end to end from the start of `memory`.
    ///
    /// A block holds each joined pool in turn, as `layer kv token head dim`, whatever the layout
    /// of `pool`. Later releases keep that order; see [`BLOCK_FORMAT`].
    pub fn like(pool: &Pool, blocks: usize, memory: impl Into<Memory<'a>>) -> Result<Self> {
        Self::like_in_rows(pool, blocks, pool.block_bytes(), memory)
    }

    /// As [`like`](Self::like), with `stride` bytes from the start of one block to that of the next.
    pub fn like_in_rows(
        pool: &Pool,
        blocks: usize,
        stride: usize,
        memory: impl Into<Memory<'a>>,
    ) -> Result<Self> {
        pool.check_is_plain("the pool to make another like")?;
        let members = pool.inner.members.iter().map(|&shape| Shape { blocks, ..shape }).collect();
        Self::of_sections(pool.device(), members, pool.sections()?, stride, memory.into().unbound())
    }

    /// A pool of `blocks` of these layers, in the same order.
    pub(super) fn of_shapes(shapes: &Shapes, blocks: usize, memory: Memory<'a>) -> Result<Self> {
        let mut sections = Vec::new();
        for (member, layers) in shapes.iter().enumerate() {
            let section = |(layer, kv): (usize, usize)| {
                let LayerShape { tokens, halves } = &layers[layer];
                let shape = shapes::of_half(blocks, *tokens, halves[kv]);
                Section { member, layer, kv, shape, element: Some(halves[kv].element) }
            };
            let whole = shapes::widest_of(layers, blocks);
            if layers.iter().flat_map(|layer| &layer.halves).all(|&own| own == layers[0].halves[0])
            {
                sections.push(Section { shape: whole, ..section((0, 0)) });
            } else {
                let each = (0..whole.layers).flat_map(|at| (0..whole.kv).map(move |kv| (at, kv)));
                sections.extend(each.map(section));
            }
        }
        let members = shapes.iter().map(|layers| shapes::widest_of(layers, blocks)).collect();
        let stride = sections.iter().map(|section| bytes_of_a_block(section.shape)).sum();
        Self::of_sections(&Device::cpu(), members, sections, stride, memory.unbound())
    }

    fn of_sections(
        device: &Device,
        members: Vec<Shape>,
        sections: Vec<Section>,
        stride: usize,
        memory: Memory<'static>,
    ) -> Result<Self> {
        let each = sections.iter().map(|section| bytes_of_a_block(section.shape));
        let (blocks, block_bytes) = (members[0].blocks, each.fold(0, usize::saturating_add));
        let bytes = check_room(memory, blocks, block_bytes, stride)?;

        let (mut components, mut start) = (Vec::new(), 0usize);
        for Section { member, layer, kv, shape, element } in sections {
            let whole = Shape { blocks, ..shape };
            let layout = Layout::new(whole, order::OPERATIONAL)?.padded(Axis::Block, stride)?;
            let parts = vec![memory.slice(start.min(bytes)..)?.slice(..layout.part_bytes())?];
            components.push(Component {
                member,
                origin: [0, layer, kv, 0, 0, 0],
                whole,
                element,
                layout,
                parts,
            });
            start = start.saturating_add(bytes_of_a_block(shape));
        }
        let layout = components[0].layout.clone();
        Self::assemble(&super::device_for(device, memory)?, members, components, layout, None)
    }

    /// One for each joined pool whose layers are alike, and else one for each layer's K or V.
    fn sections(&self) -> Result<Vec<Section>> {
        let mut sections = Vec::new();
        for (member, &shape) in self.inner.members.iter().enumerate() {
            let own = self.inner.components.iter().filter(|each| each.member == member);
            let row = |shape: Shape| (shape.heads, shape.dim, shape.element_bytes);
            let element = own.clone().next().and_then(|first| first.element);
            let is_alike =
                |each: &Component| row(each.whole) == row(shape) && each.element == element;
            if shape.layers * shape.kv == 0 || own.clone().all(is_alike) {
                sections.push(Section { member, layer: 0, kv: 0, shape, element });
                continue;
            }
            component::check_count(sections.len() + shape.layers * shape.kv)?;
            for (layer, kv) in
                (0..shape.layers).flat_map(|layer| (0..shape.kv).map(move |kv| (layer, kv)))
            {
                let holder = own.clone().find(|each| each.holds(layer, kv));
                let Component { whole, element, .. } = *holder.expect("components leave no gap");
                let shape = Shape { layers: 1, kv: 1, ..whole };
                sections.push(Section { member, layer, kv, shape, element });
            }
        }
        Ok(sections)
    }
}
