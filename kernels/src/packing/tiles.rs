//! Moves each of a warp's tiles through its codec, with its checksum and its headers.

use bytemuck::Zeroable;

use super::global::Global;
use super::header::{Field, HEADER_BYTES};
use super::locate::{Packing, Staged, Tile};
use super::plain::Rows;
use super::stored::{self, Planes};
use super::{
    EXACT, INT8, LOSSLESS, MAX_TILE_BYTES, OVERFLOWS, keys, lossless, overflows, tile_bytes, values,
};
use crate::WARP_LANES;
use crate::common::simt::{PerLane, any, each, first, shuffle};
use crate::movement::Tables;

/// A field, its value and the right one.
type Wrong = [u32; 3];

/// A lossless tile is tried with narrow bases and with wide ones, and is then stored whole.
const LAST_TRY: u32 = 2;

/// Checksums that a warp has read ahead, a lane each: those from tile `first` of the block at `position`.
struct Ahead {
    position: u32,
    first: u32,
    checksums: PerLane<u32>,
}

impl Ahead {
    #[inline(always)]
    fn new() -> Self {
        Self { position: u32::MAX, first: 0, checksums: each(|_, _| 0) }
    }

    /// Starts to read a tile's checksum in the block at `block`, unless it has been read.
    #[inline(always)]
    fn fetch(&mut self, packing: &Packing, memory: &mut impl Global, block: u64, tile: &Tile) {
        let (position, first) = (tile.of.position, tile.index);
        if (position != self.position)
            | (first.wrapping_sub(self.first) >= packing.checksums_per_read)
        {
            let address = block.wrapping_add(tile.checksum_offset());
            let count = packing.checksums_per_read.min(packing.block_tiles() - first);
            let checksums =
                each(|_, lane| memory.read::<32>(address + u64::from(4 * lane), lane < count));
            *self = Self { position, first, checksums };
        }
    }

    #[inline(always)]
    fn of(&self, tile: &Tile) -> u32 {
        shuffle(self.checksums, |_| tile.index - self.first)[0]
    }
}

/// Checksums that a warp has yet to write, a lane each. Across the link, each short write costs as
/// much as a long one.
#[derive(Zeroable)]
struct Behind {
    count: u32,
    checksums: PerLane<u32>,
}

impl Behind {
    /// Writes them all if the next tile's will not follow this one's.
    #[inline(always)]
    fn push(&mut self, memory: &mut impl Global, tile: &Tile, checksum: u32) {
        self.checksums =
            each(|own, lane| if lane == self.count { checksum } else { self.checksums[own] });
        self.count += 1;
        if tile.is_last | (self.count == WARP_LANES) {
            let start =
                tile.headers.wrapping_add(tile.checksum_offset() - u64::from(4 * (self.count - 1)));
            each(|own, lane| {
                memory.write::<32>(
                    start + u64::from(4 * lane),
                    self.checksums[own],
                    lane < self.count,
                )
            });
            self.count = 0;
        }
    }
}

impl Packing {
    /// What a tile's checksum covers beside its bytes: a word of the headers for each of the first 8
    /// lanes, and then the tile's place.
    #[inline(always)]
    fn context(&self, tile: &Tile, overflows: u32) -> PerLane<u32> {
        each(|own, lane| if lane == 8 { 2 * tile.index + overflows } else { tile.of.fields[own] })
    }

    /// The tile's bytes in its block, and the most that any tile of this kernel has.
    #[inline(always)]
    fn room<const CODEC: u32, const TYPE: u32>(&self, tile: &Tile) -> [u32; 2] {
        match CODEC {
            EXACT => [self.exact_bytes(tile), MAX_TILE_BYTES],
            _ => {
                [tile.of.section.is_keys != 0, true].map(|is_keys| tile_bytes(CODEC, TYPE, is_keys))
            }
        }
    }

    /// The address of a lane's word of the headers.
    #[inline(always)]
    fn field_address(&self, tile: &Tile, lane: u32) -> u64 {
        let offset = if lane < 4 { 0 } else { tile.of.section.header_offset - HEADER_BYTES };
        tile.headers.wrapping_add((offset + 4 * lane).into())
    }

    /// A bit for each word of the headers that is this tile's to write or check.
    #[inline(always)]
    fn own_fields(&self, tile: &Tile) -> u32 {
        if tile.index == tile.of.section.first_tile { tile.of.section.own_fields.into() } else { 0 }
    }

