//! Makes a plan of a job, and sends each run of it by the route that suits the moment.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use kvferry_kernels::common::fault::Fault;
use parking_lot::Mutex;

use super::fetch::Fetch;
use super::jobs::Job;
use super::route::{Choice, Moment, Traffic, choose};
use crate::device::location::Location;
use crate::device::pointer_info::PointerInfo;
use crate::device::state::Gpu;
use crate::device::table_pool::Block;
use crate::exec::between_gpus::BetweenGpus;
use crate::exec::dma::Dma;
use crate::exec::executor::{Executor, Queue};
use crate::exec::faults::Written;
use crate::exec::kernels::{Kernels, Launcher};
use crate::exec::plan::Summary;
use crate::exec::staged::{Staged, Staging};
use crate::types::memory_kind::MemoryKinds;
use crate::{Device, Error, Options, Plan, Result, Route, Side, WorkLog};

/// What a job moves between. Work on raw addresses has only the first.
#[derive(Default)]
pub struct Ends {
    pub sides: [Location; 2],
    /// The pools' tables of addresses. A run on any route may turn to a kernel, which reads them.
    pub tables: Vec<Arc<Block>>,
    pub logs: [Option<Arc<WorkLog>>; 2],
    pub written: Option<Written>,
    /// Present if the work might do without a kernel once its ids were on the host.
    pub fetch: Option<Fetch>,
}

impl Ends {
    /// The GPUs of the two sides, if each lies on just one and they differ.
    fn two_gpus(&self) -> Option<[usize; 2]> {
        let [src, dst] = self.sides.each_ref().map(|side| side.gpus.only());
        Some([src?, dst?]).filter(|_| src != dst)
    }
}

impl From<[Location; 2]> for Ends {
    fn from(sides: [Location; 2]) -> Self {
        Self { sides, ..Self::default() }
    }
}

pub fn bind<'a>(
    device: &Device,
    job: impl Job,
    mut ends: Ends,
    options: &Options,
) -> Result<Plan<'a>> {
    // 1. Choose a route.
    options.check()?;
    let hardware = device.hardware();
    let gpus = ends.two_gpus();
    let traffic = Traffic { is_between_two_gpus: gpus.is_some(), ..job.traffic() };
    let traffic = traffic.with_staging(options, hardware, |staging| job.staged_cost(staging));
    let choice = choose(options, &traffic, hardware, Moment::default())?;
    for side in Side::BOTH {
        if ends.sides[side].has_holes && !traffic.has_device_tables {
            ends.sides[side].boundaries =
                Arc::new(mapped_regions(device, &job, &traffic, side)?.edges());
        }
    }
    ends.fetch.take_if(|_| choice.route != Route::Kernel);
    let mut summary = Summary {
        route: choice.route,
        reason: if ends.fetch.is_some() { Fetch::REASON } else { choice.reason },
        kinds: traffic.kinds,
        bytes: traffic.direct.bytes,
        runs: traffic.direct.runs,
        layers: job.layer_sizes(),
        codec: traffic.codec,
        gpus: ends.sides[0].gpus.and(ends.sides[1].gpus),
        report: job.report(),
        written: ends.written.take(),
        pools: std::mem::take(&mut ends.logs),
        ..Summary::default()
    };

    // 2. Load the kernels that its first layer needs. Other routes' are loaded when a run takes them.
    let mut router = Router {
        device: device.clone(),
        job: Arc::new(job),
        options: options.clone(),
        traffic,
        planned: choice.route,
        ends,
        kernels: OnceLock::new(),
        staged: Mutex::default(),
        between_gpus: None,
    };
    if let Some((staging, gpus)) = choice.staging.zip(gpus) {
        router.between_gpus = Some(router.stage_between(gpus, staging)?);
        return Ok(Plan::new(device, summary, router));
    }
    if let Some(Staging { uses_cpu: false, buffer_bytes, .. }) = choice.staging {
        device.gpu()?.shared.staging.resize(buffer_bytes)?;
    }
    match choice.staging {
        Some(staging) if staging.stages.first_layer == 0 => drop(router.staged(staging)?),
        Some(_) => drop(router.kernels()?),
        None if choice.route == Route::Kernel && summary.runs != 0 => {
            summary.launch = router.kernels()?.size()
        }
        None => {}
    }
    Ok(Plan::new(device, summary, router))
}

