//! Convolution, and the casts that make its operands.

pub mod planner;
#[cfg(test)]
mod tests;

use crate::{Conv2d, Device, Element, Memory, Plan, Result};

impl<'a> Conv2d<'a> {
    /// Checks it, and picks a kernel. All its memory must be on `device`.
    pub fn plan(self, device: &Device) -> Result<Plan<'a>> {
        let gpu = device.gpu()?;
        planner::plan(&self, gpu.hardware(), gpu.clusters()?)?.bind(device)
    }
}

impl Device {
    /// Plans the rounding of all of `src`, which holds f32, to f16 or bf16.
    pub fn plan_cast<'a>(
        &self,
        src: impl Into<Memory<'a>>,
        dst: impl Into<Memory<'a>>,
        element: Element,
    ) -> Result<Plan<'a>> {
        let src = src.into();
        planner::cast(src, dst.into(), element, [src.len() / 4, 1, 1])?.bind(self)
    }

    /// As [`plan_cast`](Self::plan_cast), from weights in PyTorch's default order, `[filter, channel,
    /// height, width]`, to the order of [`ConvShape::weights`](crate::ConvShape::weights), which
    /// `extents` are in.
    pub fn plan_weight_reorder<'a>(
        &self,
        src: impl Into<Memory<'a>>,
        dst: impl Into<Memory<'a>>,
        element: Element,
        extents: [usize; 4],
    ) -> Result<Plan<'a>> {
        let [filters, height, width, channels] = extents;
        let extents = [filters, channels, height.saturating_mul(width)];
        planner::cast(src.into(), dst.into(), element, extents)?.bind(self)
    }
}
