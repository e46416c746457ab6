//! A file's tensors and metadata.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::format_1;
use super::host_cache::{PackedCache, PlainCache};
use crate::error::check_equal;
use crate::types::packed::{Format, Half, LayerShape, Shapes};
use crate::{Element, Error, Fp8, Result};

const VERSION_KEY: &str = "kvferry";
const VERSION: &str = "1";
const CHECKSUM_KEY: &str = "crc32";
const HALVES: [&str; 2] = ["keys", "values"];
const FLOATS: [(Element, Dtype); 5] = [
    (Element::F16, Dtype::F16),
    (Element::Bf16, Dtype::BF16),
    (Element::F32, Dtype::F32),
    (Element::Fp8(Fp8::E4M3), Dtype::F8_E4M3),
    (Element::Fp8(Fp8::E5M2), Dtype::F8_E5M2),
];

type Tensors<'a> = BTreeMap<String, TensorView<'a>>;
type Metadata = BTreeMap<String, String>;

pub enum Contents {
    Plain(PlainCache),
    Packed(PackedCache),
}

pub fn io_error(path: &Path, error: &std::io::Error) -> Error {
    Error::Io {
        path: path.display().to_string(),
        reason: error.to_string(),
        code: error.raw_os_error(),
    }
}

pub fn bad_file(path: &Path, reason: impl Display) -> Error {
    Error::BadFile { path: path.display().to_string(), reason: reason.to_string() }
}

fn name(member: usize, layer: usize, kv: usize) -> String {
    format!("{member}.{layer}.{}", HALVES[kv])
}

fn view(dtype: Dtype, shape: Vec<usize>, bytes: &[u8]) -> TensorView<'_> {
    TensorView::new(dtype, shape, bytes).expect("the bytes were made for the shape")
}

/// Of everything but itself.
fn checksum(metadata: &Metadata, tensors: &Tensors) -> String {
    let mut crc = crc32fast::Hasher::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != CHECKSUM_KEY) {
        crc.update(format!("{key}={value}\n").as_bytes());
    }
    for (name, tensor) in tensors {
        crc.update(format!("{name}={}{:?}\n", tensor.dtype(), tensor.shape()).as_bytes());
        crc.update(tensor.data());
    }
    format!("{:08x}", crc.finalize())
}

/// Such as "layers 0 to 79: keys of 8 x 128 in bf16 and values of 8 x 128 in bf16".
fn describe(shapes: &Shapes) -> String {
    let member = |layers: &Vec<LayerShape>| {
        let mut end = 0;
        let run = |run: &[LayerShape]| {
            end += run.len();
            format!("layers {} to {}: {}", end - run.len(), end - 1, run[0])
        };
        Vec::from_iter(layers.chunk_by(|a, b| a == b).map(run)).join(", ")
    };
    Vec::from_iter(shapes.iter().map(member)).join("; joined with ")
}

fn write(
    path: &Path,
    tensors: Tensors,
    shapes: &Shapes,
    tokens: usize,
    codec: impl Display,
) -> Result<()> {
    let entries = [
        (VERSION_KEY, VERSION.into()),
        ("tokens", tokens.to_string()),
        ("codec", codec.to_string()),
        ("cache", describe(shapes)),
    ];
    let mut metadata = Metadata::from(entries.map(|(key, value)| (key.into(), value)));
    metadata.insert(CHECKSUM_KEY.into(), checksum(&metadata, &tensors));
    safetensors::serialize_to_file(tensors, Some(HashMap::from_iter(metadata)), path).map_err(
        |error| match error {
            SafeTensorError::IoError(error) => io_error(path, &error),
            _ => io_error(path, &std::io::Error::other(error)),
        },
    )
}

pub fn write_plain(path: &Path, cache: &PlainCache, tokens: usize) -> Result<()> {
    let (mut tensors, mut bytes) = (Tensors::new(), cache.halves.iter());
    for (member, layers) in cache.shapes.iter().enumerate() {
        for (number, layer) in layers.iter().enumerate() {
            for (kv, (half, bytes)) in layer.halves.iter().zip(&mut bytes).enumerate() {
                let dtype = FLOATS
                    .iter()
                    .find(|(element, _)| *element == half.element)
                    .map(|&(_, dtype)| dtype);
                let mut shape = vec![tokens, half.heads, half.dim];
                shape.extend(dtype.is_none().then_some(half.element.bytes()));
                tensors.insert(
                    name(member, number, kv),
                    view(dtype.unwrap_or(Dtype::U8), shape, bytes.get()),
                );
            }
        }
    }
    write(path, tensors, &cache.shapes, tokens, "none")
}

pub fn write_packed(
    path: &Path,
    PackedCache { format, blocks }: &PackedCache,
    tokens: usize,
) -> Result<()> {
    let (mut tiles, mut overflows) = (Vec::new(), Vec::new());
    for block in blocks.get().chunks(format.block_bytes()) {
        tiles.extend_from_slice(&block[..format.length]);
        for (overflow, _) in format.overflows_of(block).into_iter().filter(|&(_, is_used)| is_used)
        {
            overflows.extend_from_slice(&block[overflow]);
        }
    }
    let tensors = Tensors::from([
        (
            "blocks".into(),
            view(Dtype::U8, vec![tiles.len() / format.length, format.length], &tiles),
        ),
        ("overflows".into(), view(Dtype::U8, vec![overflows.len()], &overflows)),
    ]);
    write(path, tensors, &format.shapes(), tokens, format.codec)
}

