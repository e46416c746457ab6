//! Loads and stores.
//!
//! They take a predicate because a branch round each load makes ptxas wait for one before it
//! issues the next. An inactive load returns zeros: an undefined result would keep its register
//! alive through the whole kernel.

use core::arch::asm;

macro_rules! vector_load {
    ($(#[$doc:meta])* $name:ident, $space:literal, $address:ty, $class:ident) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// If `active`, `address` is 16-byte aligned and 16 bytes there are readable.
        #[inline(always)]
        pub unsafe fn $name(address: $address, active: bool) -> [u32; 4] {
            let (a, b, c, d);
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(
                    "{{ .reg .pred p; setp.ne.u32 p, {5}, 0;",
                    concat!("@p ld.", $space, ".v4.u32 {{{0}, {1}, {2}, {3}}}, [{4}]; }}"),
                    inout(reg32) 0 => a, inout(reg32) 0 => b,
                    inout(reg32) 0 => c, inout(reg32) 0 => d,
                    in($class) address, in(reg32) active as u32,
                    options(nostack),
                );
            }
            [a, b, c, d]
        }
    };
}

vector_load!(
    /// Loads 16 bytes of global memory.
    load_vector, "global", u64, reg64
);
vector_load!(
    /// Loads 16 bytes of shared memory.
    load_shared_vector, "shared", u32, reg32
);

/// Loads two u64s in one access, which LLVM may not keep to.
///
/// # Safety
/// `pair` is 16-byte aligned and readable.
#[inline(always)]
pub unsafe fn load_u64_pair(pair: *const [u64; 2]) -> [u64; 2] {
    let (first, second);
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "ld.v2.u64 {{{}, {}}}, [{}];",
            out(reg64) first, out(reg64) second, in(reg64) pair,
            options(nostack, readonly),
        );
    }
    [first, second]
}

macro_rules! table_load {
    ($(#[$doc:meta])* $name:ident, $type:ident, $class:ident) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// If `active`, `entry` is aligned and readable.
        #[inline(always)]
        pub unsafe fn $name(entry: *const $type, active: bool) -> $type {
            let mut value: $type = 0;
            // SAFETY: the caller vouches for the address.
            unsafe {
                asm!(
                    "{{ .reg .pred p; setp.ne.u32 p, {2}, 0;",
                    concat!("@p ld.", stringify!($type), " {0}, [{1}]; }}"),
                    inout($class) value, in(reg64) entry, in(reg32) active as u32,
                    options(nostack, readonly),
                );
            }
            value
        }
    };
}

table_load!(
    /// Loads 64 bits from global memory or from the launch's parameters.
    load_u64, u64, reg64
);
table_load!(
    /// Loads 32 bits from global memory or from the launch's parameters.
    load_u32, u32, reg32
);

/// Stores 16 bytes to global memory.
///
/// # Safety
/// If `active`, `address` is 16-byte aligned and 16 bytes there are writable.
#[inline(always)]
pub unsafe fn store_vector(address: u64, [a, b, c, d]: [u32; 4], active: bool) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {5}, 0;",
            "@p st.global.v4.u32 [{4}], {{{0}, {1}, {2}, {3}}}; }}",
            in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            in(reg64) address, in(reg32) active as u32,
            options(nostack),
        );
    }
}

/// Stores two f32s to global memory.
///
/// # Safety
/// If `active`, `address` is 8-byte aligned and 8 bytes there are writable.
#[inline(always)]
pub unsafe fn store_pair(address: u64, [a, b]: [f32; 2], active: bool) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {3}, 0; @p st.global.v2.f32 [{2}], {{{0}, {1}}}; }}",
            in(reg32) a, in(reg32) b, in(reg64) address, in(reg32) active as u32,
            options(nostack),
        );
    }
}

/// Loads `BITS` bits (8, 16 or 32) of global memory.
///
/// # Safety
/// If `active`, `address` is aligned for that width and readable.
#[inline(always)]
pub unsafe fn load<const BITS: u32>(address: u64, active: bool) -> u32 {
    let value;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p ld.global.u{3} {0}, [{1}]; }}",
            inout(reg32) 0 => value, in(reg64) address, in(reg32) active as u32, const BITS,
            options(nostack),
        );
    }
    value
}

