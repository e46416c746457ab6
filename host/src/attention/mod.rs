//! Attention, for prefill and decode.

pub mod planner;
#[cfg(test)]
mod tests;

use self::planner::Checked;
use crate::error::{check_equal, check_range};
use crate::exec::compute::span;
use crate::pool::component::Component;
use crate::{Attention, Axis, Device, Error, Memory, Plan, Pool, Result, Tokens};

impl<'a> Attention<'a> {
    /// The [`workspace`](Self::workspace) that it can use, which may be 0. A dense mask takes a bit
    /// for each element, and packed queries 16 bytes for each tile. Decode takes up to 259 KiB for
    /// each SM, however long the sequences are. On Hopper, a long prefill on an FP8 cache or on small
    /// pages takes up to 128 MiB for a copy of K and V, and is only slower with less.
    pub fn workspace_bytes(&self, device: &Device) -> Result<usize> {
        Checked::new(self.clone())?.workspace_bytes(device.gpu()?.hardware())
    }

    /// Checks it, and picks a kernel. All its memory must be on `device`.
    pub fn plan(self, device: &Device) -> Result<Plan<'a>> {
        Checked::new(self)?.fused(device.gpu()?.hardware())?.bind(device)
    }

    pub(crate) fn plan_naive(self, device: &Device, scores: Memory<'a>) -> Result<Plan<'a>> {
        Checked::new(self)?.naive(scores)?.bind(device)
    }
}

impl<'a> Pool<'a> {
    /// One layer's K and V as they lie, for [`Attention::block_table`]. A block is a page.
    ///
    /// The pool has 16-bit or FP8 elements, adjacent within a head, and lists neither blocks nor heads.
    /// With no kv axis, as in MLA, V is K again: see [`Attention::value_dim`].
    pub fn keys_and_values(&self, layer: usize) -> Result<[Tokens<'a>; 2]> {
        let shape = self.shape();
        check_range("the extent of kv", shape.kv, 1, 2)?;
        check_range("the layer", layer as i128, 0, shape.layers as i128 - 1)?;
        Ok([self.pages(layer, 0)?, self.pages(layer, shape.kv - 1)?])
    }

    fn pages(&self, layer: usize, kv: usize) -> Result<Tokens<'a>> {
        let Component { origin, layout, parts, .. } = self.component_at(layer, kv)?;
        let shape = layout.shape();
        let [layer, kv] = [layer - origin[Axis::Layer as usize], kv - origin[Axis::Kv as usize]];
        let size = shape.element_bytes;
        check_range("the element size", size, 1, 2)?;
        if let Some(axis) =
            layout.listed().iter().find(|axis| matches!(axis, Axis::Block | Axis::Head))
        {
            return Err(Error::invalid("a listed axis", axis, "layer or kv"));
        }
        let stride = |axis| {
            let bytes = layout.stride(axis).filter(|_| shape.extent(axis) > 1).unwrap_or(0);
            check_range(format_args!("the stride of {axis}"), bytes, 0, isize::MAX)?;
            check_equal(
                format_args!("the stride of {axis}, modulo {size},"),
                bytes as usize % size,
                0,
            )?;
            Result::Ok(bytes as usize / size)
        };
        check_equal("the stride of dim, in elements,", stride(Axis::Dim)?, 1)?;
        let strides = [stride(Axis::Block)?, stride(Axis::Head)?, stride(Axis::Token)?];
        let axes =
            [0, 1, 2].map(|axis| ([shape.blocks, shape.heads, shape.tokens][axis], strides[axis]));
        let bytes = size * span(&axes, shape.dim) as usize;
        let index = |axis: Axis| if axis == Axis::Kv { kv } else { layer };
        let part =
            layout.listed().iter().fold(0, |part, &axis| part * shape.extent(axis) + index(axis));
        let first = size * (layer * stride(Axis::Layer)? + kv * stride(Axis::Kv)?);
        Ok(Tokens::paged(parts[part].slice(first..first + bytes)?, shape.tokens, strides))
    }
}
