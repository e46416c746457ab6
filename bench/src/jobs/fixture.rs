//! Two caches that hold one request's tokens in scattered blocks.

use std::ops::Range;

use kvferry::validate::{Place, PoolSpecimen, Trial, scattered_ids};
use kvferry::{Device, Layout, Pool, Result, Shape, Transfer, transfer, transfer_tokens};

/// Llama 3.1 70B in bf16, as one of four tensor-parallel ranks holds it.
pub const LLAMA_70B_TP4: Shape =
    Shape { blocks: 0, layers: 80, kv: 2, tokens: 16, heads: 2, dim: 128, element_bytes: 2 };

/// A cache, but for its number of blocks.
#[derive(Clone, Copy)]
pub struct Cache {
    pub place: Place,
    pub shape: Shape,
    pub order: &'static str,
}

pub struct Fixture {
    sides: [PoolSpecimen; 2],
    shapes: [Shape; 2],
    blocks: [Vec<usize>; 2],
    tokens: usize,
}

impl Fixture {
    /// `tokens` is a whole number of blocks on both sides.
    pub fn new(device: &Device, caches: [Cache; 2], tokens: usize) -> Result<Self> {
        let used = caches.map(|cache| tokens / cache.shape.tokens);
        let shapes =
            [0, 1].map(|side| Shape { blocks: used[side] + used[side] / 8, ..caches[side].shape });
        let side = |side: usize| {
            PoolSpecimen::new(
                device,
                caches[side].place,
                Layout::new(shapes[side], caches[side].order)?,
            )
        };
        let blocks = [0, 1].map(|side| scattered_ids(used[side], shapes[side].blocks, side as u64));
        Ok(Self { sides: [side(0)?, side(1)?], shapes, blocks, tokens })
    }

    /// The move of the whole request out of side `from`.
    pub fn direction(&self, from: usize) -> Result<Direction<'_>> {
        let (order, heads) = ([from, 1 - from], self.shapes[0].heads.min(self.shapes[1].heads));
        let slots = order.map(|side| {
            let size = self.shapes[side].tokens;
            (0..self.tokens)
                .map(|token| self.blocks[side][token / size] * size + token % size)
                .collect::<Vec<_>>()
        });
        let heads = order.map(|side| self.shapes[side].heads - heads..self.shapes[side].heads);
        let [src, dst] = order.map(|side| &self.sides[side]);
        let (layers, pairs) =
            (0..self.shapes[0].layers, slots[0].iter().copied().zip(slots[1].iter().copied()));
        let pieces = src.pieces(dst, pairs, [layers.clone(), layers], heads.clone());
        src.specimen().reset()?;
        let changes_block_size = self.shapes[0].tokens != self.shapes[1].tokens;
        Ok(Direction {
            trial: Trial::new(src.specimen(), dst.specimen(), pieces),
            pools: [src.pool()?, dst.pool()?],
            ids: if changes_block_size {
                slots
            } else {
                order.map(|side| self.blocks[side].clone())
            },
            heads,
            changes_block_size,
        })
    }
}

pub struct Direction<'a> {
    pub trial: Trial<'a>,
    pools: [Pool<'a>; 2],
    ids: [Vec<usize>; 2],
    heads: [Range<usize>; 2],
    changes_block_size: bool,
}

impl<'a> Direction<'a> {
    pub fn transfer(&self) -> Transfer<'a> {
        let ([src, dst], [from, to]) = (&self.pools, &self.ids);
        let transfer = if self.changes_block_size {
            transfer_tokens(src, dst, from, to)
        } else {
            transfer(src, dst, from, to)
        };
        transfer.src_heads(self.heads[0].clone()).dst_heads(self.heads[1].clone())
    }
}
