//! The memory that the codecs read and write.

use crate::movement::Lane;

pub type Vector = [u32; 4];

/// Global memory. An inactive load gives zeros.
pub trait Global {
    fn read_vector(&mut self, address: u64, active: bool) -> Vector;
    fn write_vector(&mut self, address: u64, vector: Vector, active: bool);
    fn read_pair(&mut self, address: u64, active: bool) -> [u32; 2];
    fn write_pair(&mut self, address: u64, pair: [u32; 2], active: bool);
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
    fn read_pair(&mut self, address: u64, active: bool) -> [u32; 2] {
        self.load_pair(address, active)
    }

    #[inline(always)]
    fn write_pair(&mut self, address: u64, pair: [u32; 2], active: bool) {
        self.store_pair(address, pair, active);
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
