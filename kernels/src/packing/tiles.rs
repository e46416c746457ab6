//! Finds a warp's tiles in both pools, and moves each through its codec.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::global::{Global, Vector};
use super::header::Field;
use super::{
    INT4, INT8, LOSSLESS, OVERFLOW_BYTES, TILE_CHANNELS, TILE_TOKENS, lossless, quantized,
    tile_bytes,
};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::element::BF16;
use crate::common::fault::Fault;
use crate::common::simt::{PerLane, any, each, reduce, shuffle};
use crate::common::table::Table;
use crate::movement::{Collisions, Tables};

/// A lane's part of a tile: 8 channels of each of 4 tokens.
pub type Rows = [Vector; 4];

/// Some heads of one layer's K or V. Offsets are from the start of a packed block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Section {
    /// Of its first element in block 0 of the plain pool. With `bases`, it is added to a base.
    pub plain: u64,
    pub first_base: u32,
    pub is_keys: u16,
    pub writes_header: u16,
    pub header_offset: u32,
    pub tiles_offset: u32,
    pub overflow_offset: u32,
    pub padding: u32,
    /// The second half of its layer's header.
    pub header: [u32; 4],
}

/// One launch, over sections of one shape. Arrays of two hold the source, then the destination.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Packing {
    pub ids: [Table; 2],
    pub sections: Table,
    /// Present if the plain pool's blocks are listed.
    pub bases: Table,
    /// Only the first launch looks for them.
    pub collisions: Collisions,
    /// Of a block, a head, a token and an element. They wrap.
    pub plain_strides: [u64; 4],
    /// Where a packed block's tiles are counted from, and its overflows.
    pub starts: [u64; 2],
    /// What a block's id adds to each of those, and what its position in the list of ids does.
    pub id_strides: [u64; 2],
    pub position_strides: [u64; 2],
    /// The first half of every header.
    pub header: [u32; 4],
    /// Tiles along the channels, along the tokens, and then heads and sections.
    pub extents: [Divisor; 4],
    pub id_bytes: [u32; 2],
    pub limits: [u32; 2],
    pub first_position: u32,
    pub tiles: u32,
    pub dim: u32,
    pub block_base_stride: u32,
    pub packed_side: u32,
    /// The destination to skip, if there is one.
    pub padding_id: i32,
    pub has_padding: u32,
    /// Whether 8 channels are always an aligned vector.
    pub has_vectors: u32,
}

/// Where a tile lies.
struct Tile {
    section: Section,
    position: u32,
    /// Within its section.
    number: u32,
    /// Of the head's first element.
    plain: u64,
    first_token: u32,
    first_channel: u32,
    header: u64,
    /// Of the tile, and of its overflow.
    packed: [u64; 2],
}

impl Packing {
    #[inline(always)]
    pub(super) fn codec(&self) -> u32 {
        self.header[Field::Encoding as usize] >> 8 & 0xff
    }

    #[inline(always)]
    pub(super) fn is_bf16(&self) -> bool {
        self.header[Field::Encoding as usize] >> 16 == BF16
    }

    #[inline(always)]
    fn report(&self, tables: &impl Tables, fault: Fault) {
        each(|_, lane| {
            if lane == 0 {
                tables.report(fault);
            }
        });
    }

    #[inline(always)]
    fn id(&self, tables: &impl Tables, side: usize, position: u32) -> i64 {
        let (table, is_wide) = (self.ids[side], self.id_bytes[side] == 8);
        let first = position << u32::from(is_wide);
        let (low, high) =
            (tables.read_u32_if(table, first, true), tables.read_u32_if(table, first + 1, is_wide));
        if is_wide { i64::from(high) << 32 | i64::from(low) } else { (low as i32).into() }
    }