    /// The words of zeros that follow a tile's checksum. With the headers they make whole sectors.
    #[inline(always)]
    fn padding(&self, tile: &Tile) -> u32 {
        let words = 4 + self.block_tiles() + 4 * self.header[Field::Layers as usize];
        if tile.index + 1 == self.block_tiles() { words.wrapping_neg() % 8 } else { 0 }
    }

    /// Whether it answers for a header or for padding, as few tiles do.
    #[inline(always)]
    fn has_extras(&self, tile: &Tile) -> bool {
        (self.own_fields(tile) != 0) | (tile.index + 1 == self.block_tiles())
    }

    /// Packs the tiles of the warp at `place` in the grid.
    #[inline(always)]
    pub fn pack<const CODEC: u32, const TYPE: u32>(
        &self,
        (warp, _): (u32, u32),
        memory: &mut impl Global,
        tables: &impl Tables,
    ) {
        let (share, mut last, mut earlier) = (self.share(warp), Zeroable::zeroed(), Ahead::new());
        let (mut number, mut tries, mut behind) = (share.start, 0, Behind::zeroed());
        while number < share.end {
            let tile = self.locate::<CODEC, TYPE, 1>(tables, number, &share, &mut last);
            // Each try reads the tile anew, since keeping it would take more registers than there are.
            let is_done = tile.is_skipped()
                || self.pack_tile::<CODEC, TYPE>(
                    memory,
                    tables,
                    &tile,
                    (&mut earlier, &mut behind),
                    tries,
                );
            (number, tries) = if is_done { (number + 1, 0) } else { (number, tries + 1) };
        }
    }

