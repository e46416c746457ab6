//! Ids and ranges, from whatever holds them.

use std::ops::Range;

use dlpack_ffi::DLDataTypeCode;
use kvferry::{Error, Ids};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyRangeMethods, PyTuple};
use pyo3::{ffi, intern};

use crate::array::Array;
use crate::errors::{RangeError, integer, natural, raise, wrong_type};
use crate::frameworks::imported;
use crate::torch::Torch;

/// A longer range is refused before it is listed.
const MAX_IDS: usize = 1 << 28;
const FEW_IDS: usize = 64;

/// The ids, and their array if the GPU will read it.
pub fn ids(what: &str, given: &Bound<PyAny>) -> PyResult<(Ids<'static>, Option<Array>)> {
    let listed = if let Ok(list) = given.cast::<PyList>() {
        check_count(what, list.len())?;
        if let Some(plain) = plain_integers(list) {
            return Ok(((&plain).into(), None));
        }
        integers(what, list.iter())?
    } else if let Ok(tuple) = given.cast::<PyTuple>() {
        check_count(what, tuple.len())?;
        integers(what, tuple.iter())?
    } else if let Ok(range) = given.cast::<PyRange>() {
        return Ok((from_range(what, range)?, None));
    } else if Torch::of(given)?.is_some() {
        return from_array(what, Array::new(what, given)?);
    } else if let Some(plain) = few_from_numpy(given) {
        return Ok(((&plain).into(), None));
    } else if given.hasattr(intern!(given.py(), "__dlpack__"))? {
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

/// NumPy lists a few ids several times as fast as it exports them.
fn few_from_numpy(given: &Bound<PyAny>) -> Option<Vec<i32>> {
    let py = given.py();
    let ndarray = imported(intern!(py, "numpy")).ok()??.getattr(intern!(py, "ndarray")).ok()?;
    given.get_type().is(ndarray).then_some(())?;
    let count: usize = given.getattr(intern!(py, "size")).ok()?.extract().ok()?;
    (1..=FEW_IDS).contains(&count).then_some(())?;
    plain_integers(given.call_method0(intern!(py, "tolist")).ok()?.cast().ok()?)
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
            check_count(what, count)?;
            let id = |at: usize| start.saturating_add(step.saturating_mul(at as isize)) as i64;
            Ok((&Vec::from_iter((0..count).map(id))).into())
        }
        _ => Err(RangeError::new_err(format!(
            "{what} is {range}, but must be at most {MAX_IDS} ids below 2^31"
        ))),
    }
}

/// The length and the stride of an array of integers, and whether they are signed.
fn check_row(what: &str, array: &Array) -> PyResult<(usize, isize, bool)> {
    let (&[count], &[stride]) = (&array.extents[..], &array.strides[..]) else {
        let rank = array.extents.len();
        return Err(PyValueError::new_err(format!("{what} has {rank} axes, but must have 1")));
    };
    check_count(what, count)?;
    let code = array.code();
    let is_signed = code == DLDataTypeCode::kDLInt;
    if !is_signed && code != DLDataTypeCode::kDLUInt && count != 0 {
        return Err(PyTypeError::new_err(format!(
            "{what} must hold integers; convert it to int64"
        )));
    } else if !matches!(array.element_bytes, 1 | 2 | 4 | 8) {
        let bytes = array.element_bytes;
        let message = format!("{what} has elements of {bytes} bytes, but at most 8 are allowed");
        return Err(PyTypeError::new_err(message));
    }
    Ok((count, stride, is_signed))
}

/// A broadcast view can be far longer than memory, so this comes before anything is listed.
fn check_count(what: &str, count: usize) -> PyResult<()> {
    if count > MAX_IDS {
        let message = format!("{what} has {count} entries, but must have at most {MAX_IDS}");
        return Err(RangeError::new_err(message));
    }
    Error::check_memory("ids", count, size_of::<i64>()).map_err(raise)
}