/// What the file holds, and its number of tokens.
pub fn read(path: &Path, bytes: &[u8]) -> Result<(Contents, usize)> {
    if let Some(start) = bytes.strip_prefix(b"KVFP") {
        return read_bare_block(start.first() == Some(&1), bytes);
    }
    let not_whole =
        |error| bad_file(path, format_args!("it is not a whole safetensors file ({error})"));
    let metadata = SafeTensors::read_metadata(bytes).map_err(not_whole)?.1.metadata().clone();
    let metadata = Metadata::from_iter(metadata.unwrap_or_default());
    let tensors = Tensors::from_iter(SafeTensors::deserialize(bytes).map_err(not_whole)?.tensors());
    let entry = |key: &str| metadata.get(key).map_or("missing", String::as_str);
    if entry(VERSION_KEY) != VERSION {
        return Err(Error::invalid("its version of kvferry's format", entry(VERSION_KEY), VERSION));
    }
    let expected = checksum(&metadata, &tensors);
    if entry(CHECKSUM_KEY) != expected {
        let expected = format_args!("{expected}, so it is damaged");
        return Err(Error::invalid("its checksum", entry(CHECKSUM_KEY), expected));
    }
    let tokens = entry("tokens")
        .parse()
        .map_err(|_| Error::invalid("its tokens", entry("tokens"), "a number"))?;
    let contents = match (tensors.get("blocks"), tensors.get("overflows")) {
        (Some(blocks), Some(overflows)) => {
            Contents::Packed(read_packed(blocks.data(), overflows.data(), tokens)?)
        }
        _ => Contents::Plain(read_plain(&tensors, tokens)?),
    };
    Ok((contents, tokens))
}

fn read_bare_block(is_format_1: bool, bytes: &[u8]) -> Result<(Contents, usize)> {
    let mut cache = match is_format_1 {
        true => format_1::read(bytes)?,
        false => {
            // It has no checksum of the whole, so it is unpacked before anything is written.
            let mut packed = PackedCache::zeroed(Arc::new(Format::read("the block", bytes)?), 1)?;
            let length = bytes.len().min(packed.format.full_length);
            packed.blocks.get_mut()[..length].copy_from_slice(&bytes[..length]);
            let mut plain = PlainCache::zeroed(packed.format.shapes(), 1)?;
            crate::permute(&packed.pool()?, &plain.pool()?).plan(&crate::Options::new())?.run()?;
            plain
        }
    };
    let tokens = cache.pool()?.shape().tokens;
    Ok((Contents::Plain(cache), tokens))
}

fn read_packed(tiles: &[u8], mut overflows: &[u8], tokens: usize) -> Result<PackedCache> {
    let format = Arc::new(Format::read("its first block", tiles)?);
    let count = tokens.div_ceil(format.members[0][0].shape.tokens);
    check_equal("the length of its blocks", tiles.len(), count.saturating_mul(format.length))?;
    for layer in format.layers() {
        check_equal(
            "the number of tokens in a layer",
            layer.shape.tokens,
            format.members[0][0].shape.tokens,
        )?;
    }
    let mut cache = PackedCache::zeroed(format.clone(), count)?;
    for (block, tiles) in
        cache.blocks.get_mut().chunks_mut(format.block_bytes()).zip(tiles.chunks(format.length))
    {
        block[..format.length].copy_from_slice(tiles);
        for (overflow, _) in format.overflows_of(tiles).into_iter().filter(|&(_, is_used)| is_used)
        {
            let own = overflows.split_off(..overflow.len());
            block[overflow].copy_from_slice(
                own.ok_or_else(|| Error::invalid("an overflow", "missing", "there"))?,
            );
        }
    }
    Ok(cache)
}

fn read_plain(tensors: &Tensors, tokens: usize) -> Result<PlainCache> {
    let (mut shapes, mut data) = (Shapes::new(), Vec::new());
    for member in (0..).take_while(|&member| tensors.contains_key(&name(member, 0, 0))) {
        let mut layers = Vec::new();
        for layer in (0..).take_while(|&layer| tensors.contains_key(&name(member, layer, 0))) {
            let own = (0..2).filter_map(|kv| tensors.get_key_value(&name(member, layer, kv)));
            data.extend(own.clone().map(|(_, tensor)| tensor.data()));
            let halves = own.map(|(name, tensor)| half_of(name, tensor, tokens));
            layers.push(LayerShape { tokens: 1, halves: halves.collect::<Result<_>>()? });
        }
        shapes.push(layers);
    }
    check_equal("its number of tensors", tensors.len(), data.len().max(1))?;
    let mut cache = PlainCache::zeroed(shapes, tokens)?;
    cache.halves.iter_mut().zip(data).for_each(|(own, data)| own.get_mut().copy_from_slice(data));
    Ok(cache)
}

fn half_of(name: &str, tensor: &TensorView, tokens: usize) -> Result<Half> {
    let float =
        FLOATS.iter().find(|(_, dtype)| *dtype == tensor.dtype()).map(|&(element, _)| element);
    match (tensor.shape(), float) {
        (&[count, heads, dim], Some(element)) if count == tokens => {
            Ok(Half { heads, dim, element })
        }
        (&[count, heads, dim, bytes @ 1..256], _)
            if count == tokens && tensor.dtype() == Dtype::U8 =>
        {
            Ok(Half { heads, dim, element: Element::Integer(bytes as u8) })
        }
        (shape, _) => {
            let expected = format_args!("{tokens} tokens of heads of floats, or of bytes");
            Err(Error::invalid(
                &format!("its tensor {name}"),
                format_args!("{}{shape:?}", tensor.dtype()),
                expected,
            ))
        }
    }
}
