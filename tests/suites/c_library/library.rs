//! The functions, declared apart from the library's own source.

use std::ffi::{CStr, OsString, c_char, c_void};

pub type Address = usize;
pub type RawStream = *mut c_void;

pub struct Library(libloading::Library);

impl Library {
    /// For good, since a CUDA runtime inside it cannot be unloaded safely.
    pub fn load(path: OsString) -> &'static Self {
        // SAFETY: the user names a library that is sound to load.
        Box::leak(Box::new(Self(unsafe { libloading::Library::new(&path) }.unwrap())))
    }

    /// # Safety
    /// `name` has the type `F`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the same contract.
        *unsafe { self.0.get(name) }.unwrap()
    }

    pub fn is_kvferry(&self) -> bool {
        // SAFETY: the symbol is not used.
        unsafe { self.0.get::<*const ()>("kvferry_last_error") }.is_ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        // SAFETY: the callers name functions of this type.
        unsafe { self.function::<extern "C" fn() -> bool>(name)() }
    }

    pub fn text(&self, name: &str) -> String {
        // SAFETY: the callers name functions that return a C string.
        let text =
            unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>(name)()) };
        text.to_string_lossy().into_owned()
    }

    /// `tables` are the source's, then the destination's.
    ///
    /// # Safety
    /// As in kvferry.h.
    pub unsafe fn permute(
        &self,
        to_universal: bool,
        [src, dst]: [Address; 2],
        [a, b, c, d, e, f]: [usize; 6],
        [dtype, layout]: [i32; 2],
        stream: RawStream,
    ) -> i32 {
        type Size = usize;
        type Permute = unsafe extern "C" fn(
            Address,
            Address,
            Size,
            Size,
            Size,
            Size,
            Size,
            Size,
            i32,
            i32,
            RawStream,
        ) -> i32;
        let (name, universal, stacks) = match to_universal {
            true => ("kvbm_kernels_launch_universal_from_block", dst, src),
            false => ("kvbm_kernels_launch_block_from_universal", src, dst),
        };
        // SAFETY: the same contract.
        unsafe {
            self.function::<Permute>(name)(
                universal, stacks, a, b, c, d, e, f, dtype, layout, stream,
            )
        }
    }

    /// # Safety
    /// As in kvferry.h.
    pub unsafe fn copy(
        &self,
        [src, dst]: [Address; 2],
        bytes: usize,
        pairs: i32,
        stream: RawStream,
    ) -> i32 {
        type Copy = unsafe extern "C" fn(Address, Address, usize, i32, RawStream) -> i32;
        // SAFETY: the same contract.
        unsafe {
            self.function::<Copy>("kvbm_kernels_launch_vectorized_copy")(
                src, dst, bytes, pairs, stream,
            )
        }
    }

    /// # Safety
    /// As in kvferry.h.
    pub unsafe fn batch(
        &self,
        [src, dst]: [Address; 2],
        [bytes, pairs]: [usize; 2],
        mode: i32,
        stream: RawStream,
    ) -> i32 {
        type Batch = unsafe extern "C" fn(Address, Address, usize, usize, i32, RawStream) -> i32;
        // SAFETY: the same contract.
        unsafe {
            self.function::<Batch>("kvbm_kernels_memcpy_batch")(
                src, dst, bytes, pairs, mode, stream,
            )
        }
    }
}
