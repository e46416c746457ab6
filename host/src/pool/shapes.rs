//! A pool's shape and type, layer by layer, as a packed block and a file describe them.

use crate::error::{check_equal, check_range};
use crate::types::packed::{Half, LayerShape, MAX_EXTENT, Shapes};
use crate::{Axis, Element, Error, Pool, Result, Shape};

/// Codecs work on this many tokens together.
pub const TILE_TOKENS: usize = kvferry_kernels::packing::TILE_TOKENS as usize;

impl Pool<'_> {
    pub(crate) fn layer_shapes(&self) -> Result<Shapes> {
        if let Some(packed) = &self.inner.packed {
            return Ok(packed.format.shapes());
        }
        let mut shapes = Shapes::new();
        for (member, shape) in self.inner.members.iter().enumerate() {
            check_range("the number of layers to pack or save", shape.layers, 1, MAX_EXTENT)?;
            check_range("the extent of kv to pack or save", shape.kv, 1, 2)?;
            check_range(
                "the size of an element to pack or save",
                shape.element_bytes,
                1,
                u8::MAX.into(),
            )?;
            let none = Half { heads: 0, dim: 0, element: Element::Integer(0) };
            let mut layers = vec![
                LayerShape { tokens: shape.tokens, halves: vec![none; shape.kv] };
                shape.layers
            ];
            for own in self.inner.components.iter().filter(|each| each.member == member) {
                let Shape { heads, dim, element_bytes, .. } = own.whole;
                let element = own.element.unwrap_or(Element::Integer(element_bytes as u8));
                for layer in &mut layers[own.range(Axis::Layer)] {
                    layer.halves[own.range(Axis::Kv)].fill(Half { heads, dim, element });
                }
            }
            shapes.push(layers);
        }
        Ok(shapes)
    }
}

/// The shape of one layer's K or V.
pub fn of_half(blocks: usize, tokens: usize, Half { heads, dim, element }: Half) -> Shape {
    Shape { blocks, layers: 1, kv: 1, tokens, heads, dim, element_bytes: element.bytes() }
}

/// The shape of a pool of these layers, with the largest of each extent.
pub fn widest_of(layers: &[LayerShape], blocks: usize) -> Shape {
    let halves = layers
        .iter()
        .flat_map(|layer| layer.halves.iter().map(|&half| of_half(blocks, layer.tokens, half)));
    let widest = halves.reduce(super::widest).expect("a packed block has a layer");
    Shape { layers: layers.len(), kv: layers[0].halves.len(), ..widest }
}

pub fn with_tokens(mut shapes: Shapes, tokens: usize) -> Shapes {
    shapes.iter_mut().flatten().for_each(|layer| layer.tokens = tokens);
    shapes
}

/// Fails unless tokens can move from layers like `found` to a pool of those `expected`.
pub fn check_same_cache(found: &Shapes, expected: &Shapes) -> Result<()> {
    check_equal("its number of joined pools", found.len(), expected.len())?;
    for (member, (found, expected)) in found.iter().zip(expected).enumerate() {
        let place = if member == 0 { String::new() } else { format!(" in joined pool {member}") };
        check_equal(format_args!("its number of layers{place}"), found.len(), expected.len())?;
        for (layer, (found, expected)) in found.iter().zip(expected).enumerate() {
            let agree = |(a, b): (&Half, &Half)| {
                // As in a transfer, integers and bytes of no known type can carry any bits.
                let is_raw = [a, b].iter().any(|half| matches!(half.element, Element::Integer(_)));
                (a.heads, a.dim, a.element.bytes()) == (b.heads, b.dim, b.element.bytes())
                    && (is_raw || a == b)
            };
            if found.halves.len() != expected.halves.len()
                || !found.halves.iter().zip(&expected.halves).all(agree)
            {
                let expected = format_args!("{expected}, as the pool's is");
                return Err(Error::invalid(&format!("its layer {layer}{place}"), found, expected));
            }
        }
    }
    Ok(())
}
