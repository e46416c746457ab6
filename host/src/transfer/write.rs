//! Writes a forward pass's new keys and values into a pool.

use super::blocks::locate_ids;
use super::planner::write::{self as planner, Request, Source};
use crate::device::location::check_on_device;
use crate::error::check_equal;
use crate::exec::plan::Summary;
use crate::types::memory_kind::MemoryKinds;
use crate::{Element, Error, Fp8, Ids, Memory, Plan, Pool, Result, Route};

/// New keys or values on the device, as `[tokens, heads, dim]`.
#[derive(Clone, Copy, Debug)]
pub struct NewTokens<'a> {
    memory: Memory<'a>,
    extents: [usize; 3],
    element_bytes: usize,
    strides: Option<[isize; 3]>,
    scale: Option<Scale<'a>>,
}

impl<'a> NewTokens<'a> {
    /// Packed, unless [`strides`](Self::strides) says otherwise. `memory` starts at the lowest byte.
    pub fn new(memory: impl Into<Memory<'a>>, extents: [usize; 3], element_bytes: usize) -> Self {
        Self { memory: memory.into(), extents, element_bytes, strides: None, scale: None }
    }

    /// The bytes from one token, head and element to the next. Any multiples of an element will do.
    #[must_use]
    pub fn strides(self, strides: [isize; 3]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// What each value is divided by before it becomes FP8. The default is 1.
    #[must_use]
    pub fn scale(self, scale: impl Into<Scale<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }
}

/// The scale of an FP8 cache: a stored value times it is the real one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scale<'a> {
    /// A normal number above 0.
    Value(f32),
    /// One f32, or one for each head, which the kernel reads each time the plan runs.
    OnDevice(Memory<'a>),
}

impl From<f32> for Scale<'_> {
    fn from(value: f32) -> Self {
        Self::Value(value)
    }
}

/// Writes token `i` of `keys` and `values` to slot `slots[i]` of one layer, in one launch.
///
/// A slot of -1 is skipped. `values` is `None` for a pool with no kv axis, such as MLA's. The pool
/// is on the device, and the layer is not joined, split or listed by block or head.
pub fn write<'a>(
    pool: &Pool<'a>,
    layer: usize,
    keys: NewTokens<'a>,
    values: Option<NewTokens<'a>>,
    slots: impl Into<Ids<'a>>,
) -> Write<'a> {
    Write {
        pool: pool.clone(),
        layer,
        sources: [Some(keys), values],
        slots: slots.into(),
        conversion: None,
    }
}

/// A write being described. Nothing is checked before [`plan`](Self::plan).
#[derive(Clone, Debug)]
#[must_use = "a write does nothing until it is planned and run"]
pub struct Write<'a> {
    pool: Pool<'a>,
    layer: usize,
    sources: [Option<NewTokens<'a>>; 2],
    slots: Ids<'a>,
    conversion: Option<(Element, Fp8)>,
}

impl<'a> Write<'a> {
    /// Scales and converts new tokens of type `from`, for a pool of `to`. It rounds to nearest even,
    /// and what is too large, infinity included, becomes the largest finite value.
    pub fn converting(self, from: Element, to: Fp8) -> Self {
        Self { conversion: Some((from, to)), ..self }
    }

    /// Checks it, and picks a kernel.
    pub fn plan(self) -> Result<Plan<'a>> {
        let Self { pool, layer, sources, slots: Ids { list: mut slots, memory }, conversion } =
            self;
        pool.check_is_plain("the pool to write new tokens to")?;
        let (device, placement) = (pool.device(), pool.placement()?);
        if placement.location.kinds.has_host() {
            let found = format!("{} memory", placement.location.kinds);
            return Err(Error::WrongDevice {
                what: "the pool".into(),
                found,
                expected: "a GPU".into(),
            });
        } else if !pool.inner.is_writable {
            return Err(Error::ReadOnly { what: "the pool".into() });
        }
        let gpu = device.gpu()?;
        let given = sources.iter().flatten().count();
        check_equal(
            "the number of arrays given, which is k and v or k alone,",
            given,
            pool.shape().kv,
        )?;
        locate_ids(device, "the table of slots", &mut slots, memory)?;

        let mut request = Request { layer, sources: Vec::new(), slots, conversion };
        for (kv, &NewTokens { memory, extents, element_bytes, strides, scale }) in
            sources.iter().flatten().enumerate()
        {
            pool.layer_shape(layer, kv)?;
            let (name, scale_name) = [("k", "k_scale"), ("v", "v_scale")][kv];
            let scales = if let Some(Scale::OnDevice(table)) = scale { Some(table) } else { None };
            for (name, memory) in [(name, Some(memory)), (scale_name, scales)] {
                let memory = memory.filter(|memory| !memory.is_empty());
                memory.map_or(Ok(()), |memory| check_on_device(gpu.context(), name, memory))?;
            }
            let range = |memory: Memory| memory.address()..memory.address() + memory.len() as u64;
            let scale = if let Some(Scale::Value(value)) = scale { Some(value) } else { None };
            let (memory, scales) = (range(memory), scales.map(range));
            request.sources.push(Source {
                name,
                memory,
                extents,
                element_bytes,
                strides,
                scale,
                scales,
            });
        }
        let (mut program, reason, bytes) = planner::plan(&placement.views, &request)?;
        let summary = Summary {
            route: Route::Kernel,
            reason,
            kinds: [MemoryKinds::DEVICE; 2],
            bytes,
            computation: Some(format!("{} tokens to layer {layer}", request.slots.len())),
            ..Summary::default()
        };
        let Some(launch) = program.launches.first_mut() else {
            return Ok(Plan::empty(device, summary));
        };
        launch.uses_pdl = gpu.has_pdl();
        Plan::with_kernels(device, summary, program)
    }
}
