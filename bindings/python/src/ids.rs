//! Ids and ranges, from whatever holds them.

use std::ops::Range;

use dlpack_ffi::DLDataTypeCode;
use kvferry::Ids;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyRangeMethods, PyTuple};

use crate::array::Array;
use crate::errors::{RangeError, integer, natural, wrong_type};

/// A longer range is refused before it is listed.
const MAX_IDS: usize = 1 << 28;

/// The ids, and their array if the GPU will read it.
pub fn ids(what: &str, given: &Bound<PyAny>) -> PyResult<(Ids<'static>, Option<Array>)> {
    let listed = if let Ok(list) = given.cast::<PyList>() {
        if let Some(plain) = plain_integers(list) {
            return Ok(((&plain).into(), None));
        }
        integers(what, list.iter())?
    } else if let Ok(tuple) = given.cast::<PyTuple>() {
        integers(what, tuple.iter())?
    } else if let Ok(range) = given.cast::<PyRange>() {
        return Ok((from_range(what, range)?, None));
    } else if given.hasattr(pyo3::intern!(given.py(), "__dlpack__"))? {
        return from_array(what, Array::new(what, given)?);
    } else {
        return Err(wrong_type(what, given, "a list, a range or an array of integers"));
    };
    Ok(((&listed).into(), None))
}

/// The usual list: nothing but `int`s of 32 bits. PyO3's iterator is several times slower.
fn plain_integers(list: &Bound<PyList>) -> Option<Vec<i32>> {
    let mut values = vec![0; list.len()];
    for (at, value) in values.iter_mut().enumerate() {
        let mut overflow = 0;
        // SAFETY: the GIL is held and no Python code runs, so the list keeps its length and items.
        let number = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), at as isize);
            (ffi::PyLong_CheckExact(item) != 0)
                .then(|| ffi::PyLong_AsLongAndOverflow(item, &mut overflow))?
        };
        *value = i32::try_from(number).ok().filter(|_| overflow == 0)?;
    }
    Some(values)
}

fn integers<'py>(
    what: &str,
    items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
) -> PyResult<Vec<i64>> {
    let mut values = Vec::with_capacity(items.len());
    for (at, item) in items.enumerate() {
        let explain = |_| integer(format_args!("{what}[{at}]"), &item, -1, i32::MAX.into());
        values.push(item.extract().or_else(explain)?);
    }
    Ok(values)
}

fn from_range(what: &str, range: &Bound<PyRange>) -> PyResult<Ids<'static>> {
    match (range.start(), range.step(), range.len()) {
        (Ok(start @ 0..), Ok(1), Ok(count)) => Ok((start as usize..start as usize + count).into()),
        (Ok(start), Ok(step), Ok(count @ ..=MAX_IDS)) => {
            let id = |at: usize| start.saturating_add(step.saturating_mul(at as isize)) as i64;
            Ok((&Vec::from_iter((0..count).map(id))).into())
        }
        _ => Err(RangeError::new_err(format!(
            "{what} is {range}, but must be at most {MAX_IDS} ids below 2^31"
        ))),
    }
}

fn from_array(what: &str, array: Array) -> PyResult<(Ids<'static>, Option<Array>)> {
    let (&[count], &[stride]) = (&array.extents[..], &array.strides[..]) else {
        let rank = array.extents.len();
        return Err(PyValueError::new_err(format!("{what} has {rank} axes, but must have 1")));
    };
    let code = DLDataTypeCode(array.element.code.into());
    let is_signed = code == DLDataTypeCode::kDLInt;
    if !is_signed && code != DLDataTypeCode::kDLUInt && count != 0 {
        return Err(PyTypeError::new_err(format!(
            "{what} must hold integers; convert it to int64"
        )));
    }
    if array.gpu.is_some() {
        let is_packed = count <= 1 || stride == array.element_bytes as isize;
        let on_device = match array.element_bytes {
            4 if is_signed && is_packed => Ids::on_device_i32,
            8 if is_signed && is_packed => Ids::on_device_i64,
            _ => {
                let message = format!("{what} is on the GPU, so must be contiguous int32 or int64");
                return Err(PyTypeError::new_err(message));
            }
        };
        // SAFETY: the caller gets the array, to keep beside the work.
        return Ok((on_device(unsafe { array.memory() }), Some(array)));
    }
    macro_rules! read {
        ($stored:ty => $wide:ty) => {{
            let id = |at: usize| {
                let element = array.address.wrapping_add_signed(at as isize * stride);
                // SAFETY: it is an element of a live host array of this type.
                <$wide>::from(unsafe { (element as *const $stored).read_unaligned() })
            };
            Ids::from(&Vec::from_iter((0..count).map(id)))
        }};
    }
    let is_slice = stride == 8 && array.address.is_multiple_of(8);
    let ids = match (array.element_bytes, is_signed) {
        (8, true) if is_slice => {
            // SAFETY: these are the aligned, adjacent elements of a live host array of this type.
            unsafe { std::slice::from_raw_parts(array.address as *const i64, count) }.into()
        }
        (1, true) => read!(i8 => i32),
        (1, false) => read!(u8 => i32),
        (2, true) => read!(i16 => i32),
        (2, false) => read!(u16 => i32),
        (4, true) => read!(i32 => i32),
        (4, false) => read!(u32 => u32),
        (8, true) => read!(i64 => i64),
        (8, false) => read!(u64 => u64),
        (bytes, _) => {
            let message =
                format!("{what} has elements of {bytes} bytes, but at most 8 are allowed");
            return Err(PyTypeError::new_err(message));
        }
    };
    Ok((ids, None))
}

/// A range of layers or heads.
pub fn span(what: &str, given: &Bound<PyAny>) -> PyResult<Range<usize>> {
    let range = given.cast::<PyRange>().map_err(|_| wrong_type(what, given, "a range"))?;
    if range.step().ok() != Some(1) {
        return Err(PyValueError::new_err(format!("{what} is {range}, but its step must be 1")));
    }
    let end = |name: &str| natural(format_args!("the {name} of {what}"), &range.getattr(name)?);
    Ok(end("start")?..end("stop")?)
}