/// The entries of a host array that has passed `check_row`, extended to 64 bits.
fn read_row(array: &Array, (count, stride, is_signed): (usize, isize, bool)) -> Vec<i64> {
    macro_rules! read {
        ($stored:ty) => {{
            let entry = |at: usize| {
                let element = array.address.wrapping_add_signed(at as isize * stride);
                // SAFETY: it is an element of a live host array of this type.
                i64::from(unsafe { (element as *const $stored).read_unaligned() })
            };
            (0..count).map(entry).collect()
        }};
    }
    match (array.element_bytes, is_signed) {
        (1, true) => read!(i8),
        (1, false) => read!(u8),
        (2, true) => read!(i16),
        (2, false) => read!(u16),
        (4, true) => read!(i32),
        (4, false) => read!(u32),
        _ => read!(i64),
    }
}

/// Whether its elements can be read where they lie, as a slice of 64-bit integers.
fn is_slice(array: &Array) -> bool {
    array.element_bytes == 8
        && array.is_contiguous()
        && array.address != 0
        && array.address.is_multiple_of(8)
}

pub fn from_array(what: &str, array: Array) -> PyResult<(Ids<'static>, Option<Array>)> {
    let row @ (count, stride, is_signed) = check_row(what, &array)?;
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
    let entries = match is_slice(&array) {
        // SAFETY: these are the aligned, adjacent elements of a live host array of 64-bit integers.
        true => unsafe { std::slice::from_raw_parts(array.address as *const i64, count) },
        false => &read_row(&array, row),
    };
    Ok((
        if is_signed { entries.into() } else { bytemuck::cast_slice::<_, u64>(entries).into() },
        None,
    ))
}

/// Addresses or sizes.
pub enum Integers {
    Listed(Vec<i64>),
    /// On the GPU, or a slice on the host.
    InPlace(Array),
}

impl Integers {
    pub fn new(what: &str, given: &Bound<PyAny>) -> PyResult<Self> {
        if given.hasattr(intern!(given.py(), "__dlpack__"))? {
            let array = Array::new(what, given)?;
            let row = check_row(what, &array)?;
            let stays = array.gpu.is_some() || is_slice(&array);
            return Ok(if stays {
                Self::InPlace(array)
            } else {
                Self::Listed(read_row(&array, row))
            });
        } else if !(given.is_instance_of::<PyList>()
            || given.is_instance_of::<PyTuple>()
            || given.is_instance_of::<PyRange>())
        {
            return Err(wrong_type(what, given, "a list or an array of integers"));
        }
        check_count(what, given.len()?)?;
        let entry = |(at, item): (usize, PyResult<_>)| {
            integer(format_args!("{what}[{at}]"), &item?, 0, i64::MAX)
        };
        given.try_iter()?.enumerate().map(entry).collect::<PyResult<_>>().map(Self::Listed)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Listed(entries) => entries.len(),
            Self::InPlace(array) => array.extents[0],
        }
    }

    pub fn gpu(&self) -> Option<usize> {
        if let Self::InPlace(array) = self { array.gpu } else { None }
    }

    /// The address of its entries, if they are adjacent and of 64 bits.
    pub fn start_of_u64s(&self) -> Option<usize> {
        match self {
            Self::Listed(entries) => Some(entries.as_ptr() as usize),
            Self::InPlace(array) => (is_slice(array) || self.len() == 0).then_some(array.address),
        }
    }

    pub fn into_array(self) -> Option<Array> {
        if let Self::InPlace(array) = self { Some(array) } else { None }
    }
}

/// An `int`, or one of NumPy's scalars.
pub fn is_single_integer(given: &Bound<PyAny>) -> bool {
    given.len().is_err() && given.hasattr("__index__").unwrap_or(false)
}

/// A range of layers or heads, or one of them.
pub fn span(what: &str, given: &Bound<PyAny>) -> PyResult<Range<usize>> {
    let Ok(range) = given.cast::<PyRange>() else {
        return match is_single_integer(given) {
            true => natural(what, given).map(|only| only..only + 1),
            false => Err(wrong_type(what, given, "a range or an integer")),
        };
    };
    if range.step().ok() != Some(1) {
        return Err(PyValueError::new_err(format!("{what} is {range}, but its step must be 1")));
    }
    let end = |name: &str| natural(format_args!("the {name} of {what}"), &range.getattr(name)?);
    Ok(end("start")?..end("stop")?)
}
