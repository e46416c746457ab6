//! Other people's copy kernels, loaded from shared libraries.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kvferry::{Device, DeviceBuffer, Stream};
use libloading::Library;

type Table = *mut u8;
type VectorizedCopy = unsafe extern "C" fn(Table, Table, usize, i32, *mut c_void) -> i32;
type CubBatched =
    unsafe extern "C" fn(*mut u8, *mut usize, Table, Table, u32, u32, *mut c_void) -> i32;

/// Pointer tables on the device, for pieces of one size.
pub struct DeviceTables {
    pub sources: DeviceBuffer,
    pub destinations: DeviceBuffer,
    pub piece_bytes: usize,
    pub pieces: usize,
}

impl DeviceTables {
    fn pointers(&self) -> (Table, Table) {
        (self.sources.memory().as_ptr(), self.destinations.memory().as_ptr())
    }
}

/// Queues a peer's copy. The tables' ranges must be valid until the stream has finished.
pub type Submit<'a> = Box<dyn Fn(&Stream) + 'a>;

#[derive(Clone, Copy)]
pub enum Peer {
    Reference(VectorizedCopy),
    Cub(CubBatched),
}

/// Loads a library for good, since a CUDA runtime inside it cannot be unloaded safely.
///
/// # Safety
/// The library is sound to load, and `name` has the type `F`.
pub unsafe fn symbol<F: Copy>(path: &Path, name: &str) -> Result<F> {
    let context = || format!("cannot load {name} from {}", path.display());
    let path = std::fs::canonicalize(path).with_context(context)?;
    // SAFETY: the same contract.
    unsafe {
        let library = Box::leak(Box::new(Library::new(&path).with_context(context)?));
        Ok(*library.get(name).with_context(context)?)
    }
}

impl Peer {
    pub fn reference(path: &Path) -> Result<Self> {
        // SAFETY: the user names a library with this ABI.
        unsafe { symbol(path, "kvbm_kernels_launch_vectorized_copy") }.map(Self::Reference)
    }

    pub fn cub(path: &Path) -> Result<Self> {
        // SAFETY: the user names a build of peers/cub.cu.
        unsafe { symbol(path, "peer_cub_batched") }.map(Self::Cub)
    }

    /// Does the peer's set-up, which is not timed.
    pub fn prepare<'a>(self, device: &Device, tables: &'a DeviceTables) -> Result<Submit<'a>> {
        let succeed = |code: i32| assert_eq!(code, 0, "a peer failed with this cudaError_t");
        match self {
            Self::Reference(copy) => Ok(Box::new(move |stream| {
                let (src, dst) = tables.pointers();
                // SAFETY: the tables are valid, and the contract of `Submit` covers their ranges.
                succeed(unsafe {
                    copy(src, dst, tables.piece_bytes, tables.pieces as i32, stream.as_raw())
                });
            })),
            Self::Cub(copy) => {
                let call = move |scratch, scratch_bytes: &mut usize, stream| {
                    let ((src, dst), bytes, pieces) =
                        (tables.pointers(), tables.piece_bytes as u32, tables.pieces as u32);
                    // SAFETY: as above, and the scratch is null or has the size that CUB asked for.
                    unsafe { copy(scratch, scratch_bytes, src, dst, bytes, pieces, stream) }
                };
                let mut scratch_bytes = 0;
                let code = call(std::ptr::null_mut(), &mut scratch_bytes, std::ptr::null_mut());
                ensure!(code == 0, "CUB failed with cudaError_t {code}");
                let scratch = device.alloc(scratch_bytes)?;
                Ok(Box::new(move |stream| {
                    succeed(call(
                        scratch.memory().as_ptr(),
                        &mut { scratch_bytes },
                        stream.as_raw(),
                    ))
                }))
            }
        }
    }
}
