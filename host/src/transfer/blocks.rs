//! Transfers and permutes between pools.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use super::bind::bind;
use super::packing;
use super::planner::blocks;
use super::planner::geometry::Geometry;
use super::planner::request::Request;
use super::planner::route::host_side;
use super::planner::schedule::gains_from_host_ids;
use super::planner::strided::Bases;
use super::planner::views::Views;
use super::routes::fetched_ids::{self, FetchedIds};
use crate::device::location::Location;
use crate::device::pointer_info::PointerInfo;
use crate::error::check_equal;
use crate::types::ids::{IdList, Unit};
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
}

impl<'a> Transfer<'a> {
    fn new(pools: [&Pool<'a>; 2], unit: Unit, [src, dst]: [Ids<'a>; 2]) -> Self {
        Self {
            pools: pools.map(Pool::clone),
            device_ids: [src.memory, dst.memory],
            request: Request::new(unit, [src.list, dst.list]),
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

    /// Finishes each layer before the next, so that
    /// [`Scope::enqueue_layers`](crate::Scope::enqueue_layers) can record an event for each.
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

    /// Checks it, and gives it a route.
    pub fn plan(mut self, options: &Options) -> Result<Plan<'a>> {
        let [src, dst] = &self.pools;
        dst.check_on_device_of("the destination pool", src)?;
        if !dst.inner.is_writable {
            return Err(Error::ReadOnly { what: "the destination pool".into() });
        }
        for (side, ids) in Side::BOTH.into_iter().zip(&mut self.request.ids) {
            let what = format_args!("the table of {side} {}s", self.request.unit.noun());
            locate_ids(src.device(), what, ids, self.device_ids[side as usize])?;
        }
        match [src, dst].map(|pool| pool.inner.packed.as_deref()) {
            [None, None] => {}
            [Some(from), Some(to)] => packing::check_as_they_are([from, to], &self.request)?,
            _ => return packing::plan(self.pools.map(Pool::unbound), self.request, options),
        }
        let placements = [src.placement()?, dst.placement()?];
        let sides = placements.each_ref().map(|side| side.location.clone());
        let host_side = host_side(sides.each_ref().map(|side| side.kinds));
        let work =
            blocks::plan(placements.each_ref().map(|side| &side.views), &self.request, host_side)?;
        let has_device_tables = self.device_ids.iter().any(Option::is_some);
        let tables = placements.iter().flat_map(|side| side.tables.iter().cloned()).collect();
        let may_fetch =
            gains_from_host_ids(&work, sides.each_ref().map(|side| side.kinds), options);
        let plan = bind(src.device(), work, sides, has_device_tables, options)?.keeping(tables);
        if may_fetch && plan.route() == Route::Kernel {
            self.fetching_ids(plan, options)
        } else {
            Ok(plan)
        }
    }

    fn fetching_ids(self, plan: Plan<'a>, options: &Options) -> Result<Plan<'a>> {
        let (gpu, ids) = (self.pools[0].device().gpu()?, self.request.ids.clone());
        // The plan keeps the borrow.
        let (pools, request, options) =
            (self.pools.map(Pool::unbound), self.request, options.clone());
        let replan = Box::new(move |ids| {
            let request = Request { ids, ..request.clone() };
            Transfer { pools: pools.clone(), device_ids: [None; 2], request }.plan(&options)
        });
        let executor = FetchedIds { gpu, kernel: plan.executor.clone(), ids, replan };
        Ok(plan.with_executor(fetched_ids::REASON, Arc::new(executor)))
    }
}

/// Checks ids that lie in `memory`, and gives them the address that kernels use.
pub(super) fn locate_ids(
    device: &Device,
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
            let mut pointers = PointerInfo::new(device.context());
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
    /// address that kernels use, and no destination part overlaps another part.
    pub unsafe fn plan_permute_device_tables(
        &self,
        src: (&Layout, *const *const u8),
        dst: (&Layout, *const *mut u8),
        options: &Options,
    ) -> Result<Plan<'static>> {
        let mut pointers = PointerInfo::new(self.context());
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
        let work = blocks::plan(pools.each_ref(), &request, None)?;
        bind(self, work, [Location::default(), Location::default()], true, options)
    }
}
