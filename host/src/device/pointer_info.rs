//! Finds out where the memory of some work lies, asking the driver once for each mapping.

use std::borrow::Cow;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;

use kvferry_kernels::movement::Run;

use super::peers;
use crate::driver::{Context, Region};
use crate::error::{check_equal, check_range};
use crate::types::memory_kind::{Gpus, MemoryKinds};
use crate::types::ranges::hull;
use crate::{Error, Result, Route};

/// Addresses at which an allocation, a registration or mapped memory ends. No DMA may cross one.
#[derive(Clone, Debug, Default)]
pub struct Boundaries(BTreeSet<u64>);

impl Boundaries {
    /// The bytes from `start` to the next boundary.
    pub fn room(&self, start: u64) -> u64 {
        self.0.range(start + 1..).next().unwrap_or(&u64::MAX) - start
    }
}

/// Visits the pieces of `run` that lie between the boundaries of its source and of its destination.
pub fn split(mut run: Run, [src, dst]: [&Boundaries; 2], mut visitor: impl FnMut(Run)) {
    while run.bytes != 0 {
        let bytes = run.bytes.min(src.room(run.src)).min(dst.room(run.dst));
        visitor(Run { bytes, ..run });
        run = Run { src: run.src + bytes, dst: run.dst + bytes, bytes: run.bytes - bytes };
    }
}

pub fn check_addresses(what: impl Display, start: u64, bytes: u64) -> Result<()> {
    match (start, start.checked_add(bytes)) {
        (0, _) => Err(Error::Null { what: what.to_string() }),
        (_, None) => Err(Error::overflow(format_args!("the end of {what}"))),
        _ => Ok(()),
    }
}

/// The regions that some work touches.
pub struct PointerInfo {
    /// `None` without a GPU, where everything is ordinary host memory.
    context: Option<Context>,
    by_start: BTreeMap<u64, Region>,
    boundaries: Boundaries,
    /// If it takes other GPUs' memory, whether kernels reach each range of that.
    peers: Option<BTreeMap<(u64, u64), bool>>,
    /// Those that hold what has been added since this was last taken.
    pub gpus: Gpus,
}

impl PointerInfo {
    /// It refuses the memory of other GPUs.
    pub fn new(context: Option<Context>) -> Self {
        let (by_start, boundaries, gpus) = Default::default();
        Self { context, by_start, boundaries, peers: None, gpus }
    }

    /// It takes the memory of other GPUs too, and enables peer access to them.
    pub fn across_gpus(context: Option<Context>) -> Self {
        Self { peers: Some(BTreeMap::new()), ..Self::new(context) }
    }

    pub fn context(&self) -> Option<Context> {
        self.context
    }

