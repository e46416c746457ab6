//! A KV cache's memory, described once.

pub mod component;
mod elements;
mod footprint;
pub mod geometry;
pub mod packed;
pub mod placement;
pub mod shapes;
pub mod spill;
pub mod stored;
pub mod views;
pub mod wire;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use kvferry_kernels::common::divisor::Divisor;

use self::component::Component;
use self::packed::Packed;
use self::placement::{Placement, Placements};
use crate::error::{check_equal, check_range};
use crate::types::ids::MAX_PAIRS;
use crate::types::memory_kind::MemoryKinds;
use crate::{Axis, Device, Element, Error, Layout, Memory, Result, Shape, WorkLog};

/// A KV cache: the layout, the type if it is known, and the memory of its parts, borrowed for `'a`. Cheap to clone.
///
/// Making one asks the driver where each part lies, so keep it for all transfers. With over
/// 160 parts it also keeps their addresses on the GPU. Host memory serves any GPU, and may be
/// registered or unregistered between plans.
///
/// Layers may share a cache, and K and V an array: give the same part twice. A transfer into such
/// a pool writes that memory once, from the first of them that it covers.
#[derive(Clone)]
pub struct Pool<'a> {
    pub(crate) inner: Arc<Inner>,
    memory: PhantomData<Memory<'a>>,
}

#[derive(Clone)]
pub(crate) struct Inner {
    device: Device,
    /// The shape of each pool that was joined, with the most heads and the widest dim in it.
    members: Vec<Shape>,
    components: Vec<Component>,
    /// The type of its elements, if all have one.
    element: Option<Element>,
    pub is_writable: bool,
    /// Set for a packed pool, whose `members` and `components` are then blocks of bytes.
    pub packed: Option<Arc<Packed>>,
    layout: Layout,
    placements: Arc<Placements>,
    pub log: Arc<WorkLog>,
}

impl<'a> Pool<'a> {
    /// Takes [`Layout::parts`] parts of at least [`Layout::part_bytes`], in the order of the listed
    /// axes. They lie either all on the device or all on the host.
    pub fn new(
        device: &Device,
        layout: Layout,
        parts: impl IntoIterator<Item: Into<Memory<'a>>>,
    ) -> Result<Self> {
        /// Of the host's memory, with a part's address and its place among the others.
        const BYTES_PER_PART: usize = 256;
        Error::check_memory("parts", layout.parts(), BYTES_PER_PART)?;
        let mut given = parts.into_iter().map(|part| part.into().unbound());
        let mut parts = Vec::from_iter(given.by_ref().take(layout.parts()));
        let count = parts.len() + given.take(MAX_PAIRS).count();
        check_equal(format_args!("the number of parts for `{layout}`"), count, layout.parts())?;
        for (index, part) in parts.iter_mut().enumerate() {
            let what = format_args!("the length of part {index} of the pool");
            check_range(what, part.len(), layout.part_bytes(), isize::MAX as usize)?;
            *part = part.slice(..layout.part_bytes())?;
        }
        Self::assemble(device, vec![layout.shape()], Component::of(&layout, parts)?, layout, None)
    }

    /// One pool of several, one after another along `axis`, which is the layer or kv.
    ///
    /// They may differ in heads, dim, element size and layout. So layers of two shapes become one
    /// pool, and so do keys that are wider than their values.
    pub fn concat(axis: Axis, pools: &[Self]) -> Result<Self> {
        let other = match axis {
            Axis::Layer => Axis::Kv,
            Axis::Kv => Axis::Layer,
            _ => return Err(Error::invalid("the axis to concatenate along", axis, "layer or kv")),
        };
        let first = check_alike(pools, &[Axis::Block, Axis::Token, other])?;
        let (mut shape, mut components) = (first.shape().with_extent(axis, 0), Vec::new());
        for (index, pool) in pools.iter().enumerate() {
            let what = format_args!("the number of pools that were joined in pool {index}");
            check_equal(what, pool.inner.members.len(), 1)?;
            let start = shape.extent(axis);
            components.extend(pool.inner.components.iter().cloned().map(|mut component| {
                component.origin[axis as usize] += start;
                component
            }));
            let end = start + pool.shape().extent(axis);
            check_range(format_args!("the extent of {axis}"), end, 0, Divisor::MAX as usize)?;
            shape = widest(shape, pool.shape()).with_extent(axis, end);
        }
        Self::assemble(first.device(), vec![shape], components, first.layout().clone(), None)
    }

    /// One pool of several that share block ids, such as MLA's latent cache and its indexer's.
    ///
    /// A transfer moves each to its counterpart in another joined pool. Layer `i` of the result is
    /// layer `i` of each that has one.
    pub fn join(pools: &[Self]) -> Result<Self> {
        let first = check_alike(pools, &[Axis::Block])?;
        let (mut members, mut components) = (Vec::new(), Vec::new());
        for Pool { inner, .. } in pools {
            let shifted = |each: &Component| Component {
                member: members.len() + each.member,
                ..each.clone()
            };
            components.extend(inner.components.iter().map(shifted));
            members.extend(&inner.members);
        }
        Self::assemble(first.device(), members, components, first.layout().clone(), None)
    }

