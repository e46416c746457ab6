//! Reads a packed block of format 1, which users may have stored. docs/packed-format-1.md specifies it.

use kvferry_kernels::common::element::{BF16, F16};
use kvferry_kernels::elementwise::floats::{pack, unpack};
use kvferry_kernels::packing::{INT4, INT8, LOSSLESS, MAGIC};

use super::host_cache::PlainCache;
use crate::error::{check_equal, check_range};
use crate::types::packed::{Half, LayerShape, Shapes};
use crate::{Element, Error, Result};

const HEADER_BYTES: usize = 32;
const OVERFLOW_BYTES: usize = 512;
/// The lanes, their rows and those rows' elements, in the order in which escapes are listed.
type Tile = [[[u16; 8]; 4]; 32];

fn tile_bytes(codec: u32, kv: usize) -> usize {
    match (codec, kv) {
        (LOSSLESS, _) => 1568,
        (INT8, _) => 1056,
        (_, 0) => 768,
        _ => 576,
    }
}

fn take(bytes: &[u8], offset: usize, count: usize) -> Result<&[u8]> {
    let expected = format_args!("at least {}, so it was cut short", offset + count);
    bytes
        .get(offset..offset + count)
        .ok_or_else(|| Error::invalid("its length", bytes.len(), expected))
}

/// The codec, the block's length, and its layers.
fn read_headers(bytes: &[u8]) -> Result<(u32, usize, Shapes)> {
    let header =
        |offset| take(bytes, offset, HEADER_BYTES).map(bytemuck::pod_read_unaligned::<[u32; 8]>);
    let [_, encoding, length, .., pools] = header(0)?;
    let (codec, length) = (encoding >> 8 & 0xff, length as usize);
    check_range("its codec", codec, LOSSLESS, INT4)?;
    check_range("its type", encoding >> 16, if codec == LOSSLESS { BF16 } else { F16 }, BF16)?;
    let element = if encoding >> 16 == BF16 { Element::Bf16 } else { Element::F16 };
    take(bytes, 0, length)?;

    let (mut shapes, mut offset) = (Shapes::new(), 0);
    for member in 0..pools >> 16 {
        let (mut layers, count) = (Vec::new(), header(offset)?[6] >> 16);
        for number in 0..count.max(1) {
            let found @ [.., tokens, keys, values, _, _] = header(offset)?;
            let places = [number | count << 16, member | pools & !0xffff];
            let expected =
                [MAGIC, encoding, length as u32, tokens, keys, values, places[0], places[1]];
            if found != expected || !(1..1 << 16).contains(&tokens) {
                return Err(Error::invalid(
                    &format!("its header at byte {offset}"),
                    "damaged",
                    "like the first",
                ));
            }
            let half = |extents: u32| Half {
                heads: extents as usize & 0xffff,
                dim: extents as usize >> 16,
                element,
            };
            let halves =
                [keys, values].into_iter().take(1 + usize::from(values != 0)).map(half).collect();
            let layer = layers.push_mut(LayerShape { tokens: tokens as usize, halves });
            offset += HEADER_BYTES;
            for (kv, half) in layer.halves.iter().enumerate() {
                offset += half.heads
                    * layer.tokens.div_ceil(16)
                    * half.dim.div_ceil(64)
                    * tile_bytes(codec, kv);
            }
        }
        shapes.push(layers);
    }
    check_equal("the length of its layers", offset, length).map(|()| (codec, length, shapes))
}

