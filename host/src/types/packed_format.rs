//! Where everything lies in a packed block, and what its headers say. docs/packed-format.md is the
//! specification.

use std::ops::Range;

use kvferry_kernels::common::element::{BF16, F16};
use kvferry_kernels::packing::{
    Field, HEADER_BYTES, MAGIC, OVERFLOW_BYTES, TILE_CHANNELS, TILE_TOKENS, VERSION, tile_bytes,
};

use crate::error::check_range;
use crate::{Codec, Element, Error, Result};

/// A DMA to the host is slower if it starts off such a boundary.
const BLOCK_ALIGNMENT: usize = 256;
const MAX_BLOCK_BYTES: usize = (1 << 31) - BLOCK_ALIGNMENT;
/// A header has 16 bits for each of most extents.
pub const MAX_EXTENT: usize = u16::MAX as usize;

/// The shape of one layer: its tokens, and the heads and the dim of its K and then of any V.
pub struct LayerShape {
    pub tokens: usize,
    pub halves: Vec<[usize; 2]>,
}

/// A layer's K or V. Offsets are from the start of the block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Half {
    pub heads: usize,
    pub dim: usize,
    pub head_tiles: usize,
    pub tile_bytes: usize,
    pub offset: usize,
    /// Of the block's tiles.
    pub first_tile: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    pub offset: usize,
    pub header: [u32; 8],
    pub halves: Vec<Half>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    pub codec: Codec,
    pub element: Element,
    /// Of each pool that was joined.
    pub members: Vec<Vec<Layer>>,
    /// Of the headers and the tiles, which the overflows follow.
    pub length: usize,
    pub block_bytes: usize,
}

impl Format {
    pub fn new(codec: Codec, element: Element, shapes: &[Vec<LayerShape>]) -> Result<Self> {
        let what = format!("the type to pack as {codec}");
        match codec {
            Codec::Lossless if element != Element::Bf16 => {
                Err(Error::invalid(&what, element, "bf16"))
            }
            _ => element.check_is_half(&what),
        }?;
        check_range("the number of joined pools to pack", shapes.len(), 1, MAX_EXTENT)?;
        let (mut members, mut length, mut tiles) = (Vec::new(), 0, 0);
        let check_length =
            |bytes| check_range("the size of a packed block", bytes, 0, MAX_BLOCK_BYTES);
        let pair = |low: usize, high: usize| (low | high << 16) as u32;
        for (member, own_shapes) in shapes.iter().enumerate() {
            let mut layers = Vec::new();
            for (number, LayerShape { tokens, halves }) in own_shapes.iter().enumerate() {
                check_range("the number of tokens in a packed block", *tokens, 1, MAX_EXTENT)?;
                let mut header =
                    [MAGIC, VERSION | codec.number() << 8 | element.code() << 16, 0, 0, 0, 0, 0, 0];
                header[Field::Tokens as usize] = *tokens as u32;
                header[Field::Layer as usize] = pair(number, own_shapes.len());
                header[Field::JoinedPool as usize] = pair(member, shapes.len());
                let mut layer = Layer { offset: length, header, halves: Vec::new() };
                length += HEADER_BYTES as usize;
                for (kv, &[heads, dim]) in halves.iter().enumerate() {
                    check_range("the number of heads to pack", heads, 1, MAX_EXTENT)?;
                    check_range("the dim to pack", dim, 1, MAX_EXTENT)?;
                    layer.header[Field::Keys as usize + kv] = pair(heads, dim);
                    let head_tiles = tokens.div_ceil(TILE_TOKENS as usize)
                        * dim.div_ceil(TILE_CHANNELS as usize);
                    let tile_bytes = tile_bytes(codec.number(), kv == 0) as usize;
                    layer.halves.push(Half {
                        heads,
                        dim,
                        head_tiles,
                        tile_bytes,
                        offset: length,
                        first_tile: tiles,
                    });
                    tiles += heads * head_tiles;
                    length += heads * head_tiles * tile_bytes;
                    check_length(length)?;
                }
                layers.push(layer);
            }
            members.push(layers);
        }
        for layer in members.iter_mut().flatten() {
            layer.header[Field::Length as usize] = length as u32;
        }
        let overflows = if codec == Codec::Lossless { tiles * OVERFLOW_BYTES as usize } else { 0 };
        let block_bytes = (length + overflows).next_multiple_of(BLOCK_ALIGNMENT);
        check_length(block_bytes).map(|()| Self { codec, element, members, length, block_bytes })
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.members.iter().flatten()
    }

    /// The overflows of some of the block's tiles.
    pub fn overflows(&self, tiles: Range<usize>) -> Range<usize> {
        let offset = |tile| self.length + tile * OVERFLOW_BYTES as usize;
        offset(tiles.start)..offset(tiles.end)
    }
}

/// Fails with the first field in which a header of `whose` differs from `expected`.
pub fn check_header(whose: &str, found: [u32; 8], expected: [u32; 8]) -> Result<()> {
    use Field::{Encoding, JoinedPool, Keys, Layer, Length, Magic, Tokens, Values};
    // The length follows from all the others, so it is blamed last.
    let wrong = [Magic, Encoding, Tokens, Keys, Values, Layer, JoinedPool, Length]
        .map(|field| (field, found[field as usize], expected[field as usize]))
        .into_iter()
        .find(|(_, found, expected)| found != expected);
    wrong.map_or(Ok(()), |(field, found, expected)| Err(wrong_field(whose, field, found, expected)))
}

pub fn wrong_field(whose: &str, field: Field, found: u32, expected: u32) -> Error {
    let name_of = |names: &[(u32, String)], number| {
        let known = names.iter().find(|(other, _)| *other == number);
        known.map_or_else(|| format!("unknown ({number})"), |(_, name)| name.clone())
    };
    let describe = |value: u32| {
        let (low, high, differences) = (value & 0xffff, value >> 16, found ^ expected);
        match field {
            Field::Magic if value == 0 => ("signature", "zeros, as if it was never written".into()),
            Field::Magic => ("signature", format!("\"{}\"", value.to_le_bytes().escape_ascii())),
            Field::Encoding if differences & 0xff != 0 => ("version", (value & 0xff).to_string()),
            Field::Encoding if differences & 0xff00 != 0 => (
                "codec",
                name_of(&Codec::ALL.map(|codec| (codec.number(), codec.to_string())), low >> 8),
            ),
            Field::Encoding => {
                ("element type", name_of(&[(F16, "f16".into()), (BF16, "bf16".into())], high))
            }
            Field::Length => ("length", format!("{value} bytes")),
            Field::Tokens => ("number of tokens", value.to_string()),
            Field::Keys => ("shape of the keys", format!("{low} heads of {high}")),
            Field::Values => ("shape of the values", format!("{low} heads of {high}")),
            Field::Layer => ("layer", format!("number {low} of {high}")),
            Field::JoinedPool => ("joined pool", format!("number {low} of {high}")),
            Field::Window => ("first exponent of a tile", value.to_string()),
            Field::Escapes => ("count of escapes in a tile", value.to_string()),
        }
    };
    let ((name, found), (_, right)) = (describe(found), describe(expected));
    let right = match field {
        Field::Window => format!("from 1 to {right}"),
        Field::Escapes => format!("the {right} that its codes ask for, and at most 30"),
        _ => right,
    };
    Error::BadBlock { what: format!("the {name} in {whose}"), found, expected: right }
}