    fn assemble(
        device: &Device,
        members: Vec<Shape>,
        components: Vec<Component>,
        layout: Layout,
        packed: Option<Arc<Packed>>,
    ) -> Result<Self> {
        let components = component::separate_shared(components);
        component::check_count(components.len())?;
        let inner = Inner {
            device: device.clone(),
            element: elements::common(&components, packed.as_deref()),
            is_writable: components
                .iter()
                .flat_map(|each| &each.parts)
                .all(|part| part.is_writable()),
            placements: Arc::new(Placements::new(device, &members, &components)?),
            log: Arc::default(),
            members,
            components,
            layout,
            packed,
        };
        Ok(Self { inner: Arc::new(inner), memory: PhantomData })
    }

    /// The device that it was made with. It does the transfers between this pool and another on the
    /// host, unless [`Transfer::on`](crate::Transfer::on) names another.
    pub fn device(&self) -> &Device {
        &self.inner.device
    }

    /// Whether its memory is the GPU's, rather than the host's.
    pub fn is_on_device(&self) -> bool {
        self.inner.placements.first.location.kinds.has(MemoryKinds::DEVICE)
    }

    /// Its layout or, if it was made of several pools, that of the first.
    pub fn layout(&self) -> &Layout {
        &self.inner.layout
    }

    /// Its extents. Where its layers, or the pools joined in it, differ in one, it gives the largest.
    pub fn shape(&self) -> Shape {
        self.members().iter().copied().fold(self.members()[0], widest)
    }

    /// The shape of one layer's K or, with a `kv` of 1, its V. Fails for a joined pool.
    #[doc(hidden)]
    pub fn layer_shape(&self, layer: usize, kv: usize) -> Result<Shape> {
        let shape = self.shape();
        check_range("the layer", layer as i128, 0, shape.layers as i128 - 1)?;
        check_range("the index of kv", kv as i128, 0, shape.kv as i128 - 1)?;
        Ok(Shape { layers: 1, kv: 1, ..self.component_at(layer, kv)?.whole })
    }

    /// The caller keeps the borrow in some other way.
    pub(crate) fn unbound(self) -> Pool<'static> {
        Pool { inner: self.inner, memory: PhantomData }
    }

    /// Fails if work on it has met a fault that has not been reported yet.
    pub fn check(&self) -> Result<()> {
        self.inner.log.check()
    }

    pub(crate) fn placement(&self, device: &Device) -> Result<Arc<Placement>> {
        self.inner.placements.of(device, &self.inner.components)
    }

    /// The GPU that holds its memory.
    pub(crate) fn gpu(&self) -> Option<usize> {
        self.device().info().filter(|_| self.is_on_device()).map(|info| info.ordinal)
    }

    /// The shapes that the pools joined in it have or, if it is packed, stand for.
    pub(crate) fn members(&self) -> &[Shape] {
        self.inner.packed.as_ref().map_or(&self.inner.members, |packed| &packed.members)
    }

    /// The one array that holds a layer's K or V.
    pub(crate) fn component_at(&self, layer: usize, kv: usize) -> Result<&Component> {
        self.check_is_plain("the pool")?;
        let holders = self.inner.components.iter().filter(|each| each.holds(layer, kv));
        match Vec::from_iter(holders)[..] {
            [only] => Ok(only),
            _ => Err(Error::invalid(&format!("layer {layer}"), "split or joined", "one array")),
        }
    }

    /// Fails if its memory is on another GPU than `gpu`. `None` stands for the host.
    pub(crate) fn check_is_on(&self, what: impl fmt::Display, gpu: Option<usize>) -> Result<()> {
        if self.gpu().is_none() || self.gpu() == gpu {
            return Ok(());
        }
        let name =
            |gpu: Option<usize>| gpu.map_or("the host".to_owned(), |gpu| format!("GPU {gpu}"));
        Err(Error::WrongDevice {
            what: what.to_string(),
            found: name(self.gpu()),
            expected: name(gpu),
        })
    }
}

/// The device for a pool in `memory` that is modelled on a pool of `device`.
fn device_for(device: &Device, memory: Memory) -> Result<Device> {
    let own = device.info().map(|info| info.ordinal);
    memory.gpu().filter(|&gpu| Some(gpu) != own).map_or(Ok(device.clone()), Device::open)
}

/// Returns the first of `pools`, with which all must share their GPU and these extents.
fn check_alike<'p, 'a>(pools: &'p [Pool<'a>], axes: &[Axis]) -> Result<&'p Pool<'a>> {
    check_range("the number of pools", pools.len(), 1, usize::MAX)?;
    for (index, pool) in pools.iter().enumerate() {
        pool.check_is_on(format_args!("pool {index}"), pools[0].gpu())?;
        pool.check_is_plain(format_args!("pool {index}"))?;
        for &axis in axes {
            let [found, expected] = [pool, &pools[0]].map(|pool| pool.shape().extent(axis));
            check_equal(format_args!("the extent of {axis} in pool {index}"), found, expected)?;
        }
    }
    Ok(&pools[0])
}

fn widest(a: Shape, b: Shape) -> Shape {
    let widen = |shape: Shape, axis| shape.with_extent(axis, a.extent(axis).max(b.extent(axis)));
    Axis::ALL
        .into_iter()
        .fold(Shape { element_bytes: a.element_bytes.max(b.element_bytes), ..a }, widen)
}

impl fmt::Debug for Pool<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = self.inner.placements.first.location.kinds;
        match self.codec() {
            Some(codec) => write!(f, "Pool({codec} in {kinds} memory, {:?})", self.shape()),
            None => write!(f, "Pool(`{}` in {kinds} memory, {:?})", self.layout(), self.shape()),
        }
    }
}
