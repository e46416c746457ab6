//! Loads PTX through cust, and launches it.

use super::api::{self, Handle};
use super::forward::through_cust;
use super::{Context, Stream};
use crate::Result;
use crate::plan::launch::Grid;

const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;

/// Loaded until the process ends, since a caller's graph may launch it at any time.
pub struct Module(Vec<(&'static str, Function)>);

#[derive(Clone, Copy, Debug)]
pub struct Function(Handle);

impl Module {
    /// Loads `ptx` and its `entries`, each allowed `shared_bytes` of shared memory.
    pub fn load(
        context: Context,
        ptx: &str,
        entries: impl Iterator<Item = &'static str>,
        shared_bytes: u32,
    ) -> Result<Self> {
        context.beside_capture(|| {
            let module =
                through_cust("cuModuleLoadDataEx", || cust::module::Module::from_ptx(ptx, &[]))?;
            let functions = entries.map(|name| {
                let function = through_cust("cuModuleGetFunction", || module.get_function(name))?;
                let raw = function.to_raw() as Handle;
                // SAFETY: the function is alive.
                unsafe {
                    api::cuFuncSetAttribute(raw, MAX_DYNAMIC_SHARED_BYTES, shared_bytes as i32)
                }?;
                Ok((name, Function(raw)))
            });
            let functions = functions.collect::<Result<_>>();
            match functions {
                Ok(_) => std::mem::forget(module),
                Err(_) => {
                    let unload = || cust::module::Module::drop(module).map_err(|(error, _)| error);
                    let _ = through_cust("cuModuleUnload", unload);
                }
            }
            functions.map(Self)
        })
    }

    /// # Panics
    /// Unless `name` was among the entries.
    pub fn function(&self, name: &str) -> Function {
        self.0.iter().find(|(entry, _)| *entry == name).expect("the manifest lists the entry").1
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
}
