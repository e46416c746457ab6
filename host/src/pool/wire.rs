//! The blocks in which KV travels to another process. They are packed even with no codec, for the checksums.

use std::ops::Range;
use std::sync::Arc;

use kvferry_kernels::packing::Field;

use super::shapes::{TILE_TOKENS, check_same_cache, with_tokens};
use crate::error::{check_equal, check_range};
use crate::types::packed::{Format, Shapes};
use crate::{Codec, Device, Memory, PackedLayout, Pool, Result};

/// Real KV overflows far fewer tiles than this share.
const SPILL: f64 = 0.1;

/// The shape, types and codec of one request's blocks.
pub struct Wire {
    coded: Arc<Format>,
    /// For a chunk that does not fit in the other.
    exact: Arc<Format>,
}

/// Joined pools whose blocks differ in tokens, such as attention's and a recurrent state's, have no slots.
fn has_slots(shapes: &Shapes) -> bool {
    shapes.iter().all(|layers| layers[0].tokens == shapes[0][0].tokens)
}

fn shapes_of(pool: &Pool, heads: Option<Range<usize>>) -> Result<Shapes> {
    let mut shapes = pool.layer_shapes()?;
    if let Some(heads) = heads {
        for half in shapes.iter_mut().flatten().flat_map(|layer| &mut layer.halves) {
            check_range("the end of the head range", heads.end, 1, half.heads)?;
            check_range("the start of the head range", heads.start, 0, heads.end - 1)?;
            half.heads = heads.len();
        }
    }
    check_range("the number of tokens in a block", shapes[0][0].tokens, 1, usize::MAX)?;
    Ok(if has_slots(&shapes) { with_tokens(shapes, TILE_TOKENS) } else { shapes })
}

impl Wire {
    /// For those `heads` of a pool, or all.
    pub fn new(
        pool: &Pool,
        heads: Option<Range<usize>>,
        codec: Option<Codec>,
        exact_layers: &[usize],
    ) -> Result<Self> {
        let shapes = shapes_of(pool, heads)?;
        Self::in_format(match codec {
            Some(codec) => Format::choose(codec, &shapes, exact_layers)?,
            None => Format::exact(&shapes)?,
        })
    }

    fn in_format(coded: Format) -> Result<Self> {
        Ok(Self { exact: Arc::new(Format::exact(&coded.shapes())?), coded: Arc::new(coded) })
    }

    /// All that the other side needs to [`read`](Self::read).
    pub fn headers(&self) -> Vec<u8> {
        self.coded.headers()
    }

    /// The sender's, unless it does not suit `own`, which is that of the receiver's pool.
    pub fn read(headers: &[u8], own: &Self) -> Result<Self> {
        let format = Format::read_headers("the sender's block", headers)?;
        let [found, expected] = [&format, &own.coded].map(Format::shapes);
        check_same_cache(&found, &expected)?;
        for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
            check_equal("its number of tokens in a block", found.tokens, expected.tokens)?;
        }
        Self::in_format(format)
    }

    /// Whether its blocks are cut anew from single tokens. If not, they are the pools' own.
    pub fn has_slots(&self) -> bool {
        has_slots(&self.coded.shapes())
    }

    /// Whether [`transfer_tokens`](crate::transfer_tokens) takes `pool`.
    pub fn moves_tokens_of(&self, pool: &Pool) -> bool {
        let is_whole = |each: &super::Component| each.layout.shape().tokens == each.whole.tokens;
        self.has_slots() && pool.codec().is_none() && pool.inner.components.iter().all(is_whole)
    }

    /// Unpacked blocks of its layers, with another number of `tokens` if it has slots.
    pub fn plain<'a>(&self, tokens: usize, blocks: usize, memory: Memory<'a>) -> Result<Pool<'a>> {
        let shapes = self.coded.shapes();
        let shapes = if has_slots(&shapes) { with_tokens(shapes, tokens) } else { shapes };
        Pool::of_shapes(&shapes, blocks, memory)
    }

    /// The bytes of a packed block up to the end of its tiles, and with all its room.
    pub fn block_bytes(&self, is_exact: bool) -> Result<[usize; 2]> {
        self.layout(is_exact, 0).map(|layout| [layout.format.length, layout.block_bytes()])
    }

    /// Every tile's checksum covers `stamp`, so a block that was packed with another is refused.
    pub fn packed<'a>(
        &self,
        is_exact: bool,
        stamp: u32,
        blocks: usize,
        memory: Memory<'a>,
    ) -> Result<Pool<'a>> {
        self.layout(is_exact, stamp)?.pool(blocks, memory)
    }

    fn layout(&self, is_exact: bool, stamp: u32) -> Result<PackedLayout> {
        let mut format = Format::clone(if is_exact { &self.exact } else { &self.coded });
        format.header[Field::Magic as usize] ^= stamp;
        PackedLayout::in_format(Device::cpu(), Arc::new(format)).with_spill(SPILL)
    }
}
