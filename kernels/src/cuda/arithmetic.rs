//! Instructions that LLVM does not choose by itself.

use core::arch::asm;

/// The upper half of a product, which LLVM would take from a 64-bit multiplication.
#[inline(always)]
pub fn multiply_high(a: u32, b: u32) -> u32 {
    let high;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!(
            "mul.hi.u32 {}, {}, {};",
            out(reg32) high, in(reg32) a, in(reg32) b,
            options(nostack, nomem, pure),
        );
    }
    high
}

/// `value`, made opaque to the compiler: what follows from it is computed here, rather than hoisted
/// and kept in registers through a loop.
#[inline(always)]
pub fn optimisation_barrier(mut value: u32) -> u32 {
    // SAFETY: it is no instruction.
    unsafe { asm!("// {}", inout(reg32) value, options(nostack)) };
    value
}

/// Each nibble of `SELECTOR` picks one of the eight bytes of `low` and `high`.
#[inline(always)]
pub fn permute<const SELECTOR: u32>(low: u32, high: u32) -> u32 {
    let bytes;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!(
            "prmt.b32 {}, {}, {}, {};",
            out(reg32) bytes, in(reg32) low, in(reg32) high, const SELECTOR,
            options(nostack, nomem, pure),
        );
    }
    bytes
}

/// `sum`, plus the products of the four bytes of `a` and `b`.
#[inline(always)]
pub fn dot(a: u32, b: u32, sum: u32) -> u32 {
    let result;
    // SAFETY: arithmetic on registers.
    unsafe {
        asm!(
            "dp4a.u32.u32 {}, {}, {}, {};",
            out(reg32) result, in(reg32) a, in(reg32) b, in(reg32) sum,
            options(nostack, nomem, pure),
        );
    }
    result
}

/// At the top of a loop, stops ptxas from unrolling it.
#[inline(always)]
pub fn no_unroll() {
    // SAFETY: it is only a hint.
    unsafe { asm!(r#".pragma "nounroll";"#, options(nomem, nostack)) }
}
