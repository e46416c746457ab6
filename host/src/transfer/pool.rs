//! A KV cache's memory, described once.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use kvferry_kernels::common::divisor::Divisor;
use parking_lot::Mutex;

use super::component::{self, Component};
use super::packed_pool::Packed;
use super::placement::Placement;
use crate::error::{check_equal, check_range};
use crate::types::ids::MAX_PAIRS;
use crate::types::memory_kind::MemoryKinds;
use crate::{Axis, Device, Error, Layout, Memory, Result, Shape};

/// A KV cache: the layout and the memory of its parts, borrowed for `'a`. Cheap to clone.
///
/// Making one asks the driver where each part lies, so keep it for all transfers. With over
/// 160 parts it also keeps their addresses on the GPU. Host memory may be registered or
/// unregistered between plans.
///
/// Layers may share a cache, and K and V an array: give the same part twice. A transfer into such
/// a pool writes that memory once, from the first of them that it covers.
#[derive(Clone)]
pub struct Pool<'a> {
    pub(super) inner: Arc<Inner>,
    memory: PhantomData<Memory<'a>>,
}

pub(super) struct Inner {
    pub device: Device,
    /// Of each pool that was joined: its shape, with the most heads and the widest dim in it.
    pub members: Vec<Shape>,
    pub components: Vec<Component>,
    pub is_writable: bool,
    /// Set for a packed pool, whose `members` and `components` are then blocks of bytes.
    pub packed: Option<Arc<Packed>>,
    layout: Layout,
    first_placement: Arc<Placement>,
    /// Takes its place once host memory has been registered or unregistered.
    later_placement: Mutex<Option<Arc<Placement>>>,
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

    /// The same memory, for another device's transfers. Host memory can serve several GPUs.
    pub fn for_device(&self, device: &Device) -> Result<Self> {
        let Inner { members, components, layout, packed, .. } = &*self.inner;
        Self::assemble(device, members.clone(), components.clone(), layout.clone(), packed.clone())
    }

    pub(super) fn assemble(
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
            is_writable: components
                .iter()
                .flat_map(|each| &each.parts)
                .all(|part| part.is_writable()),
            first_placement: Arc::new(Placement::new(device, &members, &components)?),
            later_placement: Mutex::default(),
            members,
            components,
            layout,
            packed,
        };
        Ok(Self { inner: Arc::new(inner), memory: PhantomData })
    }

    /// The device that does its transfers.
    pub fn device(&self) -> &Device {
        &self.inner.device
    }

    /// Whether its memory is the GPU's, rather than the host's.
    pub fn is_on_device(&self) -> bool {
        self.inner.first_placement.location.kinds.has(MemoryKinds::DEVICE)
    }

    /// Its layout or, if it was made of several pools, that of the first.
    pub fn layout(&self) -> &Layout {
        &self.inner.layout
    }

    /// Its extents. Where its layers, or the pools joined in it, differ in one, it gives the largest.
    pub fn shape(&self) -> Shape {
        let members =
            self.inner.packed.as_ref().map_or(&self.inner.members, |packed| &packed.members);
        members.iter().copied().fold(members[0], widest)
    }

    /// The shape of one layer's K or, with a `kv` of 1, its V. Fails for a joined pool.
    pub fn layer_shape(&self, layer: usize, kv: usize) -> Result<Shape> {
        let shape = self.shape();
        check_range("the layer", layer as i128, 0, shape.layers as i128 - 1)?;
        check_range("the index of kv", kv as i128, 0, shape.kv as i128 - 1)?;
        Ok(Shape { layers: 1, kv: 1, ..self.component_at(layer, kv)?.whole })
    }

    /// The caller keeps the borrow in some other way.
    pub(super) fn unbound(self) -> Pool<'static> {
        Pool { inner: self.inner, memory: PhantomData }
    }

    /// Where its memory lies now.
    pub(super) fn placement(&self) -> Result<Arc<Placement>> {
        let Inner { device, members, components, first_placement: first, later_placement, .. } =
            &*self.inner;
        let Some(context) = device.context().filter(|_| !first.probes.is_empty()) else {
            return Ok(first.clone());
        };
        let latest = later_placement.lock().clone().unwrap_or_else(|| first.clone());
        if latest.probes.still_hold(context)? {
            return Ok(latest);
        }
        let placement = Arc::new(Placement::new(device, members, components)?);
        Ok(later_placement.lock().insert(placement).clone())
    }

    /// The one array that holds a layer's K or V.
    pub(crate) fn component_at(&self, layer: usize, kv: usize) -> Result<&Component> {
        self.check_is_plain("the pool")?;
        let holders = self
            .inner
            .components
            .iter()
            .filter(|each| each.holds(Axis::Layer, layer) && each.holds(Axis::Kv, kv));
        match Vec::from_iter(holders)[..] {
            [only] => Ok(only),
            _ => Err(Error::invalid(&format!("layer {layer}"), "split or joined", "one array")),
        }
    }

    pub(super) fn check_on_device_of(&self, what: impl fmt::Display, other: &Self) -> Result<()> {
        let [found, expected] =
            [self, other].map(|pool| pool.device().info().map(|info| info.ordinal));
        if found == expected {
            return Ok(());
        }
        let name =
            |gpu: Option<usize>| gpu.map_or("the CPU".to_owned(), |gpu| format!("GPU {gpu}"));
        Err(Error::WrongDevice {
            what: what.to_string(),
            found: name(found),
            expected: name(expected),
        })
    }
}

/// Returns the first of `pools`, with which all must share their device and these extents.
fn check_alike<'p, 'a>(pools: &'p [Pool<'a>], axes: &[Axis]) -> Result<&'p Pool<'a>> {
    check_range("the number of pools", pools.len(), 1, usize::MAX)?;
    for (index, pool) in pools.iter().enumerate() {
        pool.check_on_device_of(format_args!("pool {index}"), &pools[0])?;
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
        let kinds = self.inner.first_placement.location.kinds;
        match self.codec() {
            Some(codec) => write!(f, "Pool({codec} in {kinds} memory, {:?})", self.shape()),
            None => write!(f, "Pool(`{}` in {kinds} memory, {:?})", self.layout(), self.shape()),
        }
    }
}