    /// The kind of a region on a GPU, in which `address` lies.
    fn device_kind(
        &mut self,
        what: impl Display,
        context: Context,
        (gpu, range): (usize, &Range<u64>),
        address: u64,
    ) -> Result<MemoryKinds> {
        self.gpus = self.gpus.and(Gpus::of(gpu));
        let Some(known) = self.peers.as_mut().filter(|_| gpu != context.ordinal) else {
            return context.check_owns(what, gpu).map(|()| MemoryKinds::DEVICE);
        };
        let is_reached = match known.entry((range.start, range.end)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                *new.insert(peers::has_access(context, gpu)? && context.may_access(address)?)
            }
        };
        let kind = MemoryKinds::DEVICE.and(MemoryKinds::PEER);
        Ok(if is_reached { kind } else { kind.and(MemoryKinds::OUT_OF_REACH) })
    }

    pub fn known(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.by_start.range(..=address).next_back()?;
        region.range.contains(&address).then_some(region)
    }

    /// Asks the driver, and joins a mapping to those known beside it in the same reservation.
    fn look_up(&mut self, context: Context, address: u64) -> Result<Option<Region>> {
        let mut found = context.region_at(address)?;
        if let Some(region) = found.as_mut().filter(|region| region.is_mapped) {
            // Each of another GPU's mappings has its own access rights.
            let is_own = region.gpu.is_none_or(|gpu| gpu == context.ordinal);
            for beside in [region.range.start.wrapping_sub(1), region.range.end] {
                let is_sibling = |other: &&Region| {
                    is_own
                        && (other.reservation_end, other.gpu)
                            == (region.reservation_end, region.gpu)
                };
                if let Some(other) = self.known(beside).filter(is_sibling).cloned() {
                    self.by_start.remove(&other.range.start);
                    region.range = hull([region.range.clone(), other.range].into_iter());
                }
            }
            self.by_start.insert(region.range.start, region.clone());
        }
        Ok(found)
    }

    /// Where `bytes` at `start` lie. Neither is 0, and their sum does not overflow. What the
    /// driver does not know is on `gpu` if the caller names one, and else pageable.
    pub fn add(
        &mut self,
        what: impl Display,
        start: u64,
        bytes: u64,
        gpu: Option<usize>,
    ) -> Result<MemoryKinds> {
        match self.add_reserved(&what, start, bytes, gpu)? {
            (kinds, None) => Ok(kinds),
            (_, Some(hole)) => Err(Error::invalid(
                &format!("the address {hole:#x} in {what}"),
                "only reserved",
                "mapped",
            )),
        }
    }

    /// As [`add`](Self::add), but gives the first address that is not mapped instead of failing.
    pub fn add_reserved(
        &mut self,
        what: impl Display,
        start: u64,
        bytes: u64,
        gpu: Option<usize>,
    ) -> Result<(MemoryKinds, Option<u64>)> {
        let Some(context) = self.context else { return Ok((MemoryKinds::PAGEABLE, None)) };
        let (mut kinds, mut hole, mut next) = (MemoryKinds::default(), None, start);
        while next < start + bytes {
            let region = match self.known(next) {
                Some(region) => Some(region.clone()),
                None => self.look_up(context, next)?,
            };
            let region = region.or_else(|| {
                let (range, gpu) = (next..start + bytes, Some(gpu?));
                self.boundaries.0.extend([range.start, range.end]);
                Some(Region {
                    reservation_end: range.end,
                    range,
                    is_mapped: true,
                    kernel_offset: 0,
                    gpu,
                })
            });
            let kind = match &region {
                Some(Region { gpu: Some(gpu), range, .. }) => {
                    self.device_kind(&what, context, (*gpu, range), next)?
                }
                Some(Region { kernel_offset: 0, .. }) => MemoryKinds::PINNED,
                Some(_) => MemoryKinds::PINNED.and(MemoryKinds::TWO_ADDRESSES),
                None => MemoryKinds::PAGEABLE,
            };
            let range = region.as_ref().map_or(next..u64::MAX, |region| region.range.clone());
            if next != start && range.start == next {
                if kinds.has(MemoryKinds::DEVICE) != kind.has(MemoryKinds::DEVICE) {
                    let what = format_args!("the size of {what}, which must fit its allocation,");
                    check_range(what, bytes, 0, next - start)?;
                }
                self.boundaries.0.insert(next);
            }
            hole = hole.or(region.is_some_and(|region| !region.is_mapped).then_some(next));
            (kinds, next) = (kinds.and(kind), range.end);
        }
        Ok((kinds, hole))
    }

    /// Both ends of every region that has been added.
    pub fn edges(&self) -> Boundaries {
        let ends = self.by_start.values().flat_map(|region| [region.range.start, region.range.end]);
        Boundaries(ends.chain(self.boundaries.0.iter().copied()).collect())
    }

    /// Checks a table that a kernel will read, and returns the address to give it.
    pub fn add_table(
        &mut self,
        what: impl Display,
        start: u64,
        entries: usize,
        entry_bytes: u64,
        gpu: Option<usize>,
    ) -> Result<u64> {
        let bytes = (entries as u64).saturating_mul(entry_bytes);
        check_addresses(&what, start, bytes)?;
        let misalignment = format_args!("the address of {what}, modulo {entry_bytes},");
        check_equal(misalignment, (start % entry_bytes) as usize, 0)?;
        let kinds = self.add(&what, start, bytes, gpu)?;
        let obstacle = if kinds.has(MemoryKinds::PAGEABLE) {
            "is in pageable memory"
        } else if kinds.has(MemoryKinds::OUT_OF_REACH) {
            "is on another GPU, to which there is no peer access"
        } else if !self.is_mapped_whole(start, bytes) {
            "spans registrations that lie apart on the GPU"
        } else {
            return Ok(self.kernel_address(start));
        };
        Err(Error::unavailable(Route::Kernel, format!("{what} {obstacle}")))
    }

    /// Whether kernels see a range that has been added as one range.
    pub fn is_mapped_whole(&self, start: u64, bytes: u64) -> bool {
        let shift = |address| self.kernel_address(address).wrapping_sub(address);
        self.boundaries
            .0
            .range(start..start + bytes)
            .all(|&boundary| shift(boundary) == shift(start))
    }

    /// Whether a region that has been added begins or ends at `address`.
    pub fn is_boundary(&self, address: u64) -> bool {
        let before = self.by_start.range(..=address).next_back();
        before
            .is_some_and(|(_, region)| region.range.start == address || region.range.end == address)
    }

    /// `runs`, which have been added, at the addresses that kernels use.
    pub fn as_kernels_see<'a>(&self, runs: &'a [Run]) -> Cow<'a, [Run]> {
        if self.by_start.values().all(|region| region.kernel_offset == 0) {
            return runs.into();
        }
        let mut translated = Vec::with_capacity(runs.len());
        for &run in runs {
            split(run, [&self.boundaries; 2], |Run { src, dst, bytes }| {
                translated.push(Run {
                    src: self.kernel_address(src),
                    dst: self.kernel_address(dst),
                    bytes,
                });
            });
        }
        translated.into()
    }

    /// The address at which a kernel finds `address`, which has been added.
    pub fn kernel_address(&self, address: u64) -> u64 {
        address.wrapping_add(self.known(address).map_or(0, |region| region.kernel_offset))
    }
}
