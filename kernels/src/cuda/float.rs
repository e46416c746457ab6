//! Floating-point instructions that Rust does not reach. `BF16` picks bf16 rather than f16.

use core::arch::asm;

use super::arithmetic::permute;

macro_rules! pure {
    ($template:expr $(, $operand:expr)*) => {{
        let result;
        // SAFETY: arithmetic on registers.
        unsafe {
            asm!($template, out(reg32) result $(, in(reg32) $operand)*, options(nostack, nomem, pure));
        }
        result
    }};
}

/// `a * b + c`, which Rust would round twice.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    pure!("fma.rn.f32 {}, {}, {}, {};", a, b, c)
}

#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    pure!("ex2.approx.ftz.f32 {}, {};", x)
}

/// 2 to the power of `a * b`, which is within ±126, by multiply-adds alone. Its relative error is
/// under 1e-4, which is a fiftieth of what rounding to bf16 can add.
#[inline(always)]
pub fn exp2_by_polynomial(a: f32, b: f32) -> f32 {
    /// Adding this rounds to an integer, and leaves that in the low bits as a biased exponent.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    let rounded = fma(a, b, ROUNDER);
    let fraction = fma(a, b, ROUNDER - rounded);
    let power = [0.242_611_38, 0.693_261, 0.999_928_06]
        .iter()
        .fold(0.055_171_69, |sum, &term| fma(sum, fraction, term));
    // Unlike adding to the exponent, this keeps a NaN.
    power * f32::from_bits(rounded.to_bits() << 23)
}

#[inline(always)]
pub fn log2(x: f32) -> f32 {
    pure!("lg2.approx.ftz.f32 {}, {};", x)
}

#[inline(always)]
pub fn reciprocal(x: f32) -> f32 {
    pure!("rcp.approx.ftz.f32 {}, {};", x)
}

/// Rounds two values into one u32, the first in its low half.
#[inline(always)]
pub fn pack<const BF16: bool>(first: f32, second: f32) -> u32 {
    match BF16 {
        true => pure!("cvt.rn.bf16x2.f32 {}, {}, {};", second, first),
        false => pure!("cvt.rn.f16x2.f32 {}, {}, {};", second, first),
    }
}

/// [`pack`], for a type that is known only at run time.
#[inline(always)]
pub fn pack_as(is_bf16: bool, first: f32, second: f32) -> u32 {
    if is_bf16 { pack::<true>(first, second) } else { pack::<false>(first, second) }
}

/// Rounds two values to FP8, saturating, into the low 16 bits with the first lowest.
#[cfg(feature = "hopper")]
#[inline(always)]
pub fn pack_fp8(is_e5m2: bool, first: f32, second: f32) -> u32 {
    match is_e5m2 {
        true => pure!(
            "{{ .reg .b16 h; cvt.rn.satfinite.e5m2x2.f32 h, {1}, {2}; cvt.u32.u16 {0}, h; }}",
            second,
            first
        ),
        false => pure!(
            "{{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, {1}, {2}; cvt.u32.u16 {0}, h; }}",
            second,
            first
        ),
    }
}

/// The value in the low half of `reg`.
#[inline(always)]
pub fn unpack(is_bf16: bool, reg: u32) -> f32 {
    match is_bf16 {
        true => f32::from_bits(reg << 16),
        false => pure!("{{ .reg .b16 h; cvt.u16.u32 h, {1}; cvt.f32.f16 {0}, h; }}", reg),
    }
}

/// Both values in `reg`, the low half first.
#[inline(always)]
pub fn unpack_pair<const BF16: bool>(reg: u32) -> [f32; 2] {
    match BF16 {
        true => [reg << 16, reg & 0xffff_0000].map(f32::from_bits),
        false => [
            pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.f32.f16 {0}, a; }}", reg),
            pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.f32.f16 {0}, b; }}", reg),
        ],
    }
}

/// The greater, or the lesser, in each half of two pairs of 16-bit floats. A NaN is passed over.
#[inline(always)]
pub fn pick_pair<const BF16: bool>(is_greater: bool, a: u32, b: u32) -> u32 {
    match (BF16, is_greater) {
        (true, true) => pure!("max.bf16x2 {}, {}, {};", a, b),
        (true, false) => pure!("min.bf16x2 {}, {}, {};", a, b),
        (false, true) => pure!("max.f16x2 {}, {}, {};", a, b),
        (false, false) => pure!("min.f16x2 {}, {}, {};", a, b),
    }
}

/// The larger in each half of two pairs of 16-bit floats. A NaN is the largest.
#[inline(always)]
pub fn larger_pair(is_bf16: bool, a: u32, b: u32) -> u32 {
    match is_bf16 {
        true => pure!("max.NaN.bf16x2 {}, {}, {};", a, b),
        false => pure!("max.NaN.f16x2 {}, {}, {};", a, b),
    }
}

#[inline(always)]
pub fn floor(x: f32) -> f32 {
    pure!("cvt.rmi.f32.f32 {}, {};", x)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    pure!("tanh.approx.f32 {}, {};", x)
}

/// Four FP8 values as two pairs of f16, which hold them exactly.
#[inline(always)]
pub fn widen_fp8(is_e5m2: bool, bytes: u32) -> [u32; 2] {
    // An e5m2 is the upper byte of an f16.
    if is_e5m2 { bytes_as_upper_halves(bytes) } else { widen_e4m3(bytes) }
}

#[inline(always)]
fn bytes_as_upper_halves(bytes: u32) -> [u32; 2] {
    [permute::<0x1404>(bytes, 0), permute::<0x3424>(bytes, 0)]
}

/// Four e4m3 values as two pairs of f16, which hold them exactly.
#[inline(always)]
pub fn widen_e4m3(bytes: u32) -> [u32; 2] {
    #[cfg(feature = "hopper")]
    return [
        pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, a; }}", bytes),
        pure!("{{ .reg .b16 a, b; mov.b32 {{a, b}}, {1}; cvt.rn.f16x2.e4m3x2 {0}, b; }}", bytes),
    ];
    #[cfg(not(feature = "hopper"))]
    {
        /// The two types' exponent biases differ by 8.
        const TIMES_256: u32 = 0x5c00_5c00;
        bytes_as_upper_halves(bytes).map(|pair| {
            let magnitudes = pair >> 1 & 0x3f80_3f80;
            // Only a NaN is all ones, and so carries into the exponent's top bit.
            let tops = (magnitudes + 0x0080_0080) & 0x4000_4000;
            pure!("mul.rn.f16x2 {}, {}, {};", pair & 0x8000_8000 | tops | magnitudes, TIMES_256)
        })
    }
}
