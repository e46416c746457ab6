//! Turns addresses, a shape and strides into the library's pool.

use kvferry::{Device, Layout, Memory, Pool};
use pyo3::prelude::*;

use crate::Object;
use crate::errors::{integer, natural, raise, wrong_type};
use crate::listing::{flatten, with_listed_axes};
use crate::transfer::gpu_if_any;

/// The driver is asked where the memory lies, so the result is for a GPU if there is one.
///
/// # Safety
/// The memory outlives all work on the result.
pub unsafe fn raw_pool(
    ptrs: Object,
    axes: &str,
    shape: Object,
    strides: Option<Object>,
    itemsize: Option<Object>,
    gpu: Option<Object>,
) -> PyResult<Pool<'static>> {
    let (py, (lengths, starts)) = (ptrs.py(), flatten(ptrs)?);
    let extents = sizes("shape", shape)?;
    let element_bytes = itemsize.map_or(Ok(1), |bytes| natural("itemsize", bytes))?;
    let strides =
        strides.map_or_else(|| Ok(packed(&extents, element_bytes)), |own| sizes("strides", own))?;
    let strides = Vec::from_iter(strides.into_iter().map(|stride| stride as isize));
    let order = with_listed_axes(axes.into(), &lengths);
    let layout =
        Layout::of_arrays(&order, &lengths, &extents, &strides, element_bytes).map_err(raise)?;
    let part = |(index, (_, start)): (usize, &(_, Bound<PyAny>))| {
        let start = integer(format_args!("address {index} of ptrs"), start, 0, i64::MAX)?;
        // SAFETY: the same contract, and no stride is negative, so the part starts there.
        Ok(unsafe { Memory::from_raw(start as *mut u8, layout.part_bytes()) })
    };
    let parts = starts.iter().enumerate().map(part).collect::<PyResult<Vec<_>>>()?;
    let gpu = gpu.map_or_else(|| gpu_if_any(py, None), |gpu| natural("gpu", gpu).map(Some))?;
    py.detach(|| Pool::new(&gpu.map_or(Ok(Device::cpu()), Device::open)?, layout, parts))
        .map_err(raise)
}

fn sizes(what: &str, given: Object) -> PyResult<Vec<usize>> {
    let items: Vec<Bound<PyAny>> =
        given.extract().map_err(|_| wrong_type(what, given, "a sequence of integers"))?;
    let size = |(at, item)| integer(format_args!("{what}[{at}]"), item, 0, i64::MAX);
    items.iter().enumerate().map(|item| size(item).map(|size| size as usize)).collect()
}

fn packed(extents: &[usize], element_bytes: usize) -> Vec<usize> {
    let stride = |inner: &[usize]| {
        let bytes = inner.iter().fold(element_bytes, |bytes, &extent| bytes.saturating_mul(extent));
        bytes.min(isize::MAX as usize)
    };
    (0..extents.len()).map(|axis| stride(&extents[axis + 1..])).collect()
}
