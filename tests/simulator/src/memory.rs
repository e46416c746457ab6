//! Simulated allocations.

use std::alloc::{Layout, alloc_zeroed, dealloc};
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
}

#[derive(Clone)]
pub struct Allocation {
    /// As the caller sees it.
    pub range: Range<u64>,
    pub kind: Kind,
    backing: Option<(u64, Layout)>,
}

impl Allocation {
    pub fn kernel_address(&self, address: u64) -> u64 {
        if self.kind == Kind::Registered { address | REGISTERED_TAG } else { address }
    }
}

pub struct Allocations(BTreeMap<u64, Allocation>);

pub fn real(address: u64) -> *mut u8 {
    (address & !(DEVICE_TAG | REGISTERED_TAG)) as *mut u8
}

impl Allocations {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn device_bytes(&self) -> usize {
        let on_device = self.0.values().filter(|allocation| allocation.kind == Kind::Device);
        on_device.map(|allocation| (allocation.range.end - allocation.range.start) as usize).sum()
    }

    pub fn allocate(&mut self, bytes: usize, kind: Kind) -> Option<u64> {
        if bytes > DEVICE_BYTES - self.device_bytes() {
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
        let start = if kind == Kind::Device { start | DEVICE_TAG } else { start };
        let range = start..start + bytes as u64;
        self.0.insert(start, Allocation { range, kind, backing: Some((backing, layout)) });
        Some(start)
    }

    pub fn register(&mut self, range: Range<u64>) -> bool {
        let before_end = self.0.range(..range.end).next_back();
        let is_free = before_end.is_none_or(|(_, other)| other.range.end <= range.start);
        if is_free {
            self.0.insert(range.start, Allocation { range, kind: Kind::Registered, backing: None });
        }
        is_free
    }

    pub fn release(&mut self, start: u64, kind: Kind) {
        let allocation = self.0.remove(&start).filter(|allocation| allocation.kind == kind);
        if let Some((backing, layout)) =
            allocation.expect("a release matches an allocation").backing
        {
            // SAFETY: `allocate` made it with this layout, and it has just left the map.
            unsafe { dealloc(backing as *mut u8, layout) };
        }
    }

    pub fn find(&self, address: u64) -> Option<&Allocation> {
        let (_, allocation) = self.0.range(..=address).next_back()?;
        allocation.range.contains(&address).then_some(allocation)
    }

    /// Whether a copy engine takes the range: inside one allocation, or pageable.
    pub fn suits_dma(&self, start: u64, bytes: u64) -> bool {
        match self.find(start) {
            Some(allocation) => start + bytes <= allocation.range.end,
            None => start != 0 && real(start) as u64 == start,
        }
    }

    /// # Panics
    /// Unless a kernel may touch the range.
    pub fn for_kernel(&self, start: u64, bytes: u64) -> *mut u8 {
        let mut next = start;
        while next < start + bytes {
            let own = next & !REGISTERED_TAG;
            let allocation = self.find(own).filter(|found| found.kernel_address(own) == next);
            let allocation = allocation.unwrap_or_else(|| panic!("a kernel touched {next:#x}"));
            next = allocation.kernel_address(allocation.range.end);
        }
        real(start)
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
