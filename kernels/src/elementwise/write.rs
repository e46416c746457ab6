//! Writes new keys and values to their slots of one layer.
//!
//! A *unit* is what a thread stores at once: a vector, or else one element. Each thread takes the
//! same unit of K and of V, and loads both while it waits for its slot.

use core::array;

use bytemuck::{Pod, Zeroable};

use super::floats::{Divider, pack_fp8, to_fp8, unpack};
use crate::common::divisor::Divisor;
use crate::common::element::{BF16, E5M2, F32};
use crate::common::fault::Fault;
use crate::common::table::Table;
use crate::movement::{Tables, VECTOR_BYTES, Warp};

/// K or V. Strides are in bytes, and wrap.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WriteSide {
    pub src: u64,
    /// Of a token, a head and a unit.
    pub src_strides: [u64; 3],
    pub dst: u64,
    /// Of a block, a token, a head and a unit.
    pub dst_strides: [u64; 4],
    /// If present, f32s that take the place of `scale`.
    pub scales: Table,
    /// 1 if there is a scale for each head, else 0.
    pub scale_stride: u32,
    pub scale: f32,
    pub head_units: Divisor,
    /// In a token; 0 if this side is absent.
    pub units: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Write {
    pub sides: [WriteSide; 2],
    pub slots: Table,
    /// The more of the two sides' units.
    pub token_units: Divisor,
    pub block_slots: Divisor,
    /// Of all tokens.
    pub units: u32,
    pub slot_bytes: u32,
    pub slot_limit: u32,
    /// Of the source's elements.
    pub element_bytes: u32,
    /// The source's type and the destination's, or zeros to convert nothing.
    pub types: [u32; 2],
}

/// A thread's unit of one side.
#[derive(Clone, Copy)]
struct Unit {
    src: u64,
    /// In slot 0.
    dst: u64,
    scale: f32,
    exists: bool,
}

impl WriteSide {
    #[inline(always)]
    fn unit<const SCALED: bool>(&self, tables: &impl Tables, token: u32, index: u32) -> Unit {
        let ((head, within), exists) = (self.head_units.div_rem(index), index < self.units);
        let [_, _, dst_head, dst_unit] = self.dst_strides;
        let has_table = SCALED & self.scales.is_present();
        let listed = tables.read_u32_if(self.scales, head * self.scale_stride, has_table & exists);
        Unit {
            src: offset(self.src, self.src_strides, [token, head, within]),
            dst: offset(self.dst, [dst_head, dst_unit], [head, within]),
            scale: if has_table { f32::from_bits(listed) } else { self.scale },
            exists,
        }
    }
}

#[inline(always)]
fn offset<const N: usize>(start: u64, strides: [u64; N], indices: [u32; N]) -> u64 {
    (0..N)
        .fold(start, |sum, axis| sum.wrapping_add(strides[axis].wrapping_mul(indices[axis].into())))
}

impl Write {
    /// For aligned heads whose elements are adjacent, and are not converted.
    #[inline(always)]
    pub fn vectors(&self, warp: &mut impl Warp, tables: &impl Tables) {
        self.run::<false, _, _>(
            warp,
            tables,
            |lane, unit| lane.load_vector(unit.src, unit.exists),
            |lane, unit, vector| lane.store_vector(unit.dst, vector, unit.exists),
        );
    }

    /// For such heads of 16-bit floats that become FP8.
    #[inline(always)]
    pub fn fp8(&self, warp: &mut impl Warp, tables: &impl Tables) {
        match self.types.map(|each| each == BF16 || each == E5M2) {
            [false, false] => self.fp8_of::<false, false>(warp, tables),
            [false, true] => self.fp8_of::<false, true>(warp, tables),
            [true, false] => self.fp8_of::<true, false>(warp, tables),
            [true, true] => self.fp8_of::<true, true>(warp, tables),
        }
    }

    #[inline(always)]
    fn fp8_of<const IS_BF16: bool, const IS_E5M2: bool>(
        &self,
        warp: &mut impl Warp,
        tables: &impl Tables,
    ) {
        self.run::<true, _, _>(
            warp,
            tables,
            |lane, unit| {
                [0, VECTOR_BYTES]
                    .map(|at| lane.load_vector(unit.src.wrapping_add(at.into()), unit.exists))
            },
            |lane, unit, halves| {
                let divider = Divider::new(unit.scale);
                let pair = |index: usize| {
                    let reg = halves[index / 4][index % 4];
                    let [low, high] =
                        [reg, reg >> 16].map(|reg| divider.divide(unpack(IS_BF16, reg)));
                    pack_fp8(IS_E5M2, low, high)
                };
                let vector = array::from_fn(|part| pair(2 * part) | pair(2 * part + 1) << 16);
                lane.store_vector(unit.dst, vector, unit.exists);
            },
        );
    }

    /// For any strides and types.
    #[inline(always)]
    pub fn elements(&self, warp: &mut impl Warp, tables: &impl Tables) {
        self.run::<true, _, _>(
            warp,
            tables,
            |lane, Unit { src, exists, .. }| match self.element_bytes {
                1 => [lane.load::<8>(src, exists), 0],
                2 => [lane.load::<16>(src, exists), 0],
                bytes => [
                    lane.load::<32>(src, exists),
                    lane.load::<32>(src.wrapping_add(4), exists & (bytes == 8)),
                ],
            },
            |lane, Unit { dst, scale, exists, .. }, [low, high]| match (
                self.types,
                self.element_bytes,
            ) {
                ([0, _], 1) => lane.store::<8>(dst, low, exists),
                ([0, _], 2) => lane.store::<16>(dst, low, exists),
                ([0, _], bytes) => {
                    lane.store::<32>(dst, low, exists);
                    lane.store::<32>(dst.wrapping_add(4), high, exists & (bytes == 8));
                }
                ([from, to], _) => {
                    let value =
                        if from == F32 { f32::from_bits(low) } else { unpack(from == BF16, low) };
                    lane.store::<8>(dst, to_fp8(to == E5M2, value / scale), exists);
                }
            },
        );
    }

    #[inline(always)]
    fn run<const SCALED: bool, W: Warp, T: Copy>(
        &self,
        warp: &mut W,
        tables: &impl Tables,
        load: impl Fn(&mut W, Unit) -> T,
        store: impl Fn(&mut W, Unit, T),
    ) {
        warp.each_item::<false>(self.units, |lane, item| {
            let (token, index) = self.token_units.div_rem(item);
            let first = token * (self.slot_bytes / 4);
            let low = tables.read_u32_if(self.slots, first, true);
            let high = tables.read_u32_if(self.slots, first + 1, self.slot_bytes == 8);
            let units = [0, 1].map(|side| self.sides[side].unit::<SCALED>(tables, token, index));
            let loaded = units.map(|unit| load(lane, unit));

            let is_valid = (low < self.slot_limit) & (high == 0);
            let (block, within) = self.block_slots.div_rem(low);
            for side in 0..2 {
                let [block_stride, token_stride, ..] = self.sides[side].dst_strides;
                let dst = offset(units[side].dst, [block_stride, token_stride], [block, within]);
                store(
                    lane,
                    Unit { dst, exists: units[side].exists & is_valid, ..units[side] },
                    loaded[side],
                );
            }
            let value = if self.slot_bytes == 8 {
                i64::from(high) << 32 | i64::from(low)
            } else {
                (low as i32).into()
            };
            if !is_valid && value != -1 && index == 0 {
                tables.report(Fault { value, position: token, kind: Fault::DESTINATION_ID });
            }
        });
    }
}
