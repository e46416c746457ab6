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
#[derive(Clone, Copy, Debug)]
pub struct Function(Handle);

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

impl Stream {
    /// # Safety
    /// `params` are the function's, and it is sound to run it with them.
    pub(crate) unsafe fn launch<const N: usize>(
        &self,
        function: Function,
        Grid { blocks, threads, shared_bytes }: Grid,
        params: [&[u8]; N],
    ) -> Result<()> {
        let (params, extra) = (params.map(<[u8]>::as_ptr), std::ptr::null_mut());
        // SAFETY: the caller vouches for the parameters, which the driver copies at once.
        self.context.with(|| unsafe {
            let (function, params) = (function.0, params.as_ptr());
            api::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                self.raw,
                params,
                extra,
            )
        })
    }

    /// Queues a planned launch, with the second parameter `tables`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn launch_planned(
        &self,
        function: Function,
        launch: &Launch,
        tables: &[u8],
    ) -> Result<()> {
        let Launch { grid, cluster_blocks, uses_pdl, ref params, .. } = *launch;
        if cluster_blocks == 1 && !uses_pdl {
            // SAFETY: the same contract.
            return unsafe { self.launch(function, grid, [params, tables]) };
        }
        let attributes = [
            Attribute(PROGRAMMATIC_STREAM_SERIALIZATION, [uses_pdl.into(), 0, 0], [0; 13]),
            Attribute(CLUSTER_DIMENSION, [cluster_blocks, 1, 1], [0; 13]),
        ];
        let config = Config {
            blocks: [grid.blocks, 1, 1],
            threads: [grid.threads, 1, 1],
            shared_bytes: grid.shared_bytes,
            stream: self.raw,
            attributes: attributes.as_ptr(),
            attribute_count: 1 + u32::from(cluster_blocks > 1),
        };
        let params = [params.as_ptr(), tables.as_ptr()];
        // SAFETY: the structs have the driver's layout, and the caller vouches for the parameters.
        self.context.with(|| unsafe {
            api::cuLaunchKernelEx(
                (&raw const config).cast(),
                function.0,
                params.as_ptr(),
                std::ptr::null_mut(),
            )
        })
    }
}
