//! The library's errors as Python's exceptions.

use kvferry::Error;
use pyo3::exceptions::{
    PyMemoryError, PyOSError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

pyo3::import_exception!(kvferry._errors, RangeError);
pyo3::import_exception!(kvferry._errors, DoesNotFit);

const OUT_OF_MEMORY: i32 = 2;

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match if let Error::Unchecked(earlier) = error { *earlier } else { error } {
        Error::WrongType { .. } => PyTypeError::new_err(message),
        Error::DoesNotFit { block, .. } => DoesNotFit::new_err((message, block)),
        Error::Io { path, reason, code: Some(code), .. } => {
            PyOSError::new_err((code, reason, path))
        }
        Error::Io { .. } => PyOSError::new_err(message),
        Error::OutOfRange { .. } | Error::SkippedId { .. } => RangeError::new_err(message),
        Error::Driver { code: OUT_OF_MEMORY, .. } | Error::OutOfMemory { .. } => {
            PyMemoryError::new_err(message)
        }
        Error::Driver { .. }
        | Error::Captured
        | Error::NoGpu { .. }
        | Error::UnsupportedGpu { .. }
        | Error::DriverTooOld { .. } => PyRuntimeError::new_err(message),
        Error::ReadOnly { what, .. } => PyValueError::new_err(format!(
            "{what} is read-only; make it from writable arrays, such as copies"
        )),
        Error::WrongDevice { .. } => {
            PyValueError::new_err(format!("{message}; move it there, or go through host memory"))
        }
        _ => PyValueError::new_err(message),
    }
}

pub fn wrong_type(what: impl std::fmt::Display, value: &Bound<PyAny>, expected: &str) -> PyErr {
    let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{what} is of type {found}, but must be {expected}"))
}

/// An integer from `least` to `most`. PyO3 alone would raise `OverflowError`, and name nothing.
pub fn integer(
    what: impl std::fmt::Display,
    value: &Bound<PyAny>,
    least: i64,
    most: i64,
) -> PyResult<i64> {
    match value.extract::<i64>() {
        Ok(number) if (least..=most).contains(&number) => Ok(number),
        Err(error) if !error.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(wrong_type(what, value, "an integer"))
        }
        _ => Err(RangeError::new_err(format!(
            "{what} is {value}, but must be from {least} to {most}"
        ))),
    }
}

/// A size, a count or an index.
pub fn natural(what: impl std::fmt::Display, value: &Bound<PyAny>) -> PyResult<usize> {
    integer(what, value, 0, u32::MAX.into()).map(|number| number as usize)
}

/// Any iterable of them, or an array.
pub fn naturals(what: &str, values: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    let listed = values.getattr_opt("tolist")?.map(|to_list| to_list.call0()).transpose()?;
    let each = listed.as_ref().unwrap_or(values).try_iter();
    let each =
        each.map_err(|_| wrong_type(what, values, "a list, a range or an array of integers"))?;
    each.map(|value| natural(format_args!("an item of {what}"), &value?)).collect()
}
