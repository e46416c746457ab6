//! Plans the casts that make a convolution's operands.

use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::conv::{CAST, Cast, HELPER_THREADS};

use super::{MAX_DEPTH, volume};
use crate::error::{check_equal, check_range};
use crate::exec::compute::Computation;
use crate::{Element, Memory, Result};

const MAX_CAST: usize = 1 << 30;

/// f32 `[outer, channel, tap]` to `element` `[outer, tap, channel]`.
pub fn cast<'a>(
    src: Memory<'a>,
    dst: Memory<'a>,
    element: Element,
    [outer, channels, taps]: [usize; 3],
) -> Result<Computation<'a>> {
    element.check_is_half("the type to cast to")?;
    let (mut computation, count) = (Computation::new(), volume(&[outer, channels, taps]));
    check_range("the size of a filter", volume(&[channels, taps]), 0, MAX_DEPTH)?;
    let src_address = computation.read("the source", src, 4 * count, 4)?;
    check_equal("the length of the source", src.len(), 4 * count as usize)?;
    let dst = computation.write("the destination", dst, 2 * count, 2)?;
    computation.summary = format!("cast of {count} f32 to {element}");
    if count == 0 {
        return Ok(computation);
    }
    let per_launch = MAX_CAST - MAX_CAST % (channels * taps);
    for first in (0..count as u64).step_by(per_launch) {
        let count = (count as u64 - first).min(per_launch as u64) as u32;
        let [channels, taps] = [channels, taps].map(|extent| Divisor::new(extent as u32));
        let cast = Cast {
            src: src_address + 4 * first,
            dst: dst + 2 * first,
            channels,
            taps,
            count,
            element: element.code(),
        };
        computation.launch(CAST, &cast, count.div_ceil(HELPER_THREADS));
    }
    Ok(Computation { reason: "only a kernel can convert", ..computation })
}
