//! Pools whose blocks are packed.

use std::fmt::{self, Display};
use std::sync::Arc;

use super::component::Component;
use super::spill::SpillArea;
use super::stored::check_room;
use crate::error::{check_equal, check_range};
use crate::types::packed::{BLOCK_ALIGNMENT, Format, Shapes};
use crate::{Codec, Device, Element, Error, Layout, Memory, Pool, Result, Shape};

pub struct Packed {
    pub format: Arc<Format>,
    /// The shapes that its blocks stand for.
    pub members: Vec<Shape>,
    /// The room for a block, and the distance from one to the next.
    pub block_bytes: usize,
    pub stride: usize,
    pub spill: Option<SpillArea>,
}

/// How a codec packs a pool's blocks, each layer as its own type. It makes the pools that hold them.
///
/// A [`transfer`](crate::transfer) to such a pool packs, and one from it unpacks. Later releases can
/// read its bytes, which depend on neither the layout of the other pool nor the route.
#[derive(Clone)]
pub struct PackedLayout {
    device: Device,
    pub(crate) format: Arc<Format>,
    block_bytes: usize,
}

impl PackedLayout {
    /// What a codec cannot shrink stays as it is, and so does what must not be rounded: integers, f32,
    /// scales, recurrent states, indexers and MLA's RoPE part. Layers of no known type count as integers.
    pub fn new(pool: &Pool, codec: Codec) -> Result<Self> {
        Self::with_exact_layers(pool, codec, &[])
    }

    /// A lossy codec also keeps these layers exact.
    pub fn with_exact_layers(pool: &Pool, codec: Codec, layers: &[usize]) -> Result<Self> {
        pool.check_is_plain("the pool to pack")?;
        Self::of(pool, codec, &pool.layer_shapes()?, layers)
    }

    fn of(pool: &Pool, codec: Codec, shapes: &Shapes, exact_layers: &[usize]) -> Result<Self> {
        let format = Arc::new(Format::choose(codec, shapes, exact_layers)?);
        Ok(Self::in_format(pool.device().clone(), format))
    }

    pub(crate) fn in_format(device: Device, format: Arc<Format>) -> Self {
        Self { device, block_bytes: format.block_bytes(), format }
    }

    fn with_element(pool: &Pool, codec: Codec, element: Element) -> Result<Self> {
        pool.check_is_plain("the pool to pack")?;
        pool.check_packs_as(codec, element)?;
        let mut shapes = pool.layer_shapes()?;
        for half in shapes.iter_mut().flatten().flat_map(|layer| &mut layer.halves) {
            let what = format_args!("the size of an element to pack as {element}");
            check_equal(what, half.element.bytes(), element.bytes())?;
            half.element = element;
        }
        Self::of(pool, codec, &shapes, &[])
    }

    /// Gives a lossless block room for what real KV shrinks to, and a spill area of its own for this
    /// `share` of its tiles. One that needs more fails with [`Error::DoesNotFit`]. Such blocks depend on
    /// nothing outside their own bytes, so others may copy, share or store them.
    pub fn with_spill(self, share: f64) -> Result<Self> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::invalid("spill", share, "from 0 to 1"));
        }
        let block_bytes = SpillArea::block_bytes(&self.format, share);
        Ok(Self { block_bytes: block_bytes.min(self.format.block_bytes()), ..self })
    }

    /// The room for a block. Any block fits in it, except after [`with_spill`](Self::with_spill).
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn has_own_spill(&self) -> bool {
        self.block_bytes < self.format.block_bytes()
    }

    /// A pool of `blocks`, of [`block_bytes`](Self::block_bytes) each, from the start of `memory`.
    pub fn pool<'a>(&self, blocks: usize, memory: impl Into<Memory<'a>>) -> Result<Pool<'a>> {
        self.pool_in_rows(blocks, self.block_bytes(), memory)
    }

    /// The same, with `stride` bytes from the start of one block to that of the next.
    pub fn pool_in_rows<'a>(
        &self,
        blocks: usize,
        stride: usize,
        memory: impl Into<Memory<'a>>,
    ) -> Result<Pool<'a>> {
        let (memory, block_bytes) = (memory.into().unbound(), self.block_bytes());
        let memory = memory.slice(..check_room(memory, blocks, block_bytes, stride)?)?;
        let own = || SpillArea::own(&self.format, block_bytes, stride, memory);
        let spill = self.has_own_spill().then(own).transpose()?;
        let packed = Packed { spill, ..self.packed(blocks, block_bytes, stride) };
        self.assemble(packed, Layout::of_rows(blocks, block_bytes, stride)?, memory)
    }

    /// A pool of as many blocks as `memory` holds.
    ///
    /// A lossless block then has room for what real KV shrinks to. Unless each has its own, all share a spill
    /// area for the tiles that shrink less. Once that is full, such a block fails with [`Error::DoesNotFit`].
    pub fn fill<'a>(&self, memory: impl Into<Memory<'a>>) -> Result<Pool<'a>> {
        let (memory, stride) =
            (memory.into().unbound(), self.format.length.next_multiple_of(BLOCK_ALIGNMENT));
        let (whole, shrunk) =
            (memory.len() / self.block_bytes(), SpillArea::blocks_in(memory.len(), stride));
        if shrunk <= whole || stride == self.block_bytes() || self.has_own_spill() {
            return self.pool(whole.max(1), memory);
        }
        let rows = memory.len() / BLOCK_ALIGNMENT;
        let memory = memory.slice(..rows * BLOCK_ALIGNMENT)?;
        let spill = SpillArea::shared(&self.format, shrunk, stride, memory)?;
        let packed = Packed { spill: Some(spill), ..self.packed(shrunk, stride, stride) };
        // The planner must know of all the memory that kernels touch.
        let pool = self.assemble(
            packed,
            Layout::of_rows(rows, BLOCK_ALIGNMENT, BLOCK_ALIGNMENT)?,
            memory,
        )?;
        pool.clear_spill_area().map(|()| pool)
    }

    fn packed(&self, blocks: usize, block_bytes: usize, stride: usize) -> Packed {
        let members = self
            .format
            .shapes()
            .iter()
            .map(|layers| super::shapes::widest_of(layers, blocks))
            .collect();
        Packed { format: self.format.clone(), members, block_bytes, stride, spill: None }
    }

    fn assemble<'a>(
        &self,
        packed: Packed,
        layout: Layout,
        memory: Memory<'static>,
    ) -> Result<Pool<'a>> {
        let (device, components) =
            (super::device_for(&self.device, memory)?, Component::of(&layout, vec![memory])?);
        Pool::assemble(&device, vec![layout.shape()], components, layout, Some(Arc::new(packed)))
    }
}

