//! Simulated allocations.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

/// Tags that make an address fault if the CPU is handed it by mistake.
pub const DEVICE_TAG: u64 = 1 << 56;
/// Kernels see registered memory at another address, as they do on some systems.
pub const REGISTERED_TAG: u64 = 1 << 57;

pub const DEVICE_BYTES: usize = 16 << 30;
/// Larger allocations are left untouched, so that they cost nothing.
const MAX_POISONED_BYTES: usize = 64 << 20;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Registered,
    /// Device addresses, which have memory only where some has been mapped.
    Reserved,
}

impl Kind {
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device | Self::Reserved)
    }
}

pub struct Allocation {
    /// As the caller sees it.
    pub range: Range<u64>,
    pub kind: Kind,
    pub gpu: usize,
    /// All of it, unless it is reserved.
    pub mappings: Vec<Range<u64>>,
    /// The starts of the mappings to which the other GPU has been given access.
    pub shared_mappings: Vec<u64>,
    backing: Option<(u64, Layout)>,
}

impl Allocation {
    fn new(range: Range<u64>, kind: Kind, gpu: usize, backing: Option<(u64, Layout)>) -> Self {
        let mappings = Vec::from_iter((kind != Kind::Reserved).then(|| range.clone()));
        Self { range, kind, gpu, mappings, shared_mappings: Vec::new(), backing }
    }

    pub fn kernel_address(&self, address: u64) -> u64 {
        if self.kind == Kind::Registered { address | REGISTERED_TAG } else { address }
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Range<u64>> {
        self.mappings.iter().find(|mapping| mapping.contains(&address))
    }

    /// Whether the range lies inside it, with no hole.
    fn maps(&self, mut start: u64, end: u64) -> bool {
        while let Some(mapping) = self.mapping_at(start).filter(|_| start < end) {
            start = mapping.end;
        }
        start >= end
    }
}

#[derive(Default)]
pub struct Allocations {
    by_start: BTreeMap<u64, Allocation>,
    /// Whether each GPU has enabled peer access to the other.
    pub has_peer_access: [bool; crate::GPUS],
}

pub fn real(address: u64) -> *mut u8 {
    (address & !(DEVICE_TAG | REGISTERED_TAG)) as *mut u8
}

impl Allocations {
    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    pub fn free_bytes(&self, gpu: usize) -> usize {
        let own = self.by_start.values().filter(|other| other.kind.is_device() && other.gpu == gpu);
        let mappings = own.flat_map(|allocation| &allocation.mappings);
        DEVICE_BYTES - mappings.map(|mapping| (mapping.end - mapping.start) as usize).sum::<usize>()
    }

    pub fn allocate(&mut self, gpu: usize, bytes: usize, kind: Kind) -> Option<u64> {
        if bytes > self.free_bytes(gpu) {
            return None;
        }
        // Aligning by hand keeps `alloc_zeroed` from touching the pages.
        let layout = Layout::array::<u8>(bytes + ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let backing = std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) })?.as_ptr() as u64;
        let start = backing.next_multiple_of(ALIGNMENT as u64);
        if bytes <= MAX_POISONED_BYTES {
            // SAFETY: the backing holds `bytes` after `start`.
            unsafe { real(start).write_bytes(0xCD, bytes) };
        }
        let start = if kind.is_device() { start | DEVICE_TAG } else { start };
        let range = start..start + bytes as u64;
        self.by_start.insert(start, Allocation::new(range, kind, gpu, Some((backing, layout))));
        Some(start)
    }

    pub fn register(&mut self, gpu: usize, range: Range<u64>) -> bool {
        let before_end = self.by_start.range(..range.end).next_back();
        let is_free = before_end.is_none_or(|(_, other)| other.range.end <= range.start);
        if is_free {
            self.by_start.insert(range.start, Allocation::new(range, Kind::Registered, gpu, None));
        }
        is_free
    }

    /// Work that is still queued finds the memory gone.
    pub fn release(&mut self, gpu: usize, start: u64, kind: Kind) {
        let allocation =
            self.by_start.remove(&start).filter(|found| (found.kind, found.gpu) == (kind, gpu));
        if let Some((backing, layout)) =
            allocation.expect("a release matches an allocation").backing
        {
            // SAFETY: `allocate` made it with this layout, and it has just left the map.
            unsafe { dealloc(backing as *mut u8, layout) };
        }
    }

    pub fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, allocation) = self.by_start.range(..=address).next_back()?;
        allocation.range.contains(&address).then_some(allocation)
    }

    /// The reservation that holds `address`.
    pub fn reservation_at(&mut self, address: u64) -> Option<&mut Allocation> {
        let start = self.find(address).filter(|found| found.kind == Kind::Reserved)?.range.start;
        self.by_start.get_mut(&start)
    }

    /// Whether kernels on `gpu` may touch `address`. Peer access does not cover a reservation's mappings.
    pub fn is_open_to(&self, gpu: usize, address: u64) -> bool {
        self.find(address).is_some_and(|found| match found.kind {
            _ if found.gpu == gpu => true,
            Kind::Pinned | Kind::Registered => true,
            Kind::Device => self.has_peer_access[gpu],
            Kind::Reserved => found
                .mapping_at(address)
                .is_some_and(|own| found.shared_mappings.contains(&own.start)),
        })
    }

    /// Whether a copy engine takes the range: mapped inside one allocation, or pageable.
    pub fn suits_dma(&self, start: u64, bytes: u64) -> bool {
        match self.find(start) {
            Some(allocation) => allocation.maps(start, start + bytes),
            None => start != 0 && real(start) as u64 == start,
        }
    }
}

/// What a kernel on one GPU may touch.
pub struct Reach<'a> {
    memory: &'a Allocations,
    gpu: usize,
    /// The mappings found last, which spares nearly every access a search.
    recent: Cell<[(u64, u64); 4]>,
}

impl<'a> Reach<'a> {
    pub fn new(memory: &'a Allocations, gpu: usize) -> Self {
        Self { memory, gpu, recent: Cell::default() }
    }

    /// # Panics
    /// Unless the kernel may touch the range.
    #[inline]
    pub fn check(&self, start: u64, bytes: u64) -> *mut u8 {
        let mut next = start;
        while next < start + bytes {
            let known =
                self.recent.get().into_iter().find(|&(first, end)| (first..end).contains(&next));
            next = known.unwrap_or_else(|| self.search(next)).1;
        }
        real(start)
    }

    fn search(&self, address: u64) -> (u64, u64) {
        let (own, gpu) = (address & !REGISTERED_TAG, self.gpu);
        let found = self.memory.find(own).filter(|found| {
            found.kernel_address(own) == address && self.memory.is_open_to(gpu, own)
        });
        let mapping = found.and_then(|found| found.mapping_at(own));
        let mapping =
            mapping.unwrap_or_else(|| panic!("a kernel on GPU {gpu} touched {address:#x}"));
        let (tag, [first, second, third, _]) = (address - own, self.recent.get());
        self.recent.set([(mapping.start + tag, mapping.end + tag), first, second, third]);
        self.recent.get()[0]
    }
}

/// Zeroes a range without touching pages that are zero already.
///
/// # Safety
/// The range is allocated.
pub unsafe fn zero(start: u64, bytes: usize) {
    // SAFETY: the caller vouches for the range.
    let range = unsafe { std::slice::from_raw_parts_mut(real(start), bytes) };
    for page in range.chunks_mut(4096).filter(|page| **page != [0; 4096][..page.len()]) {
        page.fill(0);
    }
}
