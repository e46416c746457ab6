//! Binds planned strided copies to the executors of their route. Shared by the strided operations.

use std::sync::Arc;

use super::planner::blocks::Work;
use super::planner::route;
use super::planner::runs::RunSequence;
use super::planner::schedule::{Schedule, schedule};
use super::planner::strided::StridedCopy;
use super::planner::walk::Slice;
use super::routes::copy_engine::Engine;
use super::routes::cpu::CpuCopy;
use super::routes::staged::Staged;
use super::routes::substitute::{AcrossLink, Substitute};
use crate::device::location::Location;
use crate::device::pointer_info::{Boundaries, PointerInfo};
use crate::exec::executor::{Executor, Steps};
use crate::exec::plan::Summary;
use crate::{Device, Options, Plan, Result, Route, Side};

/// `has_device_tables` says that only a kernel can find the work's addresses.
pub fn bind<'a>(
    device: &Device,
    mut work: Work,
    mut sides: [Location; 2],
    has_device_tables: bool,
    options: &Options,
) -> Result<Plan<'a>> {
    for (side, location) in Side::BOTH.into_iter().zip(&mut sides) {
        if location.has_holes && !has_device_tables {
            location.boundaries = check_mapped(device, &work, side)?;
        }
    }
    let kinds = sides.each_ref().map(|side| side.kinds);
    let (summary, schedule) =
        schedule(&mut work, kinds, has_device_tables, options, device.hardware())?;
    let uses_cpu = matches!(&schedule, Schedule::Staged(staged) if staged.uses_cpu);
    let substitute = route::substitute(summary.route, kinds, uses_cpu, options).map(|options| {
        let (device, sides) = (device.clone(), sides.clone());
        Substitute::new(move || {
            bind(&device, work.clone(), sides.clone(), has_device_tables, &options)
        })
    });
    let executor: Arc<dyn Executor> = match schedule {
        Schedule::Kernel(program) => return Plan::with_kernels(device, summary, program),
        Schedule::Staged(staged) => {
            let host = sides[staged.host_side].clone();
            Arc::new(Staged::new(device.gpu()?, staged, host, substitute.clone())?)
        }
        Schedule::Walked(copies) => {
            let is_named = summary.route.names_one_call();
            steps(&summary, copies, |runs, &route| {
                Ok(match route {
                    Route::Cpu => Arc::new(CpuCopy::new(runs, None)),
                    _ => {
                        let (gpu, is_one_run) =
                            (device.gpu()?, runs.bytes() == runs.copy.run_bytes);
                        Arc::new(Engine {
                            gpu,
                            route,
                            is_named,
                            runs,
                            is_one_run,
                            follows_others: summary.layers.is_some(),
                            sides: sides.clone(),
                        })
                    }
                })
            })?
        }
        Schedule::InPlace(copies, ids) => {
            let copies = copies.into_iter().map(|copy| (copy, ())).collect();
            steps(&summary, copies, |runs, ()| {
                let stretch = ids * runs.copy.run_bytes;
                Ok(Arc::new(CpuCopy::new(runs, Some(stretch))))
            })?
        }
    };
    let executor = AcrossLink::around(device.gpu().ok(), &summary, executor, substitute);
    Ok(Plan::new(device, summary, executor))
}

/// For memory with holes, which come and go: checks that the runs are mapped now, and returns the
/// boundaries around them.
fn check_mapped(device: &Device, work: &Work, side: Side) -> Result<Arc<Boundaries>> {
    let mut pointers = PointerInfo::new(device.context());
    for run in work.copies.iter().flat_map(|copy| (0..copy.runs()).map(|number| copy.run(number))) {
        pointers.add(
            format_args!("the {side}"),
            [run.src, run.dst][side as usize],
            run.bytes,
            None,
        )?;
    }
    Ok(Arc::new(pointers.edges()))
}

/// A `step` for each layer of each strided copy.
fn steps<T>(
    summary: &Summary,
    copies: Vec<(StridedCopy, T)>,
    step: impl Fn(Box<Slice>, &T) -> Result<Arc<dyn Executor>>,
) -> Result<Arc<dyn Executor>> {
    let copies = Vec::from_iter(copies.into_iter().map(|(copy, how)| (Arc::new(copy), how)));
    let of_layer = |layer| {
        let slices =
            copies.iter().map(|(copy, how)| (Slice::of_runs(copy, copy.runs_of_layer(layer)), how));
        slices
            .filter(|(runs, _)| runs.bytes() != 0)
            .map(|(runs, how)| step(Box::new(runs), how))
            .collect()
    };
    let layers = (0..summary.layers.as_ref().map_or(1, |layers| layers.len()))
        .map(of_layer)
        .collect::<Result<_>>()?;
    Ok(Arc::new(Steps { route: summary.route, layers }))
}
