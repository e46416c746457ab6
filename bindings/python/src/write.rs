//! `kvferry.write`.

use std::sync::Arc;

use dlpack_ffi::DLDataTypeCode;
use kvferry::{NewTokens, Scale};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::{Array, place};
use crate::errors::{natural, raise};
use crate::ids::ids;
use crate::owner::Owner;
use crate::plan::Plan;
use crate::pool::Pool;
use crate::work::Work;

/// The arguments are those of `kvferry.write`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are Python's")]
pub fn write<'py>(
    pool: &Pool,
    layer: Object,
    k: Object<'_, 'py>,
    v: Option<Object<'_, 'py>>,
    slots: Object<'_, 'py>,
    k_scale: Option<Object<'_, 'py>>,
    v_scale: Option<Object<'_, 'py>>,
    stream: Option<Object<'_, 'py>>,
) -> PyResult<Work> {
    let (py, layer) = (k.py(), natural("layer", layer)?);
    let gpu = pool
        .gpu
        .ok_or_else(|| PyValueError::new_err("the pool is on the host, but must be on a GPU"))?;
    pool.owners.iter().try_for_each(|owner| owner.check(py))?;
    if v.is_none() && v_scale.is_some() {
        return Err(PyValueError::new_err("v_scale is given, but v is None"));
    }
    let mut inputs = Inputs { gpu, owners: Vec::new() };
    let keys = inputs.tokens("k", k, ("k_scale", k_scale))?;
    let values = v.map(|v| inputs.tokens("v", v, ("v_scale", v_scale))).transpose()?;
    let (ids, table) = ids("slots", slots)?;
    table.into_iter().try_for_each(|table| inputs.keep("slots", table, slots))?;

    let plan =
        py.detach(|| kvferry::write(&pool.own, layer, keys, values, ids).plan()).map_err(raise)?;
    Plan::new(plan, inputs.owners, pool.owners.clone()).submit(py, stream)
}

/// The arrays that the kernel reads.
struct Inputs {
    gpu: usize,
    owners: Vec<Arc<Owner>>,
}

impl Inputs {
    fn keep(&mut self, name: &str, array: Array, given: Object) -> PyResult<()> {
        if array.gpu != Some(self.gpu) {
            let (found, gpu) = (place(array.gpu), self.gpu);
            return Err(PyValueError::new_err(format!(
                "{name} is on {found}, but must be on GPU {gpu} with the pool"
            )));
        }
        self.owners.push(Arc::new(Owner::for_one_call(array, given, false)));
        Ok(())
    }

    fn tokens(
        &mut self,
        name: &str,
        given: Object,
        scale: (&str, Option<Object>),
    ) -> PyResult<NewTokens<'static>> {
        let array = Array::new(name, given)?;
        let (extents, strides) = match (&array.extents[..], &array.strides[..]) {
            (&[tokens, heads, dim], &[a, b, c]) => ([tokens, heads, dim], [a, b, c]),
            (&[tokens, dim], &[a, c]) => ([tokens, 1, dim], [a, 0, c]),
            (found, _) => {
                return Err(PyValueError::new_err(format!(
                    "{name} has the shape {found:?}, but must have [tokens, heads, dim] or, for one head, [tokens, dim]"
                )));
            }
        };
        // SAFETY: an owner keeps the array until the work is done.
        let tokens = NewTokens::new(unsafe { array.memory() }, extents, array.element_bytes)
            .strides(strides);
        let tokens = tokens.element(array.element(given)?);
        self.keep(name, array, given)?;
        let scale = scale.1.map(|given| self.scale(scale.0, given)).transpose()?;
        Ok(scale.into_iter().fold(tokens, NewTokens::scale))
    }

    fn scale(&mut self, name: &str, given: Object) -> PyResult<Scale<'static>> {
        let (scale, array) = scale(name, given)?;
        array.map_or(Ok(()), |array| self.keep(name, array, given)).map(|()| scale)
    }
}

/// An FP8 cache's scale, and its array if it is on a GPU. The caller keeps that until the work is done.
pub fn scale(name: &str, given: Object) -> PyResult<(Scale<'static>, Option<Array>)> {
    let array =
        given.hasattr(pyo3::intern!(given.py(), "__dlpack__"))?.then(|| Array::new(name, given));
    let Some(array) = array.transpose()?.filter(|array| array.gpu.is_some()) else {
        let refuse =
            |_| PyTypeError::new_err(format!("{name} must be a number, or float32 on the GPU"));
        return given.extract().map(|value| (Scale::Value(value), None)).map_err(refuse);
    };
    let is_f32 = (array.code(), array.element_bytes) == (DLDataTypeCode::kDLFloat, 4);
    if !is_f32 || !array.is_contiguous() {
        return Err(PyTypeError::new_err(format!(
            "{name} is on the GPU, so must be contiguous float32"
        )));
    }
    // SAFETY: the caller keeps the array.
    Ok((Scale::OnDevice(unsafe { array.memory() }), Some(array)))
}
