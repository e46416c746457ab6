//! Writes a forward pass's new keys and values into a pool.

mod launch;

use self::launch::{Request, Source};
use super::blocks::locate_ids;
use crate::device::location::check_on_device;
use crate::device::pointer_info::PointerInfo;
use crate::error::check_equal;
use crate::exec::faults::Report;
use crate::exec::plan::Summary;
use crate::types::ids::{IdList, Unit};
use crate::types::memory_kind::MemoryKinds;
use crate::{Element, Error, Fp8, Ids, Memory, Plan, Pool, Result};

/// New keys or values on the device, as `[tokens, heads, dim]`.
#[derive(Clone, Copy, Debug)]
pub struct NewTokens<'a> {
    memory: Memory<'a>,
    extents: [usize; 3],
    element_bytes: usize,
    element: Option<Element>,
    strides: Option<[isize; 3]>,
    scale: Option<Scale<'a>>,
}

impl<'a> NewTokens<'a> {
    /// Contiguous, unless [`strides`](Self::strides) says otherwise. `memory` starts at the lowest byte.
    pub fn new(memory: impl Into<Memory<'a>>, extents: [usize; 3], element_bytes: usize) -> Self {
        Self {
            memory: memory.into(),
            extents,
            element_bytes,
            element: None,
            strides: None,
            scale: None,
        }
    }

    /// The bytes from one token, head and element to the next. Any multiples of an element will do.
    #[must_use]
    pub fn strides(self, strides: [isize; 3]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// Their type. If the pool has one too, they are converted if it is FP8, and else must match it.
    #[must_use]
    pub fn element(self, element: Element) -> Self {
        Self { element: Some(element), ..self }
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
    /// Scales and converts new tokens of type `from`, for a pool of `to`, as is done unasked where both
    /// types are known. It rounds to nearest even, and what is too large, infinity included, becomes
    /// the largest finite value.
    pub fn converting(self, from: Element, to: Fp8) -> Self {
        Self { conversion: Some((from, to)), ..self }
    }

    /// Checks it, and picks a kernel.
    pub fn plan(self) -> Result<Plan<'a>> {
        let Self { pool, layer, sources, slots: Ids { list: mut slots, memory }, conversion } =
            self;
        pool.check_is_plain("the pool to write new tokens to")?;
        let (device, placement) = (pool.device(), pool.placement(pool.device())?);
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
        locate_ids(PointerInfo::new(device.context()), "the table of slots", &mut slots, memory)?;

        let mut request = Request { layer, sources: Vec::new(), slots, conversion: None };
        for (kv, &NewTokens { memory, extents, element_bytes, element, strides, scale }) in
            sources.iter().flatten().enumerate()
        {
            pool.layer_shape(layer, kv)?;
            let (name, scale_name) = [("k", "k_scale"), ("v", "v_scale")][kv];
            let own =
                conversion_of(name, element, pool.component_at(layer, kv)?.element, conversion)?;
            if kv == 1 && own != request.conversion {
                return Err(Error::wrong_type("v", "another type than k", "the same"));
            }
            request.conversion = own;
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
        let (program, reason, bytes) = launch::plan(&placement.views, &request)?;
        let limits = [(pool.shape().blocks * pool.shape().tokens) as u32; 2];
        let summary = Summary {
            reason,
            kinds: [MemoryKinds::DEVICE; 2],
            bytes,
            computation: Some(format!("{} tokens to layer {layer}", request.slots.len())),
            report: matches!(request.slots, IdList::OnDevice { .. })
                .then_some(Report { unit: Unit::Slot, limits }),
            pools: [None, Some(pool.inner.log.clone())],
            ..Summary::default()
        };
        Plan::computing(device, summary, program)
    }
}

/// What must be done to the elements `given` as `name`, for a layer that has `stored`.
fn conversion_of(
    name: &str,
    given: Option<Element>,
    stored: Option<Element>,
    asked: Option<(Element, Fp8)>,
) -> Result<Option<(Element, Fp8)>> {
    let is_float = |element| matches!(element, Element::F16 | Element::Bf16 | Element::F32);
    let stored = stored.filter(|stored| !matches!(stored, Element::Integer(2..)));
    match (given, stored, asked) {
        (Some(given), _, Some((from, _))) if given != from => {
            Err(Error::wrong_type(name, given, from))
        }
        (_, Some(stored @ (Element::Fp8(_) | Element::Other(..))), Some((_, to)))
            if stored != Element::Fp8(to) =>
        {
            Err(Error::wrong_type("the layer", stored, to))
        }
        (.., Some((from, _))) => from.check_is_half_or_f32("the type to convert").map(|()| asked),
        (Some(given), Some(Element::Fp8(to)), None) if is_float(given) => Ok(Some((given, to))),
        (Some(given), Some(Element::Integer(_)), None) if is_float(given) => {
            Err(Error::wrong_type(
                "the layer",
                "bytes",
                "FP8; make the pool from views of it as float8_e4m3fn or float8_e5m2",
            ))
        }
        (_, Some(Element::Integer(_)), None) => Ok(None),
        (Some(given), Some(stored), None) if given != stored => {
            Err(Error::wrong_type(name, given, format_args!("{stored} like the layer; convert it")))
        }
        _ => Ok(None),
    }
}
