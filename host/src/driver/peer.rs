//! One GPU's access to the memory of another.

use std::ffi::c_void;

use kvferry_kernels::movement::Run;

use super::{Context, Stream, api, is_switched_on};
use crate::Result;

const UNSUPPORTED: i32 = 217;
const ALREADY_ENABLED: i32 = 704;
const TOO_MANY_PEERS: i32 = 711;

impl Context {
    /// Whether anything in the process uses the primary context of that GPU.
    pub fn is_active(ordinal: usize) -> Result<bool> {
        let mut is_active = 0;
        // SAFETY: the pointers are to locals.
        unsafe { api::cuDevicePrimaryCtxGetState(ordinal as i32, &mut 0, &mut is_active) }?;
        Ok(is_active != 0)
    }

    /// Gives this context access to the allocations of `peer`, and returns whether it could.
    pub fn enable_peer_access(self, peer: Self) -> Result<bool> {
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuDeviceCanAccessPeer(&mut can, self.ordinal as i32, peer.ordinal as i32) }?;
        // On some machines the driver offers it, and an IOMMU then loses the bytes.
        if !is_switched_on("KVFERRY_PEER_ACCESS")? || can == 0 {
            return Ok(false);
        }
        // SAFETY: neither context is ever released.
        let enabled = self.beside_capture(|| unsafe { api::cuCtxEnablePeerAccess(peer.raw, 0) });
        match enabled.as_ref().err().and_then(|error| error.driver_code()) {
            Some(ALREADY_ENABLED) => Ok(true),
            Some(UNSUPPORTED | TOO_MANY_PEERS) => Ok(false),
            _ => enabled.map(|()| true),
        }
    }

    /// Whether its kernels may read and write another GPU's `address`. Peer access does not cover
    /// mapped ranges or memory pools, whose owners grant each GPU its own access.
    pub fn may_access(self, address: u64) -> Result<bool> {
        // The address that kernels use, and the access flags.
        const ATTRIBUTES: [u32; 2] = [3, 16];
        const READ_AND_WRITE: u64 = 3;
        let mut values = [0u64; 2];
        let slots = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: no attribute is wider than its slot.
        self.with(|| unsafe {
            api::cuPointerGetAttributes(2, ATTRIBUTES.as_ptr(), slots.as_ptr(), address)
        })?;
        Ok(values == [address, READ_AND_WRITE])
    }
}

impl Stream {
    /// Needs no peer access, since the driver then goes through the host. It cannot be captured.
    ///
    /// # Safety
    /// The ranges belong to these contexts, and are valid until the work is done.
    pub(crate) unsafe fn copy_between(&self, run: Run, [src, dst]: [Context; 2]) -> Result<()> {
        // SAFETY: the same contract.
        self.context.with(|| unsafe {
            api::cuMemcpyPeerAsync(run.dst, dst.raw, run.src, src.raw, run.bytes as usize, self.raw)
        })
    }
}
