//! A launch's parameters, and where each of its tiles lies in both pools.

use core::array::from_fn;
use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::header::{Field, HEADER_BYTES};
use super::spill::Spill;
use super::{EXACT, MAX_TILE_BYTES, overflow_bytes, tile_bytes};
use crate::WARP_LANES;
use crate::common::divisor::Divisor;
use crate::common::fault::Fault;
use crate::common::simt::{PerLane, any, each};
use crate::common::table::Table;
use crate::movement::{Collisions, Tables};

/// No pool has so many blocks.
const SKIPPED: u32 = u32::MAX;

/// Some heads of one layer's K or V. Offsets are from the start of a packed block.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Section {
    /// Of its first element in block 0 of the plain pool. With `bases`, it is added to a base.
    pub plain: u64,
    pub first_base: u32,
    /// Whether a lossy codec takes it as keys.
    pub is_keys: u16,
    /// A bit for each u32 of the two headers that its first tile writes or checks.
    pub own_fields: u16,
    pub header_offset: u32,
    pub tiles_offset: u32,
    pub overflow_offset: u32,
    /// Among the block's tiles.
    pub first_tile: u32,
    /// Its layer's.
    pub header: [u32; 4],
}

/// What a staging buffer holds of each block. Each has those before it, and the rest stays in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Staged {
    Nothing,
    Tiles,
    Headers,
    Overflows,
}

/// One launch, over sections of one shape and type. Arrays of two hold the source, then the destination.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Packing {
    pub ids: [Table; 2],
    pub sections: Table,
    /// Present if the plain pool's blocks are listed.
    pub bases: Table,
    /// Only the first launch looks for them.
    pub collisions: Collisions,
    pub spill: Spill,
    /// Of a block, a head, a token and an element. They wrap.
    pub plain_strides: [u64; 4],
    /// Where the packed pool's blocks start, and what an id adds to that.
    pub pool: [u64; 2],
    /// Where the staged blocks start, and what a position in the list of ids adds to that.
    pub buffer: [u64; 2],
    /// The block's.
    pub header: [u32; 4],
    /// Tiles along the channels and along the tokens, and sections in a block.
    pub extents: [Divisor; 3],
    pub section_tiles: Divisor,
    /// The bytes of a token's channels, and of one of them.
    pub row_bytes: Divisor,
    pub element_bytes: Divisor,
    pub id_bytes: [u32; 2],
    pub limits: [u32; 2],
    pub codec: u32,
    pub element: u32,
    pub staged: u32,
    pub first_position: u32,
    pub tiles: u32,
    /// Each warp takes this many in a row.
    pub tiles_per_warp: u32,
    /// How many checksums a warp reads at once. Each read may cross the link.
    pub checksums_per_read: u32,
    pub tokens: u32,
    pub dim: u32,
    pub block_base_stride: u32,
    pub packed_side: u32,
    /// The destination to skip, if there is one.
    pub padding_id: i32,
    pub has_padding: u32,
    /// Whether 8 channels, or 16 bytes if they are kept exact, are always aligned and contiguous.
    pub has_vectors: u32,
}

/// A section of one pair of blocks.
#[derive(Clone, Copy, Zeroable)]
pub struct Placed {
    pub section: Section,
    pub position: u32,
    pub packed_id: u32,
    plain: u64,
    /// A word of the two headers for each of the first 8 lanes.
    pub fields: PerLane<u32>,
}

pub struct Tile {
    pub of: Placed,
    /// Among the section's tiles, and the block's.
    number: u32,
    pub index: u32,
    /// Whether it is the last of its section that this warp takes.
    pub is_last: bool,
    /// Among its head's tiles.
    pub row: u32,
    pub column: u32,
    /// Of the head's first element.
    pub plain: u64,
    /// Where this launch finds the block's headers and checksums, and the tile.
    pub headers: u64,
    pub packed: u64,
}

impl Tile {
    /// Ids on the device may change meanwhile, and the lanes must not part.
    #[inline(always)]
    pub fn is_skipped(&self) -> bool {
        any(each(|_, _| self.of.packed_id == SKIPPED))
    }

    /// From the start of the block.
    #[inline(always)]
    pub fn checksum_offset(&self) -> u64 {
        (HEADER_BYTES + 4 * self.index).into()
    }
}

impl Packing {
    #[inline(always)]
    pub(super) fn block_tiles(&self) -> u32 {
        self.header[Field::Tiles as usize]
    }

    #[inline(always)]
    fn id(&self, tables: &impl Tables, side: usize, position: u32) -> i64 {
        let (table, is_wide) = (self.ids[side], self.id_bytes[side] == 8);
        let first = position << u32::from(is_wide);
        let (low, high) =
            (tables.read_u32_if(table, first, true), tables.read_u32_if(table, first + 1, is_wide));
        if is_wide { i64::from(high) << 32 | i64::from(low) } else { (low as i32).into() }
    }

