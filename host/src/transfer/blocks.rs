//! Transfers and permutes between pools.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use super::bind::{Ends, bind};
use super::fetch::Fetch;
use super::jobs::pack::{self, Pack};
use super::jobs::strided::Strided;
use super::request::Request;
use crate::device::pointer_info::PointerInfo;
use crate::error::check_equal;
use crate::exec::faults::Written;
use crate::pool::geometry::Geometry;
use crate::pool::views::Views;
use crate::types::ids::{IdList, Unit};
use crate::types::memory::Bases;
use crate::{Device, Error, Ids, Layout, Memory, Options, Plan, Pool, Result, Route, Side};

/// Moves block `src_blocks[i]` of `src` to block `dst_blocks[i]` of `dst`, for every `i`.
///
/// The pools may differ in layout and in the kind of memory. Blocks are copied in no order, so
/// none may be written twice or, unless it is [`in_place`](Transfer::in_place), both read and written.
pub fn transfer<'a>(
    src: &Pool<'a>,
    dst: &Pool<'a>,
    src_blocks: impl Into<Ids<'a>>,
    dst_blocks: impl Into<Ids<'a>>,
) -> Transfer<'a> {
    Transfer::new([src, dst], Unit::Block, [src_blocks.into(), dst_blocks.into()])
}

/// Moves single tokens, named by slot: block × tokens in a block + token. A pair with -1 on either
/// side is skipped. The pools may also differ in their blocks' size.
pub fn transfer_tokens<'a>(
    src: &Pool<'a>,
    dst: &Pool<'a>,
    src_slots: impl Into<Ids<'a>>,
    dst_slots: impl Into<Ids<'a>>,
) -> Transfer<'a> {
    Transfer::new([src, dst], Unit::Slot, [src_slots.into(), dst_slots.into()])
}

/// Moves every block of `src` to the same block of `dst`, which has as many.
pub fn permute<'a>(src: &Pool<'a>, dst: &Pool<'a>) -> Transfer<'a> {
    transfer(src, dst, 0..src.shape().blocks, 0..dst.shape().blocks)
}