    /// False if a lossless tile is to be tried again.
    #[inline(always)]
    fn pack_tile<const CODEC: u32, const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
        (earlier, behind): (&mut Ahead, &mut Behind),
        tries: u32,
    ) -> bool {
        let rows = if CODEC == EXACT {
            self.read_exact(memory, tile)
        } else {
            self.read_plain::<TYPE>(memory, tile)
        };
        let overflows = if CODEC == LOSSLESS && tries == LAST_TRY { OVERFLOWS } else { 0 };
        let planes = match (CODEC, tile.of.section.is_keys != 0) {
            (EXACT, _) => rows,
            (LOSSLESS, _) if overflows != 0 => {
                self.write_overflow::<TYPE>(memory, tables, tile, &rows)
            }
            (LOSSLESS, _) => {
                match self.pack_lossless::<TYPE>(memory, tables, tile, &rows, earlier, tries) {
                    (planes, true) => planes,
                    _ => return false,
                }
            }
            (_, true) => keys::pack::<CODEC, TYPE>(&rows),
            (INT8, _) => values::pack::<7, TYPE>(&rows),
            _ => values::pack::<4, TYPE>(&rows),
        };
        stored::write(memory, tile.packed, self.room::<CODEC, TYPE>(tile), &planes);
        let checksum = stored::checksum(&planes, self.context(tile, overflows)) | overflows;
        behind.push(memory, tile, checksum);
        if self.has_extras(tile) {
            let address = tile.headers.wrapping_add(tile.checksum_offset());
            each(|own, lane| {
                memory.write::<32>(address + u64::from(4 + 4 * lane), 0, lane < self.padding(tile));
                let is_own = self.own_fields(tile) >> lane & 1 == 1;
                memory.write::<32>(self.field_address(tile, lane), tile.of.fields[own], is_own);
            });
        }
        true
    }

    /// Also says whether the tile shrinks. If it does, any overflow of the block's earlier occupant is wiped.
    #[inline(always)]
    fn pack_lossless<const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
        rows: &PerLane<Rows>,
        earlier: &mut Ahead,
        wide: u32,
    ) -> (Planes, bool) {
        // A DMA will take the overflows of such a block, and no kernel can reach its pool.
        let wipes_all = self.staged == Staged::Overflows as u32;
        if !wipes_all {
            earlier.fetch(self, memory, self.block(&tile.of), tile);
        }
        let (planes, shrinks) =
            lossless::pack::<TYPE>(rows, each(|_, lane| self.channels(tile, lane)), wide);
        if shrinks && (wipes_all || earlier.of(tile) & OVERFLOWS != 0) {
            self.wipe_overflow::<TYPE>(memory, tables, tile);
        }
        (planes, shrinks)
    }

    /// Unpacks them. A tile that is damaged, or whose header is wrong, is reported and not written.
    #[inline(always)]
    pub fn unpack<const CODEC: u32, const TYPE: u32>(
        &self,
        (warp, _): (u32, u32),
        memory: &mut impl Global,
        tables: &impl Tables,
    ) {
        let (share, mut last, mut ahead) = (self.share(warp), Zeroable::zeroed(), Ahead::new());
        for number in share.clone() {
            let tile = self.locate::<CODEC, TYPE, 0>(tables, number, &share, &mut last);
            if !tile.is_skipped() {
                self.unpack_tile::<CODEC, TYPE>(memory, tables, &tile, &mut ahead);
            }
        }
    }

    #[inline(always)]
    fn unpack_tile<const CODEC: u32, const TYPE: u32>(
        &self,
        memory: &mut impl Global,
        tables: &impl Tables,
        tile: &Tile,
        ahead: &mut Ahead,
    ) {
        // 1. Read it, and what it will be checked against.
        let room = stored::read(memory, tile.packed, self.room::<CODEC, TYPE>(tile));
        ahead.fetch(self, memory, tile.headers, tile);
        let extras = match self.has_extras(tile) {
            true => self.read_extras(memory, tile, self.own_fields(tile)),
            false => each(|own, _| tile.of.fields[own]),
        };
        let found = ahead.of(tile);
        let overflows = if CODEC == LOSSLESS { found & OVERFLOWS } else { 0 };
        let (planes, is_whole) = if overflows == 0 {
            (room, true)
        } else {
            self.read_overflow::<TYPE>(memory, tables, tile, &room)
        };

        // 2. Check it. A wrong header, if there is one, explains all else.
        let expected = stored::checksum(&planes, self.context(tile, overflows)) | overflows;
        if any(each(|own, _| {
            (extras[own] != tile.of.fields[own]) | (found != expected) | !is_whole
        })) {
            let in_tile = match is_whole {
                false => [Field::Overflow as u32, tile.of.packed_id, 0],
                true => [Field::Checksum as u32, found, expected],
            };
            let wrong = wrong_field(self.read_extras(memory, tile, 0xff), tile.of.fields);
            return tables.report(Field::fault(wrong.unwrap_or(in_tile), tile.of.position));
        }

        // 3. Decode it.
        let rows = match (CODEC, tile.of.section.is_keys != 0) {
            (EXACT, _) => return self.write_exact(memory, tile, &planes),
            (LOSSLESS, _) if overflows != 0 => overflows::rows_of::<TYPE>(&planes),
            (LOSSLESS, _) => lossless::unpack::<TYPE>(&planes),
            (_, true) => keys::unpack::<CODEC, TYPE>(&planes),
            (INT8, _) => values::unpack::<7, TYPE>(&planes),
            _ => values::unpack::<4, TYPE>(&planes),
        };
        self.write_plain::<TYPE>(memory, tile, &rows);
    }

    /// Some of the headers' `fields` in the first 8 lanes, and any padding in the next. Other lanes get
    /// what they expect.
    #[inline(always)]
    fn read_extras(&self, memory: &mut impl Global, tile: &Tile, fields: u32) -> PerLane<u32> {
        each(|own, lane| {
            let padding = tile
                .headers
                .wrapping_add(tile.checksum_offset() + u64::from(4 * lane))
                .wrapping_sub(4 * 7);
            let (address, exists) = match lane {
                0..8 => (self.field_address(tile, lane), fields >> lane & 1 == 1),
                _ => (padding, lane - 8 < self.padding(tile)),
            };
            let found = memory.read::<32>(address, exists);
            if exists { found } else { tile.of.fields[own] }
        })
    }
}

/// The first of the extras that is not as expected. Padding counts as a checksum.
#[inline(always)]
fn wrong_field(found: PerLane<u32>, expected: PerLane<u32>) -> Option<Wrong> {
    let lane = first(each(|own, _| found[own] != expected[own]));
    let [found, expected] = [found, expected].map(|all| shuffle(all, |_| lane)[0]);
    (lane < WARP_LANES).then_some([lane.min(Field::Checksum as u32), found, expected])
}
