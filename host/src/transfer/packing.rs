//! Binds a transfer that packs or unpacks to its route.

use std::sync::Arc;

use super::packed_pool::Packed;
use super::placement::Placement;
use super::planner::packing::{self, Blocks, Target};
use super::planner::request::Request;
use super::planner::route::{self, Choice};
use super::routes::packed_cpu::PackedCpu;
use super::routes::packed_staged::PackedStaged;
use super::routes::substitute::{AcrossLink, Substitute};
use crate::error::check_equal;
use crate::exec::plan::Summary;
use crate::types::packed_format::check_header;
use crate::{Error, Options, Plan, Pool, Result, Route};

/// Between two packed pools, whole blocks move as bytes.
pub fn check_as_they_are([src, dst]: [&Packed; 2], request: &Request) -> Result<()> {
    packing::check_request(request)?;
    for (from, to) in src.format.layers().zip(dst.format.layers()) {
        check_header("the destination pool", to.header, from.header)?;
    }
    check_equal(
        "the destination's bytes in a block",
        dst.format.block_bytes,
        src.format.block_bytes,
    )?;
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

/// One of `pools` is packed. The caller keeps their borrow.
pub fn plan(
    pools: [Pool<'static>; 2],
    request: Request,
    options: &Options,
) -> Result<Plan<'static>> {
    options.check()?;
    packing::check_request(&request)?;
    let placements = [pools[0].placement()?, pools[1].placement()?];
    plan_placed(pools, placements, request, options)
}

/// A substitute route is planned on the same placements, whose tables the first plan keeps.
fn plan_placed(
    pools: [Pool<'static>; 2],
    placements: [Arc<Placement>; 2],
    request: Request,
    options: &Options,
) -> Result<Plan<'static>> {
    let (device, packed_side) = (pools[0].device(), usize::from(pools[1].codec().is_some()));
    let Packed { format, members, .. } =
        pools[packed_side].inner.packed.as_deref().expect("one is packed");
    if placements.iter().any(|side| side.location.has_holes) {
        let expected = "mapped throughout to pack or unpack";
        return Err(Error::invalid("a pool's memory", "partly unmapped", expected));
    }
    let packed = packing::Packed { format, members, bytes: &placements[packed_side].views };
    let work = packing::plan(&placements[1 - packed_side].views, &packed, packed_side, &request)?;

    let kinds = placements.each_ref().map(|side| side.location.kinds);
    let (bytes, runs) =
        work.sizes().fold((0, 0), |sums, (bytes, tiles)| (sums.0 + bytes, sums.1 + tiles));
    let Choice { route, reason } = work.choose(kinds, options, device.hardware())?;
    let verb = ["unpacked from", "packed as"][packed_side];
    let summary = Summary {
        route,
        reason,
        kinds,
        bytes,
        runs,
        layers: request.by_layer.then(|| work.sizes().collect()),
        computation: Some(format!(
            "{runs} tiles {verb} {}, from {} to {} memory: {route}",
            format.codec, kinds[0], kinds[1]
        )),
    };
    let plan = match route {
        _ if bytes == 0 => Plan::empty(device, summary),
        Route::Cpu => {
            let spans = placements.each_ref().map(|side| side.views.span.clone());
            Plan::new(device, summary, Arc::new(PackedCpu::new(&work, spans)))
        }
        Route::Kernel => {
            let own_limit = || work.max_sms(kinds, device.hardware()?);
            let max_sms = options.max_sms.or_else(own_limit);
            let (mut program, stages) = work.program(Target::Kernel, max_sms);
            let blocks = Blocks::for_kernel_route(max_sms);
            for stage in stages {
                program.launches.extend(stage.launches(0..work.pairs, 0, blocks));
                program.layer_ends.extend(request.by_layer.then_some(program.launches.len()));
            }
            Plan::with_kernels(device, summary, program)?
        }
        _ => {
            let other = route::substitute(route, kinds, false, options)
                .filter(|other| other.route == Route::Kernel);
            let substitute = other.map(|options| {
                let (pools, placements) = (pools.clone(), placements.clone());
                Substitute::new(move || {
                    plan_placed(pools.clone(), placements.clone(), request.clone(), &options)
                })
            });
            let (gpu, host) = (device.gpu()?, placements[packed_side].location.clone());
            let staged = Arc::new(PackedStaged::new(gpu, work, host, options, substitute.clone())?);
            let executor = AcrossLink::around(Some(gpu), &summary, staged, substitute);
            Plan::new(device, summary, executor)
        }
    };
    Ok(plan.keeping(placements.iter().flat_map(|side| side.tables.iter().cloned()).collect()))
}
