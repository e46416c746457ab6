//! What no codec may change, or can shrink: a head's bytes in order, in tiles of 2 KiB.

use core::array::from_fn;

use super::MAX_TILE_BYTES;
use super::global::Global;
use super::locate::{Packing, Tile};
use super::plain::shifted;
use super::stored::{Planes, offset};
use crate::common::simt::{each, rolled};

impl Packing {
    /// The address of a tile's byte in the plain pool, and whether the head has it.
    #[inline(always)]
    fn byte(&self, tile: &Tile, offset: u32) -> (u64, bool) {
        let offset = tile.row * MAX_TILE_BYTES + offset;
        let (token, rest) = self.row_bytes.div_rem(offset);
        let (channel, byte) = self.element_bytes.div_rem(rest);
        let address = (tile.plain)
            .wrapping_add(self.plain_strides[2].wrapping_mul(token.into()))
            .wrapping_add(self.plain_strides[3].wrapping_mul(channel.into()))
            .wrapping_add(byte.into());
        (address, offset < self.head_bytes())
    }

    /// With the zeros that pad it.
    #[inline(always)]
    pub(super) fn exact_bytes(&self, tile: &Tile) -> u32 {
        (((self.head_bytes() + 15) & !15) - tile.row * MAX_TILE_BYTES).min(MAX_TILE_BYTES)
    }

    #[inline(always)]
    pub(super) fn read_exact(&self, memory: &mut impl Global, tile: &Tile) -> Planes {
        each(|_, lane| {
            if self.has_vectors != 0 {
                return from_fn(|plane| {
                    let (address, exists) = self.byte(tile, offset(lane, plane));
                    memory.read_vector(address, exists)
                });
            }
            let mut planes = [[0; 4]; 4];
            rolled(16, |next| {
                let first = offset(lane, next as usize / 4) + next % 4 * 4;
                let word = (0..4).fold(0, |word, at| {
                    let (address, exists) = self.byte(tile, first + at);
                    word | memory.read::<8>(address, exists) << (8 * at)
                });
                planes = shifted(planes, word);
            });
            planes
        })
    }

    #[inline(always)]
    pub(super) fn write_exact(&self, memory: &mut impl Global, tile: &Tile, planes: &Planes) {
        each(|own, lane| {
            let mut planes = planes[own];
            if self.has_vectors != 0 {
                return (0..4).for_each(|plane| {
                    let (address, exists) = self.byte(tile, offset(lane, plane));
                    memory.write_vector(address, planes[plane], exists);
                });
            }
            rolled(16, |next| {
                for at in 0..4 {
                    let (address, exists) =
                        self.byte(tile, offset(lane, next as usize / 4) + next % 4 * 4 + at);
                    memory.write::<8>(address, planes[0][0] >> (8 * at), exists);
                }
                planes = shifted(planes, 0);
            });
        });
    }
}
