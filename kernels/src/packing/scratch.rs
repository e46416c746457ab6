//! A warp's room for one tile, in which the codecs deal its bytes out among the lanes.
//!
//! On the GPU it is shared memory. No offset passes the end of a tile, and each is aligned for its access.

use core::array::from_fn;

use super::MAX_TILE_BYTES;
use super::global::Vector;
use super::stored::{Planes, offset};
use crate::common::simt::each;
#[cfg(target_arch = "nvptx64")]
use crate::cuda::{memory, shared, warp};

#[cfg(target_arch = "nvptx64")]
pub struct Scratch(u32);
#[cfg(not(target_arch = "nvptx64"))]
pub struct Scratch([u8; MAX_TILE_BYTES as usize]);

#[cfg(target_arch = "nvptx64")]
impl Scratch {
    /// The whole warp calls it, and is done with the last tile's.
    #[inline(always)]
    pub fn new() -> Self {
        Self::sync();
        Self(shared::base() + warp::index_in_block() * MAX_TILE_BYTES)
    }

    #[inline(always)]
    fn sync() {
        // SAFETY: the codecs branch only on what is the same in every lane.
        unsafe { warp::sync() }
    }

    #[inline(always)]
    pub fn read<const BITS: u32>(&self, offset: u32) -> u32 {
        // SAFETY: a launch has room for a tile for each warp.
        unsafe { shared::load::<BITS>(self.0 + offset) }
    }

    #[inline(always)]
    pub fn write<const BITS: u32>(&mut self, offset: u32, value: u32, active: bool) {
        // SAFETY: as in `read`.
        unsafe { shared::store_if::<BITS>(self.0 + offset, value, active) }
    }

    #[inline(always)]
    pub fn read_vector(&self, offset: u32, active: bool) -> Vector {
        // SAFETY: as in `read`.
        unsafe { memory::load_shared_vector(self.0 + offset, active) }
    }

    #[inline(always)]
    pub fn write_vector(&mut self, offset: u32, vector: Vector) {
        // SAFETY: as in `read`.
        unsafe { shared::store_chunk(self.0 + offset, vector) }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
impl Scratch {
    /// A byte that a codec fails to write shows as this.
    pub fn new() -> Self {
        Self([0xA5; _])
    }

    fn sync() {}

    #[inline(always)]
    pub fn read<const BITS: u32>(&self, offset: u32) -> u32 {
        let mut bytes = [0; 4];
        bytes[..BITS as usize / 8].copy_from_slice(&self.0[offset as usize..][..BITS as usize / 8]);
        u32::from_le_bytes(bytes)
    }

    #[inline(always)]
    pub fn write<const BITS: u32>(&mut self, offset: u32, value: u32, active: bool) {
        if active {
            let bytes = &value.to_le_bytes()[..BITS as usize / 8];
            self.0[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    #[inline(always)]
    pub fn read_vector(&self, offset: u32, active: bool) -> Vector {
        from_fn(|at| if active { self.read::<32>(offset + 4 * at as u32) } else { 0 })
    }

    #[inline(always)]
    pub fn write_vector(&mut self, offset: u32, vector: Vector) {
        self.0[offset as usize..][..16].copy_from_slice(bytemuck::bytes_of(&vector));
    }
}

impl Scratch {
    /// With the first `bytes` of a tile.
    #[inline(always)]
    pub fn of(planes: &Planes, bytes: u32) -> Self {
        let mut scratch = Self::new();
        each(|own, lane| {
            for plane in 0..bytes.div_ceil(512) as usize {
                scratch.write_vector(offset(lane, plane), planes[own][plane]);
            }
        });
        Self::sync();
        scratch
    }

    /// Its first `bytes`, all of which have been written.
    #[inline(always)]
    pub fn planes(self, bytes: u32) -> Planes {
        Self::sync();
        each(|_, lane| {
            from_fn(|plane| match offset(0, plane) < bytes {
                true => self.read_vector(
                    offset(lane, plane),
                    offset(0, plane + 1) <= bytes || offset(lane, plane) < bytes,
                ),
                false => [0; 4],
            })
        })
    }
}
