//! Conversions between float types. All round to nearest even, and those to FP8 saturate.

#[cfg(target_arch = "nvptx64")]
pub use crate::cuda::float::{floor, fma, larger_pair, unpack_pair, widen_e4m3};

const NAN: u32 = 0x7f;
/// The last bit of a sum with this is a unit, so the addition rounds to an integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// The value in the low half of `reg`.
#[inline(always)]
pub fn unpack(is_bf16: bool, reg: u32) -> f32 {
    #[cfg(target_arch = "nvptx64")]
    return crate::cuda::float::unpack(is_bf16, reg);
    #[cfg(not(target_arch = "nvptx64"))]
    {
        let (sign, rest) = (reg << 16 & 1 << 31, (reg & 0x7fff) << 13);
        match (is_bf16, rest >> 23) {
            (true, _) => f32::from_bits(reg << 16),
            (false, 31) => f32::from_bits(sign | rest | 0xff << 23),
            // The biases differ by 112, and multiplying by 2^112 also normalises.
            (false, _) => f32::from_bits(sign | rest) * f32::from_bits((127 + 112) << 23),
        }
    }
}

/// Rounds two values into one u32, the first in its low half. Every NaN becomes the GPU's.
#[inline(always)]
pub fn pack<const IS_BF16: bool>(first: f32, second: f32) -> u32 {
    #[cfg(target_arch = "nvptx64")]
    return crate::cuda::float::pack::<IS_BF16>(first, second);
    #[cfg(not(target_arch = "nvptx64"))]
    {
        let [low, high] = [first, second].map(|value| match (value.is_nan(), IS_BF16) {
            (true, _) => 0x7fff,
            (false, true) => half::bf16::from_f32(value).to_bits(),
            (false, false) => half::f16::from_f32(value).to_bits(),
        });
        u32::from(low) | u32::from(high) << 16
    }
}

/// Divides many values by one normal f32, with the result that `/` gives, but with no branch.
#[derive(Clone, Copy)]
pub struct Divider {
    divisor: f32,
    reciprocal: f32,
}

impl Divider {
    #[inline(always)]
    pub fn new(divisor: f32) -> Self {
        Self { divisor, reciprocal: 1.0 / divisor }
    }

    /// The remainder of a first guess is exact, and corrects it.
    #[inline(always)]
    pub fn divide(self, value: f32) -> f32 {
        let guess = value * self.reciprocal;
        let corrected = fma(-fma(guess, self.divisor, -value), self.reciprocal, guess);
        if guess.abs() == f32::INFINITY { guess } else { corrected }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    (f64::from(a) * f64::from(b) + f64::from(c)) as f32
}

/// `a * b + c`, where the product is exact, so that a CPU need not fuse the two.
#[inline(always)]
pub fn exact_fma(a: f32, b: f32, c: f32) -> f32 {
    if cfg!(target_arch = "nvptx64") { fma(a, b, c) } else { a * b + c }
}

/// The bits of [`ROUNDER`] plus the exact product, which is small.
#[inline(always)]
pub fn round_product(a: f32, b: f32) -> u32 {
    const WIDE_ROUNDER: f64 = (3u64 << 51) as f64;
    match cfg!(target_arch = "nvptx64") {
        true => fma(a, b, ROUNDER).to_bits(),
        false => ((f64::from(a) * f64::from(b) + WIDE_ROUNDER).to_bits() as u32)
            .wrapping_add(ROUNDER.to_bits()),
    }
}

/// `x` is within the range of an i32.
#[cfg(not(target_arch = "nvptx64"))]
#[inline(always)]
pub fn floor(x: f32) -> f32 {
    let toward_zero = x as i32 as f32;
    if toward_zero > x { toward_zero - 1.0 } else { toward_zero }
}

/// No sign is set, so the bits are in the order of the values.
#[cfg(not(target_arch = "nvptx64"))]
#[inline(always)]
pub fn larger_pair(_: bool, a: u32, b: u32) -> u32 {
    (a & 0xffff).max(b & 0xffff) | (a >> 16).max(b >> 16) << 16
}

#[cfg(not(target_arch = "nvptx64"))]
#[inline(always)]
pub fn unpack_pair<const IS_BF16: bool>(pair: u32) -> [f32; 2] {
    [unpack(IS_BF16, pair), unpack(IS_BF16, pair >> 16)]
}

#[cfg(not(target_arch = "nvptx64"))]
#[inline(always)]
pub fn widen_e4m3(bytes: u32) -> [u32; 2] {
    let widen = |byte: u32| {
        // As an f16, the same bits are 256 times too small.
        let small = unpack(false, (byte & 0x80) << 8 | (byte & 0x7f) << 7);
        if byte & 0x7f == NAN { f32::NAN } else { small * 256.0 }
    };
    [0, 16].map(|shift| pack::<false>(widen(bytes >> shift), widen(bytes >> (shift + 8))))
}

/// Two values in the low 16 bits, the first lowest.
#[inline(always)]
pub fn pack_fp8(is_e5m2: bool, first: f32, second: f32) -> u32 {
    #[cfg(all(target_arch = "nvptx64", feature = "hopper"))]
    return crate::cuda::float::pack_fp8(is_e5m2, first, second);
    #[cfg(not(all(target_arch = "nvptx64", feature = "hopper")))]
    {
        to_fp8(is_e5m2, first) | to_fp8(is_e5m2, second) << 8
    }
}

#[inline(always)]
pub fn to_fp8(is_e5m2: bool, value: f32) -> u32 {
    let (fraction_bits, bias, largest) = if is_e5m2 { (2, 15, 0x7b) } else { (3, 7, 0x7e) };
    let (magnitude, dropped) = (value.to_bits() & !(1 << 31), 23 - fraction_bits);
    let code = if magnitude >> 23 <= 127 - bias {
        // The last bit of this sum is the least subnormal, so the addition does the rounding.
        let large = (128 - bias + dropped) << 23;
        (f32::from_bits(magnitude) + f32::from_bits(large)).to_bits() - large
    } else {
        let rounded = magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
        ((rounded >> dropped) - ((127 - bias) << fraction_bits)).min(largest)
    };
    if value.is_nan() { NAN } else { value.to_bits() >> 31 << 7 | code }
}