    /// None if its pair of ids is skipped.
    #[inline(always)]
    fn locate<const CODEC: u32, const PACKED_SIDE: usize>(
        &self,
        tables: &impl Tables,
        index: u32,
    ) -> Option<Tile> {
        let [columns, rows, heads, sections] = self.extents;
        let (rest, column) = columns.div_rem(index);
        let (rest, row) = rows.div_rem(rest);
        let (rest, head) = heads.div_rem(rest);
        let (position, section) = sections.div_rem(rest);
        let position = self.first_position + position;
        let entry: [_; 3] =
            from_fn(|at| tables.read_u64_pair(self.sections, 3 * section + at as u32));
        let (section, ids) = (
            bytemuck::cast::<_, Section>(entry),
            [0, 1].map(|side| self.id(tables, side, position)),
        );

        // Ids on the device may change meanwhile, and the lanes must not part.
        let is_bad = [0, 1].map(|side| ids[side] as u64 >= self.limits[side].into());
        let is_padding = self.has_padding != 0 && ids[1] == self.padding_id.into();
        if any(each(|_, _| is_padding | is_bad[0] | is_bad[1])) {
            let (value, kind) = if is_bad[0] {
                (ids[0], Fault::SOURCE_ID)
            } else {
                (ids[1], Fault::DESTINATION_ID)
            };
            if !is_padding && (head | row | column) == 0 {
                self.report(tables, Fault { value, position, kind });
            }
            return None;
        }

        let (block, packed_id) = (ids[1 - PACKED_SIDE] as u32, ids[PACKED_SIDE] as u64);
        let base = section.first_base + block * self.block_base_stride;
        let plain = (tables.read_u64_if(self.bases, base, self.bases.is_present()))
            .wrapping_add(section.plain)
            .wrapping_add(self.plain_strides[0].wrapping_mul(block.into()))
            .wrapping_add(self.plain_strides[1].wrapping_mul(head.into()));
        let [tiles, overflows] = [0, 1].map(|at| {
            let skipped =
                packed_id * self.id_strides[at] + u64::from(position) * self.position_strides[at];
            self.starts[at].wrapping_add(skipped)
        });
        let number = (head * rows.get() + row) * columns.get() + column;
        let tile_offset = section.tiles_offset + number * tile_bytes(CODEC, section.is_keys != 0);
        let overflow_offset =
            section.overflow_offset.wrapping_add(number.wrapping_mul(OVERFLOW_BYTES));
        Some(Tile {
            position,
            number,
            plain,
            first_token: row * TILE_TOKENS,
            first_channel: column * TILE_CHANNELS,
            header: tiles.wrapping_add(section.header_offset.into()),
            packed: [
                tiles.wrapping_add(tile_offset.into()),
                overflows.wrapping_add(overflow_offset.into()),
            ],
            section,
        })
    }

    /// The address of a lane's element, and whether the pool has it.
    #[inline(always)]
    fn element(&self, tile: &Tile, lane: u32, row: usize, at: usize) -> (u64, bool) {
        let token = tile.first_token + lane / 8 * 4 + row as u32;
        let channel = tile.first_channel + lane % 8 * 8 + at as u32;
        let address = (tile.plain)
            .wrapping_add(self.plain_strides[2].wrapping_mul(token.into()))
            .wrapping_add(self.plain_strides[3].wrapping_mul(channel.into()));
        (address, (token < self.header[Field::Tokens as usize]) & (channel < self.dim))
    }

    /// What lies past the pool's tokens and channels reads as `absent`.
    #[inline(always)]
    fn read_plain(&self, memory: &mut impl Global, tile: &Tile, absent: u32) -> PerLane<Rows> {
        each(|_, lane| {
            if self.has_vectors != 0 {
                // All four loads are in flight before the first is used.
                let places: [_; 4] = from_fn(|row| self.element(tile, lane, row, 0));
                let rows = places.map(|(address, exists)| memory.read_vector(address, exists));
                let fill = |row: usize| if places[row].1 { 0 } else { absent * 0x1_0001 };
                return from_fn(|row| rows[row].map(|pair| pair | fill(row)));
            }
            // A real loop, which shifts each element in, takes no more registers than vectors do.
            let mut pairs = [0; 16];
            let mut next = 0;
            while next < rolled(16) {
                #[cfg(target_arch = "nvptx64")]
                crate::cuda::arithmetic::no_unroll();
                let [low, high] = [0, 1].map(|half| {
                    let (address, exists) = self.element(tile, lane, next / 4, next % 4 * 2 + half);
                    memory.read::<16>(address, exists) | if exists { 0 } else { absent }
                });
                pairs = from_fn(|at| if at == 15 { low | high << 16 } else { pairs[at + 1] });
                next += 1;
            }
            from_fn(|row| from_fn(|at| pairs[4 * row + at]))
        })
    }

    #[inline(always)]
    fn write_plain(&self, memory: &mut impl Global, tile: &Tile, rows: &PerLane<Rows>) {
        each(|own, lane| {
            if self.has_vectors != 0 {
                for (row, &vector) in rows[own].iter().enumerate() {
                    let (address, exists) = self.element(tile, lane, row, 0);
                    memory.write_vector(address, vector, exists);
                }
                return;
            }
            let mut pairs: [_; 16] = from_fn(|at| rows[own][at / 4][at % 4]);
            let mut next = 0;
            while next < rolled(16) {
                #[cfg(target_arch = "nvptx64")]
                crate::cuda::arithmetic::no_unroll();
                for half in 0..2 {
                    let (address, exists) = self.element(tile, lane, next / 4, next % 4 * 2 + half);
                    memory.write::<16>(address, pairs[0] >> (16 * half), exists);
                }
                pairs = from_fn(|at| pairs[(at + 1) % 16]);
                next += 1;
            }
        });
    }

