//! Reads and checks a packed block's headers, and puts what is wrong with a block into words.

use kvferry_kernels::packing::{Field, MAGIC, VERSION};

use super::coding::Coding;
use super::{Format, HEADER, Half, LayerShape, Shapes};
use crate::error::check_range;
use crate::{Codec, Element, Error, Fp8, Result};

/// In a type's byte, it stands for any other type, whose size is in the bits below. In a coding's, it
/// says that the RoPE channels follow.
const FLAG: u32 = 0x80;
const FLOATS: [Element; 5] =
    [Element::F16, Element::Bf16, Element::F32, Element::Fp8(Fp8::E4M3), Element::Fp8(Fp8::E5M2)];

/// The bytes of a block's header, its checksums and its layers' headers.
pub fn tiles_offset(layers: usize, tiles: usize) -> usize {
    (HEADER + 4 * tiles + HEADER * layers).next_multiple_of(32)
}

pub(super) fn coding_field(element: Element, coding: Coding, has_rope: bool) -> Result<u32> {
    check_range("the size of an element to pack", element.bytes(), 1, FLAG as usize - 1)?;
    let code = if element.code() == 0 { FLAG | element.bytes() as u32 } else { element.code() };
    Ok(code | (coding as u32 | if has_rope { FLAG } else { 0 }) << 8)
}

fn read_coding_field(field: u32) -> Option<(Element, Coding, bool)> {
    let (code, coding) = (field & 0xff, field >> 8 & 0xff);
    let other = (code > FLAG).then_some(Element::Integer((code & !FLAG) as u8));
    let element = FLOATS.into_iter().find(|element| element.code() == code).or(other)?;
    Some((element, *Coding::ALL.get((coding & !FLAG) as usize)?, coding & FLAG != 0))
}

fn header_at(bytes: &[u8], offset: usize) -> [u32; 4] {
    bytemuck::pod_read_unaligned(&bytes[offset..offset + HEADER])
}

fn check_length(whose: &str, bytes: &[u8], least: usize) -> Result<()> {
    let (what, found) = (format!("the length of {whose}"), format!("{} bytes", bytes.len()));
    let expected = format!("at least {least}, so it was cut short");
    if bytes.len() < least { Err(Error::BadBlock { what, found, expected }) } else { Ok(()) }
}

/// Fails with the first word of a header that is not as expected. Word 0 is `first`.
fn check_header(whose: &str, first: Field, found: [u32; 4], expected: [u32; 4]) -> Result<()> {
    let wrong = (0..4).find(|&at| found[at] != expected[at]);
    wrong.map_or(Ok(()), |at| {
        Err(wrong_field(whose, Field::ALL[first as usize + at], found[at], expected[at]))
    })
}

impl Format {
    /// That of the block in `bytes`, which has all its tiles.
    pub fn read(whose: &str, bytes: &[u8]) -> Result<Self> {
        let format = Self::read_headers(whose, bytes)?;
        check_length(whose, bytes, format.length).map(|()| format)
    }

    /// A block's bytes up to its tiles, with zeros for the checksums.
    pub fn headers(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.tiles_offset];
        let layers = self.layers().map(|layer| (layer.header_offset, layer.header));
        for (offset, header) in layers.chain([(0, self.header)]) {
            bytes[offset..][..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        }
        bytes
    }

    /// That of the block that starts with `bytes`.
    pub fn read_headers(whose: &str, bytes: &[u8]) -> Result<Self> {
        check_length(whose, bytes, HEADER)?;
        let header @ [_, encoding, layers, tiles] = header_at(bytes, 0);
        let codec = Codec::ALL.into_iter().find(|codec| codec.number() == encoding >> 8);
        let codec = codec.unwrap_or(Codec::Lossless);
        check_header(
            whose,
            Field::Magic,
            header,
            [MAGIC, VERSION | codec.number() << 8, layers, tiles],
        )?;
        let end = tiles_offset(layers as usize, tiles as usize);
        check_length(whose, bytes, end)?;

        let (mut shapes, mut codings) = (Shapes::new(), Vec::new());
        for offset in (end - HEADER * layers as usize..end).step_by(HEADER) {
            let [tokens, keys, values, fields] = header_at(bytes, offset);
            let (mut halves, mut own) = (Vec::new(), Vec::new());
            for (kv, extents) in
                [keys, values].into_iter().enumerate().take(1 + usize::from(values != 0))
            {
                let known = read_coding_field(fields >> (16 * kv))
                    .filter(|field| field.1.suits(codec, field.0));
                let (element, coding, has_rope) = known.ok_or_else(|| Error::BadBlock {
                    what: format!("a type and coding in {whose}"),
                    found: describe_coding(fields >> (16 * kv)),
                    expected: format!("one that {codec} has"),
                })?;
                halves.push(Half {
                    heads: extents as usize & 0xffff,
                    dim: extents as usize >> 16,
                    element,
                });
                own.push((coding, has_rope));
            }
            if tokens as usize >> 16 >= shapes.len() {
                shapes.push(Vec::new());
            }
            shapes
                .last_mut()
                .expect("it was pushed")
                .push(LayerShape { tokens: tokens as usize & 0xffff, halves });
            codings.push(own);
        }
        let format = Self::new(codec, &shapes, &codings)?;
        check_length(whose, bytes, format.tiles_offset)?;
        format.check_headers(whose, bytes).map(|()| format)
    }

