//! The numbers that stand for floating-point types in kernels' parameters and in packed blocks.

pub const F16: u32 = 1;
pub const BF16: u32 = 2;
pub const F32: u32 = 3;
pub const E4M3: u32 = 4;
pub const E5M2: u32 = 5;
