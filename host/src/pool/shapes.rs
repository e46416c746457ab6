//! A pool's shape and type, layer by layer, as a packed block and a file describe them.

use crate::error::check_range;
use crate::types::packed::{Half, LayerShape, MAX_EXTENT, Shapes};
use crate::{Axis, Element, Pool, Result, Shape};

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
