//! Picks a route, or checks the one that was asked for.

use crate::exec::staged::{Stages, Staging};
use crate::tuning::*;
use crate::types::launch::Hardware;
use crate::types::memory_kind::{Link, MemoryKinds};
use crate::{Codec, Error, Options, Result, Route, Side};

pub const DEVICE_TABLES: &str = "only a kernel can read tables on the device";
pub const IN_PLACE: &str =
    "it reads every source before it overwrites any, as only a kernel or the CPU can";
pub const NOT_STAGED: &str = "it serves copies between the host and a GPU or between two GPUs, in pieces of at most a quarter of staging_bytes";
pub const NO_PEER_ACCESS: &str = "there is no peer access to the other GPU's memory";

/// What some work costs the copy engines.
#[derive(Clone, Copy, Debug, Default)]
pub struct DmaCost {
    pub bytes: u64,
    pub runs: u64,
    /// The 2D copies that could move it.
    pub rectangles: Option<u64>,
    /// The least that a staging buffer must hold.
    pub step_bytes: u64,
}

/// What the choice of a route depends on.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub kinds: [MemoryKinds; 2],
    /// The work itself, whose runs are tiles if it has a codec.
    pub direct: DmaCost,
    pub layers: Option<usize>,
    /// Whether only a kernel can find some of its addresses.
    pub has_device_tables: bool,
    pub is_in_place: bool,
    /// Whether all of the source lies on one GPU, and all of the destination on another.
    pub is_between_two_gpus: bool,
    /// The codec and its side, if it packs or unpacks.
    pub codec: Option<(Codec, Side)>,
    /// Why no kernel can serve, if there is a reason beside pageable memory.
    pub kernel_obstacle: Option<&'static str>,
    /// [`with_staging`](Self::with_staging) fills in these two.
    pub staged: Result<DmaCost, &'static str>,
    pub stages: Option<Stages>,
}

/// What is known only when a run is queued. A plan is made for the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub is_capturing: bool,
    pub is_one_layer: bool,
    /// For each side that the host can be on, whether another stream has DMAs queued.
    pub dmas_ahead: [bool; 2],
    pub lacks_buffers: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub route: Route,
    pub reason: &'static str,
    /// Present if the route is `Staged` and there is something to move.
    pub staging: Option<Staging>,
}

impl DmaCost {
    fn calls(self) -> u64 {
        self.rectangles.unwrap_or(self.runs)
    }

    fn run_bytes(self) -> u64 {
        self.bytes / self.runs.max(1)
    }

    fn fills_link(self, can_batch: bool) -> bool {
        let are_few_and_long = |calls: u64| {
            calls == 1 || calls <= MAX_QUEUED_CALLS && self.bytes / calls >= LONG_RUN_IN_LOOP
        };
        are_few_and_long(self.runs)
            || can_batch && self.run_bytes() >= LONG_RUN_IN_BATCH
            || self.rectangles.is_some_and(are_few_and_long) && self.run_bytes() >= WIDE_ROW
    }
}

impl Traffic {
    /// That of plain copies.
    pub fn new(kinds: [MemoryKinds; 2], direct: DmaCost) -> Self {
        Self {
            kinds,
            direct,
            layers: None,
            has_device_tables: false,
            is_in_place: false,
            is_between_two_gpus: false,
            codec: None,
            kernel_obstacle: None,
            staged: Err(NOT_STAGED),
            stages: None,
        }
    }

    fn has(&self, kind: MemoryKinds) -> bool {
        self.kinds[0].and(self.kinds[1]).has(kind)
    }

    pub fn lacks_peer_access(&self) -> bool {
        self.has(MemoryKinds::OUT_OF_REACH)
    }

    fn can_batch(&self, hardware: Hardware) -> bool {
        hardware.batch_obstacle(self.kinds[0].and(self.kinds[1])).is_none()
    }

    /// `cost` with no 2D copies if memory is pinned in strips, which they cannot span.
    fn realistic(&self, cost: DmaCost) -> DmaCost {
        DmaCost {
            rectangles: cost.rectangles.filter(|_| !self.has(MemoryKinds::IN_STRIPS)),
            ..cost
        }
    }

