//! Shared memory, by its 32-bit addresses.
//!
//! The contract of every unsafe function: the address is aligned, lies in the block's shared
//! memory, and no other thread's access races with this one.

#![expect(clippy::missing_safety_doc, reason = "the module states it")]

use core::arch::{asm, global_asm};

global_asm!(".extern .shared .align 1024 .b8 kvferry_shared[];");

/// Where the block's dynamic shared memory starts.
#[inline(always)]
pub fn base() -> u32 {
    let address;
    // SAFETY: only takes the address of the array declared above.
    unsafe {
        asm!("mov.u32 {}, kvferry_shared;", out(reg32) address, options(nostack, nomem, pure));
    }
    address
}

#[inline(always)]
pub unsafe fn load_u32(address: u32) -> u32 {
    let reg;
    // SAFETY: the module's contract.
    unsafe { asm!("ld.shared.u32 {}, [{}];", out(reg32) reg, in(reg32) address, options(nostack)) };
    reg
}

#[inline(always)]
pub unsafe fn load_pair(address: u32) -> [u32; 2] {
    let (a, b);
    // SAFETY: the module's contract.
    unsafe {
        asm!("ld.shared.v2.u32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg32) address, options(nostack));
    }
    [a, b]
}

#[inline(always)]
pub unsafe fn load_chunk(address: u32) -> [u32; 4] {
    let (a, b, c, d);
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}];",
            out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address,
            options(nostack),
        );
    }
    [a, b, c, d]
}

/// Loads 8, 16 or 32 bits.
#[inline(always)]
pub unsafe fn load<const BITS: u32>(address: u32) -> u32 {
    let reg;
    // SAFETY: the module's contract.
    unsafe {
        asm!("ld.shared.u{2} {0}, [{1}];", out(reg32) reg, in(reg32) address, const BITS, options(nostack))
    };
    reg
}

/// [`load`], or 0 unless it is `active`.
#[inline(always)]
pub unsafe fn load_if<const BITS: u32>(address: u32, active: bool) -> u32 {
    let reg;
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p ld.shared.u{3} {0}, [{1}]; }}",
            inout(reg32) 0 => reg, in(reg32) address, in(reg32) active as u32, const BITS,
            options(nostack),
        );
    }
    reg
}

/// Stores 8, 16 or 32 bits, if it is `active`.
#[inline(always)]
pub unsafe fn store_if<const BITS: u32>(address: u32, reg: u32, active: bool) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p st.shared.u{3} [{0}], {1}; }}",
            in(reg32) address, in(reg32) reg, in(reg32) active as u32, const BITS,
            options(nostack),
        );
    }
}

#[inline(always)]
pub unsafe fn store_u32(address: u32, reg: u32) {
    // SAFETY: the module's contract.
    unsafe { asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) reg, options(nostack)) }
}

#[inline(always)]
pub unsafe fn store_pair(address: u32, [a, b]: [f32; 2]) {
    // SAFETY: the module's contract.
    unsafe {
        asm!("st.shared.v2.f32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) a, in(reg32) b, options(nostack));
    }
}

#[inline(always)]
pub unsafe fn store_chunk(address: u32, [a, b, c, d]: [u32; 4]) {
    // SAFETY: the module's contract.
    unsafe {
        asm!(
            "st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
            in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            options(nostack),
        );
    }
}

/// Starts to copy a chunk from `global` or, unless `active`, to fill it with zeros.
///
/// If `active`, `global` must also be aligned and readable.
#[inline(always)]
pub unsafe fn copy_chunk(address: u32, global: u64, active: bool) {
    // SAFETY: the module's contract, and a source that is ignored is not read.
    unsafe {
        asm!(
            "{{ .reg .pred ignores; setp.eq.u32 ignores, {2}, 0;",
            "cp.async.cg.shared.global.L2::128B [{0}], [{1}], 16, ignores; }}",
            in(reg32) address, in(reg64) global, in(reg32) active as u32,
            options(nostack),
        );
    }
}

/// How L2 treats what a copy reads.
#[derive(Clone, Copy)]
pub struct Policy(u64);

impl Policy {
    /// Lines that are streamed are the first to be evicted.
    #[inline(always)]
    pub fn new(is_streamed: bool) -> Self {
        let (first, normal): (u64, u64);
        // SAFETY: it only makes values.
        unsafe {
            asm!(
                "createpolicy.fractional.L2::evict_first.b64 {}, 1.0;",
                "createpolicy.fractional.L2::evict_normal.b64 {}, 1.0;",
                out(reg64) first, out(reg64) normal,
                options(nostack, nomem, pure),
            );
        }
        Self(if is_streamed { first } else { normal })
    }
}

/// [`copy_chunk`] under a policy.
///
/// But for a constant, `address` must have no term that ptxas knows to be the same in all lanes.
/// It would fold that into an illegal instruction.
#[inline(always)]
pub unsafe fn copy_chunk_under(policy: Policy, address: u32, global: u64, active: bool) {
    // SAFETY: the module's contract, and a source that is ignored is not read.
    unsafe {
        asm!(
            "{{ .reg .pred ignores; setp.eq.u32 ignores, {2}, 0;",
            "cp.async.cg.shared.global.L2::cache_hint.L2::128B [{0}], [{1}], 16, ignores, {3}; }}",
            in(reg32) address, in(reg64) global, in(reg32) active as u32, in(reg64) policy.0,
            options(nostack),
        );
    }
}

/// [`copy_chunk`] for 8 bytes.
#[inline(always)]
pub unsafe fn copy_half_chunk(address: u32, global: u64, active: bool) {
    // SAFETY: the module's contract, and a source that is ignored is not read.
    unsafe {
        asm!(
            "{{ .reg .pred ignores; setp.eq.u32 ignores, {2}, 0;",
            "cp.async.ca.shared.global [{0}], [{1}], 8, ignores; }}",
            in(reg32) address, in(reg64) global, in(reg32) active as u32,
            options(nostack),
        );
    }
}

/// Closes a group of this thread's copies.
#[inline(always)]
pub fn commit_copies() {
    // SAFETY: touches no memory.
    unsafe { asm!("cp.async.commit_group;", options(nostack)) }
}

/// Waits for all but the last `PENDING` groups of this thread's copies.
#[inline(always)]
pub fn wait_for_copies<const PENDING: u32>() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) }
}