    /// `bytes` are those of a block, at least up to its tiles.
    pub fn check_headers(&self, whose: &str, bytes: &[u8]) -> Result<()> {
        check_header(whose, Field::Magic, header_at(bytes, 0), self.header)?;
        self.layers().try_for_each(|layer| {
            check_header(whose, Field::Tokens, header_at(bytes, layer.header_offset), layer.header)
        })
    }

    /// Fails unless the blocks of `whose`, which have this format, can be those of `expected`.
    pub fn check_is(&self, whose: &str, expected: &Self) -> Result<()> {
        // The count of tiles follows from the layers' headers, so it is never the one to blame.
        let [magic, encoding, layers, _] = self.header;
        let tiles = expected.header[Field::Tiles as usize];
        check_header(whose, Field::Magic, [magic, encoding, layers, tiles], expected.header)?;
        let mut layers = self.layers().zip(expected.layers());
        layers.try_for_each(|(own, other)| {
            check_header(whose, Field::Tokens, own.header, other.header)
        })
    }
}

fn describe_coding(field: u32) -> String {
    let Some((element, coding, has_rope)) = read_coding_field(field) else {
        return format!("unknown ({:#06x})", field & 0xffff);
    };
    let how =
        ["kept exact", "coded losslessly", "rounded as keys", "rounded as values"][coding as usize];
    format!("{element} {how}{}", if has_rope { " but for its RoPE part" } else { "" })
}

pub fn wrong_field(whose: &str, field: Field, found: u32, expected: u32) -> Error {
    let describe = |value: u32| {
        let (low, high, differences) = (value & 0xffff, value >> 16, found ^ expected);
        match field {
            Field::Magic if value == 0 => ("signature", "zeros, as if it was never written".into()),
            Field::Magic => ("signature", format!("\"{}\"", value.to_le_bytes().escape_ascii())),
            Field::Encoding if differences & 0xff != 0 => ("version", (value & 0xff).to_string()),
            Field::Encoding => {
                let known = Codec::ALL.into_iter().find(|codec| codec.number() == value >> 8);
                (
                    "codec",
                    known.map_or(format!("unknown ({})", value >> 8), |codec| codec.to_string()),
                )
            }
            Field::Layers => ("number of layers", value.to_string()),
            Field::Tiles => ("number of tiles", value.to_string()),
            Field::Tokens if differences & 0xffff != 0 => ("number of tokens", low.to_string()),
            Field::Tokens => ("joined pool of a layer", format!("number {high}")),
            Field::Keys => ("shape of the keys", format!("{low} heads of {high}")),
            Field::Values => ("shape of the values", format!("{low} heads of {high}")),
            Field::Codings if differences & 0xffff != 0 => {
                ("type of the keys", describe_coding(low))
            }
            Field::Codings => ("type of the values", describe_coding(high)),
            Field::Checksum => ("checksum of a tile", format!("{value:#010x}")),
            Field::Overflow | Field::Room => ("overflow of a tile", "missing".into()),
        }
    };
    let ((name, value), (_, right)) = (describe(found), describe(expected));
    let expected = match field {
        Field::Room => return Error::DoesNotFit { block: found as usize },
        Field::Overflow => {
            format!("in the spill area; block {found} did not fit, or is another pool's")
        }
        Field::Checksum => format!("{right}, so the block is damaged or was cut short"),
        Field::Tiles => format!("{right}, so the block has another shape"),
        Field::Encoding if found & 0xff == 1 => {
            format!("{right}; `load` opens a file with a block of version 1")
        }
        _ => right,
    };
    Error::BadBlock { what: format!("the {name} in {whose}"), found: value, expected }
}