    /// Works out what staging would cost, which takes time, if the work might be staged.
    pub fn with_staging(
        mut self,
        options: &Options,
        hardware: Option<Hardware>,
        cost: impl Fn(Staging) -> Result<DmaCost, &'static str>,
    ) -> Self {
        let least =
            if self.codec.is_some() { SMALL_STAGED_PACKED_TOTAL } else { SMALL_STAGED_TOTAL };
        let is_pageable = self.has(MemoryKinds::PAGEABLE);
        let is_candidate = match options.route {
            Route::Auto if self.is_between_two_gpus => self.lacks_peer_access(),
            Route::Auto => self.direct.bytes >= least || is_pageable,
            route => route == Route::Staged,
        };
        let (Some(staging), Some(hardware)) = (self.staging(options), hardware) else {
            return self;
        };
        if staging.is_between_gpus && self.has_device_tables {
            self.staged = Err("to gather, copy and scatter needs the ids on the host");
        } else if is_candidate && self.direct.runs != 0 {
            self.staged = cost(staging).map(|cost| self.realistic(cost));
        }
        if let Some(stages) = self
            .best_stages(staging.buffer_bytes)
            .filter(|_| options.route == Route::Auto && !is_pageable && !staging.is_between_gpus)
        {
            let is_fast = |cost: DmaCost| {
                cost.run_bytes() >= MIN_RUN_OF_STAGE
                    && (self.can_batch(hardware) || cost.fills_link(false))
            };
            let cost = cost(Staging { stages, ..staging });
            self.stages = cost.is_ok_and(|cost| is_fast(self.realistic(cost))).then_some(stages);
        }
        self
    }

    fn staging(&self, options: &Options) -> Option<Staging> {
        let host_side = match Link::between(self.kinds) {
            Link::Peer if self.is_between_two_gpus => {
                self.codec.map_or(Side::Destination, |(_, packed_side)| packed_side)
            }
            link => link.host_side()?,
        };
        Some(Staging {
            host_side,
            is_between_gpus: self.is_between_two_gpus,
            buffer_bytes: options.staging_buffer_bytes(),
            uses_cpu: false,
            stages: Stages::SINGLE_LAYERS,
        })
    }

    /// A model starts once the host has queued every stage, and then trails by one stage. More stages
    /// lengthen the first delay and shorten the second, so the best number makes them equal.
    fn best_stages(&self, buffer_bytes: u64) -> Option<Stages> {
        let (layers, cost) = (self.layers?, self.staged.ok()?);
        let in_rows =
            cost.rectangles.map_or(u64::MAX, |calls| calls.saturating_mul(BYTES_PER_2D_COPY));
        let queueing =
            in_rows.min(cost.runs.saturating_mul(BYTES_PER_BATCHED_COPY)) / layers as u64;
        // A stage that filled no buffer would be over before the model let the last one's scatter run.
        let most = (cost.bytes / buffer_bytes).max(FEW_STAGES);
        let count = (cost.bytes / queueing.max(1)).isqrt().min(most);
        let layers_each = layers.div_ceil(count.max(1) as usize);
        // The kernel route moves the first layers while the host is still queueing the rest.
        let first_layer = (layers - 1) % layers_each + 1;
        (layers_each > 1 && layers / layers_each >= MIN_STAGES)
            .then_some(Stages { first_layer, layers_each })
    }

    /// Whether to stage it in pinned memory, for CPU threads to move its short pageable runs.
    fn suits_cpu(&self, moment: Moment) -> bool {
        let is_many = |cost: DmaCost| {
            cost.calls() >= MIN_CALLS_FOR_CPU && cost.bytes / cost.calls() < LONG_RUN_IN_BATCH
        };
        self.has(MemoryKinds::PAGEABLE)
            && self.codec.is_none()
            && !(moment.is_capturing || moment.lacks_buffers)
            && is_many(self.direct)
            && self.staged.is_ok_and(|cost| is_many(cost) && cost.step_bytes <= PINNED_BUFFER_BYTES)
    }

