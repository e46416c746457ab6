//! The kernels' hardware traits on a CPU, with every access checked.

use std::collections::HashSet;
use std::ops::Range;

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::fault::Fault;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::{
    self, Bulk, Collisions, Lane, ScanLane, Segment, Tables, Tiling, VECTOR_BYTES,
};

use crate::memory::Reach;
use crate::written::Written;

/// Where a launch's inline tables appear to lie.
pub const PARAMETER_SPACE: u64 = 1 << 60;

/// What every warp of a launch can read.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub memory: &'a Reach<'a>,
    pub own_tables: u64,
    pub inline: &'a [u8],
    pub fault_address: u64,
    pub lane: u32,
}

impl Reader<'_> {
    fn global(&self, address: u64, bytes: usize, alignment: usize) -> *mut u8 {
        assert!(
            address.is_multiple_of(alignment as u64),
            "{address:#x} is not aligned to {alignment}"
        );
        self.memory.check(address, bytes as u64)
    }

    fn read(&self, address: u64, into: &mut [u8]) {
        match address.checked_sub(PARAMETER_SPACE) {
            Some(offset) => into.copy_from_slice(&self.inline[offset as usize..][..into.len()]),
            // SAFETY: `global` has checked the range.
            None => unsafe {
                let start = self.global(address, into.len(), into.len().min(VECTOR_BYTES as usize));
                start.copy_to(into.as_mut_ptr(), into.len());
            },
        }
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        let start = self.global(address, bytes.len(), bytes.len().min(VECTOR_BYTES as usize));
        // SAFETY: `global` has checked the range.
        unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) };
    }

    fn destinations_repeat(&self, collisions: &Collisions) -> bool {
        let &Collisions { ids, id_bytes, limits, pairs, padding_id, .. } = collisions;
        let ids = (0..pairs).map(|position| self.read_u32(ids[1], position * id_bytes[1] / 4));
        let mut seen = HashSet::new();
        ids.filter(|&id| id < limits[1] && id != padding_id as u32).any(|id| !seen.insert(id))
    }

    fn entry<const BYTES: usize>(&self, table: Table, index: u32) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        self.read(table.address(self.own_tables) + u64::from(index) * BYTES as u64, &mut bytes);
        bytes
    }
}

impl Tables for Reader<'_> {
    fn read_u64(&self, table: Table, index: u32) -> u64 {
        u64::from_le_bytes(self.entry(table, index))
    }

    fn read_u64_pair(&self, table: Table, index: u32) -> [u64; 2] {
        bytemuck::cast(self.entry::<16>(table, index))
    }

    fn read_u32(&self, table: Table, index: u32) -> u32 {
        u32::from_le_bytes(self.entry(table, index))
    }

    fn compare_and_swap(&self, address: u64, expected: u32, new: u32) -> u32 {
        let found = self.read_u32(Table::foreign(address), 0);
        self.write(address, &if found == expected { new } else { found }.to_le_bytes());
        found
    }

    fn report(&self, fault: Fault) {
        assert!(self.fault_address != 0, "{fault:?} had nowhere to go");
        self.write(self.fault_address, bytemuck::bytes_of(&fault));
    }
}

impl ScanLane for Reader<'_> {
    fn index(&self) -> u32 {
        self.lane
    }

    fn prefix_sum(&self, value: impl Fn(u32) -> u32) -> (u32, u32) {
        ((0..=self.lane).map(&value).sum(), (0..WARP_LANES).map(&value).sum())
    }

    fn write_u32(&self, table: Table, index: u32, value: u32) {
        self.write(table.address(self.own_tables) + u64::from(index) * 4, &value.to_le_bytes());
    }
}

/// A warp whose lanes run one after another.
pub struct Warp<'a> {
    reader: Reader<'a>,
    has_bulk: bool,
    place: (u32, u32),
    segments: [Segment; WARP_LANES as usize],
    buffer: Vec<u8>,
    /// A bit for each lane whose flush may still be reading the buffer.
    flushing: u32,
    /// A bit for each lane that has loaded from the buffer since its last proxy fence.
    unfenced: u32,
    /// None if ids that repeat make a second write the caller's mistake.
    written: Option<Written>,
}

impl<'a> Warp<'a> {
    pub fn new(reader: Reader<'a>, has_bulk: bool, collisions: Option<&Collisions>) -> Self {
        let (segments, buffer) = Default::default();
        let ids_repeat =
            collisions.is_some_and(|collisions| reader.destinations_repeat(collisions));
        let written = (!ids_repeat).then(Written::default);
        Self {
            reader,
            has_bulk,
            place: (0, 0),
            segments,
            buffer,
            flushing: 0,
            unfenced: 0,
            written,
        }
    }

    /// For a kernel whose warps hand memory on to each other.
    pub fn allow_second_writes(&mut self) {
        self.written = None;
    }

    /// Runs `kernel` as the warp at `place` in the grid.
    pub fn run(&mut self, place: (u32, u32), kernel: impl FnOnce(&mut Self)) {
        (self.place, self.unfenced) = (place, 0);
        self.buffer.clear();
        kernel(self);
        assert_eq!(self.flushing, 0, "a warp ended while a flush was reading its buffer");
    }

