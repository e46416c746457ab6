//! Where one side of some work lies.

use std::fmt;
use std::sync::Arc;

use super::pointer_info::{Boundaries, PointerInfo, check_addresses};
use crate::driver::Context;
use crate::types::memory::Base;
use crate::types::memory_kind::{Gpus, MemoryKinds};
use crate::{Error, Memory, Result};

/// Each costs a driver call for every transfer.
const MAX_PROBES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Location {
    pub kinds: MemoryKinds,
    pub boundaries: Arc<Boundaries>,
    /// Whether it takes in reserved addresses that were not mapped.
    pub has_holes: bool,
    pub gpus: Gpus,
}

impl Location {
    pub fn on_device() -> Self {
        Self { kinds: MemoryKinds::DEVICE, ..Self::default() }
    }

    /// Checks all of `parts`. Given a part's number, `name` names it and `axes` gives the extents
    /// and byte strides of what is used of it.
    pub fn of(
        mut pointers: PointerInfo,
        parts: &[Memory],
        name: impl Fn(usize) -> String,
        axes: impl Fn(usize) -> Vec<(u64, u64)>,
    ) -> Result<(Self, Vec<Base>)> {
        let (context, mut kinds) = (pointers.context(), MemoryKinds::default());
        let (mut has_holes, mut bases) = (false, Vec::with_capacity(parts.len()));
        for (index, part) in parts.iter().enumerate() {
            let what = fmt::from_fn(|f| f.write_str(&name(index)));
            let (address, bytes) = (part.address(), part.len() as u64);
            part.check_reachable(&what, context.is_some())?;
            if bytes != 0 {
                check_addresses(&what, address, bytes)?;
                let (mut kind, hole) = pointers.add_reserved(&what, address, bytes, part.gpu())?;
                let mut is_whole = pointers.is_mapped_whole(address, bytes);
                if kind.has(MemoryKinds::PAGEABLE) && context.is_some() {
                    let mut axes = axes(index);
                    axes.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
                    if let Some(pinned) = pinned_kinds(&mut pointers, address, address, &axes)? {
                        (kind, is_whole) = (pinned.and(MemoryKinds::IN_STRIPS), true);
                    }
                }
                let is_first = kinds == MemoryKinds::default();
                if !is_first && kind.has(MemoryKinds::DEVICE) != kinds.has(MemoryKinds::DEVICE) {
                    let [found, expected] = [kind, kinds].map(|kind| format!("{kind} memory"));
                    return Err(Error::WrongDevice { what: what.to_string(), found, expected });
                }
                (kinds, has_holes) = (kinds.and(kind), has_holes || hole.is_some());
                // A kernel needs one base for the whole part; without it, the part is as good as pageable.
                if !is_whole {
                    kinds = kinds.and(MemoryKinds::PAGEABLE);
                }
            }
            let kernel_offset = pointers.kernel_address(address).wrapping_sub(address);
            bases.push(Base { address, kernel_offset });
        }
        if has_holes && kinds.has(MemoryKinds::PEER) {
            // What is mapped there later may not be open to this GPU.
            kinds = kinds.and(MemoryKinds::OUT_OF_REACH);
        }
        // The planner may join runs of different parts, so every region's ends are boundaries.
        let boundaries = Arc::new(pointers.edges());
        Ok((Self { kinds, boundaries, has_holes, gpus: pointers.gpus }, bases))
    }
}

/// The kinds of the bytes that `axes` reach from `start`, if they are all pinned and kernels see
/// them where they see the part's `first` byte. The gaps between them may be anything.
fn pinned_kinds(
    pointers: &mut PointerInfo,
    first: u64,
    start: u64,
    axes: &[(u64, u64)],
) -> Result<Option<MemoryKinds>> {
    let reach = axes.iter().map(|(extent, stride)| (extent - 1) * stride).sum::<u64>() + 1;
    let kinds = pointers.add("a part", start, reach, None)?;
    if !kinds.has(MemoryKinds::PAGEABLE.and(MemoryKinds::DEVICE)) {
        let distance = pointers.kernel_address(start).wrapping_sub(pointers.kernel_address(first));
        return Ok(
            (distance == start - first && pointers.is_mapped_whole(start, reach)).then_some(kinds)
        );
    }
    let bytes = axes.iter().fold(1u64, |bytes, (extent, _)| bytes.saturating_mul(*extent));
    let Some(((extent, stride), inner)) = axes.split_first().filter(|_| bytes < reach) else {
        return Ok(None);
    };
    let mut all = MemoryKinds::default();
    for step in 0..*extent {
        match pinned_kinds(pointers, first, start + step * stride, inner)? {
            Some(kinds) => all = all.and(kinds),
            None => return Ok(None),
        }
    }
    Ok(Some(all))
}

/// Host addresses, each with the end of its registration if it has one. They show whether memory
/// has been registered or unregistered since.
#[derive(Debug, Default)]
pub struct Probes(Vec<(u64, Option<u64>)>);

impl Probes {
    /// At the ends of `parts` and at the boundaries between, or at the lowest and highest of those.
    pub fn new(context: Option<Context>, parts: &[Memory], location: &Location) -> Result<Self> {
        let Some(context) = context.filter(|_| location.kinds.has_host()) else {
            return Ok(Self::default());
        };
        let mut addresses = Vec::new();
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let (mut next, last) = (part.address(), part.address() + part.len() as u64 - 1);
            while next < last {
                addresses.push(next);
                next += location.boundaries.room(next);
            }
            addresses.push(last);
        }
        addresses.sort_unstable();
        if addresses.len() > MAX_PROBES {
            addresses.drain(MAX_PROBES / 2..addresses.len() - MAX_PROBES / 2);
        }
        let mut probes = Vec::<(u64, Option<u64>)>::new();
        for address in addresses {
            // One stands for a whole registration.
            if probes.last().and_then(|&(_, end)| end).is_none_or(|end| address >= end) {
                probes.push((address, registration_end(context, address)?));
            }
        }
        Ok(Self(probes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn still_hold(&self, context: Context) -> Result<bool> {
        let holds = |all, &(address, end)| Ok(all && registration_end(context, address)? == end);
        context.with(|| self.0.iter().try_fold(true, holds))
    }
}

fn registration_end(context: Context, address: u64) -> Result<Option<u64>> {
    Ok(context.region_at(address)?.map(|region| region.reservation_end))
}

/// Fails unless `memory`, which is not empty, starts in mapped memory of this GPU and fits its
/// allocation. A paged cache may lie in thousands of mappings, so they are not walked.
pub fn check_on_device(context: Context, name: &str, memory: Memory) -> Result<()> {
    let (start, bytes) = (memory.address(), memory.len() as u64);
    check_addresses(name, start, bytes)?;
    let mut pointers = PointerInfo::new(Some(context));
    let kinds = pointers.add(name, start, 1, memory.gpu())?;
    if kinds != MemoryKinds::DEVICE {
        let (found, expected) = (format!("{kinds} memory"), format!("GPU {}", context.ordinal));
        return Err(Error::WrongDevice { what: name.into(), found, expected });
    }
    match pointers.known(start) {
        Some(region) if start + bytes <= region.reservation_end => Ok(()),
        _ => pointers.add_reserved(name, start, bytes, memory.gpu()).map(drop),
    }
}