    /// Both are `SKIPPED` if the pair is.
    #[inline(always)]
    fn ids_at(&self, tables: &impl Tables, position: u32) -> [u32; 2] {
        let ids = [0, 1].map(|side| self.id(tables, side, position));
        let is_bad = [0, 1].map(|side| ids[side] as u64 >= self.limits[side].into());
        let is_padding = self.has_padding != 0 && ids[1] == self.padding_id.into();
        if any(each(|_, _| !is_padding & (is_bad[0] | is_bad[1]))) {
            let (value, kind) = if is_bad[0] {
                (ids[0], Fault::SOURCE_ID)
            } else {
                (ids[1], Fault::DESTINATION_ID)
            };
            tables.report(Fault { value, position, kind });
        }
        ids.map(|id| if is_padding | is_bad[0] | is_bad[1] { SKIPPED } else { id as u32 })
    }

    /// The section with this number in the launch.
    #[inline(always)]
    fn place<const PACKED_SIDE: usize>(&self, tables: &impl Tables, number: u32) -> Placed {
        let (position, section) = self.extents[2].div_rem(number);
        let position = self.first_position + position;
        let entry: [_; 3] =
            from_fn(|at| tables.read_u64_pair(self.sections, 3 * section + at as u32));
        let words: [_; 12] = from_fn(|at| (entry[at / 4][at / 2 % 2] >> (at % 2 * 32)) as u32);
        let (section, ids) = (bytemuck::cast::<_, Section>(words), self.ids_at(tables, position));

        let (plain_id, packed_id) = (ids[1 - PACKED_SIDE], ids[PACKED_SIDE]);
        let base = section.first_base.wrapping_add(plain_id.wrapping_mul(self.block_base_stride));
        let plain =
            (tables.read_u64_if(self.bases, base, self.bases.is_present() & (plain_id != SKIPPED)))
                .wrapping_add(section.plain)
                .wrapping_add(self.plain_strides[0].wrapping_mul(plain_id.into()));
        let headers = [self.header, section.header];
        let field = |lane| {
            (0..8).fold(0, |own, at| if lane == at as u32 { headers[at / 4][at % 4] } else { own })
        };
        Placed { section, position, packed_id, plain, fields: each(|_, lane| field(lane)) }
    }

    /// Where this launch counts the offsets of that part of a block from.
    #[inline(always)]
    fn start(&self, placed: &Placed, part: Staged) -> u64 {
        let staged = self.buffer[0].wrapping_add(u64::from(placed.position) * self.buffer[1]);
        if self.staged >= part as u32 { staged } else { self.block(placed) }
    }

    /// Of the packed block in its pool.
    #[inline(always)]
    pub(super) fn block(&self, placed: &Placed) -> u64 {
        self.pool[0].wrapping_add(self.pool[1].wrapping_mul(placed.packed_id.into()))
    }

    #[inline(always)]
    fn tile<const CODEC: u32, const TYPE: u32>(
        &self,
        of: Placed,
        number: u32,
        is_last: bool,
    ) -> Tile {
        let (rest, column) = self.extents[0].div_rem(number);
        let (head, row) = self.extents[1].div_rem(rest);
        let offset = match CODEC {
            EXACT => head * ((self.head_bytes() + 15) & !15) + row * MAX_TILE_BYTES,
            _ => number * tile_bytes(CODEC, TYPE, of.section.is_keys != 0),
        };
        Tile {
            number,
            is_last,
            index: of.section.first_tile + number,
            row,
            column,
            plain: of.plain.wrapping_add(self.plain_strides[1].wrapping_mul(head.into())),
            headers: self.start(&of, Staged::Headers),
            packed: self
                .start(&of, Staged::Tiles)
                .wrapping_add((of.section.tiles_offset + offset).into()),
            of,
        }
    }

    /// That in the tile's own block.
    #[inline(always)]
    pub(super) fn overflow<const TYPE: u32>(&self, tile: &Tile) -> u64 {
        let offset = tile.of.section.overflow_offset + tile.number * overflow_bytes(TYPE);
        self.start(&tile.of, Staged::Overflows).wrapping_add(offset.into())
    }

    /// Before it is packed.
    #[inline(always)]
    pub(super) fn head_bytes(&self) -> u32 {
        self.tokens * self.row_bytes.get()
    }

    /// The numbers in the launch of a warp's tiles.
    #[inline(always)]
    pub(super) fn share(&self, warp: u32) -> Range<u32> {
        warp * self.tiles_per_warp..self.tiles.min((warp + 1) * self.tiles_per_warp)
    }

    /// The tile with this number. `last` is the section of the one
    /// before, so that its tables are read once.
    #[inline(always)]
    pub(super) fn locate<const CODEC: u32, const TYPE: u32, const PACKED_SIDE: usize>(
        &self,
        tables: &impl Tables,
        number: u32,
        share: &Range<u32>,
        last: &mut Placed,
    ) -> Tile {
        let (section, own) = self.section_tiles.div_rem(number);
        if (number == share.start) | (own == 0) {
            *last = self.place::<PACKED_SIDE>(tables, section);
        }
        let is_last = (number + 1 == share.end) | (own + 1 == self.section_tiles.get());
        self.tile::<CODEC, TYPE>(*last, own, is_last)
    }

    /// The share of the warp at `place`. Ahead of its tiles, this would make the codecs spill.
    #[inline(always)]
    pub fn find_collisions(&self, (warp, warps): (u32, u32), tables: &impl Tables) {
        each(|_, lane| {
            self.collisions.find(tables, (warp * WARP_LANES + lane, warps * WARP_LANES))
        });
    }
}
