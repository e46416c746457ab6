//! Loads PTX through cust, and launches it.

use super::api::{self, Handle};
use super::forward::through_cust;
use super::{Context, Stream};
use crate::Result;
use crate::types::launch::{Grid, Launch};

const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;
const CLUSTER_DIMENSION: u64 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u64 = 6;

/// A `CUlaunchAttribute`: an id, then a value whose first u32s these are.
#[repr(C)]
struct Attribute(u64, [u32; 3], [u32; 13]);

/// A `CUlaunchConfig`.
#[repr(C)]
struct Config {
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: u32,
}

/// Loaded until the process ends, since a caller's graph may launch it at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(pub(super) Handle);

impl Function {
    /// Loads the entry `name` of `ptx`, and allows it `shared_bytes` of shared memory.
    pub fn load(context: Context, ptx: &str, name: &str, shared_bytes: u32) -> Result<Self> {
        context.beside_capture(|| {
            let module =
                through_cust("cuModuleLoadDataEx", || cust::module::Module::from_ptx(ptx, &[]))?;
            let function = through_cust("cuModuleGetFunction", || module.get_function(name));
            let function = function.and_then(|function| {
                let raw = function.to_raw() as Handle;
                // SAFETY: the function is alive.
                unsafe {
                    api::cuFuncSetAttribute(raw, MAX_DYNAMIC_SHARED_BYTES, shared_bytes as i32)
                }?;
                Ok(Self(raw))
            });
            match function {
                Ok(_) => std::mem::forget(module),
                Err(_) => {
                    let unload = || cust::module::Module::drop(module).map_err(|(error, _)| error);
                    let _ = through_cust("cuModuleUnload", unload);
                }
            }
            function
        })
    }

    /// How many clusters like this one can run at once.
    pub fn resident_clusters(self, context: Context, cluster: Grid) -> Result<u32> {
        let attribute = Attribute(CLUSTER_DIMENSION, [cluster.blocks, 1, 1], [0; 13]);
        let config = Config {
            blocks: [cluster.blocks, 1, 1],
            threads: [cluster.threads, 1, 1],
            shared_bytes: cluster.shared_bytes,
            stream: 0,
            attributes: &raw const attribute,
            attribute_count: 1,
        };
        let mut count = 0;
        // SAFETY: the structs have the driver's layout, and the function is alive.
        context.beside_capture(|| unsafe {
            api::cuOccupancyMaxActiveClusters(&mut count, self.0, (&raw const config).cast())
        })?;
        Ok(count as u32)
    }
}

/// A launch with all its parameters. A kernel that reports no fault does not take the last.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub function: Function,
    pub launch: &'a Launch,
    /// The tables themselves, or their address.
    pub tables: &'a [u64],
    pub fault_address: u64,
}

impl Call<'_> {
    pub(super) fn params(&self) -> [*const u8; 3] {
        let fault_address = &raw const self.fault_address;
        [self.launch.params.as_ptr(), self.tables.as_ptr().cast(), fault_address.cast()]
    }
}

impl Stream {
    /// # Safety
    /// The parameters are the function's, and it is sound to run it with them.
    pub(crate) unsafe fn launch(&self, call: &Call) -> Result<()> {
        let Launch { grid, cluster_blocks, uses_pdl, .. } = *call.launch;
        let Grid { blocks, threads, shared_bytes } = grid;
        let attributes = [
            Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, [uses_pdl.into(), 0, 0], [0; 13]),
            Attribute(CLUSTER_DIMENSION, [cluster_blocks, 1, 1], [0; 13]),
        ];
        let config = Config {
            blocks: [blocks, 1, 1],
            threads: [threads, 1, 1],
            shared_bytes,
            stream: self.raw,
            attributes: attributes.as_ptr(),
            attribute_count: 1 + u32::from(cluster_blocks > 1),
        };
        let (function, params, extra) = (call.function.0, call.params(), std::ptr::null_mut());
        // SAFETY: the structs have the driver's layout, and the caller vouches for the parameters,
        // which the driver copies at once.
        self.context.with(|| unsafe {
            let params = params.as_ptr();
            if cluster_blocks > 1 || uses_pdl {
                return api::cuLaunchKernelEx((&raw const config).cast(), function, params, extra);
            }
            // The oldest drivers have only this call.
            let Self { raw, .. } = *self;
            api::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                raw,
                params,
                extra,
            )
        })
    }
}