    fn staging_fills_link(&self, hardware: Hardware) -> bool {
        let has_many_short_rows = |cost: DmaCost, layers: usize| {
            cost.run_bytes() < MIN_RUN_OF_STAGE && cost.runs > MAX_SHORT_ROWS * layers as u64
        };
        self.staged.is_ok_and(|cost| match (self.codec, self.can_batch(hardware)) {
            _ if self.layers.is_some_and(|layers| has_many_short_rows(cost, layers)) => false,
            (None, can_batch) => cost.fills_link(can_batch),
            (Some(_), true) => cost.run_bytes() >= LONG_PACKED_RUN_IN_BATCH,
            (Some(_), false) => cost.run_bytes() >= LONG_PACKED_RUN_IN_LOOP,
        })
    }

    /// Why the copy engines cannot do it alone, if they cannot.
    fn dma_obstacle(&self) -> Option<&'static str> {
        if self.codec.is_some() {
            Some("the copy engines cannot pack or unpack")
        } else if self.has_device_tables {
            Some(DEVICE_TABLES)
        } else {
            self.is_in_place.then_some(IN_PLACE)
        }
    }

    fn obstacle(&self, route: Route, hardware: Option<Hardware>) -> Option<&'static str> {
        const NO_GPU: &str = "the device is the CPU";
        let DmaCost { runs, rectangles, .. } = self.direct;
        match (route, hardware) {
            (Route::Cpu, _) if self.has(MemoryKinds::DEVICE) => {
                Some("the CPU cannot reach device memory")
            }
            (Route::Cpu, _) => self.has_device_tables.then_some(DEVICE_TABLES),
            (Route::Kernel | Route::Staged, None) => Some(NO_GPU),
            (Route::Kernel, _) if self.has(MemoryKinds::PAGEABLE) => {
                Some("no kernel can reach pageable memory; pin or register it")
            }
            (Route::Kernel, _) if self.lacks_peer_access() => Some(NO_PEER_ACCESS),
            (Route::Kernel, _) => self.kernel_obstacle,
            (Route::Staged, _) => self.kernel_obstacle.or(self.staged.err().filter(|_| runs != 0)),
            _ if self.dma_obstacle().is_some() => self.dma_obstacle(),
            (_, None) => Some(NO_GPU),
            (Route::Pitched, _) if runs > 1 && rectangles.is_none() => {
                Some("the pieces are not rows at a pitch from their width to 2147483647")
            }
            (Route::Batch, Some(hardware)) => {
                hardware.batch_obstacle(self.kinds[0].and(self.kinds[1]))
            }
            _ => None,
        }
    }
}

/// `hardware` is `None` without a GPU. A choice that succeeds at one moment does so at all.
pub fn choose(
    options: &Options,
    traffic: &Traffic,
    hardware: Option<Hardware>,
    moment: Moment,
) -> Result<Choice> {
    let stages = traffic.stages.filter(|_| !(moment.is_one_layer || moment.is_capturing));
    let is_on_host = Link::between(traffic.kinds) == Link::WithinHost;
    let (route, reason) = match (options.route, hardware) {
        (Route::Auto, Some(hardware))
            if traffic.has_device_tables || traffic.direct.runs != 0 && !is_on_host =>
        {
            if traffic.has(MemoryKinds::PAGEABLE) {
                pick_for_pageable(traffic, hardware, moment)
            } else if traffic.has(MemoryKinds::PEER) {
                pick_for_peers(traffic)
            } else {
                pick(traffic, hardware, moment, stages.is_some())
            }
        }
        (Route::Auto, _) if traffic.direct.runs == 0 => {
            return Ok(Choice {
                route: Route::Cpu,
                reason: "there is nothing to move",
                staging: None,
            });
        }
        (Route::Auto, _) => (Route::Cpu, "both sides are host memory"),
        (named, _) => (named, "it was asked for"),
    };
    match traffic.obstacle(route, hardware) {
        Some(why) if (options.route, route) == (Route::Auto, Route::Staged) => {
            let reason = if traffic.lacks_peer_access() { NO_PEER_ACCESS } else { reason };
            return Err(Error::unavailable(route, format!("{why}, and {reason}")));
        }
        Some(why) => return Err(Error::unavailable(route, why)),
        None => {}
    }
    let mut staging =
        traffic.staging(options).filter(|_| route == Route::Staged && traffic.staged.is_ok());
    if let Some(staging) = &mut staging {
        staging.stages = stages.unwrap_or(staging.stages);
        if traffic.suits_cpu(moment) {
            (staging.uses_cpu, staging.buffer_bytes) =
                (true, staging.buffer_bytes.min(PINNED_BUFFER_BYTES));
        }
    }
    Ok(Choice { route, reason, staging })
}