impl fmt::Debug for PackedLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedLayout({}, {} bytes a block)", self.format.codec, self.block_bytes())
    }
}

impl Layout {
    fn of_rows(blocks: usize, dim: usize, stride: usize) -> Result<Self> {
        let shape = Shape { blocks, layers: 1, kv: 1, tokens: 1, heads: 1, dim, element_bytes: 1 };
        Self::new(shape, "block dim")?.padded(crate::Axis::Block, stride)
    }
}

impl<'a> Pool<'a> {
    /// A pool of `blocks` packed blocks of the shape of `pool`, all of whose elements are of type `element`.
    /// Each takes [`packed_block_bytes`](Self::packed_block_bytes), from the start of `memory`.
    ///
    /// [`PackedLayout`] also takes layers of several types, and fits more lossless blocks into the memory.
    pub fn packed(
        pool: &Pool,
        codec: Codec,
        element: Element,
        blocks: usize,
        memory: impl Into<Memory<'a>>,
    ) -> Result<Self> {
        PackedLayout::with_element(pool, codec, element)?.pool(blocks, memory)
    }

    /// The room that one of its blocks takes in a [`packed`](Self::packed) pool.
    pub fn packed_block_bytes(&self, codec: Codec, element: Element) -> Result<usize> {
        PackedLayout::with_element(self, codec, element).map(|layout| layout.block_bytes())
    }

    /// How its blocks are packed, if they are.
    pub fn codec(&self) -> Option<Codec> {
        self.inner.packed.as_ref().map(|packed| packed.format.codec)
    }

    /// How many of a block's first bytes hold all of it. Store or send just those.
    ///
    /// For a packed pool it waits for the queued transfers that write the block, and checks its headers.
    /// It cannot know of a graph's replays. It fails if a part of the block is in a spill area.
    ///
    /// A lossless block may have gaps among those bytes, which hold what the memory held before it was a
    /// pool. This call zeroes them, so make it before you copy the bytes.
    pub fn used_bytes(&self, block: usize) -> Result<usize> {
        check_range("the block", block as i128, 0, self.shape().blocks as i128 - 1)?;
        self.inner.log.wait_for_writers(Some(block))?;
        self.inner.log.check_unwatched()?;
        let Some(Packed { format, stride, spill, .. }) = self.inner.packed.as_deref() else {
            return Ok(self.block_bytes());
        };
        let (device, memory) = self.packed_memory();
        let (memory, whose) = (memory.slice(block * stride..)?, format!("packed block {block}"));
        let front = device.read(memory.slice(..format.tiles_offset)?)?;
        format.check_headers(&whose, &front)?;

        let overflows = format.overflows_of(&front);
        let Some(last) = overflows.iter().rposition(|&(_, is_used)| is_used) else {
            return Ok(format.length);
        };
        if spill.is_some() {
            let expected = "outside one for its first bytes to hold it; `save` takes it as it is";
            return Err(Error::invalid(&whose, "partly in a spill area", expected));
        }
        let bytes = device.read(memory.slice(..overflows[last].0.end)?)?;
        for (gap, _) in overflows[..last].iter().filter(|(_, is_used)| !is_used) {
            if bytes[gap.clone()].iter().any(|&byte| byte != 0) {
                device.write(memory.slice(gap.clone())?, &vec![0; gap.len()])?;
            }
        }
        Ok(bytes.len())
    }

    /// All of a packed pool's, and the device that reads it.
    pub(super) fn packed_memory(&self) -> (Device, Memory<'a>) {
        let device = if self.is_on_device() { self.device().clone() } else { Device::cpu() };
        (device, self.inner.components[0].parts[0])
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
}
