//! Checks a transfer between a plain pool and a packed one, and picks its route.

mod launches;
mod sections;

use std::ops::Range;
use std::sync::OnceLock;

pub use launches::{Blocks, Stage, Target};
use sections::Group;

use super::ids::{self, HostIds};
use super::launch::link_sms;
use super::request::Request;
use super::route::{self, Choice};
use super::views::Views;
use crate::error::{check_equal, check_range};
use crate::types::ids::Unit;
use crate::types::launch::Hardware;
use crate::types::memory::Base;
use crate::types::memory_kind::MemoryKinds;
use crate::types::packed_format::Format;
use crate::{Error, Options, Result, Route, Shape};

/// Below this many unpacked bytes, staging's second step costs more than its DMAs save.
const SMALL_STAGED_TOTAL: u64 = 16 << 20;
/// From these lengths, DMAs in a batch and DMAs in a loop are faster than a kernel across the link.
const LONG_DMAS: [u64; 2] = [128 << 10, 2 << 20];
/// A warp has one tile in flight, so it takes this many SMs to fill the link.
const LINK_SMS: u32 = 16;
/// Work up to this size is over in microseconds, so it may have every SM.
const UNCAPPED_BYTES: u64 = 4 << 20;

/// A packed pool, as the planner sees it.
pub struct Packed<'a> {
    pub format: &'a Format,
    /// The shapes that its blocks stand for.
    pub members: &'a [Shape],
    /// Its memory, as blocks of bytes.
    pub bytes: &'a Views,
}

/// Checked work.
pub struct Work {
    pub packed_side: usize,
    /// Of the packed pool.
    pub start: Base,
    pub block_bytes: u64,
    /// The groups of each layer if the work goes layer by layer, and else one list of all.
    stages: Vec<Vec<Group>>,
    pub listed: HostIds,
    pub pairs: usize,
    request: Request,
    limits: [u32; 2],
    /// Without the overflows, and with them.
    staged_ranges: [OnceLock<Vec<Vec<Range<u64>>>>; 2],
}

/// Refuses what no transfer of a packed pool can do.
pub fn check_request(request: &Request) -> Result<()> {
    match (request.unit, request.in_place) {
        (Unit::Slot, _) => Err(Error::invalid(
            "the unit of a packed pool's transfer",
            "single tokens",
            "whole blocks, whose tokens are packed together",
        )),
        (_, true) => Err(Error::invalid("in_place", "set", "unset for a packed pool")),
        _ => Ok(()),
    }
}

pub fn plan(plain: &Views, packed: &Packed, packed_side: usize, request: &Request) -> Result<Work> {
    let by_side = |own, other| if packed_side == 0 { [own, other] } else { [other, own] };
    let members = by_side(packed.members, &plain.members[..]);
    let layers = request.checked_layers(members)?;
    let mut stages = sections::of(plain, packed.format, packed_side, request, &layers)?;
    check_equal("the number of destination blocks", request.ids[1].len(), request.ids[0].len())?;
    let limits = members.map(|members| members[0].blocks as u32);
    let listed = ids::check_lists(request, limits)?;
    if let Some(dst) = &listed[1] {
        ids::check_unordered(None, dst, false, Unit::Block, limits[1])?;
    }
    let listed = match listed {
        [Some(src), Some(dst)] => ids::without_padding([src, dst]).map(Some),
        listed => listed,
    };
    sections::check_alignment(&stages, 1 - packed_side)?;
    if plain.shares_memory_with(packed.bytes) {
        return Err(Error::Overlap {
            first: "the packed pool".into(),
            second: "the other pool".into(),
        });
    } else if packed_side == 0 && !plain.is_injective {
        let strides = format!("{:?}", plain.list[0].geometry.strides);
        let expected = "nested, and its arrays apart, so that no two elements can share a byte, to unpack into it";
        return Err(Error::invalid("the destination's list of strides", strides, expected));
    }

    let pairs = listed.iter().flatten().next().map_or(request.ids[0].len(), |ids| ids.len());
    for group in stages.iter().flatten() {
        check_range("the number of tiles to pack or unpack", pairs * group.tiles(), 0, 1 << 30)?;
    }
    stages.iter_mut().for_each(|groups| groups.retain(|_| pairs != 0));
    let bases = packed.bytes.list[0].geometry.bases.on_host.as_deref().unwrap_or_default();
    Ok(Work {
        packed_side,
        start: bases.first().copied().unwrap_or(Base { address: 0, kernel_offset: 0 }),
        block_bytes: packed.format.block_bytes as u64,
        stages,
        listed,
        pairs,
        request: request.clone(),
        limits,
        staged_ranges: Default::default(),
    })
}

