//! Checks ways of doing some work, then times them beside the ceiling.

use std::time::Duration;

use super::{Stopwatch, Timing, Trial, race};
use crate::{Device, Plan, Result, Route};

/// Runs jobs on a stopwatch's device. Every result is checked byte for byte before it is timed,
/// and every timed run has a new plan, so sending its tables counts.
#[derive(Clone, Copy)]
pub struct Harness<'a> {
    pub(super) stopwatch: &'a Stopwatch,
    warmup: usize,
    rounds: usize,
}

/// One way of doing a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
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

    /// Measures a contestant for each of `names`. `plan` is given the contestant's number.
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

    pub(super) fn race(
        &self,
        contestants: usize,
        time: impl FnMut(usize) -> Result<Duration>,
    ) -> Result<Vec<Timing>> {
        race(contestants, self.warmup, self.rounds, time)
    }

    pub(super) fn device(&self) -> &'a Device {
        &self.stopwatch.device
    }
}
