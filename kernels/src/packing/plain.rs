//! A tile's elements in the plain pool, and as f32s.

use core::array::from_fn;

use super::global::{Global, Vector};
use super::locate::{Packing, Tile};
use super::{TILE_CHANNELS, TILE_TOKENS, element_bytes};
use crate::common::element::{BF16, E4M3, E5M2, F16};
use crate::common::simt::{PerLane, any, each, permute, rolled};
use crate::elementwise::floats::{pack, pack_fp8, unpack_pair, widen_e4m3};

/// A lane's part of a tile: 8 channels of each of 4 tokens. FP8 fills half of each vector.
pub type Rows = [Vector; 4];
pub type Floats = [[f32; 8]; 4];

/// The bits in which the lanes that share tokens differ, and those of the lanes that share channels.
pub const ALONG_TOKEN: u32 = 0b00111;
pub const ALONG_CHANNEL: u32 = 0b11000;

impl Packing {
    /// How many of a lane's channels the pool has, or more.
    #[inline(always)]
    pub(super) fn channels(&self, tile: &Tile, lane: u32) -> u32 {
        self.dim.saturating_sub(tile.column * TILE_CHANNELS + lane % 8 * 8)
    }

    /// The address of a lane's element, and whether the pool has it.
    #[inline(always)]
    fn element(&self, tile: &Tile, lane: u32, row: u32, at: u32) -> (u64, bool) {
        let first_token = tile.row * TILE_TOKENS + lane / 8 * 4;
        let channel = tile.column * TILE_CHANNELS + lane % 8 * 8 + at;
        let address = (tile.plain)
            .wrapping_add(self.plain_strides[2].wrapping_mul(first_token.into()))
            .wrapping_add(self.plain_strides[3].wrapping_mul(channel.into()))
            .wrapping_add(self.plain_strides[2].wrapping_mul(row.into()));
        (address, (first_token + row < self.tokens) & (channel < self.dim))
    }

    /// Whether the tile is whole and in vectors, as nearly all are.
    #[inline(always)]
    fn is_whole(&self, tile: &Tile) -> bool {
        let has_tokens = (tile.row + 1) * TILE_TOKENS <= self.tokens;
        has_tokens & ((tile.column + 1) * TILE_CHANNELS <= self.dim) & (self.has_vectors != 0)
    }

    /// Where a lane's rows of such a tile start.
    #[inline(always)]
    fn rows<const TYPE: u32>(&self, tile: &Tile, lane: u32) -> [u64; 4] {
        let (channel, step) = (tile.column * TILE_CHANNELS + lane % 8 * 8, self.plain_strides[2]);
        let first = (tile.plain)
            .wrapping_add((channel * element_bytes(TYPE)).into())
            .wrapping_add(step.wrapping_mul((tile.row * TILE_TOKENS + lane / 8 * 4).into()));
        from_fn(|row| (0..row).fold(first, |address, _| address.wrapping_add(step)))
    }

    /// What lies past the pool's tokens and channels reads as zeros.
    #[inline(always)]
    pub(super) fn read_plain<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tile: &Tile,
    ) -> PerLane<Rows> {
        if self.is_whole(tile) {
            return each(|_, lane| {
                self.rows::<TYPE>(tile, lane).map(|row| read_row::<TYPE>(memory, row, true))
            });
        }
        each(|_, lane| {
            if self.has_vectors != 0 {
                return from_fn(|row| {
                    let (address, exists) = self.element(tile, lane, row as u32, 0);
                    read_row::<TYPE>(memory, address, exists)
                });
            }
            // A real loop, which shifts each word in, takes no more registers than vectors do.
            let mut rows = [[0; 4]; 4];
            rolled(16, |next| {
                let (row, first) = (next / 4, next % 4 * 4 / element_bytes(TYPE));
                let word = (0..4 / element_bytes(TYPE)).fold(0, |word, at| {
                    let (address, exists) = self.element(tile, lane, row, first + at);
                    word | match element_bytes(TYPE) {
                        2 => memory.read::<16>(address, exists) << (16 * at),
                        _ => memory.read::<8>(address, exists & (first < 8)) << (8 * at),
                    }
                });
                rows = shifted(rows, word);
            });
            rows
        })
    }

    #[inline(always)]
    pub(super) fn write_plain<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tile: &Tile,
        rows: &PerLane<Rows>,
    ) {
        if self.is_whole(tile) {
            each(|own, lane| {
                let places = self.rows::<TYPE>(tile, lane);
                (0..4).for_each(|row| write_row::<TYPE>(memory, places[row], rows[own][row], true));
            });
            return;
        }
        each(|own, lane| {
            if self.has_vectors != 0 {
                for row in 0..4 {
                    let vector = rows[own][row as usize];
                    let (address, exists) = self.element(tile, lane, row, 0);
                    write_row::<TYPE>(memory, address, vector, exists);
                }
                return;
            }
            let mut rows = rows[own];
            rolled(16, |next| {
                let (row, first) = (next / 4, next % 4 * 4 / element_bytes(TYPE));
                for at in 0..4 / element_bytes(TYPE) {
                    let (address, exists) = self.element(tile, lane, row, first + at);
                    match element_bytes(TYPE) {
                        2 => memory.write::<16>(address, rows[0][0] >> (16 * at), exists),
                        _ => {
                            memory.write::<8>(address, rows[0][0] >> (8 * at), exists & (first < 8))
                        }
                    }
                }
                rows = shifted(rows, 0);
            });
        });
    }
}

