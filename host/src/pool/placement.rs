//! What the driver says of a pool's memory, in the form that the planner takes.

use std::sync::Arc;

use parking_lot::RwLock;

use super::component::Component;
use super::geometry::Geometry;
use super::views::{View, Views};
use crate::device::location::{Location, Probes};
use crate::device::peers;
use crate::device::pointer_info::PointerInfo;
use crate::device::table_pool::Block;
use crate::driver::Context;
use crate::types::memory::Base;
use crate::types::memory_kind::{Gpus, MemoryKinds};
use crate::{Axis, Device, Memory, Result, Shape};

/// The addresses of this many parts travel with each plan, which saves the pool an allocation.
const MAX_PARTS_IN_PLANS: usize = 160;

/// A pool as one GPU, or the CPU, sees it.
pub struct Placement {
    context: Option<Context>,
    pub views: Views,
    pub location: Location,
    probes: Probes,
    /// The addresses of parts, on the device. Plans and runs that may read one hold it too.
    pub tables: Vec<Arc<Block>>,
}

impl Placement {
    fn new(device: &Device, members: &[Shape], components: &[Component]) -> Result<Arc<Self>> {
        let (context, each) = (device.context(), components.iter());
        let (parts, layouts): (Vec<_>, Vec<_>) =
            each.flat_map(|each| each.parts.iter().map(|&part| (part, &each.layout))).unzip();
        let axes = |part: usize| {
            let (layout, shape) = (layouts[part], layouts[part].shape());
            let axis = |axis| {
                Some((shape.extent(axis) as u64, layout.stride(axis)?.unsigned_abs() as u64))
            };
            Axis::ALL
                .into_iter()
                .filter_map(axis)
                .chain([(shape.element_bytes as u64, 1)])
                .collect()
        };
        let (location, bases) = Location::of(PointerInfo::new(context), &parts, name_part, axes)?;

        let (mut bases, mut views, mut tables) = (bases.into_iter(), Vec::new(), Vec::new());
        for &Component { member, origin, whole, ref layout, ref parts, .. } in components {
            let mut geometry = Geometry::new(layout, bases.by_ref().take(parts.len()).collect());
            if let Some(table) = upload_bases(device, &geometry, location.kinds)? {
                geometry.bases.on_device = Some(table.device_address());
                tables.push(Arc::new(table));
            }
            views.push(View { member, origin, whole, geometry });
        }
        let views = Views::new(members.to_vec(), views);
        let probes = Probes::new(context, &parts, &location)?;
        Ok(Arc::new(Self { context, views, location, probes, tables }))
    }

    /// A pool that lies on the GPU of `owner`, as that of `context` sees it.
    fn as_peer(
        &self,
        [owner, context]: [Context; 2],
        components: &[Component],
    ) -> Result<Arc<Self>> {
        let parts = Vec::from_iter(components.iter().flat_map(|each| &each.parts).copied());
        let pointers = PointerInfo::across_gpus(Some(context));
        let (found, _) = Location::of(pointers, &parts, name_part, |_| Vec::new())?;
        let mut kinds = found.kinds.and(MemoryKinds::PEER);
        // The driver names no GPU for managed or unmapped addresses, but the tables are the owner's.
        if found.has_holes || !peers::has_access(context, owner.ordinal)? {
            kinds = kinds.and(MemoryKinds::OUT_OF_REACH);
        }
        Ok(Arc::new(Self {
            context: Some(context),
            views: self.views.clone(),
            location: Location { kinds, gpus: Gpus::of(owner.ordinal), ..found },
            probes: Probes::default(),
            tables: self.tables.clone(),
        }))
    }
}

fn name_part(part: usize) -> String {
    format!("part {part} of the pool")
}

/// A pool's placements. It has one for each GPU that has used it.
pub struct Placements {
    pub first: Arc<Placement>,
    /// For other GPUs, and in place of the first once memory has been registered or unregistered.
    later: RwLock<Vec<Arc<Placement>>>,
}

impl Placements {
    pub fn new(device: &Device, members: &[Shape], components: &[Component]) -> Result<Self> {
        Ok(Self { first: Placement::new(device, members, components)?, later: RwLock::default() })
    }

    /// Where the memory lies now, as `device` sees it.
    pub fn of(&self, device: &Device, components: &[Component]) -> Result<Arc<Placement>> {
        let (context, first) = (device.context(), &self.first);
        if first.context == context && first.probes.is_empty() {
            return Ok(first.clone());
        }
        let known =
            self.later.read().iter().chain([first]).find(|each| each.context == context).cloned();
        if let Some(known) = known
            && context.map_or(Ok(true), |context| known.probes.still_hold(context))?
        {
            return Ok(known);
        }
        let new = match first.context.zip(context) {
            Some(contexts) if first.location.kinds.has(MemoryKinds::DEVICE) => {
                first.as_peer(contexts.into(), components)?
            }
            _ => Placement::new(device, &first.views.members, components)?,
        };
        let mut later = self.later.write();
        later.retain(|each| each.context != context);
        Ok(later.push_mut(new).clone())
    }
}

fn upload_bases(device: &Device, geometry: &Geometry, kinds: MemoryKinds) -> Result<Option<Block>> {
    let bases = geometry.bases.on_host.as_deref().unwrap_or_default();
    if bases.len() <= MAX_PARTS_IN_PLANS || kinds.has(MemoryKinds::PAGEABLE) {
        return Ok(None);
    }
    let addresses: Vec<_> = bases.iter().map(Base::for_kernels).collect();
    let bytes = size_of_val(&addresses[..]);
    let table = device.gpu()?.table_block(bytes)?;
    let on_device = Memory::at(table.device_address(), bytes, true, None);
    device.write(on_device, bytemuck::cast_slice(&addresses)).map(|()| Some(table))
}
