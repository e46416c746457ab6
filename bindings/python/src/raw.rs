//! `kvferry.copy_raw`.

use std::sync::Arc;

use kvferry::{Device, Route, Sizes};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::place;
use crate::errors::{integer, raise};
use crate::ids::{Integers, is_single_integer};
use crate::owner::Owner;
use crate::plan::Plan;
use crate::scratch::options;
use crate::transfer::gpu_if_any;
use crate::work::Work;

/// Copies `sizes[i]` bytes from the address `src_ptrs[i]` to `dst_ptrs[i]`, for every `i`.
///
/// The three are integer arrays or lists, and `sizes` may be one number. Adjacent pieces are merged
/// and staged as in a `transfer`, and no destination may overlap another piece. Arrays on the GPU,
/// all of 64-bit integers, are read when the work runs, and their addresses are not checked.
///
/// You must keep the memory valid until the work is done. It runs on the GPU of `stream`, or else
/// the current one. Memory on other GPUs, `route`, `max_sms`, `timed` and the result are as for `transfer`.
#[pyfunction]
#[pyo3(signature = (src_ptrs, dst_ptrs, sizes, stream=None, *, max_sms=None, route="auto", timed=false))]
pub fn copy_raw<'py>(
    src_ptrs: Object<'_, 'py>,
    dst_ptrs: Object<'_, 'py>,
    sizes: Object<'_, 'py>,
    stream: Option<Object<'_, 'py>>,
    max_sms: Option<Object>,
    route: &str,
    timed: bool,
) -> PyResult<Work> {
    let (py, options) = (src_ptrs.py(), options(route.parse().map_err(raise)?, max_sms)?);
    let same =
        is_single_integer(sizes).then(|| integer("sizes", sizes, 0, i64::MAX)).transpose()?;
    let given = [("src_ptrs", src_ptrs), ("dst_ptrs", dst_ptrs), ("sizes", sizes)];
    let given = &given[..if same.is_some() { 2 } else { 3 }];
    let tables = given
        .iter()
        .map(|(what, table)| Integers::new(what, table))
        .collect::<PyResult<Vec<_>>>()?;
    let (count, gpu) = (tables[0].len(), tables[0].gpu());
    for ((what, _), table) in given.iter().zip(&tables) {
        if (table.len(), table.gpu()) != (count, gpu) {
            let (found, at, expected) = (table.len(), place(table.gpu()), place(gpu));
            return Err(PyValueError::new_err(format!(
                "{what} has {found} entries on {at}, but must have {count} on {expected} like src_ptrs"
            )));
        }
    }
    let gpu = match gpu {
        None => gpu_if_any(py, stream)?,
        on_gpu => on_gpu,
    };
    let device = gpu.map_or(Ok(Device::cpu()), Device::open).map_err(raise)?;
    let starts = tables.iter().zip(given).map(|(table, (what, _))| {
        let message = || format!("{what} is on the GPU, so must be contiguous 64-bit integers");
        table.start_of_u64s().ok_or_else(|| PyTypeError::new_err(message()))
    });
    let (starts, is_on_gpu) = (starts.collect::<PyResult<Vec<_>>>()?, tables[0].gpu().is_some());
    // SAFETY: each table has `count` aligned entries and is alive, and the caller vouches for the
    // memory that they list.
    let plan = py.detach(|| unsafe {
        use std::slice::from_raw_parts as slice;
        let same = same.map(|bytes| bytes as usize);
        if is_on_gpu {
            let sizes = same.map_or_else(|| Sizes::Each(starts[2] as _), Sizes::Same);
            return device.plan_copy_device_tables(
                starts[0] as _,
                starts[1] as _,
                sizes,
                count,
                &options,
            );
        }
        let sizes = same.map_or_else(|| Sizes::Each(slice(starts[2] as _, count)), Sizes::Same);
        device.plan_copy_raw(
            slice(starts[0] as _, count),
            slice(starts[1] as _, count),
            sizes,
            &options,
        )
    });
    let (plan, mut read) = (plan.map_err(raise)?, Vec::new());
    let plan = if timed { plan.timed() } else { plan };
    if is_on_gpu {
        let arrays = tables.into_iter().filter_map(Integers::into_array).zip(given);
        read.extend(
            arrays.map(|(array, (_, table))| Arc::new(Owner::for_one_call(array, table, true))),
        );
    }
    Plan { is_on_host: plan.route() == Route::Cpu, ..Plan::new(plan, read, Vec::new()) }
        .submit(py, stream)
}
