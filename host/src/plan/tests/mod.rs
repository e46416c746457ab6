//! What the planner decides, where no test of a result on the CPU can see it.

mod attention;
mod conv;
mod launches;
mod nests;
mod pools;
mod routes;

use bytemuck::Pod;

use super::launch::Hardware;
use super::program::Launch;
use crate::{Memory, Result};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const HOPPER: Hardware = Hardware { sms: 132, has_bulk: true, has_batch_copy: true };
const AMPERE: Hardware = Hardware { sms: 108, has_bulk: false, has_batch_copy: false };

/// The address of the `index`th tensor. They lie far apart, and are never touched.
const fn address(index: u64) -> u64 {
    (index + 1) << 48
}

fn memory(index: u64, bytes: usize) -> Memory<'static> {
    Memory::at(address(index), bytes, true, None)
}

fn vast(index: u64) -> Memory<'static> {
    memory(index, 1 << 47)
}

fn params<T: Pod>(launch: &Launch) -> T {
    bytemuck::pod_read_unaligned(&launch.params)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, complaint: &str) {
    let message = result.map(drop).expect_err(complaint).to_string();
    assert!(message.contains(complaint), "`{message}` does not say `{complaint}`");
}