/// Holes in reserved addresses come and go, so this checks that the job's runs are mapped now.
fn mapped_regions(
    device: &Device,
    job: &dyn Job,
    traffic: &Traffic,
    side: Side,
) -> Result<PointerInfo> {
    let is_peer = traffic.kinds[side].has(MemoryKinds::PEER);
    let pointers = if is_peer { PointerInfo::across_gpus } else { PointerInfo::new };
    let (mut pointers, mut result) = (pointers(device.context()), Ok(()));
    for runs in (0..traffic.layers.unwrap_or(1)).flat_map(|layer| job.runs(Route::Cpu, layer)) {
        runs.sequence.visit(0..runs.sequence.bytes(), &mut |run| {
            let (what, start) = (format_args!("the {side}"), [run.src, run.dst][side]);
            result =
                result.clone().and_then(|()| pointers.add(what, start, run.bytes, None).map(drop));
        });
    }
    result.map(|()| pointers)
}

struct Router {
    device: Device,
    /// The driver's thread shares it on the CPU route, so it holds nothing of CUDA's.
    job: Arc<dyn Job>,
    options: Options,
    traffic: Traffic,
    planned: Route,
    ends: Ends,
    kernels: OnceLock<Kernels>,
    staged: Mutex<Vec<Arc<Staged>>>,
    /// Present if it is staged from one GPU to another.
    between_gpus: Option<BetweenGpus>,
}

impl Router {
    fn kernels(&self) -> Result<&Kernels> {
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let gpu = self.device.gpu()?;
        let kernels = Kernels::new(
            gpu,
            self.job.kernels(gpu.hardware(), self.options.max_sms)?,
            Launcher::Node,
        )?;
        Ok(self.kernels.get_or_init(|| kernels))
    }

    fn staged(&self, staging: Staging) -> Result<Arc<Staged>> {
        let mut known = self.staged.lock();
        if let Some(staged) = known.iter().find(|staged| staged.staging == staging) {
            return Ok(staged.clone());
        }
        Ok(known.push_mut(Arc::new(self.stage(self.device.gpu()?, staging)?)).clone())
    }

    /// `gpu` runs the kernels.
    fn stage(&self, gpu: Gpu, staging: Staging) -> Result<Staged> {
        let (chunks, program) = self.job.chunks(staging, gpu.hardware(), self.options.max_sms)?;
        let kernels = Kernels::new(gpu, program, Launcher::Node)?;
        let host = self.ends.sides[staging.host_side].clone();
        Ok(Staged { staging, chunks, gpu, kernels, host })
    }

    /// Each GPU's kernels see the other side as the host. A packed pool needs none, since its blocks are long.
    fn stage_between(&self, gpus: [usize; 2], staging: Staging) -> Result<BetweenGpus> {
        let [gather, scatter] = Side::BOTH.map(|side| {
            let is_packed = self.traffic.codec.is_some_and(|(_, packed)| packed == side);
            let stage = || {
                let gpu = Gpu::open(gpus[side], !self.device.gpu()?.is_tuned)?;
                gpu.shared.staging.resize(staging.buffer_bytes)?;
                self.stage(gpu, Staging { host_side: side.other(), ..staging })
            };
            (!is_packed).then(stage).transpose()
        });
        Ok(BetweenGpus([gather?, scatter?]))
    }

