//! Decides how a codec treats each layer's K and V, and what must stay exact.

use kvferry_kernels::packing::takes;

use super::{Format, Half, LayerShape, MAX_EXTENT, Part, Shapes};
use crate::error::check_range;
use crate::{Codec, Element, Error, Result};

/// MLA's RoPE part is at most this many channels, at the end of its latent.
pub const ROPE_CHANNELS: usize = 64;
/// An indexer's keys are no wider than this, and MLA's latent with its RoPE part is.
const MAX_INDEXER_DIM: usize = 256;
/// Rows that are shorter than any head are scales.
const MIN_HEAD_DIM: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Exact,
    Lossless,
    /// Rounded, with levels for each channel.
    Keys,
    /// Rounded, after a rotation.
    Values,
}

impl Coding {
    pub const ALL: [Self; 4] = [Self::Exact, Self::Lossless, Self::Keys, Self::Values];

    pub fn is_lossy(self) -> bool {
        matches!(self, Self::Keys | Self::Values)
    }

    pub fn suits(self, codec: Codec, element: Element) -> bool {
        self == Self::Exact
            || takes(codec.number(), element.code())
                && self.is_lossy() == (codec != Codec::Lossless)
    }
}

/// MLA's latent, with its RoPE part, as the one array of a layer.
fn is_latent(layer: &LayerShape) -> bool {
    matches!(layer.halves[..], [Half { heads: 1, dim, .. }] if dim > MAX_INDEXER_DIM)
}

/// The same as two arrays, as transformers keeps it: the latent as keys, and the RoPE part as values.
fn is_split_latent(layer: &LayerShape) -> bool {
    matches!(layer.halves[..], [keys, values] if keys.heads == 1 && values.dim <= ROPE_CHANNELS && keys.dim >= 4 * values.dim)
}

/// The coding, and whether the RoPE channels stay exact. If the pool `has_attention` in a form that
/// can be told, its other arrays are states, indexers or scales.
fn lossy(codec: Codec, layer: &LayerShape, kv: usize, has_attention: bool) -> (Coding, bool) {
    let coding = match (layer.halves.len(), kv) {
        _ if layer.halves[kv].dim < MIN_HEAD_DIM => Coding::Exact,
        // It is normalised, and so has no offsets that 7 bits would not cover.
        _ if is_latent(layer) && codec == Codec::Int8 => Coding::Values,
        (1, _) if has_attention && !is_latent(layer) => Coding::Exact,
        (_, 0) => Coding::Keys,
        _ if is_split_latent(layer) => Coding::Exact,
        _ => Coding::Values,
    };
    (coding, is_latent(layer))
}

impl Format {
    /// The format that only adds checksums.
    pub fn exact(shapes: &Shapes) -> Result<Self> {
        let of_layer = |layer: &LayerShape| vec![(Coding::Exact, false); layer.halves.len()];
        Self::new(Codec::Lossless, shapes, &Vec::from_iter(shapes.iter().flatten().map(of_layer)))
    }

    /// The format in which `codec` packs those layers, but for `exact_layers`.
    pub fn choose(codec: Codec, shapes: &Shapes, exact_layers: &[usize]) -> Result<Self> {
        check_takes_some(codec, shapes)?;
        let count = shapes.iter().map(Vec::len).max().unwrap_or(0);
        for &layer in exact_layers {
            check_range("a layer to keep exact", layer, 0, count - 1)?;
        }
        let has_attention =
            shapes.iter().flatten().any(|layer| layer.halves.len() == 2 || is_latent(layer));
        let of_half = |number: usize, layer: &LayerShape, kv: usize| {
            let Half { dim, element, .. } = layer.halves[kv];
            let (coding, has_rope) = match codec {
                Codec::Lossless => (Coding::Lossless, false),
                _ if exact_layers.contains(&number) => (Coding::Exact, false),
                _ => lossy(codec, layer, kv, has_attention),
            };
            // Tiles that are mostly empty would grow. What is too large is refused with the layer.
            let coded = 0..dim.min(MAX_EXTENT) - usize::from(has_rope) * ROPE_CHANNELS;
            let bytes = |coding| Part::new(codec, layer, kv, coded.clone(), coding).head_bytes;
            match coding.suits(codec, element) && bytes(coding) < bytes(Coding::Exact) {
                true => (coding, has_rope),
                false => (Coding::Exact, false),
            }
        };
        let layers = shapes.iter().flat_map(|layers| layers.iter().enumerate());
        let of_layer = |(number, layer): (_, &LayerShape)| {
            (0..layer.halves.len()).map(|kv| of_half(number, layer, kv)).collect()
        };
        Self::new(codec, shapes, &Vec::from_iter(layers.map(of_layer)))
    }
}

/// A codec that could shrink nothing was chosen by mistake.
fn check_takes_some(codec: Codec, shapes: &Shapes) -> Result<()> {
    let types = || shapes.iter().flatten().flat_map(|layer| &layer.halves).map(|half| half.element);
    if types().any(|element| takes(codec.number(), element.code())) {
        return Ok(());
    }
    let found = types().find(|element| matches!(element, Element::Fp8(_))).or(types().next());
    let expected = match (codec, found) {
        (Codec::Int8, Some(Element::Fp8(_))) => {
            "bf16 or f16, since int8 would not shrink FP8; lossless and int4 do"
        }
        (Codec::Int8, _) => "bf16 or f16",
        _ => "bf16, f16 or FP8",
    };
    let found = found.map_or("nothing".into(), |element| element.to_string());
    Err(Error::wrong_type(format_args!("the pool to pack as {codec}"), found, expected))
}
