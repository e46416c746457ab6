//! Work between a plain pool and a packed one.

mod cpu;
mod launches;
mod sections;
mod staging;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use kvferry_kernels::common::fault::Fault;
use kvferry_kernels::packing::{Spill, Staged};

use self::launches::{Blocks, Stage, Target};
use self::sections::Group;
use self::staging::PackedChunks;
use super::Job;
use crate::error::{check_equal, check_range};
use crate::exec::faults::Report;
use crate::exec::program::Program;
use crate::exec::staged::{Chunks, Stages, Staging};
use crate::pool::packed::Packed;
use crate::pool::placement::Placement;
use crate::transfer::budget::link_sms;
use crate::transfer::ids::{self, HostIds};
use crate::transfer::request::Request;
use crate::transfer::route::{DmaCost, Traffic};
use crate::tuning::PEER_SMS;
use crate::types::ids::Unit;
use crate::types::launch::Hardware;
use crate::types::memory::Base;
use crate::types::memory_kind::{Link, MemoryKinds};
use crate::{Codec, Error, Result, Side};

/// A warp has one tile in flight, so it takes this many SMs to fill the link.
const LINK_SMS: u32 = 16;
/// Work up to this size is over in microseconds, so it may have every SM.
const UNCAPPED_BYTES: u64 = 4 << 20;
const ONLY_FROM_HOST: &str =
    "only a packed pool on the host or on another GPU is staged, to or from a pool on the device";

pub struct Pack {
    codec: Codec,
    packed_side: Side,
    kinds: [MemoryKinds; 2],
    /// The addresses that each pool covers.
    spans: [Range<u64>; 2],
    /// Where the packed pool starts, and the distance between its blocks.
    start: Base,
    stride: u64,
    /// Its addresses count from `start`.
    spill: Option<Spill>,
    /// That of every block, and their number of tiles.
    header: [u32; 4],
    block_tiles: usize,
    /// The groups of each layer if the work goes layer by layer, and else one list of all.
    layers: Vec<Vec<Group>>,
    listed: HostIds,
    pairs: usize,
    request: Request,
    limits: [u32; 2],
    for_cpu: OnceLock<(Program, Vec<Stage>)>,
}

