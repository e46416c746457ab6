//! Where everything lies in a packed block, and what its headers say. docs/packed-format.md is the
//! specification.

pub mod coding;
pub mod headers;

use std::fmt;
use std::ops::Range;

use kvferry_kernels::packing::{
    Field, HEADER_BYTES, MAGIC, MAX_TILE_BYTES, OVERFLOWS, TILE_CHANNELS, TILE_TOKENS, VERSION,
    overflow_bytes, tile_bytes,
};

use self::coding::{Coding, ROPE_CHANNELS};
use crate::error::check_range;
use crate::{Codec, Element, Result};

/// A DMA to the host is slower if it starts off such a boundary.
pub const BLOCK_ALIGNMENT: usize = 256;
const MAX_BLOCK_BYTES: usize = (1 << 31) - BLOCK_ALIGNMENT;
/// A header has 16 bits for each of most extents.
pub const MAX_EXTENT: usize = u16::MAX as usize;
pub const HEADER: usize = HEADER_BYTES as usize;

/// A layer's K or V. Elements of no known type count as integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Half {
    pub heads: usize,
    pub dim: usize,
    pub element: Element,
}

/// One layer of one block: its K, and then any V.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerShape {
    pub tokens: usize,
    pub halves: Vec<Half>,
}

/// The layers of each pool that was joined.
pub type Shapes = Vec<Vec<LayerShape>>;

/// The channels of a layer's K or V that have one coding. Offsets are from the start of the block.
#[derive(Clone, Debug)]
pub struct Part {
    pub kv: usize,
    pub channels: Range<usize>,
    pub coding: Coding,
    /// Of each head.
    pub head_tiles: usize,
    pub head_bytes: usize,
    pub offset: usize,
    /// Among the block's tiles.
    pub tiles: Range<usize>,
    /// Of each tile, and from the end of the block's tiles.
    pub overflow_bytes: usize,
    pub overflow_offset: usize,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub shape: LayerShape,
    pub header: [u32; 4],
    pub header_offset: usize,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug)]
pub struct Format {
    pub codec: Codec,
    pub header: [u32; 4],
    pub members: Vec<Vec<Layer>>,
    pub tiles: usize,
    /// The headers and the checksums end here, then the tiles, and then the overflows.
    pub tiles_offset: usize,
    pub length: usize,
    pub full_length: usize,
}

impl Part {
    /// It is yet to be placed.
    pub fn new(
        codec: Codec,
        shape: &LayerShape,
        kv: usize,
        channels: Range<usize>,
        coding: Coding,
    ) -> Self {
        let (tokens, element) = (shape.tokens, shape.halves[kv].element);
        let (head_tiles, head_bytes) = if coding == Coding::Exact {
            let bytes = tokens * channels.len() * element.bytes();
            (bytes.div_ceil(MAX_TILE_BYTES as usize), bytes.next_multiple_of(16))
        } else {
            let tiles = tokens.div_ceil(TILE_TOKENS as usize)
                * channels.len().div_ceil(TILE_CHANNELS as usize);
            (
                tiles,
                tiles * tile_bytes(codec.number(), element.code(), coding == Coding::Keys) as usize,
            )
        };
        let overflow_bytes =
            if coding == Coding::Lossless { overflow_bytes(element.code()) as usize } else { 0 };
        Self {
            kv,
            channels,
            coding,
            head_tiles,
            head_bytes,
            offset: 0,
            tiles: 0..0,
            overflow_bytes,
            overflow_offset: 0,
        }
    }
}