    fn own_bit(&self) -> u32 {
        1 << self.reader.lane
    }

    fn write(&mut self, address: u64, bytes: &[u8], active: bool) {
        if active && !bytes.is_empty() {
            self.reader.write(address, bytes);
            self.written.iter_mut().for_each(|all| all.add(address, address + bytes.len() as u64));
        }
    }

    fn read<const BYTES: usize>(&self, address: u64, bytes: usize, active: bool) -> [u8; BYTES] {
        let mut value = [0; BYTES];
        if active {
            self.reader.read(address, &mut value[..bytes]);
        }
        value
    }
}

fn buffered(Bulk { offset, bytes, .. }: Bulk) -> Range<usize> {
    assert!((offset | bytes).is_multiple_of(VECTOR_BYTES), "a bulk copy of {bytes} at {offset}");
    if bytes == 0 { 0..0 } else { offset as usize..(offset + bytes) as usize }
}

impl movement::Warp for Warp<'_> {
    fn place(&self) -> (u32, u32) {
        self.place
    }

    fn each_lane(&mut self, mut work: impl FnMut(&mut Self)) {
        for lane in 0..WARP_LANES {
            self.reader.lane = lane;
            work(self);
        }
    }

    fn set_segment(&mut self, segment: Segment) {
        self.segments[self.reader.lane as usize] = segment;
    }

    fn init_buffer(&mut self, tiling: &Tiling) {
        self.buffer.resize(tiling.buffer_bytes as usize, 0);
    }

    fn init_tile(&mut self, bytes: u32) {
        self.buffer.resize(bytes as usize, 0xEE);
    }

    fn load_from_tile<const BITS: u32>(&mut self, offset: u32, active: bool) -> u32 {
        let (mut value, bytes) = ([0; 4], BITS as usize / 8);
        if active {
            value[..bytes].copy_from_slice(&self.buffer[offset as usize..][..bytes]);
        }
        u32::from_le_bytes(value)
    }

    fn store_in_tile<const BITS: u32>(&mut self, offset: u32, value: u32, active: bool) {
        let bytes = &value.to_le_bytes()[..BITS as usize / 8];
        if active {
            self.buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn sync(&mut self) {}
}

impl Lane for Warp<'_> {
    fn has_bulk(&self) -> bool {
        self.has_bulk
    }

    fn index(&self) -> u32 {
        self.reader.lane
    }

    fn own_segment(&self) -> Segment {
        self.segment_of(self.reader.lane)
    }

    fn segment_of(&self, owner: u32) -> Segment {
        self.segments[(owner % WARP_LANES) as usize]
    }

    fn any(&self, test: impl Fn(Segment) -> bool) -> bool {
        self.segments.into_iter().any(test)
    }

    fn start_fetch(&mut self, request: impl Fn(u32, Segment) -> Bulk) {
        assert_eq!(self.flushing & self.own_bit(), 0, "a fetch overtook a flush");
        assert_eq!(self.unfenced & self.own_bit(), 0, "a fetch followed loads with no proxy fence");
        // The first lane to run does it for all, as if the others had reached the barrier.
        if self.reader.lane == 0 {
            self.buffer.fill(0xEE);
            let requests = (0..).zip(self.segments).map(|(owner, segment)| request(owner, segment));
            for bulk in requests.filter(|bulk| bulk.bytes != 0) {
                self.reader.read(bulk.global, &mut self.buffer[buffered(bulk)]);
            }
        }
    }

    fn finish_fetch(&mut self) {}

    fn flush(&mut self, request: Bulk) {
        let buffer = std::mem::take(&mut self.buffer);
        self.write(request.global, &buffer[buffered(request)], true);
        self.buffer = buffer;
        self.flushing |= self.own_bit();
    }

    fn wait_for_flushes(&mut self) {
        self.flushing &= !self.own_bit();
    }

    fn fence_buffer(&mut self) {
        self.unfenced &= !self.own_bit();
    }

    fn load_buffered_vector(&mut self, offset: u32, active: bool) -> [u32; 4] {
        self.unfenced |= self.own_bit();
        let vector = Bulk { global: 0, offset, bytes: VECTOR_BYTES };
        if active { bytemuck::pod_read_unaligned(&self.buffer[buffered(vector)]) } else { [0; 4] }
    }

    fn load_vector(&mut self, address: u64, active: bool) -> [u32; 4] {
        bytemuck::cast(self.read::<16>(address, 16, active))
    }

    fn store_vector(&mut self, address: u64, vector: [u32; 4], active: bool) {
        self.write(address, bytemuck::bytes_of(&vector), active);
    }

    fn load_pair(&mut self, address: u64, active: bool) -> [u32; 2] {
        bytemuck::cast(self.read::<8>(address, 8, active))
    }

    fn store_pair(&mut self, address: u64, pair: [u32; 2], active: bool) {
        self.write(address, bytemuck::bytes_of(&pair), active);
    }

    fn load<const BITS: u32>(&mut self, address: u64, active: bool) -> u32 {
        u32::from_le_bytes(self.read(address, BITS as usize / 8, active))
    }

    fn store<const BITS: u32>(&mut self, address: u64, value: u32, active: bool) {
        self.write(address, &value.to_le_bytes()[..BITS as usize / 8], active);
    }
}
