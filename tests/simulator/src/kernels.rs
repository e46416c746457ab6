//! Walks a launch's grid through the kernels' own code.

use bytemuck::pod_read_unaligned;
use kvferry_kernels::elementwise::{
    self, TRANSPOSES, Transpose, UNALIGNED_TRANSPOSES, UnalignedTranspose, WRITE_ELEMENTS,
    WRITE_FP8, WRITE_VECTORS, Write,
};
use kvferry_kernels::manifest::Entry;
use kvferry_kernels::movement::{
    PAIRS, PAIRS_BY_LINES, Pairs, RAGGED, Ragged, Runs, SCAN, STRIDED, STRIDED_BY_LINES, Scan,
    StridedCopy,
};
use kvferry_kernels::packing::{self, Packing};
use kvferry_kernels::{WARP_LANES, movement};

use crate::lane::{PARAMETER_SPACE, Reader, Warp};
use crate::memory::{Allocations, Reach};

#[derive(Clone, Copy)]
pub struct Function {
    pub entry: Entry,
    pub gpu: usize,
    pub has_bulk: bool,
}

pub struct Launch {
    pub function: Function,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub params: Vec<Vec<u8>>,
}

impl Launch {
    pub fn run(&self, memory: &Allocations) {
        // Neither time nor tensor cores are simulated, so the other kernels write nothing.
        if ![movement::MODULE, elementwise::MODULE, packing::MODULE]
            .iter()
            .any(|module| module.entries.contains(&self.function.entry))
        {
            return;
        }
        let (params, tables) = (&self.params[0], &self.params[1]);
        let own_tables =
            if tables.len() == 8 { pod_read_unaligned(tables) } else { PARAMETER_SPACE };
        let fault_address = pod_read_unaligned(&self.params[2]);
        let memory = &Reach::new(memory, self.function.gpu);
        let reader = Reader { memory, own_tables, inline: tables, fault_address, lane: 0 };
        match self.function.entry.name.trim_end_matches("_short").trim_end_matches("_long") {
            name if name == PAIRS.name || name == PAIRS_BY_LINES.name => {
                self.move_runs(reader, pod_read_unaligned::<Pairs>(params))
            }
            name if name == RAGGED.name => {
                self.move_runs(reader, pod_read_unaligned::<Ragged>(params))
            }
            name if name == STRIDED.name || name == STRIDED_BY_LINES.name => {
                self.move_runs(reader, pod_read_unaligned::<StridedCopy>(params))
            }
            name if name == SCAN.name => self.scan(reader, pod_read_unaligned(params)),
            _ if packing::MODULE.entries.contains(&self.function.entry) => {
                self.packing(reader, pod_read_unaligned(params))
            }
            _ if UNALIGNED_TRANSPOSES.contains(&self.function.entry) => {
                self.unaligned_transpose(reader, pod_read_unaligned(params))
            }
            _ => self.elementwise(reader, params),
        }
    }

    fn packing(&self, reader: Reader, packing: Packing) {
        assert_eq!(packing.entry(), self.function.entry);
        assert!(self.shared_bytes >= packing::shared_bytes(self.threads));
        let mut warp = Warp::new(reader, false, Some(&packing.collisions));
        if packing.spill.owners != 0 {
            warp.allow_second_writes();
        }
        for place in self.warps() {
            warp.run(place, |warp| packing.run_on_cpu(place, warp, &reader));
        }
    }

    fn unaligned_transpose(&self, reader: Reader, transpose: UnalignedTranspose) {
        assert_eq!(self.shared_bytes, self.function.entry.shared_bytes);
        let mut warp = Warp::new(reader, false, Some(&transpose.common.tiles.collisions));
        for place in self.warps() {
            warp.run(place, |warp| match self.function.entry {
                entry if entry == UNALIGNED_TRANSPOSES[0] => transpose.run::<8>(warp, &reader),
                entry if entry == UNALIGNED_TRANSPOSES[1] => transpose.run::<16>(warp, &reader),
                _ => transpose.run::<32>(warp, &reader),
            });
        }
    }

    fn elementwise(&self, reader: Reader, params: &[u8]) {
        let (transpose, write) =
            (|| pod_read_unaligned::<Transpose>(params), || pod_read_unaligned::<Write>(params));
        let collisions =
            TRANSPOSES.contains(&self.function.entry).then(|| transpose().tiles.collisions);
        let mut warp = Warp::new(reader, false, collisions.as_ref());
        for place in self.warps() {
            warp.run(place, |warp| match self.function.entry {
                entry if entry == TRANSPOSES[0] => transpose().run::<16, false>(warp, &reader),
                entry if entry == TRANSPOSES[1] => transpose().run::<8, false>(warp, &reader),
                entry if entry == TRANSPOSES[2] => transpose().run::<4, false>(warp, &reader),
                entry if entry == TRANSPOSES[3] => transpose().run::<2, false>(warp, &reader),
                entry if entry == TRANSPOSES[4] => transpose().run::<16, true>(warp, &reader),
                entry if entry == TRANSPOSES[5] => transpose().run::<8, true>(warp, &reader),
                entry if entry == TRANSPOSES[6] => transpose().run::<4, true>(warp, &reader),
                entry if entry == TRANSPOSES[7] => transpose().run::<2, true>(warp, &reader),
                entry if entry == WRITE_VECTORS => write().vectors(warp, &reader),
                entry if entry == WRITE_FP8 => write().fp8(warp, &reader),
                entry if entry == WRITE_ELEMENTS => write().elements(warp, &reader),
                entry => panic!("{} is not simulated", entry.name),
            });
        }
    }

    /// Each warp's place in the grid. Backwards, since nothing may rely on their order.
    fn warps(&self) -> impl Iterator<Item = (u32, u32)> {
        let warps = self.blocks * (self.threads / WARP_LANES);
        (0..warps).rev().map(move |warp| (warp, warps))
    }

    fn scan(&self, reader: Reader, scan: Scan) {
        for place in self.warps() {
            (0..WARP_LANES).for_each(|lane| scan.scan(&Reader { lane, ..reader }, place));
        }
    }

    fn move_runs<'a>(&self, reader: Reader<'a>, runs: impl Runs<Reader<'a>>) {
        assert!(runs.tiling().shared_bytes(self.threads / WARP_LANES) <= self.shared_bytes);
        let mut warp = Warp::new(reader, self.function.has_bulk, runs.collisions());
        for place in self.warps() {
            warp.run(place, |warp| {
                match [PAIRS_BY_LINES, STRIDED_BY_LINES].contains(&self.function.entry) {
                    true => movement::move_by_lines(warp, &reader, &runs),
                    false => movement::move_runs(warp, &reader, &runs),
                }
            });
        }
    }
}