/// A transfer being described. It covers all layers and heads unless told otherwise, and nothing
/// is checked before [`plan`](Self::plan).
#[derive(Clone, Debug)]
#[must_use = "a transfer does nothing until it is planned and run"]
pub struct Transfer<'a> {
    pools: [Pool<'a>; 2],
    /// The memory of ids that lie on the device.
    device_ids: [Option<Memory<'a>>; 2],
    request: Request,
    device: Option<Device>,
}

impl<'a> Transfer<'a> {
    fn new(pools: [&Pool<'a>; 2], unit: Unit, [src, dst]: [Ids<'a>; 2]) -> Self {
        Self {
            pools: pools.map(Pool::clone),
            device_ids: [src.memory, dst.memory],
            request: Request::new(unit, [src.list, dst.list]),
            device: None,
        }
    }

    /// Only these layers, on both sides.
    pub fn layers(self, layers: Range<usize>) -> Self {
        self.src_layers(layers.clone()).dst_layers(layers)
    }

    /// Only these layers of the source.
    pub fn src_layers(mut self, layers: Range<usize>) -> Self {
        self.request.layers[0] = Some(layers);
        self
    }

    /// Only these layers of the destination.
    pub fn dst_layers(mut self, layers: Range<usize>) -> Self {
        self.request.layers[1] = Some(layers);
        self
    }

    /// Only these heads of the source. See [`reshard_heads`](crate::reshard_heads).
    pub fn src_heads(mut self, heads: Range<usize>) -> Self {
        self.request.heads[0] = Some(heads);
        self
    }

    /// Only these heads of the destination.
    pub fn dst_heads(mut self, heads: Range<usize>) -> Self {
        self.request.heads[1] = Some(heads);
        self
    }

    /// Moves the layers in order, so that [`Work::wait_layer`](crate::Work::wait_layer) or the events
    /// of [`Scope::enqueue_layers`](crate::Scope::enqueue_layers) can follow each.
    pub fn by_layer(mut self) -> Self {
        self.request.by_layer = true;
        self
    }

    /// Skips every pair whose destination is `id`, whatever its source. An engine that pads its
    /// lists with a null block names that block here.
    pub fn padding_id(mut self, id: i64) -> Self {
        self.request.padding_id = Some(id);
        self
    }

    /// Lets a pool's ids be both read and written, as if every source were read before any write.
    ///
    /// Both sides are one pool, with the same layers and heads. Only [`Route::Kernel`](crate::Route)
    /// and the CPU can do that, through a few MiB of scratch.
    pub fn in_place(mut self) -> Self {
        self.request.in_place = true;
        self
    }

    /// Has `device` do it. By default that is the GPU that holds a pool or, if both are on the host,
    /// a GPU that one was made with. Between two GPUs it is the destination's, and may be either.
    pub fn on(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    /// Checks it, and gives it a route.
    pub fn plan(mut self, options: &Options) -> Result<Plan<'a>> {
        // 1. Check what every transfer must meet.
        let (device, [src, dst]) = (self.device(), &self.pools);
        let (gpu, gpus) = (device.info().map(|info| info.ordinal), [src.gpu(), dst.gpu()]);
        let is_between_gpus = gpus[0] != gpus[1] && !gpus.contains(&None) && gpus.contains(&gpu);
        let pointers = if is_between_gpus { PointerInfo::across_gpus } else { PointerInfo::new };
        for (side, pool) in Side::BOTH.into_iter().zip(&self.pools) {
            if !is_between_gpus {
                pool.check_is_on(format_args!("the {side} pool"), gpu)?;
            }
            let what = format_args!("the table of {side} {}s", self.request.unit.noun());
            locate_ids(
                pointers(device.context()),
                what,
                &mut self.request.ids[side],
                self.device_ids[side],
            )?;
        }
        if !dst.inner.is_writable {
            return Err(Error::ReadOnly { what: "the destination pool".into() });
        }
        let request = &self.request;
        src.check_types(dst, || request.checked_layers([src.members(), dst.members()]))?;

        // 2. Find out where the pools lie now.
        let placements = [src.placement(&device)?, dst.placement(&device)?];
        let views = placements.each_ref().map(|side| &side.views);
        let kinds = placements.each_ref().map(|side| side.location.kinds);
        let mut ends = Ends {
            sides: placements.each_ref().map(|side| side.location.clone()),
            tables: placements.iter().flat_map(|side| side.tables.iter().cloned()).collect(),
            logs: [src, dst].map(|pool| Some(pool.inner.log.clone())),
            ..Ends::default()
        };

        // 3. Make the job.
        let packed = [src, dst].map(|pool| pool.inner.packed.as_deref());
        if let [Some(from), Some(to)] = packed {
            pack::check_as_they_are([from, to], request)?;
        } else if let Some(side) = Side::BOTH.into_iter().find(|&side| packed[side].is_some()) {
            let job = Pack::new(
                placements.each_ref().map(|side| &**side),
                packed[side].expect("it was found"),
                side,
                request,
            )?;
            let plan = bind(&device, job, Ends { written: self.written(), ..ends }, options)?;
            let gpu = gpu.filter(|_| plan.route() != Route::Cpu);
            return dst.hand_spill_area_to(gpu).map(|()| plan);
        }
        let job = Strided::between(views, kinds, request)?;
        ends.written = self.written();
        ends.fetch = job.gains_from_host_ids(options).then(|| self.fetch(&device, options));
        bind(&device, job, ends, options)
    }

    fn device(&self) -> Device {
        let [src, dst] = &self.pools;
        let rank = |pool: &Pool| (pool.is_on_device(), pool.device().info().is_some());
        let is_source = rank(src) > rank(dst) || rank(src) == rank(dst) && src.gpu() == dst.gpu();
        self.device.as_ref().unwrap_or(if is_source { src.device() } else { dst.device() }).clone()
    }

    /// The blocks that it writes, if they are packed. Its ids have been checked.
    fn written(&self) -> Option<Written> {
        self.pools[1].codec().map(|_| match &self.request.ids[1] {
            IdList::Listed { values, .. } => Written::Blocks(values.clone()),
            IdList::Range(range) => {
                Written::Blocks(Arc::new(range.clone().map(|id| id as i32).collect()))
            }
            _ => Written::Unknown,
        })
    }

    fn fetch(self, device: &Device, options: &Options) -> Fetch {
        let (ids, options) = (self.request.ids.clone(), options.clone());
        // The first plan keeps the borrow.
        let (pools, request, device) =
            (self.pools.map(Pool::unbound), self.request, Some(device.clone()));
        let transfer = Transfer { pools, device_ids: [None; 2], request, device };
        let replan = move |ids| {
            let mut transfer = transfer.clone();
            transfer.request.ids = ids;
            transfer.plan(&options)
        };
        Fetch { ids, replan: Box::new(replan) }
    }
}

/// Checks ids that lie in `memory`, and gives them the address that kernels use.
pub(super) fn locate_ids(
    mut pointers: PointerInfo,
    what: impl Display,
    ids: &mut IdList,
    memory: Option<Memory>,
) -> Result<()> {
    if let (Some(memory), IdList::OnDevice { address, count, id_bytes }) = (memory, ids) {
        check_equal(
            format_args!("the length of {what}, modulo {id_bytes},"),
            memory.len() % *id_bytes as usize,
            0,
        )?;
        if *count != 0 {
            *address =
                pointers.add_table(what, *address, *count, (*id_bytes).into(), memory.gpu())?;
        }
    }
    Ok(())
}

impl Device {
    /// Plans a [`permute`] between parts whose addresses the GPU reads each time the plan runs.
    ///
    /// Each side is a layout and a table, in device or pinned memory, with the address of each of
    /// its parts. The direction is unknown, so set [`Options::max_sms`] for host memory.
    ///
    /// # Safety
    /// Whenever the plan runs, the tables are valid, every part is device or pinned memory at the
    /// address that kernels use, and no destination part overlaps another part. There is peer access
    /// to any part on another GPU, which this call enables where it can.
    pub unsafe fn plan_permute_device_tables(
        &self,
        src: (&Layout, *const *const u8),
        dst: (&Layout, *const *mut u8),
        options: &Options,
    ) -> Result<Plan<'static>> {
        let mut pointers = self.pointers_for_tables()?;
        let mut geometry = |side: Side, layout: &Layout, table: u64| {
            let table = match layout.parts().min(layout.part_bytes()) {
                0 => table,
                _ => pointers.add_table(
                    format_args!("the table of {side} parts"),
                    table,
                    layout.parts(),
                    8,
                    None,
                )?,
            };
            if layout.first_split().is_some() {
                let found = format_args!("`{layout}`");
                return Err(Error::invalid(
                    "a layout with tables on the device",
                    found,
                    "one with no split axis",
                ));
            }
            Ok(Views::plain(Geometry::unbound(layout, Bases::on_device(table))))
        };
        let pools = [
            geometry(Side::Source, src.0, src.1 as u64)?,
            geometry(Side::Destination, dst.0, dst.1 as u64)?,
        ];
        let request = Request::new(
            Unit::Block,
            [src.0, dst.0].map(|layout| IdList::Range(0..layout.shape().blocks)),
        );
        bind(
            self,
            Strided::between(pools.each_ref(), Default::default(), &request)?,
            Ends::default(),
            options,
        )
    }
}
