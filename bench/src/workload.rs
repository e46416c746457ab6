//! Pieces to copy, and the memory that they are copied in.

use anyhow::{Context, Result};
use clap::ValueEnum;
use kvferry::validate::{Piece, Place, Specimen, Trial};
use kvferry::{Memory, Options, Plan, Route};

use crate::machine::Machine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Direction {
    H2d,
    D2h,
    D2d,
    H2h,
}

impl Direction {
    pub const ON_GPU: [Self; 3] = [Self::H2d, Self::D2h, Self::D2d];

    pub fn places(self, machine: &Machine) -> [Place; 2] {
        let host = if machine.has_gpu() { Place::Pinned } else { Place::Pageable };
        match self {
            Self::H2d => [host, Place::Device],
            Self::D2h => [Place::Device, host],
            Self::D2d => [Place::Device; 2],
            Self::H2h => [host; 2],
        }
    }
}

/// The name that a value has on the command line.
pub fn label(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// How pieces lie in the source and the destination.
#[derive(Clone, Copy, Debug)]
pub struct Arrangement {
    pub pieces: u128,
    pub piece_bytes: u128,
    /// Pieces that follow each other with no gap.
    pub adjacent: u128,
    /// Whether each side has its pieces in a random order of its own.
    pub is_shuffled: bool,
    /// Added to every source offset.
    pub misalignment: usize,
}

impl Arrangement {
    /// No piece touches another on either side.
    pub fn scattered(pieces: usize, piece_bytes: usize) -> Self {
        Self {
            pieces: pieces as u128,
            piece_bytes: piece_bytes as u128,
            adjacent: 1,
            is_shuffled: true,
            misalignment: 0,
        }
    }

    fn group_step(&self) -> u128 {
        let group_bytes = self.piece_bytes.saturating_mul(self.adjacent);
        group_bytes.saturating_add(group_bytes.min(4096))
    }

    fn list(&self) -> Vec<Piece> {
        let offset = |index| {
            (index / self.adjacent * self.group_step() + index % self.adjacent * self.piece_bytes)
                as usize
        };
        let [src, dst] = [1, 2].map(|seed| {
            let mut offsets: Vec<_> = (0..self.pieces).map(offset).collect();
            if self.is_shuffled {
                fastrand::Rng::with_seed(seed).shuffle(&mut offsets);
            }
            offsets
        });
        let bytes = self.piece_bytes as usize;
        src.into_iter()
            .zip(dst)
            .map(|(src, dst)| Piece { src: src + self.misalignment, dst, bytes })
            .collect()
    }
}

pub struct Workload<'m> {
    machine: &'m Machine,
    src: Specimen,
    dst: Specimen,
    pieces: Vec<Piece>,
    pub bytes: u64,
}

impl<'m> Workload<'m> {
    pub fn new(
        machine: &'m Machine,
        direction: Direction,
        arrangement: Arrangement,
    ) -> Result<Self> {
        let room =
            (arrangement.pieces / arrangement.adjacent).saturating_mul(arrangement.group_step());
        let [src, dst] = machine.specimens(direction.places(machine), room)?;
        let bytes = (arrangement.pieces * arrangement.piece_bytes) as u64;
        Ok(Self { machine, src, dst, pieces: arrangement.list(), bytes })
    }

    pub fn pairs(&self) -> kvferry::Result<Vec<(Memory<'_>, Memory<'_>)>> {
        self.src.pairs(&self.dst, &self.pieces)
    }

    /// A new plan, whose first run includes sending its tables.
    pub fn plan(&self, route: Route) -> kvferry::Result<Plan<'_>> {
        self.machine.device.plan_copy(self.pairs()?, &Options::new().route(route))
    }

    pub fn trial(&self) -> Trial<'_> {
        Trial::new(&self.src, &self.dst, self.pieces.clone())
    }

    /// Checks that `copy` moves every piece and touches nothing else.
    pub fn verify<T>(&self, name: &str, copy: impl FnOnce() -> kvferry::Result<T>) -> Result<T> {
        self.trial().verify(copy).with_context(|| format!("{name} failed"))
    }
}

/// The operands of a computation.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Dtype {
    F16,
    Bf16,
}

impl From<Dtype> for kvferry::Element {
    fn from(dtype: Dtype) -> Self {
        if dtype == Dtype::F16 { Self::F16 } else { Self::Bf16 }
    }
}
