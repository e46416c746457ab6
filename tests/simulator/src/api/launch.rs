//! Modules and launches.

use std::ffi::c_char;
use std::sync::Arc;

use kvferry_kernels::WARP_LANES;
use kvferry_kernels::manifest::MODULES;

use super::{current_gpu, machine, machine_outside_capture, read};
use crate::codes::*;
use crate::graph::Node;
use crate::kernels::{Function, Launch};
use crate::machine::{Handle, Work};

/// A module is its PTX and its GPU. Neither it nor its functions are ever freed.
type Module = &'static (String, usize);

/// The start of a `CUlaunchConfig`.
#[repr(C)]
struct Config {
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
}

fn has_bulk(ptx: &str) -> bool {
    ptx.contains(".target sm_90")
}

/// # Safety
/// `params` has a pointer for each of the entry's parameters.
unsafe fn work_of(
    function: &Function,
    [blocks, threads, shared_bytes]: [u32; 3],
    params: *const *const u8,
) -> Outcome<Work> {
    require(function.gpu == current_gpu()?, INVALID_HANDLE)?;
    let most_shared = function.entry.shared_bytes.max(if function.has_bulk {
        crate::most_shared_bytes()
    } else {
        0
    });
    require((1..1 << 31).contains(&blocks) && shared_bytes <= most_shared, INVALID_VALUE)?;
    require((1..=function.entry.max_threads).contains(&threads), INVALID_VALUE)?;
    assert!(threads.is_multiple_of(WARP_LANES), "the kernels need whole warps");
    let params = function.entry.param_bytes.iter().enumerate().map(|(index, &bytes)| {
        // SAFETY: the caller passes one pointer for each of the entry's parameters.
        unsafe { std::slice::from_raw_parts(*params.add(index), bytes) }.to_vec()
    });
    let launch =
        Launch { function: *function, blocks, threads, shared_bytes, params: params.collect() };
    Ok(Arc::new(move |memory| launch.run(memory)))
}

fn launch(stream: Handle, work: Work) -> Outcome {
    let mut machine = machine()?;
    machine.count_if_direct(stream)?;
    machine.push(stream, move |memory| work(memory))
}

/// A `CUDA_KERNEL_NODE_PARAMS` of the first version.
#[repr(C)]
struct NodeParams {
    function: &'static Function,
    blocks: [u32; 3],
    threads: [u32; 3],
    shared_bytes: u32,
    params: *const *const u8,
}

impl NodeParams {
    /// # Safety
    /// As for [`work_of`].
    unsafe fn node(&self) -> Outcome<Node> {
        let grid = [self.blocks[0], self.threads[0], self.shared_bytes];
        // SAFETY: the same contract.
        let work = unsafe { work_of(self.function, grid, self.params) }?;
        Ok(Node { work, after: Vec::new(), stream: 0 })
    }
}

export! {
    fn cuModuleLoadDataEx(module: *mut Module, ptx: *const c_char, _: u32, _: usize, _: usize) {
        // SAFETY: PTX is passed as a C string.
        let ptx = unsafe { read(ptx) };
        require(!has_bulk(&ptx) || crate::architecture() >= 90, NO_BINARY_FOR_GPU)?;
        require(!ptx.contains(".target sm_90a") || crate::architecture() == 90, NO_BINARY_FOR_GPU)?;
        require(crate::driver_version() >= if has_bulk(&ptx) { 12000 } else { 11070 }, UNSUPPORTED_PTX_VERSION)?;
        let gpu = machine_outside_capture()?.gpu;
        // SAFETY: the caller's handle is pointer-sized.
        unsafe { module.write(Box::leak(Box::new((ptx, gpu)))) }
    }

    fn cuModuleUnload(_: Module) { drop(machine()?) }

    fn cuModuleGetFunction(function: *mut &'static Function, module: Module, name: *const c_char) {
        // SAFETY: the name is a C string.
        let name = unsafe { read(name) };
        require(module.0.contains(&format!(".entry {name}(")), NOT_FOUND)?;
        let mut entries = MODULES.iter().flat_map(|module| module.entries);
        let entry = *entries.find(|entry| entry.name == name).ok_or(NOT_FOUND)?;
        // SAFETY: the caller's handle is pointer-sized.
        unsafe { function.write(Box::leak(Box::new(Function { entry, gpu: module.1, has_bulk: has_bulk(&module.0) }))) }
    }

    fn cuFuncSetAttribute(_: Handle, _: u32, bytes: u32) { require(bytes <= crate::most_shared_bytes(), INVALID_VALUE)? }

    fn cuOccupancyMaxActiveClusters(count: &mut u32, _: &Function, config: &Config) {
        /// The SMs in each.
        const GPCS: [u32; 2] = [8, 4];
        *count = GPCS.iter().map(|sms| sms / config.blocks[0]).sum()
    }

    fn cuLaunchKernel(
        function: &Function, blocks: u32, _: u32, _: u32, threads: u32, _: u32, _: u32,
        shared_bytes: u32, stream: Handle, params: *const *const u8, _: usize,
    ) {
        // SAFETY: the same contract.
        launch(stream, unsafe { work_of(function, [blocks, threads, shared_bytes], params) }?)?
    }

    fn cuLaunchKernelEx(config: &Config, function: &Function, params: *const *const u8, _: usize) {
        let Config { blocks: [blocks, ..], threads: [threads, ..], shared_bytes, stream } = *config;
        // SAFETY: the same contract.
        launch(stream, unsafe { work_of(function, [blocks, threads, shared_bytes], params) }?)?
    }

    // A node goes by the handle of its graph, which has just the one.
    fn cuGraphAddKernelNode(node: &mut Handle, graph: Handle, _: usize, dependencies: usize, params: &NodeParams) {
        // SAFETY: the same contract.
        let nodes = vec![unsafe { params.node() }?];
        require(dependencies == 0, INVALID_VALUE)?;
        machine()?.graphs.get_mut(&graph).ok_or(INVALID_VALUE)?.nodes = nodes;
        *node = graph
    }

    fn cuGraphExecKernelNodeSetParams(executable: Handle, node: Handle, params: &NodeParams) {
        // SAFETY: the same contract.
        let (nodes, mut machine) = (vec![unsafe { params.node() }?], machine()?);
        require(machine.graphs.contains_key(&node), INVALID_VALUE)?;
        machine.graphs.get_mut(&executable).ok_or(INVALID_VALUE)?.nodes = nodes
    }

    fn cuLaunchHostFunc(stream: Handle, callback: unsafe extern "C" fn(usize), data: usize) {
        // SAFETY: this is the pair that the caller gave.
        machine()?.push(stream, move |_| unsafe { callback(data) })?
    }
}
