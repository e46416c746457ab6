//! The memory that the codecs read and write.

use crate::movement::Lane;

pub type Vector = [u32; 4];

/// Global memory. An inactive load gives zeros.
pub trait Global {
    fn read_vector(&mut self, address: u64, active: bool) -> Vector;
    fn write_vector(&mut self, address: u64, vector: Vector, active: bool);
    fn read<const BITS: u32>(&mut self, address: u64, active: bool) -> u32;
    fn write<const BITS: u32>(&mut self, address: u64, value: u32, active: bool);
}

impl<L: Lane> Global for L {
    #[inline(always)]
    fn read_vector(&mut self, address: u64, active: bool) -> Vector {
        self.load_vector(address, active)
    }

    #[inline(always)]
    fn write_vector(&mut self, address: u64, vector: Vector, active: bool) {
        self.store_vector(address, vector, active);
    }

    #[inline(always)]
    fn read<const BITS: u32>(&mut self, address: u64, active: bool) -> u32 {
        self.load::<BITS>(address, active)
    }

    #[inline(always)]
    fn write<const BITS: u32>(&mut self, address: u64, value: u32, active: bool) {
        self.store::<BITS>(address, value, active);
    }
}

/// The address of a lane's vector in one of the 512-byte planes that a packed tile starts with.
#[inline(always)]
pub fn in_plane(tile: u64, plane: u32, lane: u32) -> u64 {
    tile + u64::from(512 * plane + 16 * lane)
}
