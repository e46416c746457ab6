//! Picks a route for checked nests, and binds them to it. Shared by the strided operations.

use std::sync::Arc;

use crate::plan::dma::{self, Legs};
use crate::plan::launch::Budget;
use crate::plan::nest::Nest;
use crate::plan::nest_kernel;
use crate::plan::route::{self, Choice, Traffic};
use crate::plan::transfer::Work;
use crate::plan::walk::Slice;
use crate::runtime::cpu::CpuCopy;
use crate::runtime::engine::Engine;
use crate::runtime::regions::Residence;
use crate::runtime::staged::Staged;
use crate::runtime::{Executor, Steps};
use crate::{Device, Options, Plan, Result, Route};

/// `has_device_tables` says that only a kernel can find the work's addresses.
pub fn bind<'a>(
    device: &Device,
    mut work: Work,
    sides: [Residence; 2],
    has_device_tables: bool,
    options: &Options,
) -> Result<Plan<'a>> {
    let mut traffic =
        Traffic { places: sides.each_ref().map(|side| side.places), ..Traffic::default() };
    let host_side = traffic.host_side();
    // The link is fastest in the host's order, and device memory in the order it is written.
    work.nests =
        work.nests.into_iter().map(|nest| nest.ordered_for(host_side.unwrap_or(1))).collect();
    traffic.bytes = work.nests.iter().map(Nest::bytes).sum();
    traffic.runs = work.nests.iter().map(Nest::runs).sum();

    let for_dma =
        if has_device_tables || options.route == Route::Kernel { &[] } else { &work.nests[..] };
    let in_rows: Vec<_> = for_dma.iter().map(dma::with_most_rows).collect();
    traffic.rectangles = dma::count(in_rows.iter()).rectangles;
    let fits_staging =
        work.nests.iter().all(|nest| nest.run_bytes <= options.staging_buffer_bytes());
    let staged_side = host_side.filter(|_| fits_staging);
    traffic.staged = staged_side.map(|side| {
        dma::count(Vec::from_iter(for_dma.iter().map(|nest| Legs::new(nest, side).link)).iter())
    });

    let choice = match has_device_tables {
        true => route::choose_for_device_tables(options, &traffic, device.hardware())?,
        false => route::choose(options, &traffic, device.hardware())?,
    };
    let plan = match (choice.route, staged_side) {
        _ if work.nests.is_empty() => {
            in_steps(device, choice, traffic, &work, |_, _| unreachable!("there is no nest"))
        }
        (Route::Kernel, _) => {
            if !traffic.crosses_link() {
                work.nests = work.nests.into_iter().map(Nest::tiled).collect();
            }
            let budget = Budget::new(device.gpu()?.hardware(), options.max_sms, traffic.places);
            Plan::with_kernels(
                device,
                choice,
                traffic,
                nest_kernel::program(&work, budget)?,
                budget,
            )?
        }
        (Route::Staged, Some(side)) => {
            let legs = work
                .nests
                .iter()
                .map(|nest| Legs::new(&dma::with_rising_ids(nest, side), side))
                .collect();
            let staged = Staged::new(device.gpu()?, legs, side, sides[side].clone(), options)?;
            Plan::new(device, choice, traffic, Arc::new(staged))
        }
        (Route::Cpu, _) => in_steps(device, choice, traffic, &work, |_, slice| {
            Arc::new(CpuCopy::new(Box::new(slice)))
        }),
        (route, _) => {
            let (gpu, mut routes) = (device.gpu()?, vec![route; in_rows.len()]);
            for (index, nest) in in_rows.into_iter().enumerate() {
                if route == Route::Pitched
                    || route == Route::CopyEngine && dma::prefers_rectangles(&nest)
                {
                    (work.nests[index], routes[index]) = (nest, Route::Pitched);
                }
            }
            in_steps(device, choice, traffic, &work, |index, slice| {
                let is_one_run = slice.nest.loops.is_empty();
                Arc::new(Engine {
                    gpu,
                    route: routes[index],
                    runs: Box::new(slice),
                    is_one_run,
                    sides: sides.clone(),
                })
            })
        }
    };
    Ok(plan.in_layers(work.layers))
}

/// A plan with a `step` for each layer of each nest, which is given the nest's number.
fn in_steps<'a>(
    device: &Device,
    choice: Choice,
    traffic: Traffic,
    work: &Work,
    step: impl Fn(usize, Slice) -> Arc<dyn Executor>,
) -> Plan<'a> {
    let nests: Vec<_> = work.nests.iter().cloned().map(Arc::new).collect();
    let layer = |layer| {
        nests
            .iter()
            .enumerate()
            .map(|(index, nest)| step(index, Slice::of_runs(nest, nest.runs_of_layer(layer))))
            .collect()
    };
    let layers = (0..work.layers.unwrap_or(1)).map(layer).collect();
    Plan::new(device, choice, traffic, Arc::new(Steps { route: choice.route, layers }))
}