#[inline(always)]
fn read_row<const TYPE: u32>(memory: &mut impl Global, address: u64, exists: bool) -> Vector {
    if element_bytes(TYPE) == 2 {
        return memory.read_vector(address, exists);
    }
    let [low, high] = memory.read_pair(address, exists);
    [low, high, 0, 0]
}

#[inline(always)]
fn write_row<const TYPE: u32>(memory: &mut impl Global, address: u64, row: Vector, exists: bool) {
    match element_bytes(TYPE) {
        2 => memory.write_vector(address, row, exists),
        _ => memory.write_pair(address, [row[0], row[1]], exists),
    }
}

/// In pairs of bf16 if that is their type, and else of f16, which holds any FP8 exactly.
#[inline(always)]
pub fn as_pairs<const TYPE: u32>(rows: &Rows) -> Rows {
    let widen = |bytes| match TYPE {
        E4M3 => widen_e4m3(bytes),
        _ => [permute::<0x1404>(bytes, 0), permute::<0x3424>(bytes, 0)],
    };
    match TYPE {
        F16 | BF16 => *rows,
        _ => from_fn(|row| {
            let [[a, b], [c, d]] = [widen(rows[row][0]), widen(rows[row][1])];
            [a, b, c, d]
        }),
    }
}

#[inline(always)]
pub fn widen_pair<const TYPE: u32>(pair: u32) -> [f32; 2] {
    if TYPE == BF16 { unpack_pair::<true>(pair) } else { unpack_pair::<false>(pair) }
}

/// `pairs` are those that [`as_pairs`] gives.
#[inline(always)]
pub fn widen<const TYPE: u32>(pairs: &Rows) -> Floats {
    from_fn(|row| {
        let wide = pairs[row].map(widen_pair::<TYPE>);
        from_fn(|at| wide[at / 2][at % 2])
    })
}

/// Rounds to the type, and keeps all but NaN finite. No magnitude is over its lane's `most`.
#[inline(always)]
pub fn narrow<const TYPE: u32>(mut values: PerLane<Floats>, most: PerLane<f32>) -> PerLane<Rows> {
    let largest = if TYPE == BF16 { f32::from_bits(0x7f7f << 16) } else { 65504.0 };
    if element_bytes(TYPE) == 2 && any(each(|own, _| most[own] > largest)) {
        let clamp =
            |value: f32| if value.abs() > largest { largest.copysign(value) } else { value };
        values = each(|own, _| from_fn(|row| from_fn(|at| clamp(values[own][row][at]))));
    }
    each(|own, _| {
        from_fn(|row| {
            let row = &values[own][row];
            let fp8 = |at: usize| pack_fp8(TYPE == E5M2, row[at], row[at + 1]);
            from_fn(|at| match TYPE {
                BF16 => pack::<true>(row[2 * at], row[2 * at + 1]),
                F16 => pack::<false>(row[2 * at], row[2 * at + 1]),
                _ if at < 2 => permute::<0x5410>(fp8(4 * at), fp8(4 * at + 2)),
                _ => 0,
            })
        })
    })
}

/// Drops the first word and appends `last`. A loop that indexed them would put them on the stack.
#[inline(always)]
pub fn shifted(rows: Rows, last: u32) -> Rows {
    let word = |at: usize| if at == 16 { last } else { rows[at / 4 % 4][at % 4] };
    from_fn(|row| from_fn(|at| word(4 * row + at + 1)))
}
