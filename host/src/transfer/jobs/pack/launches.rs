//! The tables, parameters and grids of the packing kernels.

use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::WARP_LANES;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::movement::Collisions;
use kvferry_kernels::packing::{MAX_THREADS, Packing, Section, Spill, shared_bytes};

use super::Pack;
use super::sections::{self, BLOCK_FIELDS, Group, Kind};
use crate::exec::program::Program;
use crate::transfer::collisions::Search;
use crate::transfer::ids::IdTable;
use crate::types::launch::{Grid, Hardware, Launch};
use crate::types::memory::Base;

/// Small blocks let an SM take as many warps as its registers allow.
const UNCAPPED_THREADS: u32 = 128;
/// A warp that takes many tiles in a row reads each section's tables once.
const BLOCKS_PER_SM: u32 = 8;
/// Up to this many tiles, reading the tables across the link is quicker than uploading them.
const MAX_TILES_WITHOUT_UPLOAD: u64 = 1024;

/// Who runs the kernels' code, and where it finds the packed blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Cpu,
    /// In their pool.
    Kernel,
    /// In a staging buffer.
    Staged,
}

impl Target {
    fn address(self, base: &Base) -> u64 {
        if self == Self::Cpu { base.address } else { base.for_kernels() }
    }
}

/// The threads in each block of a launch, and the most blocks.
#[derive(Clone, Copy)]
pub struct Blocks {
    threads: u32,
    most: u32,
}

impl Blocks {
    pub fn new(max_sms: Option<u32>, hardware: Hardware) -> Self {
        match max_sms {
            Some(most) => Self { threads: MAX_THREADS, most },
            None => Self { threads: UNCAPPED_THREADS, most: BLOCKS_PER_SM * hardware.sms },
        }
    }
}

/// Some layers of work that goes layer by layer, or else all of it.
pub struct Stage {
    /// Each is for the first pair of ids alone.
    kernels: Vec<Packing>,
    /// What a DMA takes of each block, if it is staged.
    pub ranges: Vec<Range<u64>>,
}

impl Stage {
    /// What a block takes in a staging buffer.
    pub fn slot_bytes(&self) -> u64 {
        sections::span(&self.ranges)
    }

    /// For these positions in the lists of ids, which are staged at `buffer` if they are at all.
    pub fn kernels(&self, pairs: Range<usize>, buffer: u64) -> impl Iterator<Item = Packing> {
        self.kernels.iter().map(move |kernel| {
            let skipped = pairs.start as u64 * kernel.buffer[1]
                + self.ranges.first().map_or(0, |first| first.start);
            let entries = if pairs.start == 0 { kernel.collisions.entries } else { 0 };
            Packing {
                collisions: Collisions { entries, ..kernel.collisions },
                buffer: [buffer.wrapping_sub(skipped), kernel.buffer[1]],
                first_position: pairs.start as u32,
                tiles: kernel.tiles * pairs.len() as u32,
                ..*kernel
            }
        })
    }

    pub fn launches(
        &self,
        pairs: Range<usize>,
        buffer: u64,
        Blocks { threads, most }: Blocks,
    ) -> impl Iterator<Item = Launch> {
        self.kernels(pairs, buffer).map(move |kernel| {
            let warps = threads / WARP_LANES;
            let tiles_per_warp = kernel.tiles.div_ceil(warps).div_ceil(most);
            let blocks = kernel.tiles.div_ceil(warps * tiles_per_warp);
            let kernel = Packing { tiles_per_warp, ..kernel };
            Launch::new(
                kernel.entry(),
                &kernel,
                Grid { blocks, threads, shared_bytes: shared_bytes(threads) },
            )
        })
    }
}

