//! Checks ways of doing some work, then times them beside the ceiling.

use std::time::Duration;

use super::{Stopwatch, Timing, Trial, race};
use crate::{Device, Graph, Plan, Result, Route};

const REPLAY_TIME: Duration = Duration::from_millis(2);
const MAX_RUNS_IN_REPLAY: u32 = 50;

/// Runs jobs on a stopwatch's device. Every result is checked before it is timed, and every
/// timed copy has a new plan, so sending its tables counts.
#[derive(Clone, Copy)]
pub struct Harness<'a> {
    /// What it times with.
    pub stopwatch: &'a Stopwatch,
    warmup: usize,
    rounds: usize,
}

/// One way of doing a job.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// What was done.
    pub name: String,
    /// The route that its plan chose.
    pub route: Route,
    /// The payload.
    pub bytes: u64,
    /// Its time.
    pub timing: Timing,
    /// The time of one contiguous copy of as many bytes, in the same rounds.
    pub ceiling: Timing,
}

impl Measurement {
    /// Its speed as a share of the ceiling's.
    pub fn share_of_ceiling(&self) -> f64 {
        self.timing.speed_against(self.ceiling)
    }
}

impl<'a> Harness<'a> {
    /// Times `rounds` rounds, after `warmup` that do not count.
    pub fn new(stopwatch: &'a Stopwatch, warmup: usize, rounds: usize) -> Self {
        Self { stopwatch, warmup, rounds }
    }

    /// Measures a candidate for each of `names`. `plan` is given the candidate's number.
    pub fn measure<'p>(
        &self,
        trial: &Trial,
        names: &[String],
        plan: impl Fn(usize) -> Result<Plan<'p>>,
    ) -> Result<Vec<Measurement>> {
        let verified =
            |index| trial.verify(|| plan(index).and_then(|plan| plan.run().map(|_| plan.route())));
        let routes = (0..names.len()).map(verified).collect::<Result<Vec<_>>>()?;
        let (ceiling, bytes) = (trial.ceiling()?, trial.bytes());
        let timings = self.race(names.len() + 1, |index| match index {
            0 => self.stopwatch.time_plan(&ceiling),
            _ => self.stopwatch.time_plan(&plan(index - 1)?),
        })?;
        let measurement = |index: usize| Measurement {
            name: names[index].clone(),
            route: routes[index],
            bytes,
            timing: timings[index + 1],
            ceiling: timings[0],
        };
        Ok((0..names.len()).map(measurement).collect())
    }

    /// The time of one run of each plan, among others back to back in a graph.
    pub(super) fn race_replays(&self, plans: &[Plan]) -> Result<Vec<Timing>> {
        let graph = |plan| {
            let runs = (REPLAY_TIME.div_duration_f64(self.stopwatch.time_plan(plan)?) as u32)
                .clamp(1, MAX_RUNS_IN_REPLAY);
            Ok((Graph::capture(self.device(), (0..runs).map(|_| plan))?, runs))
        };
        let graphs = plans.iter().map(graph).collect::<Result<Vec<_>>>()?;
        self.race(plans.len(), |index| {
            let (graph, runs) = &graphs[index];
            Ok(self.stopwatch.time(|scope| scope.replay(graph))? / *runs)
        })
    }

    /// Calls [`race`] with its rounds.
    pub fn race(
        &self,
        candidates: usize,
        time: impl FnMut(usize) -> Result<Duration>,
    ) -> Result<Vec<Timing>> {
        race(candidates, self.warmup, self.rounds, time)
    }

    /// The stopwatch's device.
    pub fn device(&self) -> &'a Device {
        &self.stopwatch.device
    }
}