fn pick_for_peers(traffic: &Traffic) -> (Route, &'static str) {
    let (direct, is_direct) = (traffic.direct, traffic.dma_obstacle().is_none());
    // Without peer access the driver has only single copies.
    let are_long = is_direct && DmaCost { rectangles: None, ..direct }.fills_link(false);
    match traffic.lacks_peer_access() {
        false if are_long && direct.bytes >= SMALL_TOTAL => {
            (Route::CopyEngine, "with peer access, long pieces reach the other GPU without an SM")
        }
        false => (Route::Kernel, "with peer access, one launch reaches both GPUs"),
        true if are_long || is_direct && traffic.staged.is_err() => (
            Route::CopyEngine,
            "with no peer access, the driver copies each piece through the host",
        ),
        true => (Route::Staged, "with no peer access, it gathers, copies and scatters"),
    }
}

fn pick_for_pageable(
    traffic: &Traffic,
    hardware: Hardware,
    moment: Moment,
) -> (Route, &'static str) {
    const REASON: &str = "no kernel can reach pageable memory";
    let direct = traffic.direct;
    let saves_copies = |staged: DmaCost| {
        staged.runs * MIN_STAGING_GAIN <= direct.runs && staged.calls() <= direct.calls()
    };
    if traffic.codec.is_some() {
        (Route::Staged, REASON)
    } else if let Some(reason) = traffic.dma_obstacle() {
        (Route::Kernel, reason)
    } else if traffic.suits_cpu(moment) {
        (
            Route::Staged,
            "CPU threads move short pieces of pageable memory faster than the driver does",
        )
    } else if !moment.lacks_buffers
        && !direct.fills_link(traffic.can_batch(hardware))
        && traffic.staged.is_ok_and(saves_copies)
    {
        (Route::Staged, "no kernel can reach pageable memory, and its pieces are the longer")
    } else {
        (Route::CopyEngine, REASON)
    }
}

fn pick(
    traffic: &Traffic,
    hardware: Hardware,
    moment: Moment,
    has_stages: bool,
) -> (Route, &'static str) {
    let (link, direct) = (Link::between(traffic.kinds), traffic.realistic(traffic.direct));
    let may_stage = !moment.lacks_buffers && traffic.kernel_obstacle.is_none();
    let is_direct = traffic.dma_obstacle().is_none();
    let is_behind = link.host_side().is_some_and(|side| moment.dmas_ahead[side]);
    if is_behind && direct.bytes <= MAX_TOTAL_TO_OVERTAKE {
        (Route::Kernel, "a copy engine would first finish another stream's queue")
    } else if is_direct && link == Link::WithinGpu {
        (Route::Kernel, "one launch moves every piece on the device")
    } else if is_direct && direct.bytes < SMALL_TOTAL {
        (Route::Kernel, "a kernel starts sooner than a copy engine")
    } else if is_direct
        && direct.rectangles.is_none()
        && (LONG_RUN_IN_BATCH..RUN_THAT_MATCHES_KERNEL).contains(&direct.run_bytes())
        && !traffic.staged.is_ok_and(|staged| staged.runs != direct.runs)
        && direct.runs > 1
        && !has_stages
    {
        (Route::Kernel, "a kernel is still ahead of a batch of pieces this long")
    } else if is_direct && direct.fills_link(traffic.can_batch(hardware)) {
        (Route::CopyEngine, "long pieces fill PCIe without an SM")
    } else if may_stage && has_stages {
        (Route::Staged, "several layers at a time are long enough on the host for a copy engine")
    } else if may_stage && traffic.staging_fills_link(hardware) {
        (Route::Staged, "the host side's pieces are long enough for a copy engine")
    } else if is_direct && direct.rectangles == Some(1) {
        (Route::CopyEngine, "one 2D copy moves it without an SM")
    } else if traffic.codec.is_some() {
        (Route::Kernel, "one launch reaches both pools")
    } else {
        (
            Route::Kernel,
            traffic.dma_obstacle().unwrap_or("the pieces are too short for a copy engine"),
        )
    }
}
