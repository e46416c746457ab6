//! Reads masks, biases, sinks and scales.
//!
//! The contract of every unsafe function: if `active`, and if the array is present, it has that element.

use super::{Broadcast, Params};
use crate::cuda::float::unpack;
use crate::cuda::memory;

impl Broadcast {
    #[inline(always)]
    pub fn at(&self, [batch, head, row, key]: [u32; 4]) -> u64 {
        self.address
            + u64::from(batch) * self.batch
            + u64::from(head) * self.head
            + u64::from(row) * self.row
            + u64::from(key) * self.key
    }

    /// # Safety
    /// The module's contract.
    #[inline(always)]
    pub unsafe fn shows(&self, place: [u32; 4], active: bool) -> bool {
        let (address, bytes) = (self.at(place), if active { self.element_bytes } else { 0 });
        // SAFETY: the module's contract. The shift drops the sign, since minus zero is zero.
        let element = unsafe {
            memory::load::<8>(address, bytes == 1) | memory::load::<16>(address, bytes == 2) << 17
        };
        (element != 0) | (self.element_bytes == 0)
    }

    /// # Safety
    /// The module's contract.
    #[inline(always)]
    pub unsafe fn float_or(&self, absent: f32, place: [u32; 4], active: bool) -> f32 {
        let (address, bytes) = (self.at(place), if active { self.element_bytes } else { 0 });
        // SAFETY: the module's contract.
        let (half, whole) = unsafe {
            (memory::load::<16>(address, bytes == 2), memory::load::<32>(address, bytes == 4))
        };
        let value =
            if bytes == 2 { unpack(self.is_bf16 != 0, half) } else { f32::from_bits(whole) };
        if bytes == 0 { absent } else { value }
    }
}

impl Params {
    /// That of K for 0, and of V for 1.
    ///
    /// # Safety
    /// The KV head exists.
    #[inline(always)]
    pub unsafe fn cache_scale(&self, kv: usize, kv_head: u32) -> f32 {
        // SAFETY: the same contract.
        unsafe { self.scales[kv].float_or(self.fixed_scales[kv], [0, kv_head, 0, 0], true) }
    }

    /// # Safety
    /// The head exists.
    #[inline(always)]
    pub unsafe fn sink(&self, head: u32) -> f32 {
        // SAFETY: the same contract.
        unsafe { self.sinks.float_or(f32::NEG_INFINITY, [0, head, 0, 0], true) }
    }
}
