//! What work finds out only as it runs, and how that reaches a caller who does not ask.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytemuck::Zeroable;
use kvferry_kernels::common::fault::Fault;
use kvferry_kernels::packing::Field;
use parking_lot::Mutex;

use crate::device::table_pool::Block;
use crate::types::ids::Unit;
use crate::types::packed::headers::wrong_field;
use crate::{Error, Event, Result, Side};

/// What it takes to put a kernel's fault into words.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub unit: Unit,
    pub limits: [u32; 2],
}

impl Report {
    pub fn check(self, fault: Fault) -> Result<()> {
        let (value, position) = (fault.value, fault.position as usize);
        let skipped = |side: Side| {
            let (noun, limit) = (self.unit.noun(), self.limits[side] as usize);
            Error::SkippedId { side, noun, position, value, limit }
        };
        let collision =
            |side| self.unit.collision(value as i32, position, (side, (value >> 32) as usize));
        Err(match (fault.kind, Field::of_fault(fault)) {
            (Fault::SOURCE_ID, _) => skipped(Side::Source),
            (Fault::DESTINATION_ID, _) => skipped(Side::Destination),
            (Fault::WRITTEN_TWICE, _) => collision(Side::Destination),
            (Fault::READ_AND_WRITTEN, _) => collision(Side::Source),
            (_, Some((field, found, expected))) => {
                let whose = format!("the packed block at position {position}");
                wrong_field(&whose, field, found, expected)
            }
            (_, None) => return Ok(()),
        })
    }
}

/// The blocks of a packed pool that some work writes.
#[derive(Clone)]
pub enum Written {
    Blocks(Arc<Vec<i32>>),
    /// Their ids are on the device.
    Unknown,
}

/// What becomes of one run, or of every replay of a captured one.
#[derive(Default)]
pub struct Outcome {
    /// Its first bytes hold the run's fault.
    slot: Option<(Block, Report)>,
    is_captured: bool,
    pub written: Option<Written>,
    pub end: OnceLock<Arc<Event>>,
    /// Set once nothing can write the slot any more.
    is_over: AtomicBool,
    is_reported: AtomicBool,
    /// Set while somebody who will ask for the fault holds the run's `Work`.
    pub is_watched: AtomicBool,
}

/// Kept for as long as a run may be going on.
pub struct Running(pub Arc<Outcome>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Release);
    }
}

impl Outcome {
    pub fn new(slot: Option<(Block, Report)>, written: Option<Written>, is_captured: bool) -> Self {
        let outcome = Self { slot, written, is_captured, ..Self::default() };
        outcome.clear();
        outcome
    }

    pub fn fault_address(&self) -> u64 {
        self.slot.as_ref().map_or(0, |(block, _)| block.host_address())
    }

    fn clear(&self) {
        if self.slot.is_some() {
            // SAFETY: the block is aligned and large enough, and is this outcome's.
            unsafe { (self.fault_address() as *mut Fault).write_volatile(Fault::zeroed()) };
        }
    }

    fn peek(&self) -> Result<()> {
        let Some((_, report)) = &self.slot else { return Ok(()) };
        // SAFETY: as in `clear`, and any bytes are a `Fault`.
        report.check(unsafe { (self.fault_address() as *const Fault).read_volatile() })
    }

    /// A run keeps its fault. A graph's is forgotten, so that a later replay can report its own.
    pub fn check(&self) -> Result<()> {
        self.peek().inspect_err(|_| match self.is_captured {
            true => self.clear(),
            false => self.is_reported.store(true, Ordering::Relaxed),
        })
    }

    fn unreported(&self) -> Option<Error> {
        self.peek().err().filter(|_| !self.is_reported.load(Ordering::Relaxed))
    }

    fn has_more_to_say(&self) -> bool {
        !self.is_over.load(Ordering::Acquire) || self.unreported().is_some()
    }
}

/// Remembers work until it is over and any fault of it has been reported.
///
/// Every pool and plan has one. Keep one of your own for work whose pools you drop.
#[derive(Default)]
pub struct WorkLog {
    outcomes: Mutex<Vec<Arc<Outcome>>>,
    /// Spares most calls the lock.
    is_in_use: AtomicBool,
}

impl WorkLog {
    /// An empty log.
    pub const fn new() -> Self {
        Self { outcomes: Mutex::new(Vec::new()), is_in_use: AtomicBool::new(false) }
    }

    fn with_outcomes<T: Default>(&self, visit: impl FnOnce(&[Arc<Outcome>]) -> T) -> T {
        if !self.is_in_use.load(Ordering::Acquire) {
            return T::default();
        }
        let mut outcomes = self.outcomes.lock();
        outcomes.retain(|outcome| outcome.has_more_to_say());
        self.is_in_use.store(!outcomes.is_empty(), Ordering::Release);
        visit(&outcomes)
    }

    pub(crate) fn push(&self, outcome: &Arc<Outcome>) {
        let mut outcomes = self.outcomes.lock();
        // Pruning only when the list is full keeps a long queue from being walked for each run.
        if outcomes.len() == outcomes.capacity() {
            outcomes.retain(|outcome| outcome.has_more_to_say());
        }
        outcomes.push(outcome.clone());
        self.is_in_use.store(true, Ordering::Release);
    }

    /// Fails with the first fault that has not been reported, and counts all as reported.
    pub fn check(&self) -> Result<()> {
        let first = self.with_outcomes(|outcomes| {
            let unreported = outcomes.iter().filter(|outcome| outcome.unreported().is_some());
            unreported.map(|outcome| outcome.check()).reduce(Result::and)
        });
        first.unwrap_or(Ok(()))
    }

    /// Fails with [`Error::Unchecked`] if work has met a fault that nobody is going to ask for.
    pub fn check_unwatched(&self) -> Result<()> {
        let first = self.with_outcomes(|outcomes| {
            let unwatched =
                || outcomes.iter().filter(|each| !each.is_watched.load(Ordering::Relaxed));
            let first = unwatched().find_map(|outcome| outcome.unreported())?;
            // Each layer of a plan meets the same bad id.
            let repeats =
                unwatched().filter(|outcome| outcome.unreported().as_ref() == Some(&first));
            repeats.for_each(|outcome| drop(outcome.check()));
            Some(first)
        });
        first.map_or(Ok(()), |error| Err(Error::Unchecked(Box::new(error))))
    }

    /// Waits for the work that has been queued to write this block of a packed pool, or else any.
    pub(crate) fn wait_for_writers(&self, block: Option<usize>) -> Result<()> {
        let writes = |outcome: &&Arc<Outcome>| match (&outcome.written, block) {
            (Some(Written::Blocks(ids)), Some(block)) => ids.contains(&(block as i32)),
            (written, _) => written.is_some(),
        };
        let ends = self.with_outcomes(|outcomes| {
            Vec::from_iter(
                outcomes.iter().filter(writes).filter_map(|each| each.end.get().cloned()),
            )
        });
        ends.iter().try_for_each(|end| end.synchronize())
    }
}
