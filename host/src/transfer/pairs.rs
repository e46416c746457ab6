//! The calls that copy between pairs of addresses.

use std::sync::Arc;

use kvferry_kernels::movement::Run;

use super::bind::{Ends, bind};
use super::jobs::pairs::table::{self, PoolOfPairs};
use super::jobs::pairs::{self, Listed, OnDevice};
use crate::device::location::Location;
use crate::device::peers;
use crate::device::pointer_info::PointerInfo;
use crate::error::{check_equal, check_range};
use crate::types::ids::MAX_PAIRS;
use crate::types::memory_kind::MemoryKinds;
use crate::{
    Device, Error, Layout, Memory, Options, Plan, Pool, Result, Route, Shape, Side, transfer,
};

/// The sizes of a list of copies, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Sizes<Table> {
    /// One size for every pair.
    Same(usize),
    /// A size for each pair.
    Each(Table),
}

impl Device {
    /// Plans a copy from the first to the second of each pair, which have the same length.
    ///
    /// Pairs may differ in size, alignment and direction, and lie on any GPUs. They are copied in no order, so no
    /// destination may overlap another destination or any source.
    pub fn plan_copy<'a>(
        &self,
        pairs: impl IntoIterator<Item = (Memory<'a>, Memory<'a>)>,
        options: &Options,
    ) -> Result<Plan<'a>> {
        let (pairs, mut gpus) = (pairs.into_iter(), Vec::new());
        pairs::check_count(pairs.size_hint().0)?;
        let runs = pairs.enumerate().map(|(index, (src, dst))| {
            // An iterator need not know its length.
            if index.is_power_of_two() {
                pairs::check_count(index + 1)?;
            }
            let destination = format_args!("the destination of pair {index}");
            check_equal(format_args!("the length of {destination}"), dst.len(), src.len())?;
            dst.check_writable(destination)?;
            dst.check_reachable(destination, self.info().is_some())?;
            src.check_reachable(format_args!("the source of pair {index}"), self.info().is_some())?;
            gpus.push([src.gpu(), dst.gpu()].map(|gpu| gpu.map(|gpu| gpu as u32)));
            Ok(Run { src: src.address(), dst: dst.address(), bytes: src.len() as u64 })
        });
        let runs: Vec<_> = runs.collect::<Result<_>>()?;
        let as_transfer = pairs::common_size(&runs)
            .filter(|_| runs.len() >= table::MIN_PAIRS)
            .and_then(|bytes| {
                let (src, dst): (Vec<_>, Vec<_>) =
                    runs.iter().map(|run| (run.src, run.dst)).unzip();
                self.plan_as_transfer([&src, &dst], bytes, options)
            });
        match as_transfer {
            Some(plan) => Ok(plan),
            None => self.plan_runs(runs, &gpus, options),
        }
    }

    /// [`plan_copy`](Self::plan_copy) for host arrays of foreign pointers, with the same checks.
    /// The arrays are not needed afterwards.
    ///
    /// # Safety
    /// Whenever the plan runs, every range is valid, lies in the kind of memory it did when it
    /// was planned, and is not used in a conflicting way.
    pub unsafe fn plan_copy_raw(
        &self,
        sources: &[*const u8],
        destinations: &[*mut u8],
        sizes: Sizes<&[usize]>,
        options: &Options,
    ) -> Result<Plan<'static>> {
        check_equal("the number of destinations", destinations.len(), sources.len())?;
        if let Sizes::Each(sizes) = sizes {
            check_equal("the number of sizes", sizes.len(), sources.len())?;
        }
        pairs::check_count(sources.len())?;
        let pair = |index: usize| {
            let bytes = match sizes {
                Sizes::Same(bytes) => bytes,
                Sizes::Each(sizes) => sizes[index],
            };
            Run { src: sources[index] as u64, dst: destinations[index] as u64, bytes: bytes as u64 }
        };
        let common_size = match sizes {
            Sizes::Same(bytes) => Some(bytes),
            Sizes::Each(sizes) => {
                sizes.first().copied().filter(|_| sizes[1..] == sizes[..sizes.len() - 1])
            }
        };
        // SAFETY: on the 64-bit machines that CUDA serves, a pointer can be read as a u64.
        let addresses = [sources.as_ptr().cast(), destinations.as_ptr().cast()]
            .map(|first| unsafe { std::slice::from_raw_parts(first, sources.len()) });
        match common_size.and_then(|bytes| self.plan_as_transfer(addresses, bytes as u64, options))
        {
            Some(plan) => Ok(plan),
            None => self.plan_runs((0..sources.len()).map(pair).collect(), &[], options),
        }
    }

    /// Plans a kernel copy of `count` pairs whose tables the GPU reads each time the plan runs.
    ///
    /// Each table holds 64-bit values in device or pinned memory. Only the tables' own place and
    /// length are checked. The direction is unknown, so set [`Options::max_sms`] for host memory.
    ///
    /// # Safety
    /// Whenever the plan runs, the tables are valid, every range in them is device or pinned
    /// memory at the address that kernels use, and no destination overlaps another range. There is
    /// peer access to any range on another GPU, which this call enables where it can.
    pub unsafe fn plan_copy_device_tables(
        &self,
        sources: *const *const u8,
        destinations: *const *mut u8,
        sizes: Sizes<*const usize>,
        count: usize,
        options: &Options,
    ) -> Result<Plan<'static>> {
        self.gpu()?;
        let mut job = OnDevice { tables: [0; 2], sizes: Sizes::Same(0), count: 0 };
        if count != 0 && !matches!(sizes, Sizes::Same(0)) {
            check_range("the number of pairs", count, 0, MAX_PAIRS)?;
            let mut pointers = self.pointers_for_tables()?;
            let mut table = |of, start| {
                pointers.add_table(format_args!("the table of {of}"), start, count, 8, None)
            };
            let tables =
                [table("sources", sources as u64)?, table("destinations", destinations as u64)?];
            let sizes = match sizes {
                Sizes::Each(sizes) => Sizes::Each(table("sizes", sizes as u64)?),
                Sizes::Same(bytes) if count.checked_mul(bytes).is_some() => Sizes::Same(bytes),
                Sizes::Same(bytes) => {
                    return Err(Error::overflow(format_args!("{count} pairs of {bytes} bytes")));
                }
            };
            job = OnDevice { tables, sizes, count };
        }
        bind(self, job, Ends::default(), options)
    }

    /// Checks tables that a kernel will read. They, and what they list, may lie on other GPUs.
    pub(super) fn pointers_for_tables(&self) -> Result<PointerInfo> {
        self.context().map_or(Ok(()), peers::enable_access_to_active)?;
        Ok(PointerInfo::across_gpus(self.context()))
    }

    /// Copies `memory` into a new vector, and waits for that.
    pub fn read<'a>(&self, memory: impl Into<Memory<'a>>) -> Result<Vec<u8>> {
        let memory = memory.into();
        let mut bytes = vec![0; memory.len()];
        self.plan_copy([(memory, Memory::new_mut(&mut bytes))], &Options::new())?.run()?;
        Ok(bytes)
    }

    /// Copies `bytes` to the start of `memory`, and waits for that.
    pub fn write<'a>(&self, memory: impl Into<Memory<'a>>, bytes: &[u8]) -> Result<()> {
        let memory = memory.into();
        check_range("the number of bytes to write", bytes.len(), 0, memory.len())?;
        let pair = (Memory::new(bytes), memory.slice(..bytes.len())?);
        self.plan_copy([pair], &Options::new())?.run().map(drop)
    }

    /// The plan for pairs across the link that are really blocks of two pools. For any others, and
    /// for any that are at fault, it gives none, and the checks of each pair then say why.
    fn plan_as_transfer<'a>(
        &self,
        addresses: [&[u64]; 2],
        bytes: u64,
        options: &Options,
    ) -> Option<Plan<'a>> {
        if addresses[0].len() < table::MIN_PAIRS
            || !matches!(options.route, Route::Auto | Route::Staged)
        {
            return None;
        }
        let context = self.context()?;
        let is_on_device = |address| {
            Some(context.region_at(address).ok()?.is_some_and(|region| region.gpu.is_some()))
        };
        let host_side = match (is_on_device(addresses[0][0])?, is_on_device(addresses[1][0])?) {
            (false, true) => Side::Source,
            (true, false) => Side::Destination,
            _ => return None,
        };
        let sides = table::find(addresses, bytes, host_side)?;
        let pool = |PoolOfPairs { layers, block_stride, ids }: &PoolOfPairs| {
            let shape =
                Shape::mla(*ids.iter().max()? as usize + 1, layers.len(), 1, bytes as usize);
            let layout = Layout::strided(
                shape,
                crate::order::MLA,
                &[isize::try_from(*block_stride).ok()?, 0, 1],
            )
            .ok()?;
            let parts =
                layers.iter().map(|&start| Memory::at(start, layout.part_bytes(), true, None));
            let pool = Pool::new(self, layout.clone(), parts).ok()?;
            // A pool would write shared layers once, and may span memory that is of another kind.
            let placement = pool.placement(self).ok()?;
            let is_plain = placement.views.list.len() == 1
                && !placement.location.kinds.has(MemoryKinds::PAGEABLE);
            is_plain.then_some(pool)
        };
        transfer(&pool(&sides[0])?, &pool(&sides[1])?, &sides[0].ids, &sides[1].ids)
            .plan(options)
            .ok()
    }

    /// `gpus` has, if anything, the GPU that each side of each run is known to be on.
    fn plan_runs<'a>(
        &self,
        runs: Vec<Run>,
        gpus: &[[Option<u32>; 2]],
        options: &Options,
    ) -> Result<Plan<'a>> {
        pairs::check(&runs)?;
        let mut pointers = PointerInfo::across_gpus(self.context());
        let mut sides = <[Location; 2]>::default();
        for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.bytes != 0) {
            for (side, start) in Side::BOTH.into_iter().zip([run.src, run.dst]) {
                let gpu = gpus.get(index).and_then(|gpus| Some(gpus[side]? as usize));
                let kind = pointers.add(
                    format_args!("the {side} of pair {index}"),
                    start,
                    run.bytes,
                    gpu,
                )?;
                let Location { kinds, gpus, .. } = &mut sides[side];
                (*kinds, *gpus) = (kinds.and(kind), gpus.and(std::mem::take(&mut pointers.gpus)));
            }
        }
        let boundaries = Arc::new(pointers.edges());
        sides.iter_mut().for_each(|side| side.boundaries = boundaries.clone());
        let kinds = sides.each_ref().map(|side| side.kinds);
        bind(self, Listed::new(runs, kinds, pointers, options.route), sides.into(), options)
    }
}
