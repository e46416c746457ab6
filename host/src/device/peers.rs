//! Peer access, which is enabled when some work first needs it and then stays.

use std::collections::BTreeMap;

use kvferry_kernels::movement::Run;
use parking_lot::RwLock;

use super::state::Gpu;
use crate::driver::Context;
use crate::{Result, Stream};

/// By the ordinals of the GPU that would have access, and of its peer.
static HAS_ACCESS: RwLock<BTreeMap<[usize; 2], bool>> = RwLock::new(BTreeMap::new());

pub fn has_access(context: Context, peer: usize) -> Result<bool> {
    let pair = [context.ordinal, peer];
    if let Some(&known) = HAS_ACCESS.read().get(&pair) {
        return Ok(known);
    }
    let has_access = context.enable_peer_access(Gpu::open(peer, false)?.context())?;
    HAS_ACCESS.write().insert(pair, has_access);
    Ok(has_access)
}

/// For addresses that only a kernel will read. They can lie on any GPU that the process uses, and to
/// open the others would cost each of them memory.
pub fn enable_access_to_active(context: Context) -> Result<()> {
    for peer in (0..Context::gpu_count()?).filter(|&peer| peer != context.ordinal) {
        if !HAS_ACCESS.read().contains_key(&[context.ordinal, peer]) && Context::is_active(peer)? {
            has_access(context, peer)?;
        }
    }
    Ok(())
}

/// Copies a run whose ends may lie on any GPUs, with or without peer access.
///
/// # Safety
/// Each range lies in one allocation, and is valid until the work is done.
pub unsafe fn copy(stream: &Stream, run: Run) -> Result<()> {
    let owner = |address| {
        let gpu = stream.context.region_at(address)?.and_then(|region| region.gpu);
        gpu.map(|gpu| Gpu::open(gpu, false).map(Gpu::context)).transpose()
    };
    // SAFETY: the same contract.
    unsafe {
        match (owner(run.src)?, owner(run.dst)?) {
            (Some(src), Some(dst)) => stream.copy_between(run, [src, dst]),
            _ => stream.copy(run),
        }
    }
}