/// Refuses what no transfer of a packed pool can do.
fn check_request(request: &Request) -> Result<()> {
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

/// Between two packed pools, whole blocks move as bytes.
pub fn check_as_they_are([src, dst]: [&Packed; 2], request: &Request) -> Result<()> {
    check_request(request)?;
    dst.format.check_is("the destination pool", &src.format)?;
    if let Some(side) = Side::BOTH.into_iter().find(|&side| [src, dst][side].spill.is_some()) {
        let what = format!("the {side} of a transfer between two packed pools");
        return Err(Error::invalid(
            &what,
            "a pool with a spill area",
            "one in which any block fits",
        ));
    }
    if request.by_layer || request.layers.iter().chain(&request.heads).any(Option::is_some) {
        let what = "a transfer between two packed pools";
        return Err(Error::invalid(
            what,
            "of some layers or heads, or by layer",
            "of whole blocks",
        ));
    }
    Ok(())
}

impl Pack {
    pub fn new(
        sides: [&Placement; 2],
        packed: &Packed,
        packed_side: Side,
        request: &Request,
    ) -> Result<Self> {
        // 1. Pair the plain pool's arrays with their places in a packed block.
        check_request(request)?;
        if sides.iter().any(|side| side.location.has_holes) {
            let expected = "mapped throughout to pack or unpack";
            return Err(Error::invalid("a pool's memory", "partly unmapped", expected));
        }
        let (bytes, plain) = (&sides[packed_side].views, &sides[packed_side.other()].views);
        let members = packed_side.pair(&packed.members[..], &plain.members[..]);
        let mut layers = sections::of(
            plain,
            &packed.format,
            packed_side,
            request,
            &request.checked_layers(members)?,
        )?;

        // 2. Check the ids.
        check_equal(
            "the number of destination blocks",
            request.ids[1].len(),
            request.ids[0].len(),
        )?;
        let limits = members.map(|members| members[0].blocks as u32);
        let mut listed = ids::check_lists(request, limits)?;
        if let Some(dst) = &listed[1] {
            ids::check_unordered(None, dst, false, Unit::Block, limits[1])?;
        }
        if let [Some(src), Some(dst)] = listed {
            listed = ids::without_padding([src, dst]).map(Some);
        }

        // 3. Check the memory.
        sections::check_alignment(&layers, packed_side.other())?;
        if plain.shares_memory_with(bytes) {
            return Err(Error::Overlap {
                first: "the packed pool".into(),
                second: "the other pool".into(),
            });
        } else if packed_side == Side::Source && !plain.is_injective {
            let strides = format!("{:?}", plain.list[0].geometry.strides);
            let expected = "nested, and its arrays apart, so that no two elements can share a byte, to unpack into it";
            return Err(Error::invalid("the destination's list of strides", strides, expected));
        }
        let pairs = listed.iter().flatten().next().map_or(request.ids[0].len(), |ids| ids.len());
        for group in layers.iter().flatten() {
            check_range(
                "the number of tiles to pack or unpack",
                pairs * group.tiles(),
                0,
                1 << 30,
            )?;
        }
        layers.iter_mut().for_each(|groups| groups.retain(|_| pairs != 0));
        let bases = bytes.list[0].geometry.bases.on_host.as_deref().unwrap_or_default();
        Ok(Self {
            codec: packed.format.codec,
            packed_side,
            kinds: sides.map(|side| side.location.kinds),
            spans: sides.map(|side| side.views.span.clone()),
            start: bases.first().copied().unwrap_or_default(),
            stride: packed.stride as u64,
            spill: packed.spill.as_ref().map(|area| area.table),
            header: packed.format.header,
            block_tiles: packed.format.tiles,
            layers,
            listed,
            pairs,
            request: request.clone(),
            limits,
            for_cpu: OnceLock::new(),
        })
    }

    /// The unpacked bytes and the tiles of each layer.
    fn sizes(&self) -> impl Iterator<Item = (u64, u64)> {
        self.layers.iter().map(|groups| {
            let sum = |of: fn(&Group) -> usize| {
                (self.pairs * groups.iter().map(of).sum::<usize>()) as u64
            };
            (sum(Group::plain_bytes), sum(Group::tiles))
        })
    }

    fn total(&self) -> (u64, u64) {
        self.sizes().fold((0, 0), |sums, (bytes, tiles)| (sums.0 + bytes, sums.1 + tiles))
    }

    /// The groups of each stage.
    fn stages(&self, stages: Stages) -> Cow<'_, [Vec<Group>]> {
        if stages == Stages::SINGLE_LAYERS {
            return Cow::Borrowed(&self.layers);
        }
        self.layers[stages.first_layer..].chunks(stages.layers_each).map(sections::merged).collect()
    }

    /// What a kernel can reach stays in the packed pool, if it is seldom needed or would take DMAs of its own.
    fn staged(&self, groups: &[Group]) -> Staged {
        let is_peer = Link::between(self.kinds) == Link::Peer;
        if is_peer || self.kinds[self.packed_side].has(MemoryKinds::PAGEABLE) {
            Staged::Overflows
        } else if groups.iter().map(Group::tiles).sum::<usize>() == self.block_tiles {
            Staged::Headers
        } else {
            Staged::Tiles
        }
    }

    fn kernel_obstacle(&self) -> Option<&'static str> {
        if !(self.start.address | self.stride).is_multiple_of(16) {
            Some("the packed pool's blocks do not start on multiples of 16 bytes")
        } else if self.spill.is_some() && self.kinds[self.packed_side].has(MemoryKinds::PAGEABLE) {
            Some("a pool with a spill area must be pinned or registered")
        } else {
            None
        }
    }
}

