//! The driver's functions, found at run time so that a program starts where there is no driver.
//!
//! Results stay plain integers: cust's `CUresult` is a closed enum, and newer codes do not fit it.

#![expect(non_snake_case, clippy::too_many_arguments, reason = "these mirror cuda.h")]

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, Result};

/// Any opaque driver object. An integer, because the driver lets any thread use it.
pub type Handle = usize;
pub type Callback = unsafe extern "C" fn(*mut c_void);

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
pub const NOT_READY: i32 = 600;
pub const NOT_SUPPORTED: i32 = 801;

const LIBRARY: &str = "libcuda.so.1";

/// Declares the table, and for each `direct` function a wrapper that returns a `Result`.
macro_rules! driver_api {
    (
        table_only { $($raw:ident($($raw_type:ty),*);)* }
        direct { $($name:ident($($argument:ident: $type:ty),*);)* }
    ) => {
        pub struct Api {
            $(pub $raw: Option<unsafe extern "C" fn($($raw_type),*) -> i32>,)*
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)*
            _library: Library,
        }

        impl Api {
            fn new(library: Library) -> Self {
                // SAFETY: the signatures are those of cuda.h, and the table keeps the library.
                unsafe {
                    Self {
                        $($raw: library.get(stringify!($raw)).ok().map(|symbol| *symbol),)*
                        $($name: library.get(stringify!($name)).ok().map(|symbol| *symbol),)*
                        _library: library,
                    }
                }
            }
        }

        $(pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            // SAFETY: the caller upholds the driver's contract for this function.
            let code = api()?.$name.map_or(NOT_SUPPORTED, |call| unsafe { call($($argument),*) });
            check(stringify!($name), code)
        })*
    };
}

driver_api! {
    table_only {
        cuGetErrorName(i32, *mut *const c_char);
        cuInit(u32);
        cuDeviceGetCount(*mut i32);
        cuDeviceGet(*mut i32, i32);
        cuDeviceGetName(*mut c_char, i32, i32);
        cuDeviceGetAttribute(*mut i32, u32, i32);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuModuleLoadDataEx(*mut Handle, *const c_void, u32, *mut c_void, *mut c_void);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuModuleUnload(Handle);
    }
    direct {
        cuDriverGetVersion(version: *mut i32);
        cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: i32, flags: u64);
        cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
        cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, is_active: *mut i32);
        cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);
        cuCtxEnablePeerAccess(peer: Handle, flags: u32);
        cuCtxGetCurrent(context: *mut Handle);
        cuCtxGetDevice(device: *mut i32);
        cuCtxSynchronize();
        cuCtxPushCurrent_v2(context: Handle);
        cuCtxPopCurrent_v2(context: *mut Handle);
        cuThreadExchangeStreamCaptureMode(mode: *mut u32);

        cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        cuMemHostAlloc(host: *mut *mut u8, bytes: usize, flags: u32);
        cuMemFreeHost(host: *mut u8);
        cuMemHostRegister_v2(host: *mut u8, bytes: usize, flags: u32);
        cuMemHostUnregister(host: *mut u8);
        cuPointerGetAttributes(count: u32, names: *const u32, values: *const *mut c_void, address: u64);
        cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle);
        cuMemcpyAsync(dst: u64, src: u64, bytes: usize, stream: Handle);
        cuMemcpyPeerAsync(dst: u64, dst_context: Handle, src: u64, src_context: Handle, bytes: usize, stream: Handle);
        cuMemcpy2DAsync_v2(copy: *const c_void, stream: Handle);

        cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32);
        cuStreamDestroy_v2(stream: Handle);
        cuStreamGetCtx(stream: Handle, context: *mut Handle);
        cuStreamSynchronize(stream: Handle);
        cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
        cuEventCreate(event: *mut Handle, flags: u32);
        cuEventDestroy_v2(event: Handle);
        cuEventRecord(event: Handle, stream: Handle);
        cuEventQuery(event: Handle);
        cuEventSynchronize(event: Handle);
        cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

        cuFuncSetAttribute(function: Handle, attribute: u32, value: i32);
        cuOccupancyMaxActiveClusters(count: *mut i32, function: Handle, config: *const c_void);
        cuLaunchKernel(
            function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
            block_z: u32, shared_bytes: u32, stream: Handle, params: *const *const u8,
            extra: *mut c_void
        );
        cuLaunchKernelEx(config: *const c_void, function: Handle, params: *const *const u8, extra: *mut c_void);
        cuTensorMapEncodeTiled(
            map: *mut c_void, element: u32, rank: u32, address: u64, extents: *const [u64; 4],
            strides: *const [u64; 3], box_extents: *const [u32; 4], steps: *const [u32; 4],
            interleave: u32, swizzle: u32, promotion: u32, fill: u32
        );
        cuTensorMapEncodeIm2col(
            map: *mut c_void, element: u32, rank: u32, address: u64, extents: *const [u64; 4],
            strides: *const [u64; 3], first_corner: *const [i32; 2], last_corner: *const [i32; 2],
            channels: u32, pixels: u32, steps: *const [u32; 4], interleave: u32, swizzle: u32,
            promotion: u32, fill: u32
        );
        cuLaunchHostFunc(stream: Handle, callback: Callback, data: *mut c_void);

        cuStreamBeginCapture_v2(stream: Handle, mode: u32);
        cuStreamEndCapture(stream: Handle, graph: *mut Handle);
        cuStreamGetCaptureInfo_v2(
            stream: Handle, status: *mut u32, id: *mut u64, graph: *mut Handle,
            dependencies: *mut c_void, dependency_count: *mut usize
        );
        cuGraphCreate(graph: *mut Handle, flags: u32);
        cuGraphAddKernelNode(
            node: *mut Handle, graph: Handle, dependencies: *const Handle, dependency_count: usize,
            params: *const c_void
        );
        cuGraphExecKernelNodeSetParams(executable: Handle, node: Handle, params: *const c_void);
        cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
        cuGraphLaunch(executable: Handle, stream: Handle);
        cuGraphDestroy(graph: Handle);
        cuGraphExecDestroy(executable: Handle);
        cuUserObjectCreate(object: *mut Handle, data: *mut c_void, destroy: Callback, count: u32, flags: u32);
        cuUserObjectRelease(object: Handle, count: u32);
        cuGraphRetainUserObject(graph: Handle, object: Handle, count: u32, flags: u32);
    }
}

pub fn api() -> Result<&'static Api> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    // SAFETY: the driver's initialisers have no preconditions.
    let api = API.get_or_init(|| unsafe { Library::new(LIBRARY) }.ok().map(Api::new));
    api.as_ref().ok_or_else(|| Error::NoGpu {
        reason: format!("the NVIDIA driver ({LIBRARY}) cannot be loaded"),
        has_driver: false,
    })
}

pub fn check(call: &'static str, code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Driver { call, code, name: error_name(code) }) }
}

#[cold]
fn error_name(code: i32) -> String {
    let mut name = std::ptr::null();
    let lookup = api().ok().and_then(|api| api.cuGetErrorName);
    // SAFETY: on success the driver stores a pointer to a static C string.
    unsafe {
        match lookup.map(|lookup| lookup(code, &mut name)) {
            Some(0) if !name.is_null() => CStr::from_ptr(name).to_string_lossy().into_owned(),
            _ => "an unknown error".to_owned(),
        }
    }
}