/// Loads a u32 of global memory from L2, and leaves no copy in L1 that could go stale.
///
/// # Safety
/// If `active`, `address` is aligned and readable.
#[inline(always)]
pub unsafe fn load_past_l1(address: u64, active: bool) -> u32 {
    let value;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p ld.relaxed.gpu.global.u32 {0}, [{1}]; }}",
            inout(reg32) 0 => value, in(reg64) address, in(reg32) active as u32,
            options(nostack),
        );
    }
    value
}

/// Stores the low `BITS` bits (8, 16 or 32) of `value` to global memory.
///
/// # Safety
/// If `active`, `address` is aligned for that width and writable.
#[inline(always)]
pub unsafe fn store<const BITS: u32>(address: u64, value: u32, active: bool) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p st.global.u{3} [{1}], {0}; }}",
            in(reg32) value, in(reg64) address, in(reg32) active as u32, const BITS,
            options(nostack),
        );
    }
}

/// Adds 1 to a u32 of global memory, and returns what it was.
///
/// # Safety
/// If `active`, `address` is aligned and writable.
#[inline(always)]
pub unsafe fn count(address: u64, active: bool) -> u32 {
    let before;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p atom.global.add.u32 {0}, [{1}], 1; }}",
            inout(reg32) 0 => before, in(reg64) address, in(reg32) active as u32,
            options(nostack),
        );
    }
    before
}

/// Sets a u32 of global memory to `new` if it is `expected`, and returns what it was.
///
/// # Safety
/// `address` is aligned and writable.
#[inline(always)]
pub unsafe fn compare_and_swap(address: u64, expected: u32, new: u32) -> u32 {
    let before;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "atom.global.cas.b32 {0}, [{1}], {2}, {3};",
            out(reg32) before, in(reg64) address, in(reg32) expected, in(reg32) new,
            options(nostack),
        );
    }
    before
}

/// The generic address of a kernel's parameter. Indexing the parameter itself at run time
/// would copy all of it to the stack.
#[macro_export]
macro_rules! param_address {
    ($entry:ident, $index:literal) => {{
        let address: u64;
        // SAFETY: only computes an address; ptxas rejects a parameter that does not exist.
        unsafe {
            core::arch::asm!(
                concat!("mov.b64 {0}, ", stringify!($entry), "_param_", $index, ";"),
                "cvta.param.u64 {0}, {0};",
                out(reg64) address,
                options(nostack, nomem, pure),
            );
        }
        address
    }};
}

/// Whether it is `active`, and [`compare_and_swap`] then swapped.
///
/// # Safety
/// An active address is valid and aligned to 4.
#[inline(always)]
pub unsafe fn swap_if(address: u64, expected: u32, new: u32, active: bool) -> bool {
    let before: u32;
    // SAFETY: the same contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {4}, 0; @p atom.global.cas.b32 {0}, [{1}], {2}, {3}; }}",
            inout(reg32) !expected => before, in(reg64) address, in(reg32) expected, in(reg32) new,
            in(reg32) active as u32, options(nostack),
        );
    }
    before == expected
}

/// Eight bytes, or zeros if it is not `active`.
///
/// # Safety
/// An active address is valid and aligned to 8.
#[inline(always)]
pub unsafe fn load_pair(address: u64, active: bool) -> [u32; 2] {
    let (a, b);
    // SAFETY: the same contract.
    unsafe {
        asm!(
            "{{ .reg .pred p; setp.ne.u32 p, {3}, 0; @p ld.global.v2.u32 {{{0}, {1}}}, [{2}]; }}",
            inout(reg32) 0 => a, inout(reg32) 0 => b, in(reg64) address, in(reg32) active as u32,
            options(nostack),
        );
    }
    [a, b]
}

/// Brings `bytes` into L2, from sm_90 on. Nothing waits for them.
///
/// # Safety
/// They are readable, and both numbers are multiples of 16.
#[inline(always)]
#[cfg_attr(not(feature = "hopper"), expect(unused_variables))]
pub unsafe fn prefetch_bytes(address: u64, bytes: u32) {
    // SAFETY: the same contract.
    #[cfg(feature = "hopper")]
    unsafe {
        asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) address, in(reg32) bytes, options(nostack))
    }
}

/// Orders this thread's earlier accesses before its later ones, for the whole system.
#[inline(always)]
pub fn fence() {
    // SAFETY: it only waits.
    unsafe { asm!("fence.acq_rel.sys;", options(nostack)) }
}
