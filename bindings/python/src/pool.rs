//! `kvferry.Pool`.

use std::sync::Arc;

use kvferry::{Axis, Device, Layout};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::{Array, place};
use crate::errors::raise;
use crate::frameworks::IS_CUPY;

/// Of block, layer, kv and head.
const MAX_LISTED_AXES: usize = 4;

/// A KV cache: its arrays, and the names of their axes. Make it once, and keep it.
///
/// `axes` names each axis of the arrays, from `block layer kv token head dim`; one that is left
/// out has extent 1. A list of arrays is the layer axis. For other lists, or nested ones, name
/// their axes before a bar: `"kv layer | block token head dim"`.
///
/// Nothing is copied. Any strides will do, if the arrays of a list have the same ones.
#[pyclass(frozen, module = "kvferry")]
pub struct Pool(pub Arc<Cache>);

pub struct Cache {
    /// The library's pool for each device that has used it. Host memory may serve several.
    bound: Mutex<Vec<kvferry::Pool<'static>>>,
    layout: Layout,
    arrays: Vec<Array>,
    pub gpu: Option<usize>,
    pub is_cupy: bool,
}

impl Cache {
    /// # Safety
    /// The cache outlives all work on the result.
    pub unsafe fn on(&self, gpu: Option<usize>) -> kvferry::Result<kvferry::Pool<'static>> {
        let mut bound = self.bound.lock();
        if let Some(pool) = bound.iter().find(|pool| gpu_of(pool) == gpu) {
            return Ok(pool.clone());
        }
        let device = gpu.map_or(Ok(Device::cpu()), Device::open)?;
        // SAFETY: the same contract.
        let parts = self.arrays.iter().map(|array| unsafe { array.memory() });
        Ok(bound.push_mut(kvferry::Pool::new(&device, self.layout.clone(), parts)?).clone())
    }

    /// A GPU whose work on this memory may still be in flight.
    pub fn used_by(&self) -> Option<usize> {
        self.bound.lock().iter().find_map(gpu_of)
    }
}

fn gpu_of(pool: &kvferry::Pool) -> Option<usize> {
    pool.device().info().map(|info| info.ordinal)
}

#[pymethods]
impl Pool {
    #[new]
    fn new(arrays: &Bound<PyAny>, axes: &str) -> PyResult<Self> {
        let (lengths, objects) = flatten(arrays)?;
        let name = |index| match lengths.is_empty() {
            true => "the pool's array".to_owned(),
            false => format!("array {index} of the pool"),
        };
        let parts =
            objects.iter().enumerate().map(|(index, object)| Array::new(name(index), object));
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        let (first, first_summary) = (&parts[0], summary(&parts[0]));
        if let Some(index) = parts.iter().position(|part| summary(part) != first_summary) {
            return Err(PyValueError::new_err(format!(
                "{} has {}, but must be like array 0, which has {first_summary}",
                name(index),
                summary(&parts[index])
            )));
        }
        let order = match lengths.len() == 1 && !axes.contains('|') {
            true => format!("layer | {axes}"),
            false => axes.to_owned(),
        };
        let layout = Layout::of_arrays(
            &order,
            &lengths,
            &first.extents,
            &first.strides,
            first.element_bytes,
        );
        let cache = Cache {
            bound: Mutex::default(),
            layout: layout.map_err(raise)?,
            gpu: first.gpu,
            is_cupy: IS_CUPY.call(arrays.py(), (&objects[0],))?.extract()?,
            arrays: parts,
        };
        // SAFETY: no work is made; this checks the memory now rather than at the first transfer.
        arrays.py().detach(|| unsafe { cache.on(cache.gpu) }).map_err(raise)?;
        Ok(Self(Arc::new(cache)))
    }

    /// The extent of each axis, by name.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let extents = PyDict::new(py);
        for axis in [Axis::Block, Axis::Layer, Axis::Kv, Axis::Token, Axis::Head, Axis::Dim] {
            extents.set_item(axis.to_string(), self.0.layout.shape().extent(axis))?;
        }
        Ok(extents)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Pool('{}' on {}, {})", self.0.layout, place(self.0.gpu), self.shape(py)?))
    }
}

fn summary(array: &Array) -> String {
    let Array { extents, strides, element_bytes, gpu, .. } = array;
    format!(
        "shape {extents:?}, byte strides {strides:?} and {element_bytes}-byte elements on {}",
        place(*gpu)
    )
}

/// The length of each level of lists, and what is in the innermost. There is at least one thing.
fn flatten<'py>(given: &Bound<'py, PyAny>) -> PyResult<(Vec<usize>, Vec<Bound<'py, PyAny>>)> {
    let is_list = |object: &Bound<PyAny>| {
        object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
    };
    let (mut lengths, mut level) = (Vec::new(), vec![given.clone()]);
    while lengths.len() < MAX_LISTED_AXES && level.iter().all(is_list) {
        let lists = level.iter().map(|list| list.try_iter()?.collect::<PyResult<Vec<_>>>());
        let lists = lists.collect::<PyResult<Vec<_>>>()?;
        let length = lists[0].len();
        if let Some(odd) = lists.iter().find(|list| list.is_empty() || list.len() != length) {
            return Err(PyValueError::new_err(format!(
                "a list of the pool has {} entries, but must have {}",
                odd.len(),
                if length == 0 { "at least 1".into() } else { format!("{length}, like the first") }
            )));
        }
        lengths.push(length);
        level = lists.concat();
    }
    Ok((lengths, level))
}
