//! Pools whose blocks are packed.

use std::fmt::Display;
use std::sync::Arc;

use kvferry_kernels::packing::WINDOW_OFFSET;

use super::component::Component;
use super::stored::check_room;
use crate::error::{check_equal, check_range};
use crate::types::packed_format::{Format, LayerShape, MAX_EXTENT, check_header};
use crate::{Axis, Codec, Device, Element, Error, Layout, Memory, Pool, Result, Shape};

pub struct Packed {
    pub format: Format,
    /// The shapes that its blocks stand for.
    pub members: Vec<Shape>,
}

impl<'a> Pool<'a> {
    /// A pool of `blocks` packed blocks of the shape of `pool`, whose elements are of type `element`.
    /// Each takes [`packed_block_bytes`](Self::packed_block_bytes), from the start of `memory`.
    ///
    /// A [`transfer`](crate::transfer) to it packs, and one from it unpacks. Later releases can read
    /// its bytes, which depend on neither the layout of `pool` nor the route.
    pub fn packed(
        pool: &Pool,
        codec: Codec,
        element: Element,
        blocks: usize,
        memory: impl Into<Memory<'a>>,
    ) -> Result<Self> {
        let (format, memory) = (pool.packed_format(codec, element)?, memory.into().unbound());
        let memory = memory.slice(..check_room(memory, blocks, format.block_bytes)?)?;
        let shape = Shape {
            blocks,
            layers: 1,
            kv: 1,
            tokens: 1,
            heads: 1,
            dim: format.block_bytes,
            element_bytes: 1,
        };
        let layout = Layout::new(shape, "block dim")?;
        let members = pool.inner.members.iter().map(|&shape| Shape { blocks, ..shape }).collect();
        let components = Component::of(&layout, vec![memory])?;
        let packed = Packed { format, members };
        Self::assemble(
            &pool.device_for(memory)?,
            vec![shape],
            components,
            layout,
            Some(Arc::new(packed)),
        )
    }

    /// The room that one of its blocks takes in a [`packed`](Self::packed) pool.
    pub fn packed_block_bytes(&self, codec: Codec, element: Element) -> Result<usize> {
        self.packed_format(codec, element).map(|format| format.block_bytes)
    }

    /// How its blocks are packed, if they are.
    pub fn codec(&self) -> Option<Codec> {
        self.inner.packed.as_ref().map(|packed| packed.format.codec)
    }

    /// How many of a block's first bytes hold all of it. Store or send just those.
    ///
    /// For a packed pool it waits for the queued transfers that write the block, and checks its headers.
    /// It cannot know of a graph's replays.
    /// A lossless block may have gaps among those bytes, in which an earlier block's data can linger.
    /// This call zeroes them, so make it before you copy the bytes.
    pub fn used_bytes(&self, block: usize) -> Result<usize> {
        check_range("the block", block as i128, 0, self.shape().blocks as i128 - 1)?;
        self.inner.log.wait_for_writers(block)?;
        self.inner.log.check_unwatched()?;
        let Some(Packed { format, .. }) = self.inner.packed.as_deref() else {
            return Ok(self.block_bytes());
        };
        let start = block * format.block_bytes;
        let memory = self.inner.components[0].parts[0].slice(start..start + format.block_bytes)?;
        let device = if self.is_on_device() { self.device() } else { &Device::cpu() };
        let (bytes, whose) = (device.read(memory)?, format!("packed block {block}"));

        let mut overflows = Vec::new();
        for layer in format.layers() {
            let header =
                bytemuck::pod_read_unaligned(&bytes[layer.offset..][..size_of_val(&layer.header)]);
            check_header(&whose, header, layer.header)?;
            for half in layer.halves.iter().filter(|_| format.codec == Codec::Lossless) {
                let tiles =
                    bytes[half.offset..].chunks(half.tile_bytes).take(half.heads * half.head_tiles);
                overflows.extend(tiles.map(|tile| tile[WINDOW_OFFSET as usize] == 0));
            }
        }
        let tiles = overflows.iter().rposition(|&overflows| overflows).map_or(0, |last| last + 1);
        for gap in
            (0..tiles).filter(|&tile| !overflows[tile]).map(|tile| format.overflows(tile..tile + 1))
        {
            if bytes[gap.clone()].iter().any(|&byte| byte != 0) {
                device.write(memory.slice(gap.clone())?, &vec![0; gap.len()])?;
            }
        }
        Ok(format.overflows(0..tiles).end)
    }

    pub(crate) fn check_is_plain(&self, what: impl Display) -> Result<()> {
        self.codec().map_or(Ok(()), |codec| {
            Err(Error::invalid(
                &what.to_string(),
                format_args!("packed as {codec}"),
                "a pool that is not packed",
            ))
        })
    }

    fn packed_format(&self, codec: Codec, element: Element) -> Result<Format> {
        self.check_is_plain("the pool to pack")?;
        self.check_packs_as(codec, element)?;
        let mut shapes = Vec::new();
        for (member, shape) in self.inner.members.iter().enumerate() {
            check_range("the number of layers to pack", shape.layers, 1, MAX_EXTENT)?;
            check_range("the extent of kv to pack", shape.kv, 1, 2)?;
            let layer_shape =
                |_| LayerShape { tokens: shape.tokens, halves: vec![[0; 2]; shape.kv] };
            let mut layers = Vec::from_iter((0..shape.layers).map(layer_shape));
            for own in self.inner.components.iter().filter(|each| each.member == member) {
                let what = format_args!("the size of an element to pack");
                check_equal(what, own.whole.element_bytes, 2)?;
                for layer in &mut layers[own.range(Axis::Layer)] {
                    layer.halves[own.range(Axis::Kv)].fill([own.whole.heads, own.whole.dim]);
                }
            }
            shapes.push(layers);
        }
        Format::new(codec, element, &shapes)
    }
}