    #[inline(always)]
    fn each_tile<const CODEC: u32, const PACKED_SIDE: usize>(
        &self,
        (mut index, warps): (u32, u32),
        tables: &impl Tables,
        mut work: impl FnMut(&Tile),
    ) {
        while index < self.tiles {
            if let Some(tile) = self.locate::<CODEC, PACKED_SIDE>(tables, index) {
                work(&tile);
            }
            index += warps;
        }
    }

    /// The share of the warp at `place`. Ahead of its tiles, this would make the codecs spill.
    #[inline(always)]
    pub fn find_collisions(&self, (warp, warps): (u32, u32), tables: &impl Tables) {
        each(|_, lane| {
            self.collisions.find(tables, (warp * WARP_LANES + lane, warps * WARP_LANES))
        });
    }

    /// Packs the tiles of the warp at `place` in the grid.
    #[inline(always)]
    pub fn pack<const CODEC: u32, const IS_BF16: bool>(
        &self,
        place: (u32, u32),
        memory: &mut impl Global,
        tables: &impl Tables,
    ) {
        self.each_tile::<CODEC, 1>(place, tables, |tile| {
            // A NaN has no part in int4's levels, and a zero none in the other codecs' scales.
            let rows = self.read_plain(memory, tile, if CODEC == INT4 { 0x7fff } else { 0 });
            let Section { header, writes_header, is_keys, .. } = tile.section;
            each(|_, lane| {
                let half = if lane == 0 { self.header } else { header };
                let is_writer = (writes_header != 0) & (tile.number == 0) & (lane < 2);
                memory.write_vector(tile.header.wrapping_add((16 * lane).into()), half, is_writer);
            });
            match CODEC {
                // A DMA will take the overflows of a staged block, so none may be stale.
                LOSSLESS => {
                    lossless::pack(memory, &rows, tile.packed, self.position_strides[1] != 0)
                }
                INT8 => quantized::pack_int8::<IS_BF16>(memory, &rows, tile.packed[0]),
                _ => quantized::pack_int4::<IS_BF16>(memory, &rows, tile.packed[0], is_keys != 0),
            }
        });
    }

    /// Unpacks them. A tile that is damaged, or whose header is wrong, is reported and not written.
    #[inline(always)]
    pub fn unpack<const CODEC: u32, const IS_BF16: bool>(
        &self,
        place: (u32, u32),
        memory: &mut impl Global,
        tables: &impl Tables,
    ) {
        self.each_tile::<CODEC, 0>(place, tables, |tile| {
            let found =
                each(|_, lane| memory.read::<32>(tile.header + u64::from(lane % 8 * 4), true));
            let rows = match CODEC {
                LOSSLESS => {
                    let stored = lossless::read(memory, tile.packed[0]);
                    lossless::unpack(memory, &stored, tile.packed)
                }
                INT8 => Ok(quantized::unpack_int8::<IS_BF16>(memory, tile.packed[0])),
                _ => Ok(quantized::unpack_int4::<IS_BF16>(
                    memory,
                    tile.packed[0],
                    tile.section.is_keys != 0,
                )),
            };
            match check_header(found, [self.header, tile.section.header]).and(rows) {
                Ok(rows) => self.write_plain(memory, tile, &rows),
                Err([field, found, expected]) => {
                    self.report(tables, Field::fault(field, tile.position, found, expected));
                }
            }
        });
    }
}

/// Lane `i` has found field `i % 8`. Fails with the first wrong one, its value and the right one.
#[inline(always)]
fn check_header(found: PerLane<u32>, header: [[u32; 4]; 2]) -> Result<(), [u32; 3]> {
    let expected = each(|_, lane| {
        (0..8).fold(0, |own, at| if lane % 8 == at as u32 { header[at / 4][at % 4] } else { own })
    });
    let is_wrong = each(|own, _| found[own] != expected[own]);
    if !any(is_wrong) {
        return Ok(());
    }
    // The length follows from all the others, so it is blamed last.
    let rank = |lane: u32| if lane % 8 == Field::Length as u32 { lane + 32 } else { lane };
    let ranks = each(|own, lane| [if is_wrong[own] { rank(lane) } else { u32::MAX }]);
    let lane = reduce::<31, 1>(ranks, |_, a, b| a.min(b))[0][0];
    let [found, expected] = [found, expected].map(|all| shuffle(all, |_| lane)[0]);
    Err([lane % 8, found, expected])
}

/// `count`, hidden from the compiler so that it leaves a loop as it is.
#[inline(always)]
fn rolled(count: u32) -> usize {
    #[cfg(target_arch = "nvptx64")]
    let count = crate::cuda::arithmetic::optimisation_barrier(count);
    count as usize
}
