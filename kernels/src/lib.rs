//! The GPU kernels of kvferry. An implementation detail: depend on `kvferry` instead.
//!
//! The crate builds for the GPU and for the CPU. Only `cuda` and the entry points are GPU-only,
//! so the host plans with the kernels' own arithmetic and tests run it without a GPU.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch, stdarch_nvptx))]

pub mod attention;
pub mod common;
pub mod conv;
#[cfg(target_arch = "nvptx64")]
pub mod cuda;
pub mod elementwise;
pub mod manifest;
pub mod movement;
pub mod packing;
pub mod probes;

/// Threads in a warp.
pub const WARP_LANES: u32 = 32;