pub fn read(bytes: &[u8]) -> Result<PlainCache> {
    let (codec, mut overflow, shapes) = read_headers(bytes)?;
    let (mut cache, mut offset) = (PlainCache::zeroed(shapes.clone(), 1)?, 0);
    let mut outputs = cache.halves.iter_mut();
    for layer in shapes.iter().flatten() {
        offset += HEADER_BYTES;
        for (kv, (&Half { heads, dim, element }, output)) in
            layer.halves.iter().zip(&mut outputs).enumerate()
        {
            let (output, is_bf16) =
                (bytemuck::cast_slice_mut::<u8, u16>(output.get_mut()), element == Element::Bf16);
            let (rows, columns) = (layer.tokens.div_ceil(16), dim.div_ceil(64));
            for number in 0..heads * rows * columns {
                let stored = take(bytes, offset, tile_bytes(codec, kv))?;
                let tile = match codec {
                    LOSSLESS => lossless(stored, || take(bytes, overflow, OVERFLOW_BYTES))?,
                    INT8 => int8(stored, is_bf16),
                    _ => int4(stored, is_bf16, kv == 0),
                };
                let (head, row, column) =
                    (number / columns / rows, number / columns % rows, number % columns);
                for (at, &value) in tile.as_flattened().as_flattened().iter().enumerate() {
                    let (token, channel) = (
                        16 * row + at / 256 * 4 + at / 8 % 4,
                        64 * column + at / 32 % 8 * 8 + at % 8,
                    );
                    if token < layer.tokens && channel < dim {
                        output[(token * heads + head) * dim + channel] = value;
                    }
                }
                (offset, overflow) = (offset + stored.len(), overflow + OVERFLOW_BYTES);
            }
        }
    }
    Ok(cache)
}

fn each(mut element: impl FnMut(usize, usize, usize) -> u16) -> Tile {
    use std::array::from_fn;
    from_fn(|lane| from_fn(|row| from_fn(|at| element(lane, row, at))))
}

fn byte(planes: &[u8], lane: usize, row: usize, at: usize) -> u8 {
    planes[512 * (row / 2) + 16 * lane + 8 * (row % 2) + at]
}

fn nibble(plane: &[u8], lane: usize, row: usize, at: usize) -> u8 {
    plane[16 * lane + 4 * row + at % 4] >> (at / 4 * 4) & 0xf
}

fn half_word(bytes: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes([bytes[offset], bytes[offset + 1]])
}

fn narrow(is_bf16: bool, value: f32) -> u16 {
    (if is_bf16 { pack::<true>(value, 0.0) } else { pack::<false>(value, 0.0) }) as u16
}

fn lossless<'a>(tile: &[u8], overflow: impl FnOnce() -> Result<&'a [u8]>) -> Result<Tile> {
    let (first, count) = (tile[1536], usize::from(tile[1537]));
    if (first, count) == (0, 0) {
        let whole = [&tile[..1536], overflow()?].concat();
        return Ok(each(|lane, row, at| half_word(&whole, 512 * row + 16 * lane + 2 * at)));
    }
    check_range("the first exponent of a tile", first, 1, 242)?;
    check_range("the count of escapes in a tile", count, 0, 30)?;
    let mut escapes = 0;
    let elements = each(|lane, row, at| {
        let exponent = match nibble(&tile[1024..], lane, row, at) {
            0 => 0,
            15 => {
                escapes += 1;
                tile.get(1537 + escapes).copied().unwrap_or(0)
            }
            code => first + (code - 1),
        };
        let kept = u16::from(byte(tile, lane, row, at));
        (kept & 0x80) << 8 | u16::from(exponent) << 7 | kept & 0x7f
    });
    check_equal("the count of escapes in a tile", count, escapes).map(|()| elements)
}

fn int8(tile: &[u8], is_bf16: bool) -> Tile {
    let largest = if is_bf16 { f32::from_bits(0x7f7f << 16) } else { 65504.0 };
    each(|lane, row, at| {
        let (code, scale) =
            (byte(tile, lane, row, at) as i8, half_word(tile, 1024 + lane / 8 * 8 + 2 * row));
        let value = (f32::from(code) * unpack(true, scale.into())).min(largest).max(-largest);
        narrow(is_bf16, if code == i8::MIN { f32::NAN } else { value })
    })
}

fn int4(tile: &[u8], is_bf16: bool, is_keys: bool) -> Tile {
    each(|lane, row, at| {
        let group = if is_keys { lane % 8 * 8 + at } else { lane / 8 * 4 + row };
        let [least, greatest] =
            [0, 2].map(|end| unpack(is_bf16, half_word(tile, 512 + 4 * group + end).into()));
        let step = ((greatest * 0.5 - least * 0.5) * (1.0 / 15.0)).max(f32::MIN_POSITIVE);
        narrow(
            is_bf16,
            ((least * 0.5 + f32::from(nibble(tile, lane, row, at)) * step) * 2.0).min(greatest),
        )
    })
}
