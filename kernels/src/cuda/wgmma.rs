//! Hopper's asynchronous tensor cores.
//!
//! The contract of every unsafe function: the whole warpgroup calls it; operands in shared memory
//! stay as they are, and the accumulators are left alone, until a [`wait`] has covered the product and
//! [`fence_operand`] has been called on them.

#![expect(clippy::missing_safety_doc, reason = "the module states it")]

use core::arch::asm;

use crate::common::tile::{Descriptor, ROW_BYTES};

/// Issues one `wgmma` on the accumulators with these indices.
macro_rules! issue {
    ($acc:ident, $shape:literal, $types:literal, [$($operands:literal),*] [$($named:tt)*], $($index:literal)*) => {
        asm!(
            concat!(
                "{{ .reg .pred adds; .reg .b64 a, b;", $($operands,)*
                "mov.b64 b, {{{right}, {layout}}};",
            ),
            concat!("wgmma.mma_async.sync.aligned.", $shape, ".f32.", $types, " {{{0}", $(", {", $index, "}",)* "}},"),
            issue!(@tail $($named)*),
            inout(reg32) $acc[0], $(inout(reg32) $acc[$index],)*
            layout = const Descriptor::LAYOUT,
            $($named)*
            options(nostack),
        )
    };
    (@tail left $($rest:tt)*) => { "a, b, adds, 1, 1, 0, 0; }}" };
    (@tail a0 $($rest:tt)*) => { "{{{a0}, {a1}, {a2}, {a3}}}, b, 1, 1, 1, 1; }}" };
}

/// Picks the instruction for `N` accumulators and the element type.
macro_rules! for_shape {
    ($acc:ident, $operands:tt $named:tt) => {
        match BF16 {
            true => for_shape!(@64 $acc, "bf16.bf16", $operands $named),
            false => for_shape!(@64 $acc, "f16.f16", $operands $named),
        }
    };
    (@64 $acc:ident, $types:literal, $operands:tt $named:tt) => {
        for_shape!(
            @all $acc, $types, $operands $named,
            [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31]
            [32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63]
            [64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95
             96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114 115 116 117 118 119
             120 121 122 123 124 125 126 127]
        )
    };
    (@all $acc:ident, $types:literal, $operands:tt $named:tt, [$($a:literal)*] [$($b:literal)*] [$($c:literal)*]) => {
        match N {
            32 => issue!($acc, "m64n64k16", $types, $operands $named, $($a)*),
            64 => issue!($acc, "m64n128k16", $types, $operands $named, $($a)* $($b)*),
            _ => issue!($acc, "m64n256k16", $types, $operands $named, $($a)* $($b)* $($c)*),
        }
    };
}

/// Starts `acc = left × rightᵀ`, plus the old accumulators if `adds`. The right operand has `2 × N` rows.
#[inline(always)]
pub unsafe fn multiply<const BF16: bool, const N: usize>(
    acc: &mut [f32; N],
    left: Descriptor,
    right: Descriptor,
    adds: bool,
) {
    // SAFETY: the module's contract.
    unsafe { multiply_pitched::<BF16, N>(acc, (left, 8 * ROW_BYTES), right, adds) }
}

/// The same, with `pitch` bytes from each eight rows of the left operand to the next. The swizzle
/// follows the addresses, so that operand may start at any row.
#[inline(always)]
pub unsafe fn multiply_pitched<const BF16: bool, const N: usize>(
    acc: &mut [f32; N],
    (left, pitch): (Descriptor, u32),
    right: Descriptor,
    adds: bool,
) {
    let acc = acc.as_mut_slice();
    // SAFETY: the module's contract.
    unsafe {
        for_shape!(
            acc,
            ["setp.ne.u32 adds, {adds}, 0;", "mov.b64 a, {{{left}, {left_layout}}};"]
            [left = in(reg32) left.0, left_layout = in(reg32) Descriptor::layout(pitch), right = in(reg32) right.0, adds = in(reg32) adds as u32,]
        )
    }
}

/// Starts `acc += left × right`, with the left operand in registers.
#[inline(always)]
pub unsafe fn multiply_add<const BF16: bool, const N: usize>(
    acc: &mut [f32; N],
    [a0, a1, a2, a3]: [u32; 4],
    right: Descriptor,
) {
    let acc = acc.as_mut_slice();
    // SAFETY: the module's contract.
    unsafe {
        for_shape!(
            acc,
            []
            [a0 = in(reg32) a0, a1 = in(reg32) a1, a2 = in(reg32) a2, a3 = in(reg32) a3, right = in(reg32) right.0,]
        )
    }
}

/// Lets products start on `acc`.
#[inline(always)]
pub unsafe fn begin<const N: usize>(acc: &mut [f32; N]) {
    fence_operand(acc);
    // SAFETY: the module's contract.
    unsafe { asm!("wgmma.fence.sync.aligned;", options(nostack)) }
}

/// Closes a group of products.
#[inline(always)]
pub unsafe fn commit() {
    // SAFETY: the module's contract.
    unsafe { asm!("wgmma.commit_group.sync.aligned;", options(nostack)) }
}

/// Waits for all but the last `PENDING` groups.
#[inline(always)]
pub unsafe fn wait<const PENDING: u32>() {
    // SAFETY: the module's contract.
    unsafe { asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack)) }
}

/// Stops the compiler from moving work on `values` across this point.
#[inline(always)]
pub fn fence_operand<const N: usize>(values: &mut [f32; N]) {
    for value in values {
        // SAFETY: it is no instruction.
        unsafe { asm!("// {}", inout(reg32) * value, options(nostack)) }
    }
}