impl Job for Pack {
    fn traffic(&self) -> Traffic {
        let (bytes, runs) = self.total();
        Traffic {
            layers: self.request.by_layer.then_some(self.layers.len()),
            has_device_tables: self.listed.iter().any(Option::is_none),
            codec: Some((self.codec, self.packed_side)),
            kernel_obstacle: self.kernel_obstacle(),
            staged: Err(ONLY_FROM_HOST),
            ..Traffic::new(self.kinds, DmaCost { bytes, runs, ..DmaCost::default() })
        }
    }

    fn staged_cost(&self, staging: Staging) -> Result<DmaCost, &'static str> {
        if staging.host_side != self.packed_side {
            return Err(ONLY_FROM_HOST);
        } else if staging.is_between_gpus && self.spill.is_some() {
            return Err("a pool with a spill area cannot be staged from one GPU to another");
        } else if self.listed[self.packed_side].is_none() || self.listed[Side::Source].is_none() {
            return Err(
                "staging needs the ids of the packed pool, and those of the source, on the host",
            );
        }
        let (mut cost, pairs) = (DmaCost::default(), self.pairs as u64);
        for groups in self.stages(staging.stages).iter() {
            let ranges = sections::ranges(groups, self.staged(groups));
            cost.step_bytes = cost.step_bytes.max(sections::span(&ranges));
            cost.bytes += pairs * ranges.iter().map(|range| range.end - range.start).sum::<u64>();
            cost.runs += pairs * ranges.len() as u64;
        }
        match cost.step_bytes <= staging.buffer_bytes {
            true => Ok(cost),
            false => Err("one packed block does not fit in a quarter of staging_bytes"),
        }
    }

    fn layer_sizes(&self) -> Option<Vec<(u64, u64)>> {
        self.request.by_layer.then(|| self.sizes().collect())
    }

    fn report(&self) -> Option<Report> {
        let may_fail = self.packed_side == Side::Source
            || self.spill.is_some()
            || self.listed.iter().any(Option::is_none);
        may_fail.then_some(Report { unit: Unit::Block, limits: self.limits })
    }

    fn kernels(&self, hardware: Hardware, max_sms: Option<u32>) -> Result<Program> {
        // With a limit, blocks are large, so that few of them read the tables across the link.
        let own_limit = match Link::between(self.kinds) {
            Link::WithinGpu => None,
            _ if self.total().0 <= UNCAPPED_BYTES => Some(hardware.sms),
            Link::Peer => Some(PEER_SMS.min(hardware.sms)),
            _ => Some(link_sms(hardware, LINK_SMS)),
        };
        let max_sms = max_sms.or(own_limit);
        let (mut program, stages) = self.program(&self.layers, Target::Kernel, max_sms);
        for stage in stages {
            program.launches.extend(stage.launches(
                0..self.pairs,
                0,
                Blocks::new(max_sms, hardware),
            ));
            program.layer_ends.extend(self.request.by_layer.then_some(program.launches.len()));
        }
        Ok(program)
    }

    fn chunks(
        &self,
        staging: Staging,
        hardware: Hardware,
        max_sms: Option<u32>,
    ) -> Result<(Box<dyn Chunks>, Program)> {
        let (mut program, stages) =
            self.program(&self.stages(staging.stages), Target::Staged, max_sms);
        let blocks = Blocks::new(max_sms, hardware);
        for launch in stages.iter().flat_map(|stage| stage.launches(0..1, 0, blocks)) {
            if program.launches.iter().all(|other| other.entry != launch.entry) {
                program.launches.push(launch);
            }
        }
        let chunks = PackedChunks {
            stages,
            blocks,
            packed_side: self.packed_side,
            start: self.start.address,
            stride: self.stride,
            ids: self.listed[self.packed_side].clone().expect("it has a staged cost"),
        };
        Ok((Box::new(chunks), program))
    }

    unsafe fn run_on_cpu(&self, layer: usize) -> Option<Fault> {
        let (program, stages) =
            self.for_cpu.get_or_init(|| self.program(&self.layers, Target::Cpu, None));
        // SAFETY: the same contract.
        unsafe {
            cpu::run(stages[layer].kernels(0..self.pairs, 0), &program.tables, self.spans.clone())
        }
    }
}
