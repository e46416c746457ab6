//! Launches kernels from graphs of one node.
//!
//! Once a few kernels have been launched directly on a second stream, every node of every graph in
//! the process is slower for good. Launches from a graph do no such harm, and cost the host less.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use super::api::{self, Handle};
use super::{Call, Context, Function, Stream};
use crate::Result;
use crate::types::launch::Grid;

/// The first version of `CUDA_KERNEL_NODE_PARAMS`, which every driver takes.
#[repr(C)]
struct Params {
    function: Handle,
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    params: *const *const u8,
    extra: *mut c_void,
}

/// A graph that launches one function. Its launches never overlap, so each stream needs its own.
pub struct Node {
    pub function: Function,
    context: Context,
    /// A change to the executable names a node of the graph that it came from.
    graph: Handle,
    node: Handle,
    executable: Handle,
}

impl Node {
    /// The driver's graph is made by the first launch, which knows a grid.
    pub fn new(context: Context, function: Function) -> Self {
        Self { function, context, graph: 0, node: 0, executable: 0 }
    }

    /// # Safety
    /// As for [`Stream::launch`], with this node's function and a stream that is not under capture.
    pub unsafe fn launch(&mut self, stream: &Stream, call: &Call) -> Result<()> {
        let (Grid { blocks, threads, shared_bytes }, params) = (call.launch.grid, call.params());
        let params = Params {
            function: self.function.0,
            blocks: [blocks, 1, 1],
            threads: [threads, 1, 1],
            shared_bytes,
            params: params.as_ptr(),
            extra: null_mut(),
        };
        let params = (&raw const params).cast();
        // SAFETY: the struct has the driver's layout, and the caller vouches for the parameters.
        // Launches that are already queued keep those that they had.
        self.context.with(|| unsafe {
            if self.executable == 0 {
                *self = self.context.beside_capture(|| self.instantiated(params))?;
            } else {
                api::cuGraphExecKernelNodeSetParams(self.executable, self.node, params)?;
            }
            api::cuGraphLaunch(self.executable, stream.raw)
        })
    }

    /// # Safety
    /// `params` points to valid [`Params`].
    unsafe fn instantiated(&self, params: *const c_void) -> Result<Self> {
        let mut new = Self::new(self.context, self.function);
        // SAFETY: the same contract, and the other pointers are to fields of a local.
        unsafe {
            api::cuGraphCreate(&mut new.graph, 0)?;
            api::cuGraphAddKernelNode(&mut new.node, new.graph, null(), 0, params)?;
            api::cuGraphInstantiateWithFlags(&mut new.executable, new.graph, 0)?;
        }
        Ok(new)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let executable = (self.executable, api::cuGraphExecDestroy as unsafe fn(_) -> _);
        for (handle, destroy) in [executable, (self.graph, api::cuGraphDestroy)] {
            // SAFETY: this is the only owner, and the driver lets a launch in flight finish.
            let _ = (handle != 0).then(|| self.context.insist(|| unsafe { destroy(handle) }));
        }
    }
}
