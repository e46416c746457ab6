//! Conversions between float types. All round to nearest even, and those to FP8 saturate.

#[cfg(target_arch = "nvptx64")]
pub use crate::cuda::float::{finite_pair, fma, pick_pair};

const NAN: u32 = 0x7f;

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

#[cfg(not(target_arch = "nvptx64"))]
pub fn finite_pair<const IS_BF16: bool>(pair: u32) -> u32 {
    let infinity = if IS_BF16 { 0x7f80 } else { 0x7c00 };
    let half = |shift: u32| if pair >> shift & infinity == infinity { 0x7fff << shift } else { 0 };
    pair | half(0) | half(16)
}

#[cfg(not(target_arch = "nvptx64"))]
pub fn pick_pair<const IS_BF16: bool>(is_greater: bool, a: u32, b: u32) -> u32 {
    let half = |shift: u32| {
        let [ours, theirs] = [a, b].map(|pair| unpack(IS_BF16, pair >> shift));
        let is_beaten = ours.is_nan() || if is_greater { theirs > ours } else { theirs < ours };
        (if is_beaten { b } else { a }) & 0xffff << shift
    };
    half(0) | half(16)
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
