//! Caches in ordinary memory, on their way to or from a file.

use std::sync::Arc;

use crate::pool::shapes;
use crate::types::packed::{Format, Shapes};
use crate::{Axis, Device, Error, Layout, Memory, PackedLayout, Pool, Result};

/// Bytes on a multiple of 16, as a GPU needs those of a packed pool.
pub struct Bytes {
    vectors: Vec<u128>,
    len: usize,
}

impl Bytes {
    fn zeroed(count: usize, bytes_each: usize) -> Result<Self> {
        Error::check_memory("blocks or tokens", count, bytes_each)?;
        let len = count * bytes_each;
        Ok(Self { vectors: vec![0; len.div_ceil(16)], len })
    }

    pub fn get(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.vectors)[..self.len]
    }

    pub fn get_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.vectors)[..self.len]
    }
}

pub struct PlainCache {
    pub shapes: Shapes,
    blocks: usize,
    /// Each layer's K and then any V, as `block token head dim`.
    pub halves: Vec<Bytes>,
}

impl PlainCache {
    pub fn zeroed(shapes: Shapes, blocks: usize) -> Result<Self> {
        let each = shapes.iter().flatten().flat_map(|layer| {
            layer.halves.iter().map(|half| {
                let extents = [layer.tokens, half.heads, half.dim];
                Bytes::zeroed(
                    blocks,
                    extents.into_iter().fold(half.element.bytes(), usize::saturating_mul),
                )
            })
        });
        Ok(Self { halves: each.collect::<Result<_>>()?, shapes, blocks })
    }

    pub fn pool(&mut self) -> Result<Pool<'_>> {
        let (mut memories, mut members) = (self.halves.iter_mut().map(Bytes::get_mut), Vec::new());
        for own in &self.shapes {
            let mut layers = Vec::new();
            for layer in own {
                let halves = layer.halves.iter().zip(&mut memories).map(|(&half, bytes)| {
                    let layout = Layout::new(
                        shapes::of_half(self.blocks, layer.tokens, half),
                        "block token head dim",
                    )?;
                    Pool::new(&Device::cpu(), layout, [Memory::new_mut(bytes)])?
                        .with_element(half.element)
                });
                layers.push(Pool::concat(Axis::Kv, &halves.collect::<Result<Vec<_>>>()?)?);
            }
            members.push(Pool::concat(Axis::Layer, &layers)?);
        }
        Pool::join(&members)
    }
}

pub struct PackedCache {
    pub format: Arc<Format>,
    pub blocks: Bytes,
}

impl PackedCache {
    pub fn zeroed(format: Arc<Format>, blocks: usize) -> Result<Self> {
        Ok(Self { blocks: Bytes::zeroed(blocks, format.block_bytes())?, format })
    }

    pub fn pool(&mut self) -> Result<Pool<'_>> {
        let layout = PackedLayout::in_format(Device::cpu(), self.format.clone());
        layout.pool(self.blocks.len / layout.block_bytes(), Memory::new_mut(self.blocks.get_mut()))
    }
}
