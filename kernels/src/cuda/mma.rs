//! The tensor cores of sm_80. Every function needs all 32 lanes to call it together.

use core::arch::asm;

macro_rules! matrix_load {
    ($(#[$doc:meta])* $name:ident, $order:literal) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// The whole warp calls it, each lane with the address of a chunk of shared memory.
        #[inline(always)]
        pub unsafe fn $name(address: u32) -> [u32; 4] {
            let (a, b, c, d);
            // SAFETY: the caller vouches for the warp and the addresses.
            unsafe {
                asm!(
                    concat!("ldmatrix.sync.aligned.m8n8.x4", $order, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address,
                    options(nostack),
                );
            }
            [a, b, c, d]
        }
    };
}

matrix_load!(
    /// Loads a 16 × 16 operand.
    load, ""
);
matrix_load!(
    /// Loads a 16 × 16 operand, and transposes each quarter.
    load_transposed, ".trans"
);

/// Adds `left × right`, both 16 × 16, to columns `16 × step` onwards of `acc`.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn multiply_add<const BF16: bool, const N: usize>(
    acc: &mut [f32; N],
    step: usize,
    left: [u32; 4],
    right: [u32; 4],
) {
    for half in 0..2 {
        let right = [right[2 * half], right[2 * half + 1]];
        // SAFETY: the same contract.
        unsafe { multiply_add_narrow::<BF16, N>(acc, 8 * step + 4 * half, left, right) }
    }
}

/// The same for a right operand of 8 columns, and the four accumulators from `at`.
///
/// # Safety
/// The whole warp calls it.
#[inline(always)]
pub unsafe fn multiply_add_narrow<const BF16: bool, const N: usize>(
    acc: &mut [f32; N],
    at: usize,
    left: [u32; 4],
    right: [u32; 2],
) {
    macro_rules! mma {
        ($types:literal) => {
            asm!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $types, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"
                ),
                inout(reg32) acc[at], inout(reg32) acc[at + 1],
                inout(reg32) acc[at + 2], inout(reg32) acc[at + 3],
                in(reg32) left[0], in(reg32) left[1], in(reg32) left[2], in(reg32) left[3],
                in(reg32) right[0], in(reg32) right[1],
                options(nostack, nomem),
            )
        };
    }
    // SAFETY: arithmetic on registers, and the caller vouches for the warp.
    unsafe { if BF16 { mma!("bf16.bf16") } else { mma!("f16.f16") } }
}