impl Work {
    /// The unpacked bytes and the tiles of each stage.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, u64)> {
        self.stages.iter().map(|groups| {
            let sum = |of: fn(&Group) -> usize| {
                (self.pairs * groups.iter().map(of).sum::<usize>()) as u64
            };
            (sum(Group::plain_bytes), sum(Group::tiles))
        })
    }

    /// What a DMA must take of each packed block, for each stage.
    fn staged_ranges(&self, with_overflows: bool) -> &[Vec<Range<u64>>] {
        self.staged_ranges[usize::from(with_overflows)].get_or_init(|| {
            self.stages.iter().map(|groups| sections::ranges(groups, with_overflows)).collect()
        })
    }

    fn bytes(&self) -> u64 {
        self.sizes().map(|(bytes, _)| bytes).sum()
    }

    /// The most SMs for the kernel route. With a limit, blocks are large, so that few of them read
    /// the tables across the link.
    pub fn max_sms(&self, kinds: [MemoryKinds; 2], hardware: Hardware) -> Option<u32> {
        let sms =
            if self.bytes() > UNCAPPED_BYTES { link_sms(hardware, LINK_SMS) } else { hardware.sms };
        kinds[0].and(kinds[1]).has_host().then_some(sms)
    }

    /// Why it cannot be staged, if it cannot.
    fn staging_obstacle(&self, kinds: [MemoryKinds; 2], options: &Options) -> Option<&'static str> {
        let is_pageable = kinds[self.packed_side].has(MemoryKinds::PAGEABLE);
        let span =
            |ranges: &Vec<Range<u64>>| ranges.last().map_or(0, |last| last.end - ranges[0].start);
        if route::host_side(kinds) != Some(self.packed_side) {
            Some("only a packed pool on the host is staged, to or from a pool on the device")
        } else if self.listed[self.packed_side].is_none() || self.listed[0].is_none() {
            Some("staging needs the ids of the packed pool, and those of the source, on the host")
        } else if self
            .staged_ranges(is_pageable)
            .iter()
            .any(|ranges| span(ranges) > options.staging_buffer_bytes())
        {
            Some("one packed block does not fit in a quarter of staging_bytes")
        } else {
            None
        }
    }

    /// Why a kernel cannot reach both pools, if it cannot.
    fn kernel_obstacle(kinds: [MemoryKinds; 2]) -> Option<&'static str> {
        kinds[0]
            .and(kinds[1])
            .has(MemoryKinds::PAGEABLE)
            .then_some("a kernel cannot reach pageable memory")
    }

    fn has_long_dmas(&self, kinds: [MemoryKinds; 2], hardware: Hardware) -> bool {
        let least =
            LONG_DMAS[usize::from(hardware.batch_obstacle(kinds[self.packed_side]).is_some())];
        self.staged_ranges(false).iter().flatten().all(|range| range.end - range.start >= least)
    }

    pub fn choose(
        &self,
        kinds: [MemoryKinds; 2],
        options: &Options,
        hardware: Option<Hardware>,
    ) -> Result<Choice> {
        let is_on_host = !kinds[0].and(kinds[1]).has(MemoryKinds::DEVICE);
        let has_host_ids = self.listed.iter().all(Option::is_some);
        let obstacle = |route| match route {
            Route::Cpu if !is_on_host || !has_host_ids => {
                Some("the CPU cannot reach device memory")
            }
            Route::Cpu => None,
            Route::Kernel | Route::Staged if hardware.is_none() => Some("there is no GPU"),
            Route::Kernel | Route::Staged if !self.start.address.is_multiple_of(16) => {
                Some("the packed pool's memory does not start on a multiple of 16 bytes")
            }
            Route::Kernel => Self::kernel_obstacle(kinds),
            Route::Staged => self.staging_obstacle(kinds, options),
            _ => Some("the copy engines cannot pack or unpack"),
        };
        let is_large = self.bytes() >= SMALL_STAGED_TOTAL;
        let (route, reason) = match options.route {
            Route::Auto if is_on_host && has_host_ids => (Route::Cpu, "both pools are on the host"),
            Route::Auto if Self::kernel_obstacle(kinds).is_some() => {
                (Route::Staged, "a kernel cannot reach pageable memory")
            }
            Route::Auto
                if is_large
                    && obstacle(Route::Staged).is_none()
                    && hardware.is_some_and(|hardware| self.has_long_dmas(kinds, hardware)) =>
            {
                (Route::Staged, "long DMAs of packed blocks fill PCIe, and hold no SM")
            }
            Route::Auto => (Route::Kernel, "one launch reaches both pools"),
            named => (named, "it was asked for"),
        };
        match obstacle(route) {
            Some(why) if options.route == Route::Auto && route == Route::Staged => {
                Err(Error::unavailable(route, format!("{why}, and {reason}")))
            }
            Some(why) => Err(Error::unavailable(route, why)),
            None => Ok(Choice { route, reason }),
        }
    }
}