impl Format {
    /// `codings` has those of each layer's K and V, with whether the RoPE channels at its end stay exact.
    pub fn new(codec: Codec, shapes: &Shapes, codings: &[Vec<(Coding, bool)>]) -> Result<Self> {
        // 1. Cut each layer into parts.
        check_range("the number of joined pools to pack", shapes.len(), 1, MAX_EXTENT)?;
        let (mut members, mut codings) = (Vec::new(), codings.iter());
        for (member, own) in shapes.iter().enumerate() {
            let layer = |(shape, codings): (_, &Vec<_>)| Layer::new(codec, member, shape, codings);
            members.push(own.iter().zip(&mut codings).map(layer).collect::<Result<Vec<_>>>()?);
        }

        // 2. Lay them out, from the start of the tiles.
        let check_length =
            |bytes| check_range("the size of a packed block", bytes, 0, MAX_BLOCK_BYTES);
        let (mut layers, mut tiles, mut bytes, mut overflows) = (0, 0, 0, 0);
        for layer in members.iter_mut().flatten() {
            for part in &mut layer.parts {
                let heads = layer.shape.halves[part.kv].heads;
                (part.offset, part.overflow_offset) = (bytes, overflows);
                part.tiles = tiles..tiles + heads * part.head_tiles;
                (tiles, bytes) = (part.tiles.end, bytes + heads * part.head_bytes);
                overflows += part.tiles.len() * part.overflow_bytes;
                check_length(bytes)?;
            }
            layers += 1;
        }

        // 3. Put the checksums and the headers before them.
        let tiles_offset = headers::tiles_offset(layers, tiles);
        for (layer, number) in members.iter_mut().flatten().zip(0..) {
            layer.header_offset = tiles_offset - (layers - number) * HEADER;
            layer.parts.iter_mut().for_each(|part| part.offset += tiles_offset);
        }
        let header = [MAGIC, VERSION | codec.number() << 8, layers as u32, tiles as u32];
        let (length, full_length) = (tiles_offset + bytes, tiles_offset + bytes + overflows);
        check_length(full_length)?;
        Ok(Self { codec, header, members, tiles, tiles_offset, length, full_length })
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.members.iter().flatten()
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.layers().flat_map(|layer| &layer.parts)
    }

    pub fn shapes(&self) -> Shapes {
        let shapes = |layers: &Vec<Layer>| layers.iter().map(|layer| layer.shape.clone()).collect();
        self.members.iter().map(shapes).collect()
    }

    /// The room for a block with all its overflows.
    pub fn block_bytes(&self) -> usize {
        self.full_length.next_multiple_of(BLOCK_ALIGNMENT)
    }

    /// Of some tiles, with the padding after the block's last.
    pub fn checksums(&self, tiles: Range<usize>) -> Range<usize> {
        let headers = self.tiles_offset - self.header[Field::Layers as usize] as usize * HEADER;
        HEADER + 4 * tiles.start..if tiles.end == self.tiles {
            headers
        } else {
            HEADER + 4 * tiles.end
        }
    }

    /// Of some of a part's tiles, counted from its first.
    pub fn overflows(&self, part: &Part, tiles: Range<usize>) -> Range<usize> {
        let offset = |tile| self.length + part.overflow_offset + tile * part.overflow_bytes;
        offset(tiles.start)..offset(tiles.end)
    }

    /// Each overflow of the block that starts with `bytes`, and whether its tile needs it.
    pub fn overflows_of(&self, bytes: &[u8]) -> Vec<(Range<usize>, bool)> {
        let of_tile = |(part, tile): (&Part, usize)| {
            let own = tile - part.tiles.start;
            (
                self.overflows(part, own..own + 1),
                u32::from(bytes[HEADER + 4 * tile]) & OVERFLOWS != 0,
            )
        };
        let parts = self.parts().filter(|part| part.overflow_bytes != 0);
        parts
            .flat_map(|part| part.tiles.clone().map(move |tile| (part, tile)))
            .map(of_tile)
            .collect()
    }
}

impl Layer {
    fn new(
        codec: Codec,
        member: usize,
        shape: &LayerShape,
        codings: &[(Coding, bool)],
    ) -> Result<Self> {
        check_range("the number of tokens in a packed block", shape.tokens, 1, MAX_EXTENT)?;
        let pair = |low: usize, high: usize| (low | high << 16) as u32;
        let (mut header, mut parts) = ([pair(shape.tokens, member), 0, 0, 0], Vec::new());
        for (kv, (half, &(coding, has_rope))) in shape.halves.iter().zip(codings).enumerate() {
            check_range("the number of heads to pack", half.heads, 1, MAX_EXTENT)?;
            check_range(
                "the dim to pack",
                half.dim,
                1 + usize::from(has_rope) * ROPE_CHANNELS,
                MAX_EXTENT,
            )?;
            header[1 + kv] = pair(half.heads, half.dim);
            header[3] |= headers::coding_field(half.element, coding, has_rope)? << (16 * kv);
            let coded = half.dim - usize::from(has_rope) * ROPE_CHANNELS;
            parts.push(Part::new(codec, shape, kv, 0..coded, coding));
            parts.extend(
                has_rope.then(|| Part::new(codec, shape, kv, coded..half.dim, Coding::Exact)),
            );
        }
        Ok(Self { shape: shape.clone(), header, header_offset: 0, parts })
    }
}

impl fmt::Display for LayerShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let half = |(name, Half { heads, dim, element }): (_, &Half)| {
            format!("{name} of {heads} x {dim} in {element}")
        };
        f.write_str(
            &Vec::from_iter(["keys", "values"].into_iter().zip(&self.halves).map(half))
                .join(" and "),
        )
    }
}
