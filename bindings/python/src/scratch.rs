//! The options of a transfer, and what kvferry keeps on a GPU for itself.

use std::sync::atomic::{AtomicUsize, Ordering};

use kvferry::{Device, Options, Route};
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{integer, natural, raise};
use crate::transfer::gpu_for;

/// 0 for the library's default.
static STAGING_BYTES: AtomicUsize = AtomicUsize::new(0);

pub fn options(route: Route, max_sms: Option<Object>) -> PyResult<Options> {
    let options = match STAGING_BYTES.load(Ordering::Relaxed) {
        0 => Options::new().route(route),
        bytes => Options::new().route(route).staging_bytes(bytes),
    };
    let sms = max_sms.map(|sms| natural("max_sms", sms)).transpose()?;
    Ok(sms.into_iter().fold(options, |options, sms| options.max_sms(sms as u32)))
}

/// Caps the memory on each GPU through which later transfers are staged. None restores the default,
/// 256 MiB. With less, transfers beside a busy model are slower.
#[pyfunction]
pub fn set_staging_bytes(nbytes: Option<Object>) -> PyResult<()> {
    let bytes = nbytes.map_or(Ok(0), |bytes| integer("nbytes", bytes, 1024, i64::MAX))?;
    STAGING_BYTES.store(bytes as usize, Ordering::Relaxed);
    Ok(())
}

/// Allocates all the staging memory of `gpu`, by default the current one, which transfers would
/// otherwise do as they need it. Call it before you give the rest of the memory to a cache.
#[pyfunction]
#[pyo3(signature = (gpu=None))]
pub fn reserve_staging(py: Python, gpu: Option<Object>) -> PyResult<()> {
    let (gpu, options) = (given_or_current(py, gpu)?, options(Route::Auto, None)?);
    py.detach(|| Device::open(gpu)?.reserve_staging(&options)).map_err(raise)
}

fn given_or_current(py: Python, gpu: Option<Object>) -> PyResult<usize> {
    gpu.map_or_else(|| gpu_for(py, None), |gpu| natural("gpu", gpu))
}

/// Loads the kernels of transfers on `gpu`, by default the current one. Otherwise the first
/// transfer to need each does that, and waits for every stream of the GPU.
#[pyfunction]
#[pyo3(signature = (gpu=None))]
pub fn load_kernels(py: Python, gpu: Option<Object>) -> PyResult<()> {
    let gpu = given_or_current(py, gpu)?;
    py.detach(|| Device::open(gpu)?.load_kernels()).map_err(raise)
}

/// Frees the staging memory of the current GPU, and the tables that no plan, work or graph holds.
/// Like `torch.cuda.empty_cache`, it may wait for the GPU.
#[pyfunction]
pub fn release_scratch(py: Python) -> PyResult<()> {
    let gpu = gpu_for(py, None)?;
    py.detach(|| Device::open(gpu)?.release_scratch()).map_err(raise)
}
