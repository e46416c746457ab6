//! What a transfer costs the kernels that run beside it.

use std::time::Duration;

use kvferry::validate::{Harness, Timing};
use kvferry::{Event, Options, Plan, Result, Stream, order};

use super::fixture::Fixture;
use super::scenarios::{check_tokens, offload_caches};

/// The neighbour runs for this share of a plain DMA's time, so that every transfer outlasts it.
const NEIGHBOUR_SHARE: f64 = 0.8;

/// One route, beside a compute-bound kernel and then beside a memory-bound one.
///
/// The first is an integer loop in small blocks, which can share an SM. A matmul cannot, and loses
/// far more to the kernel route.
#[derive(Clone, Debug)]
pub struct Interference {
    /// The route and the direction.
    pub name: String,
    /// Each neighbour's time as a multiple of its time alone.
    pub slowdown: [f64; 2],
    /// The transfer's speed beside each, as a share of a plain DMA's alone.
    pub share_of_ceiling: [f64; 2],
}

/// Launches of one kernel, back to back, on a stream of their own.
struct Neighbour<'a> {
    kernel: Plan<'a>,
    launches: u32,
    stream: Stream,
    span: [Event; 2],
}

impl Neighbour<'_> {
    /// The neighbour's time, and that of `plan` beside it.
    fn time_beside(&self, harness: &Harness, plan: Option<&Plan>) -> Result<[Duration; 2]> {
        let transfer = self.stream.scope(|_| {
            harness.stopwatch.time(|scope| {
                scope.stream().record(&self.span[1])?;
                self.stream.wait(&self.span[1])?;
                self.stream.record(&self.span[0])?;
                for _ in 0..self.launches {
                    // SAFETY: the plan borrows its memory, and the outer scope waits. Its own call would
                    // put an event between the launches.
                    unsafe { self.kernel.enqueue(&self.stream) }?;
                }
                self.stream.record(&self.span[1])?;
                plan.map_or(Ok(()), |plan| scope.enqueue(plan).map(drop))
            })
        })?;
        Ok([self.span[1].since(&self.span[0])?, transfer])
    }
}

/// Moves `tokens` of Llama 70B at TP4 with each of these named options, beside each neighbour. It
/// gives one plain DMA and then each of them to the host, and the same again from it.
pub fn neighbours(
    harness: &Harness,
    tokens: usize,
    routes: &[(&str, Options)],
) -> anyhow::Result<Vec<Interference>> {
    check_tokens(tokens)?;
    let device = harness.device();
    let buffer = device.alloc(device.neighbour_bytes()?)?;
    let neighbour = |kernel| {
        let span = [device.timed_event()?, device.timed_event()?];
        Result::<_>::Ok(Neighbour { kernel, launches: 1, stream: device.stream()?, span })
    };
    let [compute, memory] = device.plan_neighbours(buffer.memory())?;
    let mut neighbours = [neighbour(compute)?, neighbour(memory)?];

    let (fixture, mut rows) =
        (Fixture::new(device, offload_caches(order::OPERATIONAL), tokens)?, Vec::new());
    for (from, way) in ["d2h", "h2d"].into_iter().enumerate() {
        let direction = fixture.direction(from)?;
        let mut plans = vec![("plain DMA", direction.trial.ceiling()?)];
        for (name, options) in routes {
            let plan = direction.transfer().plan(options)?;
            direction.trial.verify(|| plan.run())?;
            plans.push((name, plan));
        }
        let [compute, memory] =
            neighbours.each_mut().map(|neighbour| beside(harness, neighbour, &plans));
        rows.extend(plans.iter().zip(compute?).zip(memory?).map(
            |(((name, _), compute), memory)| Interference {
                name: format!("{way} {name}"),
                slowdown: [compute.0, memory.0],
                share_of_ceiling: [compute.1, memory.1],
            },
        ));
    }
    Ok(rows)
}

/// The neighbour's slowdown and the share of the ceiling, for each of `plans`. The first is the ceiling.
fn beside(
    harness: &Harness,
    neighbour: &mut Neighbour,
    plans: &[(&str, Plan)],
) -> Result<Vec<(f64, f64)>> {
    neighbour.launches = 1;
    let alone = harness.race(2, |index| match index {
        0 => harness.stopwatch.time_plan(&plans[0].1),
        _ => Ok(neighbour.time_beside(harness, None)?[0]),
    })?;
    neighbour.launches = (alone[1].speed_against(alone[0]) * NEIGHBOUR_SHARE).max(1.0) as u32;

    // Candidates come in pairs that share one run: the neighbour's time, then the transfer's.
    let mut times = [Duration::ZERO; 2];
    let timings = harness.race(2 * (plans.len() + 1), |index| {
        match (index / 2, index % 2) {
            (0, 0) => {
                times = [
                    neighbour.time_beside(harness, None)?[0],
                    harness.stopwatch.time_plan(&plans[0].1)?,
                ]
            }
            (plan, 0) => times = neighbour.time_beside(harness, Some(&plans[plan - 1].1))?,
            _ => {}
        }
        Ok(times[index % 2])
    })?;
    let (alone, pairs): (&[Timing], _) = timings.split_at(2);
    Ok(pairs
        .chunks(2)
        .map(|pair| (alone[0].speed_against(pair[0]), pair[1].speed_against(alone[1])))
        .collect())
}