impl Pack {
    /// The tables, with no launch yet, and a stage for each list of groups in `stages`.
    pub(super) fn program(
        &self,
        stages: &[Vec<Group>],
        target: Target,
        max_sms: Option<u32>,
    ) -> (Program, Vec<Stage>) {
        let reads_tables_once = self.total().1 <= MAX_TILES_WITHOUT_UPLOAD;
        let mut program = Program { max_sms, reads_tables_once, ..Program::default() };
        let start = target.address(&self.start);
        let spill = self.spill.map(|own| Spill {
            owners: start + own.owners,
            entries: start + own.entries,
            ..own
        });
        let mut shared = Packing {
            pool: [start, self.stride],
            spill: spill.unwrap_or(Spill::zeroed()),
            header: self.header,
            // On the CPU, to read what another thread is writing would be undefined.
            checksums_per_read: if target == Target::Cpu { 1 } else { WARP_LANES },
            limits: self.limits,
            packed_side: self.packed_side as u32,
            // The host has put -1 in place of the padding in its own list.
            padding_id: self
                .request
                .padding_id
                .filter(|_| self.listed[1].is_none())
                .map_or(-1, |id| id as i32),
            has_padding: self.request.padding_id.is_some().into(),
            ..Zeroable::zeroed()
        };
        for side in 0..2 {
            let table = IdTable::new(&self.request.ids[side], self.listed[side].clone());
            (shared.ids[side], shared.id_bytes[side]) = table.add_to(&mut program);
        }
        if let Some(search) = Search::new(&self.request, &self.listed, self.limits, false) {
            search.add_to(&mut program);
        }

        let stage = |groups: &Vec<Group>| {
            let mut stage = Stage { kernels: Vec::new(), ranges: Vec::new() };
            if target == Target::Staged {
                let staged = self.staged(groups);
                stage.ranges = sections::ranges(groups, staged);
                (shared.staged, shared.buffer[1]) = (staged as u32, stage.slot_bytes());
            }
            for (index, group) in groups.iter().enumerate() {
                stage.kernels.push(kernel(group, index == 0, shared, target, &mut program));
            }
            stage
        };
        let mut stages = Vec::from_iter(stages.iter().map(stage));
        if let Some(first) = stages.iter_mut().flat_map(|stage| &mut stage.kernels).next() {
            first.collisions = program.collisions.unwrap_or(first.collisions);
        }
        (program, stages)
    }
}

/// A stage's first section answers for the block's header.
fn kernel(
    group: &Group,
    is_first: bool,
    shared: Packing,
    target: Target,
    program: &mut Program,
) -> Packing {
    let address = |base: &Base| target.address(base);
    let Kind { codec, element, element_bytes, strides, tokens, dim, listed_blocks, .. } =
        group.kind;
    let listed =
        group.bases.as_ref().and_then(|bases| bases.on_host.as_deref()).unwrap_or_default();
    let bases = match group.bases.as_ref().map(|bases| bases.on_device) {
        None => Table::zeroed(),
        Some(Some(table)) if target != Target::Cpu => Table::foreign(table),
        Some(_) => {
            let table = Table::own(program.tables.len());
            program.tables.extend(listed.iter().map(address));
            table
        }
    };
    // A kernel reads a section as vectors.
    program.tables.resize(program.tables.len().next_multiple_of(2), 0);
    let sections = Table::own(program.tables.len());
    program.tables.reserve(6 * group.places.len());
    for (index, place) in group.places.iter().enumerate() {
        let own_fields =
            place.section.own_fields | if is_first && index == 0 { BLOCK_FIELDS } else { 0 };
        let section = Section { plain: address(&place.plain), own_fields, ..place.section };
        program.tables.extend(bytemuck::cast::<_, [u64; 6]>(section));
    }
    let starts = group.places.iter().map(|place| &place.plain).chain(listed).map(address);
    let bits = starts
        .chain(strides[..3].iter().map(|&stride| stride as u64))
        .fold((element_bytes * dim) as u64, |a, b| a | b);
    let [columns, rows, heads, count] = group.extents();
    Packing {
        sections,
        bases,
        plain_strides: strides.map(|stride| stride as u64),
        codec,
        element,
        row_bytes: Divisor::new((element_bytes * dim) as u32),
        element_bytes: Divisor::new(element_bytes as u32),
        tokens: tokens as u32,
        extents: [columns, rows, count].map(|extent| Divisor::new(extent as u32)),
        section_tiles: Divisor::new((columns * rows * heads) as u32),
        tiles: group.tiles() as u32,
        dim: dim as u32,
        block_base_stride: listed_blocks.map_or(0, |(_, step)| step),
        has_vectors: (bits.is_multiple_of(group.kind.vector_bytes())
            && strides[3] == element_bytes as i64)
            .into(),
        ..shared
    }
}