    fn choose(&self, moment: Moment) -> Result<Choice> {
        choose(&self.options, &self.traffic, self.device.hardware(), moment)
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn send(&self, queue: &Queue, moment: Moment) -> Result<Route> {
        let Choice { route, staging, .. } = self.choose(moment)?;
        // SAFETY: the same contract.
        unsafe {
            match (route, staging) {
                (_, Some(staging)) => self.send_staged(queue, moment, staging),
                (Route::Kernel, _) => self.kernels()?.enqueue(queue),
                (Route::Cpu, _) => self.send_to_cpu(queue),
                _ => self.send_to_copy_engines(queue, route),
            }
        }
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn send_staged(&self, queue: &Queue, moment: Moment, staging: Staging) -> Result<Route> {
        let without_buffers = Moment { lacks_buffers: true, ..moment };
        let is_another_route = self.choose(without_buffers)?.staging != Some(staging);
        let Range { start, end } = queue.layers;
        let first = start.max(staging.stages.first_layer);
        let rest = Queue { layers: first..end, ..queue.clone() };
        // SAFETY: the same contract.
        unsafe {
            if first != start {
                self.kernels()?.enqueue(&Queue { layers: start..first, ..queue.clone() })?;
            }
            match self.staged(staging)?.enqueue(&rest, is_another_route)? {
                true => Ok(Route::Staged),
                false => self.send(&rest, without_buffers),
            }
        }
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn send_to_copy_engines(&self, queue: &Queue, route: Route) -> Result<Route> {
        let (sides, mut first_call) = (self.ends.sides.each_ref(), None);
        let dma = Dma { route, sides, follows_others: self.traffic.layers.is_some() };
        for layer in queue.layers.clone() {
            for runs in self.job.runs(route, layer) {
                // SAFETY: the same contract.
                first_call.get_or_insert(unsafe { dma.submit(queue, &runs) }?);
            }
            queue.end_layer(layer)?;
        }
        Ok(first_call.unwrap_or(route))
    }

    /// # Safety
    /// As for [`Executor::enqueue`].
    unsafe fn send_to_cpu(&self, queue: &Queue) -> Result<Route> {
        for layer in queue.layers.clone() {
            let (job, fault_address) = (self.job.clone(), queue.run.fault_address);
            // SAFETY: the caller vouches for the memory until the work is done, and the run keeps the
            // place for its fault as long.
            let work = move || unsafe {
                if let Some(fault) = job.run_on_cpu(layer).filter(|_| fault_address != 0) {
                    (fault_address as *mut Fault).write_volatile(fault);
                }
            };
            // SAFETY: the work holds and uses nothing of CUDA's.
            unsafe { queue.stream.call(queue.run.is_capturing, work) }?;
            queue.end_layer(layer)?;
        }
        Ok(Route::Cpu)
    }
}

impl Executor for Router {
    unsafe fn enqueue(&self, queue: &Queue) -> Result<Route> {
        if self.traffic.direct.runs == 0 {
            return queue
                .layers
                .clone()
                .try_for_each(|layer| queue.end_layer(layer))
                .map(|()| self.planned);
        }
        self.ends.tables.iter().for_each(|table| queue.keep(table.clone()));
        let run = queue.run;
        if run.is_capturing && (self.between_gpus.is_some() || self.traffic.lacks_peer_access()) {
            let why = "a graph can copy from one GPU to another only by peer access";
            return Err(Error::unavailable(self.planned, why));
        } else if let Some(staged) = &self.between_gpus {
            // SAFETY: the same contract.
            return unsafe { staged.enqueue(queue) }.map(|()| Route::Staged);
        }
        let moment = Moment {
            is_capturing: run.is_capturing,
            is_one_layer: run.is_one_layer,
            dmas_ahead: run.dmas_ahead,
            lacks_buffers: false,
        };
        // SAFETY: the same contract, and a plan with fetched ids moves the same memory.
        unsafe {
            match self.ends.fetch.as_ref().map_or(Ok(None), |fetch| fetch.plan(queue))? {
                Some(with_host_ids) => with_host_ids.executor().enqueue(queue),
                None => self.send(queue, moment),
            }
        }
    }

    unsafe fn run_here(&self, layers: Range<usize>) -> Option<Option<Fault>> {
        let layers = layers.filter(|_| self.traffic.direct.runs != 0);
        // SAFETY: the same contract, and this route is taken only for host memory.
        let faults = layers.map(|layer| unsafe { self.job.run_on_cpu(layer) });
        (self.planned == Route::Cpu || self.traffic.direct.runs == 0)
            .then(|| faults.fold(None, Option::or))
    }
}
