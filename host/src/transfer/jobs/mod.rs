//! The kinds of work. Each says what it would cost by each route, and puts itself in the form that a
//! route takes. None of them calls the driver.

pub mod pack;
pub mod pairs;
pub mod strided;

use kvferry_kernels::common::fault::Fault;

use super::route::{DmaCost, NOT_STAGED, Traffic};
use crate::exec::faults::Report;
use crate::exec::program::Program;
use crate::exec::runs::Runs;
use crate::exec::staged::{Chunks, Staging};
use crate::types::launch::Hardware;
use crate::{Result, Route};

/// Work that has been checked. It is asked only for the forms that its traffic allows. If it is not
/// by layer, all of it is layer 0.
pub trait Job: Send + Sync + 'static {
    fn traffic(&self) -> Traffic;

    /// What the host's side would cost if the work were staged, or why it cannot be.
    fn staged_cost(&self, _: Staging) -> Result<DmaCost, &'static str> {
        Err(NOT_STAGED)
    }

    /// The bytes and the runs of each layer, if it goes layer by layer.
    fn layer_sizes(&self) -> Option<Vec<(u64, u64)>> {
        None
    }

    /// How to read a run's fault, if it can meet one.
    fn report(&self) -> Option<Report> {
        None
    }

    fn kernels(&self, hardware: Hardware, max_sms: Option<u32>) -> Result<Program>;

    /// The chunks, and a program with their tables and a launch of each of their kernels.
    fn chunks(
        &self,
        _: Staging,
        _: Hardware,
        _max_sms: Option<u32>,
    ) -> Result<(Box<dyn Chunks>, Program)> {
        unreachable!("it has no staged cost")
    }

    /// One layer, in the order that suits a route. No sequence is empty.
    fn runs(&self, _: Route, _layer: usize) -> Vec<Runs> {
        unreachable!("its traffic rules the copy engines out")
    }

    /// Moves one layer on this thread.
    ///
    /// # Safety
    /// The work's memory is valid host memory.
    unsafe fn run_on_cpu(&self, _layer: usize) -> Option<Fault> {
        unreachable!("its traffic rules the CPU out")
    }
}
