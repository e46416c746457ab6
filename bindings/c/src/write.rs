//! Writes of new keys and values.

use std::ffi::{c_int, c_void};

use kvferry::{Element, Fp8, Ids, Memory, NewTokens, Scale};

use crate::pools::kvferry_pool;
use crate::status::{Failure, status};
use crate::{cudaStream_t, enqueue};

/// `from` and `to`: the elements are stored as they are.
pub const KVFERRY_AS_IS: c_int = 0;
/// IEEE half precision.
pub const KVFERRY_F16: c_int = 1;
/// bfloat16.
pub const KVFERRY_BF16: c_int = 2;
/// IEEE single precision.
pub const KVFERRY_F32: c_int = 3;
/// FP8 with 4 bits of exponent and no infinity.
pub const KVFERRY_E4M3: c_int = 4;
/// FP8 with 5 bits of exponent.
pub const KVFERRY_E5M2: c_int = 5;
/// Integers of any size.
pub const KVFERRY_INTEGER: c_int = 6;

pub(crate) fn element_of(what: &str, code: c_int) -> Result<Element, Failure> {
    match code {
        KVFERRY_F16 => Ok(Element::F16),
        KVFERRY_BF16 => Ok(Element::Bf16),
        KVFERRY_F32 => Ok(Element::F32),
        KVFERRY_E4M3 => Ok(Element::Fp8(Fp8::E4M3)),
        KVFERRY_E5M2 => Ok(Element::Fp8(Fp8::E5M2)),
        _ => Err(Failure::invalid(format!("{what} is {code}, but must name a float, from 1 to 5"))),
    }
}

/// New keys or values in device memory, with the heads and dim of the pool's layer.
#[repr(C)]
pub struct kvferry_new_tokens {
    /// The element whose indices are all 0.
    pub data: *const c_void,
    /// The bytes from one token, head and element to the next.
    pub strides: [isize; 3],
    /// What values are divided by before they become FP8. 0 stands for 1.
    pub scale: f32,
    /// Null, or floats in device memory that take the place of `scale`.
    pub scales: *const f32,
    /// Of those: 1, or one for each head.
    pub scale_count: usize,
}

/// Queues the write of token `i` of `k` and `v` to slot `slots[i]` of one layer, for every `i` below
/// `count`, in one launch. `v` is null for a pool with no kv axis.
///
/// `slots` lies in device or pinned memory. One that is -1 is skipped, and so is one that is out of range,
/// which `kvferry_pool_check` reports. With `from` and `to`, values are scaled and converted, saturating. The stream may be under capture.
///
/// # Safety
/// All the memory is valid until the work is done, and `stream` belongs to the pool's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvferry_write(
    pool: Option<&kvferry_pool>,
    layer: usize,
    k: Option<&kvferry_new_tokens>,
    v: Option<&kvferry_new_tokens>,
    slots: *const i64,
    count: usize,
    from: c_int,
    to: c_int,
    stream: cudaStream_t,
) -> c_int {
    status(|| {
        let pool = &pool.ok_or_else(|| Failure::null("pool"))?.0;
        let conversion = conversion(from, to)?;
        let describe = |kv: usize, tokens: &kvferry_new_tokens| {
            let shape = pool.layer_shape(layer, kv)?;
            let element_bytes = conversion.map_or(shape.element_bytes, |(from, _)| from.bytes());
            // SAFETY: the same contract.
            Ok::<_, Failure>(unsafe {
                tokens.describe([count, shape.heads, shape.dim], element_bytes)
            })
        };
        let keys = describe(0, k.ok_or_else(|| Failure::null("k"))?)?;
        let values = v.map(|v| describe(1, v)).transpose()?;
        // SAFETY: the same contract.
        unsafe {
            let slots = Ids::on_device_i64(Memory::from_raw(
                slots.cast_mut().cast(),
                count.saturating_mul(8),
            ));
            let write = kvferry::write(pool, layer, keys, values, slots);
            let write =
                conversion.into_iter().fold(write, |write, (from, to)| write.converting(from, to));
            enqueue(&write.plan()?, stream)
        }
    })
}

fn conversion(from: c_int, to: c_int) -> Result<Option<(Element, Fp8)>, Failure> {
    match (element_of("from", from), element_of("to", to)) {
        (Ok(from @ (Element::F16 | Element::Bf16 | Element::F32)), Ok(Element::Fp8(to))) => {
            Ok(Some((from, to)))
        }
        _ if [from, to] == [KVFERRY_AS_IS; 2] => Ok(None),
        _ => Err(Failure::invalid(format!(
            "from is {from} and to is {to}, but they must be 0 and 0, or 1 to 3 and 4 to 5"
        ))),
    }
}

impl kvferry_new_tokens {
    /// # Safety
    /// Its memory outlives all work on the result.
    unsafe fn describe(&self, extents: [usize; 3], element_bytes: usize) -> NewTokens<'static> {
        let (mut start, mut len) = (self.data.cast_mut().cast::<u8>(), element_bytes);
        for (extent, stride) in extents.into_iter().zip(self.strides) {
            let reach = extent.saturating_sub(1).saturating_mul(stride.unsigned_abs());
            start = start.wrapping_sub(if stride < 0 { reach } else { 0 });
            len = len.saturating_add(reach);
        }
        // SAFETY: the same contract.
        let [memory, scales] = unsafe {
            [
                Memory::from_raw(start, if extents.contains(&0) { 0 } else { len }),
                Memory::from_raw(self.scales.cast_mut().cast(), self.scale_count.saturating_mul(4)),
            ]
        };
        let tokens = NewTokens::new(memory, extents, element_bytes).strides(self.strides);
        match (self.scales.is_null(), self.scale) {
            (true, 0.0) => tokens,
            (true, scale) => tokens.scale(scale),
            (false, _) => tokens.scale(Scale::OnDevice(scales)),
        }
    }
}
