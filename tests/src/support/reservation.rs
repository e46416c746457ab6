//! Reserved device addresses, mapped page by page as PyTorch's expandable segments are.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use kvferry::Memory;

use super::raw::in_context;
use crate::driver;

pub const PAGE: usize = 2 << 20;

pub struct Reservation {
    start: usize,
    pages: usize,
    mapped: RefCell<BTreeSet<usize>>,
}

impl Reservation {
    pub fn new(pages: usize) -> Self {
        let mut start = 0usize;
        // SAFETY: the pointer is to a local.
        in_context(|| unsafe {
            driver!(cuMemAddressReserve(&raw mut start, pages * PAGE, 0, 0, 0))
        });
        Self { start, pages, mapped: RefCell::default() }
    }

    pub fn map(&self, page: usize) {
        let (start, gpu, mut physical) =
            (self.start + page * PAGE, crate::tested_gpu() as u32, 0usize);
        // A `CUmemAllocationProp` and a `CUmemAccessDesc`: on that GPU, to read and write.
        let (properties, access) = ([1, 0, 1, gpu, 0, 0, 0, 0], [1, gpu, 3]);
        // SAFETY: the page is reserved, and the pointers are to locals of the driver's layouts.
        in_context(|| unsafe {
            driver!(cuMemCreate(&raw mut physical, PAGE, &raw const properties, 0));
            driver!(cuMemMap(start, PAGE, 0, physical, 0));
            driver!(cuMemRelease(physical));
            driver!(cuMemSetAccess(start, PAGE, &raw const access, 1));
        });
        self.mapped.borrow_mut().insert(page);
    }

    /// Lets `gpu`, which can be a peer of the tested one, read and write a mapped page.
    pub fn share(&self, page: usize, gpu: u32) {
        let access = [1, gpu, 3];
        // SAFETY: the page is mapped, and the pointer is to a local of the driver's layout.
        in_context(|| unsafe {
            driver!(cuMemSetAccess(self.start + page * PAGE, PAGE, &raw const access, 1))
        });
    }

    pub fn unmap(&self, page: usize) {
        assert!(self.mapped.borrow_mut().remove(&page));
        // SAFETY: the page is mapped, and the cases have waited for their work.
        in_context(|| unsafe { driver!(cuMemUnmap(self.start + page * PAGE, PAGE)) });
    }

    pub fn pages(&self, pages: Range<usize>) -> Memory<'_> {
        // SAFETY: the range is reserved, and the cases run work only on what is mapped.
        let all = unsafe { Memory::from_raw(self.start as *mut u8, self.pages * PAGE) };
        all.slice(pages.start * PAGE..pages.end * PAGE).unwrap()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mapped = self.mapped.borrow().clone();
        mapped.into_iter().for_each(|page| self.unmap(page));
        // SAFETY: this is its only owner.
        in_context(|| unsafe { driver!(cuMemAddressFree(self.start, self.pages * PAGE)) });
    }
}
