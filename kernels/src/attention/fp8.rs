//! Queries for an FP8 cache, which the kernels widen to f16 whatever the queries' type.

use core::array;

use crate::common::simt::reduce;
use crate::cuda::float::{pack, pick_pair, unpack};

/// Queries in bf16 are scaled to about 2 to this power, at which f16 keeps all that matters of them.
const F16_EXPONENT: u32 = 14;

/// Converts a warp's left operands from bf16, and gives what each row's scores must then be
/// multiplied by. The whole warp calls it.
#[inline(always)]
pub fn queries_as_f16<const Q: usize>(queries: [[u32; 4]; Q]) -> ([[u32; 4]; Q], [f32; 2]) {
    let greater = |a, b| pick_pair::<true>(true, a, b);
    let largest = [0, 1].map(|row| {
        let magnitude = |at: usize| queries[at / 2][at % 2 * 2 + row] & 0x7fff_7fff;
        let pair = (0..2 * Q).fold(0, |most, at| greater(most, magnitude(at)));
        (pair >> 16).max(pair & 0xffff)
    });
    let [largest] = reduce::<0b11, 2>([largest], |_, a, b| a.max(b));
    let exponents = largest.map(|bits| (bits >> 7).max(F16_EXPONENT + 1) - F16_EXPONENT);
    let [down, up] = [exponents, exponents.map(|own| 254 - own)]
        .map(|pair| pair.map(|exponent| f32::from_bits(exponent << 23)));
    let convert =
        |pair: u32, up: f32| pack::<false>(unpack(true, pair) * up, unpack(true, pair >> 16) * up);
    (queries.map(|regs| array::from_fn(|reg| convert(regs[reg], up[reg % 2]))), down)
}
